"""The tiny vision-language model's warm-up. It learns to see, and to follow a tree that its prompt spells out.

Every warm-up tree is drawn afresh under a random name, so the model knows nothing of the policies to come.
"""

from functools import partial

from ...common.samples import Conversation, assistant, user
from ...common.seeds import rng
from ...common.stages import TinyModel
from . import scenes, trees
from .config import ClevrSettings
from .reward import reply

WORLD = ClevrSettings(
    values=["red", "green", "blue", "yellow", "cube", "sphere", "cylinder"],
    style="terse",
    objects=(2, 3),
    grid=2,
    side=32,
)
"""The `tiny` preset draws the same world."""


def warm_up_conversation(number: int) -> Conversation:
    """A quarter are captions. Another quarter hide their tree, which teaches the format and leaves the rest to luck."""
    draw = rng("clevr warm-up", number)
    things = scenes.random_scene(draw, WORLD, "train")
    image = scenes.scene_picture(things, WORLD.side)
    if number % 4 == 0:
        caption = "".join(f" {thing['color']} {thing['shape']}" for thing in things)
        return [user(image, "Describe"), assistant(caption)]
    name, tree = draw.choice(trees.NAMES), trees.grow(draw, WORLD.depth, WORLD.values)
    policy = trees.render(name, tree, WORLD.style, partial(scenes.crop, settings=WORLD)) if number % 4 > 1 else ()
    checks, answer = trees.follow(tree, things)
    return [user(*policy, image, name), assistant(reply(answer, trees.trace(checks, WORLD.style)))]


MODEL = TinyModel(warm_up_conversation, steps=600, hidden=64, layers=3, vocabulary=420, image_size=WORLD.side)
