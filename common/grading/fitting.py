"""Inferring the right checker from a dataset's answers or questions."""

import re
from collections.abc import Sequence

from ..system.errors import UserError, log, some
from .labels import label_key
from .objects import json_value

MAX_LABELS = 500
_DATE_OR_CODE = re.compile(r"\d{4}-\d\d-\d\d|\d\d?([./])\d\d?\1\d{4}|[A-Z]\d{2,}(\.\d+)?|[A-Z]+-\d{3,}")

_NUMBER_WORD = re.compile(r"(?i)\b(?:two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|twenty|hundred)s?\b")
_CALCULATION = re.compile(
    r"(?is)\\[a-z]{2,}|\$[^$\s][^$]{0,200}(?<!\s)\$|[\d)] ?[+*×÷^=] ?[\d(]|\d [-/x] \d|^[\d\s+*/().=?-]+$"
    r"|\bhow (?:many|much)\b|\A(?=.*\d).*\b(?:how (?:long|far|old|fast|tall|high)|calculate|compute|solve|simplify"
    r"|evaluate|find|sum|total|product|average|plus|minus|times|divided?|multiply|add|subtract|halve|half|double|twice"
    r"|percent\w*|probability|remainder|area|perimeter|root|squared?|digits?)\b|\bwhat\b[^.?]{0,80}\d[^.?]{1,80} \d"
)
_ASKS_FOR_A_FACT = re.compile(
    r"(?i)(?:^|[.,:\n] ?)(?:(?:in|on|at|of|by|from) )?(?:who|whom|whose|what|which|where|when|name)\b"
    r"(?![^?]{0,200}\b(?:i|my|me)\b)[^\n?]{0,300}\??$"
)
"""Matches factual questions. First-person ones are excluded: they are more likely messages to classify."""


def looks_like_math(answer: str) -> bool:
    """A number, a formula or a short symbol, with at most a unit beside it."""
    words = re.findall(r"[^\W\d_]{3,}|\b[A-Z][A-Z\d]\b|[^\W\d_\x00-\u03ff]+", re.sub(r"\\[a-zA-Z]+", " ", answer))
    if _DATE_OR_CODE.fullmatch(answer):
        return False
    if len(words) <= 2 and re.search(r"^[^\w\"]*\d|[=^]", answer):
        return True
    return bool(re.search(r"\\[a-zA-Z]", answer) or not (words or answer.lower() == "no"))


def is_json(answer: str) -> bool:
    """An object, or an array that is no interval or vector."""
    if not (answer[:1] in ("[", "{") and re.search(r"[\"']|^(\{\}|\[\])$", answer)):
        return False
    try:
        return isinstance(json_value(answer), dict | list)
    except ValueError:
        return False


def _are_labels(answers: Sequence[str]) -> bool:
    return 2 <= len(set(map(label_key, set(answers)))) <= min(MAX_LABELS, len(answers) / 2)


def is_numbering(answers: Sequence[str]) -> bool:
    """Whether the answers look like class indices: small integers that repeat and have no gaps."""
    keys = set(map(label_key, set(answers)))
    if not all(re.fullmatch(r"-1|\d{1,3}", key) for key in keys) or not _are_labels(answers):
        return False
    return len(keys) == 2 or max(map(int, keys)) - min(map(int, keys)) < len(keys)


def fitting_checker(answers: Sequence[str]) -> str:
    """The built-in checker that suits most of these gold answers."""
    if 2 * sum(map(is_json, answers)) > len(answers):
        return "json"
    letters = all(re.fullmatch("[A-Z]", answer) for answer in answers)
    if not letters and 2 * sum(map(looks_like_math, answers)) >= len(answers):
        return "math"
    return "choice" if _are_labels(answers) else "text"


def checker_for_questions(questions: Sequence[str]) -> str | None:
    """`math` or `text`, where the questions alone show it."""
    endings = [_NUMBER_WORD.sub("9", question[-2000:].strip()) for question in questions]

    def share(pattern: re.Pattern[str]) -> float:
        return sum(bool(pattern.search(ending)) for ending in endings) / len(endings)

    if (calculating := share(_CALCULATION)) >= 0.6:
        return "math"
    return "text" if calculating <= 0.25 and share(_ASKS_FOR_A_FACT) >= 0.8 else None


def check_golds(checker_name: str, verdicts: Sequence[tuple[str, str, bool]], strict: bool) -> None:
    """`verdicts` has a row's id, its gold, and whether that gold is right when it is given as the reply."""
    if not (missed := [f"id {name} ('{gold[:40]}')" for name, gold, right in verdicts if not right]):
        return
    found = (
        f"Under checker={checker_name}, {len(missed)} of {len(verdicts)} answers that were tried are not right "
        f"when given as the reply: {some(missed, 3)}."
    )
    if strict and 2 * len(missed) > len(verdicts):
        raise UserError(f"{found} Correct them, or choose another checker.")
    log.warning(f"{found} Correct them{'' if strict else ', or the checker, or its `template`'}.")


def warn_unless_math(answers: Sequence[str]) -> None:
    if (fitting := fitting_checker(answers)) != "math":
        example = next((answer for answer in answers if not looks_like_math(answer)), answers[0])
        log.warning(
            f"Most answers do not look like math ('{example[:40]}'), but the checker is math, which asks for a "
            f"\\boxed{{}} result. For these answers, use --set checker={fitting}."
        )


def settle_labels(labels: Sequence[str], answers: Sequence[str], training: bool) -> list[str]:
    """The labels of `checker=choice`: those already set, or else the distinct answers."""
    distinct = {label_key(answer): answer for answer in reversed(answers)}
    if labels:
        if strange := sorted(distinct[key] for key in distinct.keys() - set(map(label_key, labels))):
            found = f"Some answers are not among the labels, so no reply can match them: {some(strange)}."
            if training:
                raise UserError(f"{found} Add them to the setting labels, or take all with --set labels=[].")
            log.warning(found)
        return list(labels)
    if not 2 <= len(distinct) <= MAX_LABELS:
        raise UserError(
            f"checker=choice needs from 2 to {MAX_LABELS} labels, and the rows give {len(distinct):,}. "
            "List them with --set labels=[a,b], give each row options, or use checker=text."
        )
    found_labels = sorted(distinct.values(), key=label_key)
    log.info(f"checker=choice: the prompt lists the {len(distinct)} distinct answers ({some(found_labels)}).")
    return found_labels
