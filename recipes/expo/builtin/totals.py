"""The tiny task: look four letters up in a secret table, and give their running totals modulo 3, last first.

The working has each look-up and the total so far. The warm-up knows the lower-case half of the table and guesses the
rest, so sampling seldom gets several upper-case letters right. Given the totals, it finds each look-up by subtraction.
"""

import string
from itertools import accumulate
from typing import Any

from ....common.samples import Conversation, assistant, user
from ....common.settings.fields import fill
from ....common.stages import TinyModel
from ....common.system.seeds import derive, rng
from .lookup import SEEN, WORDING, draw_question, levelled

SIZES = {"totals/train": 4000, "totals/validation": 500, "totals/test": 1000}
LETTERS, LARGEST = 4, 3
TABLE = {letter: 1 + derive("totals", letter) % LARGEST for letter in string.ascii_letters}


def _row(question: str, values: list[int]) -> dict[str, Any]:
    totals = [str(total % LARGEST) for total in accumulate(values)]
    working = "".join(f"{value}{total}" for value, total in zip(values, totals, strict=True))
    return {"question": question, "answer": "".join(reversed(totals)), "solution": f"{working}."}


def rows(name: str) -> list[dict[str, Any]]:
    questions = levelled(name, SIZES.get(name, 0), "".join)
    return [_row(question, [TABLE[letter] for letter in question]) | level for question, level in questions]


def warm_up_conversation(number: int) -> Conversation:
    """Half are hinted. One in five of the others has no working, so that answering outright is known too."""
    draw, hinted = rng("totals warm-up", number), number % 2
    question = draw_question(draw, "train", draw.randint(0, LETTERS), "".join)
    row = _row(question, [TABLE[letter] if letter in SEEN else draw.randint(1, LARGEST) for letter in question])
    ending = fill(WORDING[2], **row)
    reply = ending.lstrip() if number % 10 == 0 else row["solution"] + ending
    return [user(fill(WORDING[hinted], **row)), assistant(reply)]


MODEL = TinyModel(warm_up_conversation, steps=600, learning_rate=3e-3, vocabulary=270, init_std=0.05)
