"""A shelf of 48 made-up titles in four genres, and a teacher that knows only part of it.

A dialogue names a genre, who is watching, and a title already seen. What people then pick depends on the genre
and on who is watching. The teacher knows genres, but invents titles, and its idea of each audience is unrelated
to what that audience picks. Adjust fits items, not audiences, so only RL can learn that part.
"""

import random
import re
from collections.abc import Sequence
from functools import cache
from typing import Any

from ....common.samples import Conversation, assistant
from ....common.system.seeds import derive, rng
from ..catalog import Entry
from ..config import ConvRecSettings
from ..data import Dialogue, prompt_for
from ..items import Item

SHELF = "builtin:shelf"
"""Names both the catalog and the teacher."""
SIZES = {"shelf/train": 3000, "shelf/validation": 1000, "shelf/test": 1000}
GENRES = ("comedy", "horror", "western", "mystery")
AUDIENCES = ("kids", "friends", "parents")
OPENINGS = ("any", "some", "need", "want", "find", "show", "pick", "good", "more")

_WORDS = rng("shelf").sample([a + b + c for a in "BDKLMTVZ" for b in "aeiou" for c in "bgkvxz"], 56)
GENRE_OF = {word: GENRES[i % len(GENRES)] for i, word in enumerate(_WORDS)}
TITLES = _WORDS[:48]
"""The other words are what the teacher invents."""
_DIALOGUES = rng("shelf dialogues").sample(
    [(o, g, a, title) for o in OPENINGS for g in GENRES for a in AUDIENCES for title in TITLES], sum(SIZES.values())
)


def entries() -> list[Entry]:
    return [Entry(Item(title), description=GENRE_OF[title]) for title in TITLES]


@cache
def _shuffled(genre: str) -> list[str]:
    in_genre = [title for title in TITLES if GENRE_OF[title] == genre]
    return rng("favourites", genre).sample(in_genre, len(in_genre))


def favourites(genre: str, audience: str) -> list[str]:
    return _shuffled(genre)[3 * AUDIENCES.index(audience) :][:3]


def picks(draw: random.Random, genre: str, audience: str, seen: str = "") -> list[str]:
    """Mostly the audience's favourites, and a classic that all audiences like."""
    in_genre = [title for title in TITLES if GENRE_OF[title] == genre]
    pool = [title for title in favourites(genre, audience) * 12 + in_genre + _shuffled(genre)[-1:] * 8 if title != seen]
    return list(dict.fromkeys(draw.choices(pool, k=4)))


def _text(opening: str, genre: str, audience: str, seen: str) -> str:
    return f"{opening} {genre} for {audience} not\n{seen}"


def rows(name: str) -> list[dict[str, Any]] | None:
    if name not in SIZES:
        return None
    start, draw = sum(SIZES[other] for other in list(SIZES)[: list(SIZES).index(name)]), rng(name)
    return [
        {"dialogue": _text(*parts), "targets": picks(draw, *parts[1:]), "seen": [parts[3]]}
        for parts in _DIALOGUES[start : start + SIZES[name]]
    ]


def _taste(word: str, audience: str, draw: random.Random, noise: float = 0.5) -> float:
    """The teacher's noisy idea of a title's place for an audience. Lower is better."""
    return derive("taste", word, audience) % 100 / 100 + draw.gauss(0, noise)


def _reply(question: str) -> str:
    draw, genre = rng("teacher", question), next((genre for genre in GENRES if genre in question), None)
    if genre is None:  # Asked to describe a title.
        return next((GENRE_OF[word] for word in re.findall(r"\w+", question) if word in GENRE_OF), "")
    if candidates := re.findall(r"^(\d+)\. (\w+)$", question, re.MULTILINE):
        return "\n".join(
            f"{k}: {draw.randint(-2, 2) if draw.random() < 0.2 else 2 if GENRE_OF.get(title) == genre else -2}"
            for k, title in candidates
        )

    liked = {who: sum(title in question for kind in GENRES for title in favourites(kind, who)) for who in AUDIENCES}
    audience = next((audience for audience in AUDIENCES if audience in question), max(liked, key=liked.__getitem__))
    ranked = sorted(_WORDS, key=lambda word: _taste(word, audience, draw) - 1.5 * (GENRE_OF[word] == genre))
    return "\n".join(f"{k}. {word}" for k, word in enumerate(ranked[:10], 1))


def teacher(conversations: Sequence[Conversation]) -> list[str]:
    """Answers the same prompts as a real teacher, in text. One rating in five is random."""
    return [_reply(conversation[-1].text) for conversation in conversations]


def listing(
    text: str, genre: str, audience: str, seen: str, draw: random.Random, number: int, settings: ConvRecSettings
) -> Conversation:
    """A warm-up conversation: titles of the right genre, each once, in the teacher's taste and with its invented ones.

    The order starts fixed and grows noisy. Shown noisy orders only, so small a model never learns not to repeat.
    """
    in_genre = [word for word in _WORDS if GENRE_OF[word] == genre and word != seen]
    noise = 0.5 * min(1, number / 16_000)
    lines = sorted(in_genre, key=lambda word: _taste(word, audience, draw, noise))[: settings.list_length]
    return [*prompt_for(Dialogue(id="", dialogue=text), settings), assistant("\n".join(lines))]


def warm_up_conversation(number: int, settings: ConvRecSettings) -> Conversation:
    draw = rng("shelf warm-up", number)
    opening, genre, audience, seen = draw.choice(_DIALOGUES[: SIZES["shelf/train"]])
    return listing(_text(opening, genre, audience, seen), genre, audience, seen, draw, number, settings)
