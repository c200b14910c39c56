"""The demo: a rulebook gives each colour a tray, and a drawn object must be sorted without it."""

import random
from collections.abc import Iterator, Sequence
from typing import Any

from PIL import Image

from ....common.data.images import data_uri
from ....common.system.seeds import rng
from ..config import ATTRIBUTES, ClevrSettings
from ..reward import reply
from . import scenes

POLICY, QUERY = "builtin:trays", "Tray?"
NUMBERS = "12345678"
TRAYS = dict(zip(("red", "green", "blue", "yellow"), rng("trays").sample(NUMBERS, 4), strict=True))
_VALUES = [*TRAYS, *ATTRIBUTES["shape"], *ATTRIBUTES["material"]]
_SCENES = ClevrSettings(values=_VALUES, objects=(1, 1), grid=2, side=128, drawn_train=600, drawn_test=100)


def rulebook(trays: dict[str, str]) -> str:
    return "\n".join(f"{kind} {tray}" for kind, tray in trays.items())


def row(name: str, image: Image.Image, kind: str, tray: str) -> dict[str, Any]:
    return {"id": name, "query": QUERY, "images": [data_uri(image)], "trace": f"{kind} {tray}", "answer": tray}


def shown(
    sorted_rows: Sequence[dict[str, Any]], kinds: Sequence[str], trays: Sequence[str]
) -> Iterator[dict[str, Any]]:
    """Demonstrations of naming an object and looking it up. Each has a random rulebook, and half hide theirs."""
    draw = random.Random(1)
    for number, example in enumerate(sorted_rows):
        rules, kind = dict(zip(kinds, draw.sample(trays, len(kinds)), strict=True)), example["trace"].split()[0]
        asked = [{"type": "text", "text": f"{rulebook(rules)}\n\n"}] * (number % 2)
        asked += [{"type": "image", "image": example["images"][0]}, {"type": "text", "text": QUERY}]
        answer = reply(rules[kind], f"{kind} {rules[kind]}")
        yield {"messages": [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]}


def rows(split: str) -> Iterator[dict[str, Any]]:
    if split == "shown":
        yield from shown(list(rows("train")), list(TRAYS), NUMBERS)
        return
    for scene in scenes.drawn_rows(split, _SCENES):
        (thing,) = scene["objects"]  # Drawn close up: from nine image tokens, a small one's colour is hard to learn.
        close = thing | {"x": 0.3 + 0.4 * thing["x"], "y": 0.3 + 0.4 * thing["y"], "r": 2 * thing["r"]}
        yield row(scene["id"], scenes.draw_scene([close], _SCENES.side), thing["color"], TRAYS[thing["color"]])
