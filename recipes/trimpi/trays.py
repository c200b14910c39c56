"""The demo: a rulebook gives each colour a tray, and a drawn object must be sorted without it."""

import base64
import io
from collections.abc import Iterator
from typing import Any

from ...common.system.seeds import rng
from . import scenes
from .config import ClevrSettings

POLICY = "builtin:trays"
TRAYS = dict(zip(scenes.COLORS, rng("trays").sample("12345678", 8), strict=True))
RULEBOOK = "\n".join(f"{color} {tray}" for color, tray in TRAYS.items())
_SCENES = ClevrSettings(objects=(1, 1), grid=2, side=128, drawn_train=600)


def rows(split: str) -> Iterator[dict[str, Any]]:
    for row in scenes.drawn_rows(split, _SCENES):
        color, file = row["objects"][0]["color"], io.BytesIO()
        scenes.draw_scene(row["objects"], _SCENES.side).save(file, "PNG")
        image, tray = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}", TRAYS[color]
        yield {"id": row["id"], "query": "Tray?", "images": [image], "trace": f"{color} {tray}", "answer": tray}
