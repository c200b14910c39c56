"""The math grader of every recipe."""

import atexit
import json
import queue
import re
import subprocess
import sys
import threading
from fractions import Fraction
from functools import cache, lru_cache

from ..errors import RunError

MAX_ANSWER_CHARS = 1000
_NUMBER = re.compile(r"\\?\$?(-?(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d+)?)(?: (?P<unit>[a-z]{3,}(?: [a-z]+)*))?")
_CHANGES_VALUE = re.compile(
    r"\b(or|and|not|pi|hundred|thousand|[mb]illion|trillion|dozen|percent|squared|cubed|half|halves|thirds?"
    r"|quarters?|(four|fif|six|seven|eigh|nin|ten)ths?|factorial|plus|minus|times|sin|cos|tan|log|sqrt)\b"
)
_WORDS = re.compile(r"[^\W\d_]{2,}[^\d\\=^_+*/]*")
_CLOCK_OR_RATIO = re.compile(r"\d+ ?: ?\d+( ?[ap]\.?m\.?)?")


def plain_number(answer: str) -> Fraction | None:
    """The value of `1,450`, `$3.50` or `12 apples`, which need no algebra."""
    match = _NUMBER.fullmatch(answer)
    if match is None or _CHANGES_VALUE.search(match["unit"] or ""):
        return None
    return Fraction(match[1].replace(",", ""))


def _as_words(answer: str) -> str | None:
    """An answer to compare as text. As algebra, "no" would equal "on", and 3:30 would equal 1:10."""
    text = re.sub(r"\\(?:text|textbf|mathrm)\{([^{}]*)\}", r"\1", answer).strip().casefold()
    if _CLOCK_OR_RATIO.fullmatch(text) or (_WORDS.fullmatch(text) and (len(text) > 2 or text == "no")):
        return re.sub(r"[\s.]", "", text)
    return None


class MathGrader:
    """Compares answers with math-verify, from any thread. A stuck comparison is killed and counted."""

    def __init__(self, seconds: float = 5.0) -> None:
        self.seconds = seconds
        self.timeouts = 0
        self._lock = threading.Lock()
        self._worker: subprocess.Popen[str] | None = None
        self._replies: queue.Queue[str] = queue.Queue()
        self._compare = lru_cache(maxsize=2**16)(self._ask)
        atexit.register(self.close)

    def equal(self, gold: str, answer: str | None) -> bool | None:
        """Whether `answer` means `gold`. None when the comparison was killed."""
        if not answer or max(len(answer), len(gold)) > MAX_ANSWER_CHARS:
            return False
        if answer == gold:
            return True
        expected, given = plain_number(gold), plain_number(answer)
        if expected is not None and given is not None:
            return round(expected, 6) == round(given, 6)  # math-verify's own rounding
        if (words := _as_words(gold)) is not None and ((other := _as_words(answer)) or answer.isalpha()):
            return words == other
        return self._compare(_spelled(gold, expected), _spelled(answer, given))

    def readable(self, gold: str) -> bool:
        """Whether a gold answer can be matched at all: it must parse, and equal itself."""
        if len(gold) > MAX_ANSWER_CHARS or not re.search(r"\w", gold):
            return False
        if plain_number(gold) is not None or _as_words(gold) is not None:
            return True
        unescaped = re.sub(r"\\.", "", gold)
        return unescaped.count("{") == unescaped.count("}") and bool(self._compare(gold, gold))

    def close(self) -> None:
        if self._worker is not None:
            with self._worker as worker:
                worker.kill()
            self._worker = None

    def _start(self) -> subprocess.Popen[str]:
        command = [sys.executable, "-P", "-m", f"{__package__}.worker"]
        worker = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
        )
        replies = self._replies = queue.Queue()

        def forward() -> None:
            for line in worker.stdout or ():
                replies.put(line)
            replies.put("")

        threading.Thread(target=forward, daemon=True).start()
        if not replies.get():
            raise RunError(f"The math grader did not start. To see why, run: {' '.join(command)}")
        return worker

    def _ask(self, gold: str, answer: str) -> bool | None:
        with self._lock:
            if self._worker is None or self._worker.poll() is not None:
                self._worker = self._start()
            print(json.dumps([gold, answer]), file=self._worker.stdin, flush=True)
            try:
                return bool(json.loads(self._replies.get(timeout=self.seconds)))
            except (queue.Empty, ValueError):
                self.close()
                self.timeouts += 1
                return None


def _spelled(answer: str, value: Fraction | None) -> str:
    """A plain number without its unit, currency sign and commas."""
    match = _NUMBER.fullmatch(answer)
    return match[1].replace(",", "") if match and value is not None else answer


@cache
def math_grader() -> MathGrader:
    """The process's shared grader. Its worker starts at the first comparison that needs algebra."""
    return MathGrader()
