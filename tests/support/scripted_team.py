"""Teams that play scripted replies."""

import shutil

import kit
import pytest
from grpo_recipes.common.task import Step
from grpo_recipes.recipes.atgrpo.data import instance

BOARD = "S#G/.../..."
sandboxed = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap: apt-get install bubblewrap")


def team(variant=None, discount=1.0, scores="shaped", **settings):
    game = {"tool": "moves", "discount": discount, "scores": scores}
    return kit.make_recipe("atgrpo", "gpu", variant, game=game, **settings)


def problems(recipe, *boards):
    """A board, or a whole task."""
    tasks = [board if isinstance(board, dict) else {"board": board} for board in boards or [BOARD]]
    return [instance(recipe.env, task, str(i)) for i, task in enumerate(tasks)]


def roll_out(recipe, replies, *boards, chat=None):
    sampler = kit.scripted(iter(replies), chat)
    groups = recipe.roll_out(problems(recipe, *boards), sampler, Step())
    for group in groups:
        recipe.method.credit(group)
    return groups, lambda sample: sampler.chat.decode(sample.prompt.ids)


def solve(recipe, replies, *boards):
    """The first problem's episode, and every prompt that was asked."""
    sampler = kit.scripted(iter(replies))
    output, *_ = recipe.harness.solve(problems(recipe, *boards), sampler)
    return output["episodes"][0], [sampler.chat.decode(request.prompt.ids) for request in sampler.engine.requests]


def rewards(groups):
    return [[sample.reward for sample in group.samples] for group in groups]
