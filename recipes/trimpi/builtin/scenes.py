"""ClevrPolicy's scenes: drawn here, or read from CLEVR's scene files and images."""

import json
import math
import random
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from ....common.data.images import image_references, picture
from ....common.data.sources import read_rows
from ....common.rows.row import Row, RowError, Schema
from ....common.samples import Picture
from ....common.system.errors import UserError, log
from ....common.system.seeds import derive, rng
from ..config import ATTRIBUTE_OF, ATTRIBUTES, ClevrSettings
from . import trees
from .trees import Thing

SCENE_FIELDS = {"objects": (), "images": ("image", "image_filename", "image_path", "decoded_image"), "split": ()}
SPLITS = ("train", "validation", "test")
BACKGROUND = (120, 117, 110)
COLORS = {
    "gray": (175, 175, 175),
    "red": (200, 35, 35),
    "blue": (40, 70, 215),
    "green": (30, 140, 40),
    "brown": (125, 75, 25),
    "purple": (135, 40, 190),
    "cyan": (40, 205, 210),
    "yellow": (250, 230, 45),
}
CLEVR_WIDTH, CLEVR_HEIGHT, CLEVR_FOCAL_LENGTH = 480, 320, 525
CROP_SCENES = 200
"""Scenes with images that are searched for crops."""


