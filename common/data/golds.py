"""A question's right answers, as each checker needs them."""

import re
from typing import Any

from ..grading.answers import set_apart, tagged
from ..grading.fitting import looks_like_math
from ..grading.grader import math_grader
from ..grading.objects import json_in, json_value
from ..rows.cells import Named, is_blank, json_text, with_names
from ..rows.messages import is_chat
from ..rows.row import Row
from .choices import PLURAL, gold_letter
from .math import answer_and_solution, gold_answer
from .ratings import refuse_ratings
from .turns import reply_of

_PHRASE = re.compile(r"[^\W\d_][\w ,'-]*")
_LISTS = ("text", "target", "aliases")
"""Where SQuAD, verl and TriviaQA keep a question's answers inside an object."""


def _as_written(row: Row, name: str) -> str | None:
    value = row.get(name)
    if name == "reply" and is_chat(row.nested(name)):
        return None
    return json_text(with_names(value)) if isinstance(value, dict | list) else row.text(name, "") or None


def written_gold(row: Row) -> str | None:
    solution = _as_written(row, "solution")
    return _as_written(row, "answer") or _as_written(row, "reply") or reply_of(row) or (solution and tagged(solution))


def listed(row: Row, name: str = "answer") -> list[str] | None:
    """The answers in a cell that lists some. None for any other cell."""
    value: Any = with_names(row.nested(name))
    if isinstance(raw := row.get(name), str) and not re.search("[\"']", raw):  # `[0, 1]` is an interval.
        return None
    if isinstance(value, dict):
        key = next((key for key in _LISTS if isinstance(value.get(key), list)), "")
        known = all(name == key or re.match("answer_|(normalized|matched)_|value$|type$", name) for name in value)
        value = [value.get("value"), *value[key]] if key and known else None
    if not isinstance(value, list):
        return None
    items = [item.get("text") if isinstance(item, dict) and "answer_start" in item else item for item in value]
    if any(isinstance(item, dict | list) for item in items):
        return None
    return list(dict.fromkeys(row.as_text(item, name) for item in items if not is_blank(item)))


def _as_json(row: Row, gold: str) -> str:
    try:
        json_value(gold)
    except ValueError:
        if (found := json_in(gold)) is None:
            raise row.error(f"the answer '{gold[:60]}' is not JSON. Correct it.") from None
        return found
    return gold


def _are_alternatives(row: Row, answers: list[str]) -> bool:
    """Whether a list holds alternative answers, rather than the parts of one, such as an equation's roots."""
    if isinstance(row.nested("answer"), dict) or row.column("answer") in PLURAL:
        return True
    first, *others = answers
    return bool(others) and (
        not all(map(looks_like_math, answers)) or all(math_grader().equal(first, other) for other in others)
    )


def golds_of(row: Row, choices: list[str], checker: str) -> tuple[list[str], str | None]:
    """Each right answer, and the worked solution.

    For a built-in checker, a gold that is a whole reply is cut down to its answer. For any other it stays as written.
    """
    if choices:
        letter = gold_letter(row, choices)
        return [letter] if letter else [], _as_written(row, "solution")
    if checker:
        refuse_ratings(row, reply_of)
    if isinstance(label := row.get("answer"), Named):
        return [label.name], _as_written(row, "solution")
    takes_several = checker in ("math", "text", "choice")
    several = listed(row) if takes_several else None
    if checker == "math" and not (several and _are_alternatives(row, several)):
        answer, solution = answer_and_solution(row)
        if answer is not None and not _PHRASE.fullmatch(answer):  # A phrase such as `X-Ray` is compared as text.
            answer, solution = gold_answer(row, (answer, solution))
        golds = [] if answer is None else [answer]
    else:
        gold, solution = written_gold(row), _as_written(row, "solution")
        golds = several if several is not None else [gold] if gold else []
    if checker == "json":
        golds = [_as_json(row, gold) for gold in golds]
    elif checker in ("text", "choice"):
        golds = [set_apart(gold) or gold for gold in golds]
    others = listed(row, "other_answers") if golds and takes_several else None
    return list(dict.fromkeys([*golds, *(others or ())])), solution
