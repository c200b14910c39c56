"""The tiny vision-language model's warm-up. It learns to see, and to follow a tree that its prompt spells out.

Every warm-up tree is drawn afresh under a random name, so the model knows nothing of the policies to come.
"""

from functools import partial
from itertools import product

from ....common.samples import Conversation, assistant, user
from ....common.stages import TinyModel
from ....common.system.seeds import rng
from ..config import ClevrSettings
from ..reward import reply
from . import scenes, trees

WORLD = ClevrSettings(
    values=["red", "green", "blue", "yellow", "cube", "sphere", "cylinder"],
    style="terse",
    objects=(1, 3),
    grid=2,
    side=32,
)
"""The `tiny` preset draws the same world."""
SEEING = 6000
"""Captions are frequent in this many first conversations, while the model learns to see."""


def _caption(things: list[trees.Thing]) -> str:
    """Each cell's shape comes before its color. The other way round, the model learns colors and never shapes."""
    cells = {(thing["y"] > 0.5, thing["x"] > 0.5): f" {thing['shape']} {thing['color']}" for thing in things}
    return "".join(cells.get(cell, " no object") for cell in product((False, True), (False, True)))


def _checklist(things: list[trees.Thing], values: list[str]) -> str:
    """Asks about every attribute value of one image. A trace's two tests give too little signal to learn from."""
    checks = [trees.Check("", (value,), any(value in thing.values() for thing in things)) for value in values]
    return f" {trees.trace(checks, WORLD.style)}"


def warm_up_conversation(number: int) -> Conversation:
    """Half follow a tree. The others are checklists and, while the model is learning to see, captions."""
    draw = rng("clevr warm-up", number)
    things = scenes.random_scene(draw, WORLD, "train")
    image = scenes.scene_picture(things, WORLD.side)
    if number % (4 if number < SEEING else 16) == 0:
        return [user(image, "Describe"), assistant(_caption(things))]
    if number % 2 == 0:
        return [user(image, "Check"), assistant(_checklist(things, draw.sample(WORLD.values, len(WORLD.values))))]
    name, tree = draw.choice(trees.NAMES), trees.grow(draw, WORLD.depth, WORLD.values)
    policy = trees.render(name, tree, WORLD.style, partial(scenes.crop, settings=WORLD))
    checks, answer = trees.follow(tree, things)
    return [user(*policy, image, name), assistant(reply(answer, trees.trace(checks, WORLD.style)))]


MODEL = TinyModel(
    warm_up_conversation,
    steps=1000,
    batch_size=16,
    learning_rate=1.5e-3,
    layers=2,
    vocabulary=400,
    image_size=WORLD.side,
    init_std=0.1,  # From 0.02, it learns to see late or never, as the seed and the CPU's rounding decide.
)
