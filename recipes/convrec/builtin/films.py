"""The demo's data: 48 well-known films and requests for them. Keywords, requests and picks are model-written."""

from itertools import product
from typing import Any

from ....common.system.seeds import rng
from ..catalog import Entry
from ..items import Item, named

CATALOG = "builtin:films"
TITLES = "builtin:films/titles"
SPLITS = {
    "films/train": slice(400),
    "films/validation": slice(400, 500),
    "films/test": slice(500, 600),
    "films/long-test": slice(500, 720),
}
_SHELVES = {
    ("a scary horror movie", "something creepy and frightening", "a horror film for Halloween"): (
        "The Shining (1980); Get Out (2017); Scream (1996); Psycho (1960); The Ring (2002); Carrie (1976)"
    ),
    ("a funny comedy", "something silly to laugh at", "a comedy full of jokes"): (
        "Airplane! (1980); Superbad (2007); Hot Fuzz (2007); Clueless (1995); Elf (2003); Tootsie (1982)"
    ),
    ("science fiction in space", "something with robots or aliens", "a science fiction story of the future"): (
        "Alien (1979); Arrival (2016); The Matrix (1999); Moon (2009); Blade Runner (1982); Gravity (2013)"
    ),
    ("a romantic love story", "a romance for date night", "something about falling in love"): (
        "Titanic (1997); Notting Hill (1999); Casablanca (1942); Before Sunrise (1995); Ghost (1990); Once (2007)"
    ),
    ("a cartoon for the kids", "an animated family film", "something animated for children"): (
        "Toy Story (1995); Up (2009); Shrek (2001); Coco (2017); Frozen (2013); Cars (2006)"
    ),
    ("a crime drama with gangsters", "something about the mob or a heist", "a tense crime thriller"): (
        "Goodfellas (1990); Heat (1995); The Godfather (1972); Fargo (1996); Casino (1995); Scarface (1983)"
    ),
    ("a war film about soldiers", "something set in a war", "a story of soldiers in battle"): (
        "Dunkirk (2017); Platoon (1986); Apocalypse Now (1979); Fury (2014); Glory (1989); Patton (1970)"
    ),
    ("a western with cowboys", "something with gunslingers and outlaws", "a western on the frontier"): (
        "Unforgiven (1992); True Grit (2010); Tombstone (1993); High Noon (1952); Shane (1953); Rio Bravo (1959)"
    ),
}
_REQUESTS = (
    "I want {wish}. I liked {film}.",
    "I just saw {film}. Now I'd like {wish}.",
    "Looking for {wish}, but not {film}.",
    "We loved {film} and need {wish}.",
    "Can you suggest {wish}? I know {film}.",
)


def entries() -> list[Entry]:
    return [
        Entry(named(film), description=", ".join(wishes))
        for wishes, films in _SHELVES.items()
        for film in films.split("; ")
    ]


def titles() -> list[Entry]:
    """The catalog without years, which are more than half of a list's tokens."""
    return [entry._replace(item=Item(entry.item.title)) for entry in entries()]


def rows(name: str) -> list[dict[str, Any]] | None:
    """Each request's picks are from the shelf that it asks for, earlier films more often."""
    if name not in SPLITS:
        return None
    draw, every = rng("films"), []
    for wishes, shelf in _SHELVES.items():
        for request, wish, seen in product(_REQUESTS, wishes, shelf.split("; ")):
            others = [film for film in shelf.split("; ") if film != seen]
            picks = dict.fromkeys(draw.choices(others, weights=(5, 4, 3, 2, 1), k=3))
            text = request.format(wish=wish, film=named(seen).title)
            every.append({"dialogue": text, "targets": list(picks), "seen": [seen]})
    draw.shuffle(every)
    return every[SPLITS[name]]
