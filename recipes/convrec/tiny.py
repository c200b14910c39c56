"""The tiny task: a shelf of 120 made-up titles in six genres, and a teacher that knows only part of it.

A dialogue names a genre, who is watching, and a title already seen. What people then pick depends on the genre
and on who is watching. The teacher knows genres but not audiences, and invents titles. Adjust adds one bias
per item, which cannot depend on the audience either. Only RL can learn that part.
"""

import random
import re
from collections.abc import Sequence
from typing import Any

from ...common.samples import Conversation, assistant
from ...common.seeds import derive, rng
from .catalog import Entry
from .config import ConvRecSettings
from .data import Dialogue, recommending
from .items import Item

SHELF = "builtin:shelf"
"""Names both the catalog and the teacher."""
SIZES = {"shelf/train": 3000, "shelf/validation": 1000, "shelf/test": 1000}
GENRES = ("comedy", "horror", "western", "mystery", "romance", "musical")
AUDIENCES = ("kids", "friends", "parents")
OPENINGS = ("any", "some", "need", "want")

_WORDS = rng("shelf").sample([a + b + c for a in "BDKLMTVZ" for b in "aeiou" for c in "bgkvxz"], 150)
GENRE_OF = {word: GENRES[i % len(GENRES)] for i, word in enumerate(_WORDS)}
TITLES, INVENTED = _WORDS[:120], _WORDS[120:]
_DIALOGUES = rng("shelf dialogues").sample(
    [(o, g, a, title) for o in OPENINGS for g in GENRES for a in AUDIENCES for title in TITLES], sum(SIZES.values())
)


def entries() -> list[Entry]:
    return [Entry(Item(title), description=GENRE_OF[title]) for title in TITLES]


def _picks(draw: random.Random, genre: str, audience: str, seen: str) -> list[str]:
    """Each audience has five favourites in each genre. Three titles are liked by all, whatever they asked for."""
    own = [title for title in TITLES if GENRE_OF[title] == genre]
    favourites = rng("favourites", genre).sample(own, len(own))[5 * AUDIENCES.index(audience) :][:5]
    pool = [title for title in favourites * 12 + own + TITLES[:3] * 3 if title != seen]
    return list(dict.fromkeys(draw.choices(pool, k=4)))


def _text(opening: str, genre: str, audience: str, seen: str) -> str:
    return f"{opening} {genre} for {audience} not\n{seen}"


def rows(name: str) -> list[dict[str, Any]] | None:
    if name not in SIZES:
        return None
    start, draw = sum(SIZES[other] for other in list(SIZES)[: list(SIZES).index(name)]), rng(name)
    return [
        {"dialogue": _text(*parts), "targets": _picks(draw, *parts[1:]), "seen": [parts[3]]}
        for parts in _DIALOGUES[start : start + SIZES[name]]
    ]


def _reply(question: str) -> str:
    draw, genre = rng("teacher", question), next((genre for genre in GENRES if genre in question), None)
    if genre is None:  # Asked to describe a title.
        return next((GENRE_OF[word] for word in re.findall(r"\w+", question) if word in GENRE_OF), "")
    if candidates := re.findall(r"^(\d+)\. (\w+)$", question, re.MULTILINE):
        return "\n".join(
            f"{k}: {draw.randint(-2, 2) if draw.random() < 0.2 else 2 if GENRE_OF.get(title) == genre else -2}"
            for k, title in candidates
        )

    def appeal(word: str) -> float:
        return 1.5 * (GENRE_OF[word] == genre) + derive("fame", word) % 100 / 100 + draw.gauss(0, 0.7)

    return "\n".join(f"{k}. {word}" for k, word in enumerate(sorted(_WORDS, key=appeal, reverse=True)[:20], 1))


def teacher(conversations: Sequence[Conversation]) -> list[str]:
    """Answers the same prompts as a real teacher, in text. One rating in five is random."""
    return [_reply(conversation[-1].text) for conversation in conversations]


def warm_up_conversation(number: int, settings: ConvRecSettings) -> Conversation:
    """Titles of the right genre in random order, invented ones among them: the format, and no taste."""
    draw = rng("shelf warm-up", number)
    parts = draw.choice(_DIALOGUES[: SIZES["shelf/train"]])
    lines = draw.sample([word for word in _WORDS if GENRE_OF[word] == parts[1]], min(25, settings.list_length))
    return [*recommending(Dialogue(id="", dialogue=_text(*parts)), settings), assistant("\n".join(lines))]
