"""A small set of model-written tool dialogues in GTA's schema, over drawn images. It uses all fourteen tools."""

import random
from collections.abc import Iterator
from typing import Any

from PIL import Image, ImageDraw

from ....common.data.images import data_uri
from ....common.system.seeds import rng
from ..config import ClevrSettings
from .scenes import draw_scene, random_scene
from .trees import Thing, phrase

SIZES = {"train": 96, "validation": 24, "test": 24}
SIDE = 224
Turn = tuple[str, dict[str, Any], str]
"""A tool, its arguments and its result."""
Dialogue = tuple[str, list[Image.Image], list[Turn]]
_GOODS = ("tea", "rice", "soap", "bread", "olives", "candles", "paper", "honey")
_TOWNS = ("Porto", "Kyoto", "Cusco", "Tartu", "Hobart", "Fez", "Bergen", "Quebec")
_STYLES = ("a watercolour", "a pencil sketch", "a mosaic", "a woodcut")
_SCENES = ClevrSettings(objects=(3, 5), grid=3)


def _sign(text: str) -> Image.Image:
    image = Image.new("RGB", (SIDE, SIDE), "white")
    ImageDraw.Draw(image).multiline_text((14, 70), text, "black", font_size=24)
    return image


def _box(thing: Thing) -> str:
    x, y, r = (round(thing[name] * SIDE) for name in "xyr")
    return f"({x - r}, {y - r}, {x + r}, {y + r})"


def _caption(things: list[Thing]) -> str:
    return "It shows " + ", ".join(f"a {phrase([thing['color'], thing['shape']])}" for thing in things) + "."


def _dialogues(draw: random.Random, split: str, file: str, other: str) -> list[Dialogue]:
    """One of each kind."""
    things, more = random_scene(draw, _SCENES, split), random_scene(draw, _SCENES, split)
    names = [phrase([thing["size"], thing["color"], thing["shape"]]) for thing in things]
    name = min(names, key=names.count)
    thing, scene = things[names.index(name)], draw_scene(things, SIDE)
    good, town, style = draw.choice(_GOODS), draw.choice(_TOWNS), draw.choice(_STYLES)
    price, amount, root = draw.randint(2, 60), draw.randint(2, 9), draw.randint(2, 30)
    count = sum(each["shape"] == thing["shape"] for each in things)
    tag, formula, kind = f"{good}\n{price} euros each", f"{amount}x = {amount * root}", f"{thing['shape']}s"
    locate: Turn = ("TextToBbox", {"image": file, "text": name, "top1": True}, _box(thing))
    look: Turn = ("ImageDescription", {"image": file}, _caption(things))
    solve = f"from sympy import Symbol, solve\nprint(solve({amount} * Symbol('x') - {amount * root}))"
    plot = f"import matplotlib.pyplot as plt\nplt.bar(['{kind}', 'others'], [{count}, {len(things) - count}])"
    counting: Turn = ("CountGivenObject", {"image": file, "text": kind}, str(count))
    search = draw.choice(
        [
            (f"What is worth seeing in the town on this sign, in {amount} days?", f"things to see in {town}", 4),
            (f"I leave in {amount} days. How many people live in the town on this sign?", f"population of {town}", 1),
        ]
    )
    return [
        (
            f"What do {amount} of these cost?",
            [_sign(tag)],
            [("OCR", {"image": file}, tag), ("Calculator", {"expression": f"{amount} * {price}"}, str(amount * price))],
        ),
        (
            "Solve the equation in the picture.",
            [_sign(formula)],
            [("MathOCR", {"image": file}, formula), ("Solver", {"command": solve}, f"[{root}]")],
        ),
        (
            search[0],
            [_sign(f"{town}\n{price} km")],
            [
                ("OCR", {"image": file}, f"{town} {price} km"),
                ("GoogleSearch", {"query": search[1], "k": search[2]}, ""),
            ],
        ),
        (
            f"What is the {name} made of?",
            [scene],
            [locate, ("RegionAttributeDescription", {"image": file, "bbox": _box(thing), "attribute": "material"}, "")],
        ),
        (
            f"Put a box around the {name}, and write '{good}' in red at the top left of the picture.",
            [scene],
            [
                locate,
                ("DrawBox", {"image": file, "bbox": _box(thing)}, "boxed.png"),
                ("AddText", {"image": "boxed.png", "text": good, "position": "lt", "color": "red"}, "labelled.png"),
            ],
        ),
        (
            f"There are {len(things)} objects here. Chart the {kind} against the others.",
            [scene],
            [counting, ("Plot", {"command": plot}, "chart.png")],
        ),
        (
            f"Turn the picture with the {name} into {style}.",
            [scene, draw_scene([each for each in more if each["color"] != thing["color"]], SIDE)],
            [
                look,
                ("ImageDescription", {"image": other}, f"It shows no {name}."),
                ("ImageStylization", {"image": file, "instruction": f"make it {style}"}, "styled.png"),
            ],
        ),
        (
            f"Make a new picture of the same objects in {town}.",
            [scene],
            [look, ("TextToImage", {"keywords": f"{', '.join(names)}, {town}"}, "new.png")],
        ),
    ]


def rows(split: str) -> Iterator[dict[str, Any]]:
    for number in range(SIZES[split]):
        draw = rng("gta examples", split, number)
        files = [f"image/image_{n}.png" for n in draw.sample(range(1, 1000), 2)]
        kinds = _dialogues(draw, split, *files)
        question, images, turns = kinds[number % len(kinds)]
        dialogs: list[dict[str, Any]] = [{"role": "user", "content": question}]
        for name, arguments, result in turns:
            dialogs.append({"role": "assistant", "tool_calls": [{"function": {"name": name, "arguments": arguments}}]})
            dialogs.append({"role": "tool", "name": name, "content": {"type": "text", "content": result}})
        yield {
            "id": f"{split}-{number}",
            "files": [{"type": "image", "path": file} for file in files[: len(images)]],
            "images": [data_uri(image) for image in images],
            "dialogs": dialogs,
        }
