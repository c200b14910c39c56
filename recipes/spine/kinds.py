"""The demo's questions: of what kind is a thing?"""

from typing import Any

from ...data.things import things

SPLITS = {"kinds/validation": slice(10), "kinds/test": slice(10, 30)}


def rows(name: str) -> list[dict[str, Any]] | None:
    return [{"question": thing, "answer": kind} for thing, kind in things(SPLITS[name])] if name in SPLITS else None
