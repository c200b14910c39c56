"""The demo: a rulebook gives each colour a tray, and a drawn object must be sorted without it."""

import base64
import io
import random
from collections.abc import Iterator, Sequence
from typing import Any

from PIL import Image

from ...common.system.seeds import rng
from . import scenes
from .config import ClevrSettings
from .reward import reply

POLICY, QUERY = "builtin:trays", "Tray?"
TRAYS = dict(zip(scenes.COLORS, rng("trays").sample("12345678", 8), strict=True))
_SCENES = ClevrSettings(objects=(1, 1), grid=2, side=128, drawn_train=600, drawn_test=100)


def rulebook(trays: dict[str, str]) -> str:
    return "\n".join(f"{kind} {tray}" for kind, tray in trays.items())


def row(name: str, image: Image.Image, kind: str, tray: str) -> dict[str, Any]:
    image.save(file := io.BytesIO(), "PNG")
    images = [f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"]
    return {"id": name, "query": QUERY, "images": images, "trace": f"{kind} {tray}", "answer": tray}


def shown(
    sorted_rows: Sequence[dict[str, Any]], kinds: Sequence[str], trays: Sequence[str]
) -> Iterator[dict[str, Any]]:
    """Teaches a model to name what it sees and look it up. Each rulebook is random, and half are not shown."""
    draw = random.Random(1)
    for number, own in enumerate(sorted_rows):
        rules, kind = dict(zip(kinds, draw.sample(trays, len(trays)), strict=True)), own["trace"].split()[0]
        asked = [{"type": "text", "text": f"{rulebook(rules)}\n\n"}] * (number % 2)
        asked += [{"type": "image", "image": own["images"][0]}, {"type": "text", "text": QUERY}]
        answer = reply(rules[kind], f"{kind} {rules[kind]}")
        yield {"messages": [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]}


def rows(split: str) -> Iterator[dict[str, Any]]:
    if split == "shown":
        yield from shown(list(rows("train")), list(TRAYS), list(TRAYS.values()))
        return
    for scene in scenes.drawn_rows(split, _SCENES):
        color = scene["objects"][0]["color"]
        yield row(scene["id"], scenes.draw_scene(scene["objects"], _SCENES.side), color, TRAYS[color])
