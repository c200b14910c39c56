"""SPINE's built-in data and tiny models."""

from typing import Any

from ....common.stages import TinyModel
from ....data import things, word_problems
from . import running_sum, spellings, sums

KINDS = {"kinds/validation": slice(10), "kinds/test": slice(10, 30)}
"""The demo's questions: which category is a thing in?"""
DEMO_QUESTIONS = 32


def builtin_rows(name: str) -> list[dict[str, Any]] | None:
    if name in KINDS:
        return [{"question": thing, "answer": kind} for thing, kind in things.things(KINDS[name])]
    if name == "word-problems/demo":
        return (word_problems.rows("word-problems/test") or [])[:DEMO_QUESTIONS]
    toy_task = next((task for task in (sums, spellings, running_sum) if name in task.SPLITS), None)
    return (toy_task or word_problems).rows(name)


def tiny_model_for(sources: list[str]) -> TinyModel:
    if any(source.startswith("builtin:spellings/") for source in sources):
        return spellings.MODEL
    return TinyModel(running_sum.warm_up_conversation, steps=700, vocabulary=300)