def draw_scene(things: Sequence[Thing], side: int) -> Image.Image:
    """Cubes with a lit top, spheres with a shaded underside, and open cans. Metal has a white glint."""
    image = Image.new("RGB", (side, side), BACKGROUND)
    pen = ImageDraw.Draw(image)
    for thing in sorted(things, key=lambda thing: thing["y"]):
        x, y, r = (thing[name] * side for name in "xyr")
        color = COLORS[thing["color"]]
        lit, shaded = tuple(round(part * 0.3 + 178) for part in color), tuple(part // 3 for part in color)
        if thing["shape"] == "cube":
            pen.rectangle((x - r, y - r, x + r, y + r), color)
            pen.rectangle((x - r, y - r, x + r, y - r * 0.4), lit)
        elif thing["shape"] == "sphere":
            pen.ellipse((x - r, y - r, x + r, y + r), color)
            pen.chord((x - r, y - r, x + r, y + r), 15, 165, shaded)
        else:
            left, right = x - r * 0.6, x + r * 0.6
            pen.rectangle((left, y - r * 0.8, right, y + r * 0.8), color)
            pen.ellipse((left, y + r * 0.6, right, y + r), color)
            pen.ellipse((left, y - r, right, y - r * 0.6), shaded)
        if thing["material"] == "metal":
            pen.ellipse((x - r * 0.4, y - r * 0.25, x, y + r * 0.15), "white")
    return image


def scene_picture(things: Sequence[Thing], side: int) -> Picture:
    return Picture(f"scene-{derive(side, json.dumps(things, sort_keys=True))}", lambda: draw_scene(things, side))


def _radius(size: str, grid: int) -> float:
    return round((0.38 if size == "large" else 0.2) / grid, 4)


def random_scene(draw: random.Random, settings: ClevrSettings, split: str) -> list[Thing]:
    """An attribute with no listed value is held fixed."""
    fixed = {"shape": "cube", "size": "large", "material": "rubber", "color": "gray"}
    options = {a: [v for v in values if v in settings.values] or [fixed[a]] for a, values in ATTRIBUTES.items()}
    grid = settings.grid
    for _ in range(1000):
        cells = sorted(draw.sample(range(grid**2), draw.randint(*settings.objects)))
        kinds = [{attribute: draw.choice(values) for attribute, values in options.items()} for _ in cells]
        # Each arrangement belongs to one split, whatever its positions' jitter.
        if (*SPLITS, "train")[derive(cells, kinds) % 4] == split:
            return [
                kind
                | {
                    "x": round((cell % grid + draw.uniform(0.44, 0.56)) / grid, 4),
                    "y": round((cell // grid + draw.uniform(0.44, 0.56)) / grid, 4),
                    "r": _radius(kind["size"], grid),
                }
                for cell, kind in zip(cells, kinds, strict=True)
            ]
    raise UserError("Too few different scenes can be drawn to split them. Add to clevr.values or clevr.objects.")


def scene_for(draw: random.Random, tree: trees.Node, settings: ClevrSettings, split: str) -> list[Thing]:
    """A scene that leads to a random outcome of the tree, unless that outcome is too rare to be found."""
    wanted = f"Case {draw.choice(trees.outcomes(tree))}"
    for _ in range(100):
        things = random_scene(draw, settings, split)
        if trees.follow(tree, things)[1] == wanted:
            break
    return things


def drawn_rows(split: str, settings: ClevrSettings) -> Iterator[dict[str, Any]]:
    draw, names = rng("clevr scenes", settings.seed, split), trees.policy_names(settings)
    for number in range(settings.drawn_train if split == "train" else settings.drawn_test):
        row: dict[str, Any] = {"id": f"{split}-{number}"}
        if settings.balanced:
            name = names[number % len(names)]
            yield row | {"policy": name, "objects": scene_for(draw, trees.named_tree(name, settings), settings, split)}
        else:
            yield row | {"objects": random_scene(draw, settings, split)}


def things_of(row: Row) -> list[Thing]:
    things = []
    for number, item in enumerate(row.items("objects"), 1):
        fields = item if isinstance(item, dict) else {}
        thing: Thing = {attribute: str(fields.get(attribute)).strip().lower() for attribute in ATTRIBUTES}
        for attribute, values in ATTRIBUTES.items():
            if thing[attribute] not in values:
                raise row.error(f"object {number} needs a '{attribute}' out of {', '.join(values)}.")
        try:
            place = _place(fields, thing["size"])
        except (KeyError, TypeError, ValueError, ArithmeticError) as error:
            raise row.error(
                f"object {number} needs 'pixel_coords' as in CLEVR, or 'x', 'y' and 'r' between 0 and 1."
            ) from error
        things.append(thing | {name: round(value, 4) for name, value in zip("xyr", place, strict=True)})
    if not things:
        raise row.error("'objects' is empty. List the scene's objects.")
    return things


def _place(item: dict[str, Any], size: str) -> tuple[float, float, float]:
    """The object's x, y and radius as shares of the width, with CLEVR's image centred vertically in a square."""
    if "pixel_coords" in item:
        x, y, distance = map(float, item["pixel_coords"])
        radius = (0.7 if size == "large" else 0.35) * CLEVR_FOCAL_LENGTH / distance
        x, y, r = (value / CLEVR_WIDTH for value in (x, y + (CLEVR_WIDTH - CLEVR_HEIGHT) / 2, radius))
    else:
        x, y, r = (float(item[name]) for name in "xyr")
    if not (-1 <= x <= 2 and -1 <= y <= 2 and 0 < r <= 1):
        raise ValueError
    return x, y, r


def _found_images(row: Row, folder: str) -> list[str]:
    """The row's images in `folder`, or else beside the scene file or in CLEVR's `images/SPLIT` folder."""
    if folder:
        split = Path(folder) / row.text("split", "")
        return image_references(row, folder=str(split) if split.is_dir() else folder)
    try:
        return image_references(row)
    except RowError:
        clevr_folder = row.path and row.path.resolve().parent.parent / "images" / row.text("split", "")
        if not (clevr_folder and clevr_folder.is_dir()):
            raise
        return image_references(row, folder=str(clevr_folder))


def images_of(row: Row, settings: ClevrSettings) -> list[str]:
    """The scene's image. An empty list means that the scene is drawn from its objects."""
    try:
        return _found_images(row, settings.images)
    except RowError as error:
        if settings.images or row.has("answer") or "is not in" not in str(error):
            raise
        _warn_of_drawing(row.source)
        return []


@lru_cache(maxsize=64)
def _warn_of_drawing(source: str) -> None:
    log.warning(
        f"{source}: scenes whose image is not beside it are drawn from their objects. "
        "To use CLEVR's images, name their folder with --set clevr.images=FOLDER."
    )


def crop(value: str, settings: ClevrSettings) -> Picture:
    """An image of an object with that value. All crops have one scale, so that size is visible."""
    if settings.crops_from:
        found = _real_crops(settings.crops_from, settings.images).get(value)
        if found is None:
            raise UserError(f"clevr.crops_from: no scene with an image has a {value} object. Add scenes or images.")
        return found
    draw = rng("clevr crop", settings.seed, value)
    thing: Thing = {attribute: draw.choice(values) for attribute, values in ATTRIBUTES.items()}
    thing[ATTRIBUTE_OF[value]] = value
    thing |= {"x": 0.5, "y": 0.5, "r": _radius(thing["size"], 1)}
    return scene_picture([thing], max(32, settings.side // settings.grid))


@lru_cache(maxsize=4)
def _real_crops(source: str, folder: str) -> dict[str, Picture]:
    """For each attribute value, a crop of the object that is furthest from its neighbours."""

    def pictured() -> Iterator[tuple[list[Thing], str]]:
        for row in read_rows(source, Schema(SCENE_FIELDS)):
            if isinstance(row, RowError):
                raise row
            things = things_of(row)
            try:
                yield from ((things, image) for image in _found_images(row, folder)[:1])
            except RowError:
                continue  # Any scene with an image will do.

    def clearance(thing: Thing, others: list[Thing]) -> float:
        gaps = [math.dist((thing["x"], thing["y"]), (o["x"], o["y"])) - o["r"] for o in others if o is not thing]
        return min(gaps, default=1.0)

    candidates = [(clearance(t, things), t, image) for things, image in islice(pictured(), CROP_SCENES) for t in things]
    crops: dict[str, Picture] = {}
    for _, thing, image in sorted(candidates, key=lambda candidate: candidate[0]):
        crops |= dict.fromkeys((thing[attribute] for attribute in ATTRIBUTES), _cut(picture(image), thing))
    return crops


def _cut(whole: Picture, thing: Thing) -> Picture:
    def load() -> Image.Image:
        image = whole.load()
        x, y = round(thing["x"] * image.width), round((thing["y"] - 0.5) * image.width + image.height / 2)
        half = image.width // 9
        return image.crop((x - half, y - half, x + half, y + half))

    return Picture(f"{whole.key}-{thing['x']}-{thing['y']}", load)
