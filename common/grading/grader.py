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

from ..system.errors import RunError
from .answers import final_answer
from .spelling import Quantity, may_mean_euler, quantity, same_unit, stated_value, tidy, without_exponents

MAX_ANSWER_CHARS = 1000
_WORDS = re.compile(r"[^\W\d_]{2,}[^\d\\=^_+*/]*")
_CLOCK_OR_RATIO = re.compile(r"\d+ ?: ?\d+( ?[ap]\.?m\.?)?")


_PROSE = re.compile(r"(?<![\\\w])[^\W\d_]{2,}[,:]? [^\W\d_]{2,}|^[^\W\d_]{4,}[,:]? ")
_SCALE_AS_UNIT = re.compile(r"\s*\\text\{ ?(thousand|[mb]illion)( [a-z]+)?\}$")


class _ComparisonTimeout(Exception):
    """A comparison timed out. An exception, so that `lru_cache` does not store it as a verdict."""


def plain_number(answer: str) -> Fraction | None:
    """The value of `1,450`, `$3.50`, `4.5e33` or `12 apples`, which need no algebra."""
    return quantity(without_exponents(tidy(answer))).value if len(answer) <= MAX_ANSWER_CHARS else None


def _same_number(expected: Quantity, given: Quantity) -> bool:
    """Equal to six decimals, as in math-verify, and within 0.1%. 25% matches both 25 and 0.25."""
    assert expected.value is not None and given.value is not None
    pairs = [(expected.value, given.value)]
    if (percent := expected.is_percent) != given.is_percent:
        pairs.append((expected.value / 100, given.value) if percent else (expected.value, given.value / 100))
    return any(round(a, 6) == round(b, 6) and abs(a - b) <= abs(a) / 1000 for a, b in pairs)


def _unstyled(answer: str) -> str:
    return re.sub(r"\\(?:text|textbf|mathrm)\{([^{}]*)\}", r"\1", answer).strip()


def _as_words(answer: str) -> str | None:
    """An answer to compare as text. As algebra, "no" would equal "on", and 3:30 would equal 1:10."""
    text = _unstyled(answer).casefold()
    if _CLOCK_OR_RATIO.fullmatch(text) or (_WORDS.fullmatch(text) and (len(text) > 2 or text == "no")):
        return re.sub(r"[\s.]", "", text)
    return None


def _qualifiers(answer: str) -> set[str]:
    """Words that deny or hedge. Between two values, `or` makes a list, which math-verify compares."""
    return set(re.findall(r"(?<!\\)\b(?:not|never|maybe|perhaps|possibly|least|most|than|or (?=[a-z]{2}))|n't", answer))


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
        try:
            if self._same(tidy(gold), tidy(answer)):
                return True
            if not _PROSE.search(answer) or _as_words(tidy(gold)) is not None:
                return False
            marked = final_answer(answer) or answer
            stated = stated_value(marked) if _PROSE.search(marked) else marked
            return bool(stated) and self._same(tidy(gold), tidy(stated or ""))
        except _ComparisonTimeout:
            return None

    def _same(self, gold: str, answer: str) -> bool:
        if gold == answer:
            return bool(gold)
        if (words := _as_words(gold)) is not None and ((other := _as_words(answer)) or answer.isalpha()):
            return words == other
        expected, given = quantity(without_exponents(gold)), quantity(without_exponents(answer))
        if not same_unit(expected.unit, given.unit):
            return False
        if expected.value is not None and given.value is not None:
            in_millions = _SCALE_AS_UNIT.sub("", answer)  # As a question may ask
            return _same_number(expected, given) or (in_millions != answer and self._same(gold, in_millions))
        if _qualifiers(given.head) - _qualifiers(expected.head):  # math-verify would drop a closing `\text{ or more}`.
            return False
        if self._compare(*(side.head + "\\%" * side.is_percent for side in (expected, given))):
            return True
        return (may_mean_euler(gold) or may_mean_euler(answer)) and self._compare(gold, answer)

    def readable(self, gold: str) -> bool:
        """Whether a gold answer can be matched at all. One that math-verify cannot parse still matches its own text."""
        unescaped = re.sub(r"\\.", "", gold)
        if len(gold) > MAX_ANSWER_CHARS or unescaped.count("{") != unescaped.count("}"):
            return False
        # Some ledgers write -3 as `3-`.
        return bool(re.search(r"[\w∞]", _unstyled(gold))) and not re.fullmatch(r"[\d.,]+-", gold)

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

    def _ask(self, gold: str, answer: str) -> bool:
        with self._lock:
            if self._worker is None or self._worker.poll() is not None:
                self._worker = self._start()
            print(json.dumps([gold, answer]), file=self._worker.stdin, flush=True)
            try:
                return bool(json.loads(self._replies.get(timeout=self.seconds)))
            except (queue.Empty, ValueError):
                self.close()
                self.timeouts += 1
                raise _ComparisonTimeout from None


@cache
def math_grader() -> MathGrader:
    """The process's shared grader. Its worker starts at the first comparison that needs algebra."""
    return MathGrader()
