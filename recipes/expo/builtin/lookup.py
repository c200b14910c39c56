"""A tiny task: look up four letters in a secret table and write their four digits.

The warm-up shows only the lower-case half of the table. A question's level is one more than its number of unseen
letters, so sampling almost never solves a high level, while the answer, once shown, gives every look-up away.
"""

import random
import string
from collections.abc import Callable
from typing import Any, TypeVar

from ....common.samples import Conversation, assistant, user
from ....common.settings.fields import fill
from ....common.system.seeds import derive, rng

T = TypeVar("T")
SIZES = {"lookup/train": 4000, "lookup/validation": 1000, "lookup/test": 1000}
WORDING = ("{question}", "{question}={answer}", "\n\\boxed{{answer}}")
"""The prompt, the hinted prompt and the answer's template."""
SEEN, UNSEEN = string.ascii_lowercase, string.ascii_uppercase
TABLE = {letter: str(1 + derive("lookup", letter) % 9) for letter in SEEN + UNSEEN}


def draw_question(draw: random.Random, split: str, unseen: int, form: Callable[[list[str]], T]) -> T:
    """Four letters, as `form` writes them. A hash of that decides their split, so that splits share no question."""
    while True:
        question = form(draw.sample(draw.sample(UNSEEN, unseen) + draw.sample(SEEN, 4 - unseen), 4))
        if ("train", "train", "validation", "test")[derive(question) % 4] == split:
            return question


def _row(letters: list[str], results: list[str]) -> dict[str, Any]:
    return {"question": "".join(letters), "answer": "".join(results), "solution": f"{''.join(results)}."}


def levelled(name: str, count: int, form: Callable[[list[str]], T]) -> list[tuple[T, dict[str, int]]]:
    """A split's questions, each with its `level` column."""
    draw = rng(name)
    return [(draw_question(draw, name.partition("/")[2], i % 5, form), {"level": 1 + i % 5}) for i in range(count)]


def rows(name: str) -> list[dict[str, Any]]:
    return [_row(q, [TABLE[letter] for letter in q]) | level for q, level in levelled(name, SIZES.get(name, 0), list)]


def warm_up_conversation(number: int) -> Conversation:
    """Half are hinted, and half of those carry random results, or the model would learn to ignore the hint."""
    draw = rng("lookup warm-up", number)
    invented = number % 4 == 3
    letters = draw_question(draw, "train", draw.randint(0, 4) if invented else 0, list)
    row = _row(letters, [str(draw.randint(1, 9)) if invented else TABLE[letter] for letter in letters])
    return [user(fill(WORDING[number % 2], **row)), assistant(row["solution"] + fill(WORDING[2], **row))]
