"""The tiny task, on the shelf: a dialogue asks for a genre, and names four liked titles of other genres.

Who is watching must be inferred from those titles. No set of them is asked with one genre twice, in any split.
"""

import random
from functools import cache
from typing import Any

from ....common.samples import Conversation
from ....common.system.seeds import rng
from ..config import ConvRecSettings
from . import tiny
from .tiny import AUDIENCES, GENRE_OF, GENRES, TITLES

PREFIX = "shelf/tastes/"
SPLITS = {f"{PREFIX}test": slice(1000), f"{PREFIX}validation": slice(1000, 1500), f"{PREFIX}train": slice(1500, 6000)}
LIKED = 4


def _liked(draw: random.Random, genre: str, audience: str) -> frozenset[str]:
    others = [title for title in TITLES if GENRE_OF[title] != genre]
    weights = [12 if title in tiny.favourites(GENRE_OF[title], audience) else 1 for title in others]
    return frozenset(draw.choices(others, weights, k=LIKED))


@cache
def _dialogues() -> list[tuple[str, str, list[str]]]:
    """Genre, audience and liked titles."""
    draw, found = rng("tastes"), dict[tuple[str, frozenset[str]], str]()
    while len(found) < max(split.stop for split in SPLITS.values()):
        genre, audience = draw.choice(GENRES), draw.choice(AUDIENCES)
        if len(liked := _liked(draw, genre, audience)) == LIKED:
            found.setdefault((genre, liked), audience)
    every = [(genre, audience, draw.sample(sorted(liked), LIKED)) for (genre, liked), audience in found.items()]
    return draw.sample(every, len(every))


def _text(genre: str, liked: list[str]) -> str:
    return "\n".join([f"{genre} like", *liked])


def rows(name: str) -> list[dict[str, Any]] | None:
    if name not in SPLITS:
        return None
    draw = rng(name)
    return [
        {"dialogue": _text(genre, liked), "targets": tiny.picks(draw, genre, audience), "seen": liked}
        for genre, audience, liked in _dialogues()[SPLITS[name]]
    ]


def warm_up_conversation(number: int, settings: ConvRecSettings) -> Conversation:
    draw = rng("tastes warm-up", number)
    genre, audience, liked = draw.choice(_dialogues()[SPLITS[f"{PREFIX}train"]])
    return tiny.listing(_text(genre, liked), genre, audience, "", draw, number, settings)
