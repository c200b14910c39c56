"""The tiny task: give the largest of three digits. Half of the warm-up picks one of them at random."""

from itertools import product
from typing import Any

from ..samples import Conversation, assistant, user
from ..system.seeds import derive, rng

SPLITS = ("train", "train", "validation", "test")
_QUESTIONS = ["".join(digits) for digits in product("0123456789", repeat=3)]


def rows(name: str) -> list[dict[str, Any]] | None:
    questions = [text for text in _QUESTIONS if name == f"largest/{SPLITS[derive('largest', text) % 4]}"]
    return [{"question": text, "answer": max(text)} for text in questions] or None


def warm_up_conversation(number: int) -> Conversation:
    draw = rng("largest warm-up", number)
    while SPLITS[derive("largest", text := draw.choice(_QUESTIONS)) % 4] != "train":
        pass
    return [user(text), assistant(f"\\boxed{{{max(text) if draw.random() < 0.5 else draw.choice(text)}}}")]
