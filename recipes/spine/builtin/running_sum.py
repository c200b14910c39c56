"""A tiny task: the last digit of the sum of five digits.

A reply opens with a fork. It adds from the left or from the right, writing each running total, or it guesses.
On half of the questions the warm-up makes guessing the likeliest single opening, so greedy decoding fails
there. The two ways of adding agree with each other while guesses scatter, so the vote is usually right.
"""

from functools import cache
from itertools import accumulate, product
from typing import Any

from ....common.samples import Conversation, assistant, user
from ....common.system.seeds import rng

SPLITS = {
    "running-sum/test": slice(1000),
    "running-sum/validation": slice(1000, 2000),
    "running-sum/train": slice(2000, None),
}


@cache
def _questions(split: str) -> list[str]:
    every = ["".join(digits) for digits in product("123456", repeat=5)]
    return rng("running-sum").sample(every, len(every))[SPLITS[split]]


def _totals(digits: str) -> str:
    return "".join(str(total % 10) for total in accumulate(map(int, digits)))


def rows(name: str) -> list[dict[str, Any]]:
    return [{"question": digits, "answer": _totals(digits)[-1]} for digits in _questions(name)]


def warm_up_conversation(number: int) -> Conversation:
    draw = rng("running-sum warm-up", number)
    digits = draw.choice(_questions("running-sum/train"))
    if draw.random() < (0.5 if digits[-1] in "135" else 0.1):
        reply = f"guess \\boxed{{{draw.randrange(10)}}}"
    else:
        side, totals = draw.choice([("left", _totals(digits)), ("right", _totals(digits[::-1]))])
        reply = f"{side} {totals} \\boxed{{{totals[-1]}}}"
    return [user(digits), assistant(reply)]
