"""TRL's environments, text environments, and a real OpenEnv server on loopback."""

import random
import secrets
from contextlib import contextmanager
from dataclasses import replace

import kit
import pytest
from grpo_recipes import TextEnvironment
from grpo_recipes.common.episodes.server import listening
from grpo_recipes.common.system.errors import RunError, UserError
from playing import SUM, call, in_turn, pieces, qwen_chat, recipe_with, roll


class Counter:
    closed = 0

    def reset(self, answer=None, **row):
        self.count, self.goal = 0, int(answer)
        return f" Reach {self.goal}."

    def raise_by(self, step: int) -> int:
        """Raises the count.

        Args:
            step: By how much.
        """
        self.count += step
        return self.count

    async def get_reward(self):
        return float(self.count == self.goal)

    def close(self):
        self.count = None
        Counter.closed += 1


class Guess(TextEnvironment):
    def reset(self, **row):
        return " Guess."

    def step(self, reply):
        return "Higher.", 1.0 if reply.endswith("7") else -0.25, reply.endswith("7")


def test_a_class_written_for_trl_gives_tools_an_opening_and_a_reward(monkeypatch):
    monkeypatch.setattr(Counter, "closed", 0)
    recipe = recipe_with(
        env=Counter, prompt="{question}", reward=[lambda environments: [e.count for e in environments]]
    )
    reply = in_turn(call("raise_by", step=2), call("raise_by", step=3), "Done.")
    (group,), _, sampler = roll(recipe, reply)
    prompt = sampler.chat.decode(group.samples[0].prompt.ids)
    assert "Add 2 and 3. Reach 5." in prompt and "raise_by" in prompt and "get_reward" not in prompt + "close"
    assert [sample.reward for sample in group.samples] == [6, 6] and Counter.closed == 2
    metrics = recipe.harness.score([SUM], recipe.harness.solve([SUM], kit.scripted(reply)))
    assert [metrics[name].value for name in ("mean_reward", "mean_reward/environment", "accuracy")] == [6, 1, 0]
    assert Counter.closed == 3 and not metrics["mean_turns"].is_fraction


def test_a_text_environment_s_return_is_the_sum():
    (group,), logged, sampler = roll(recipe_with(env=Guess), in_turn("1", "4", "7"))
    assert group.samples[0].reward == 0.5 and logged["episode/turns"] == 3
    assert pieces(group.samples[0], sampler.chat)[0] == "1<|end|>4<|end|>7<|end|>"


def test_a_template_that_drops_earlier_thinking_gives_each_turn_a_sample_with_the_episode_s_advantage():
    recipe = recipe_with(env=Guess, turns=2)
    replies = iter(f"<think>Hm.</think>{number}" for number in (1, 7, 7))
    (group,), _, sampler = roll(recipe, replies, chat=qwen_chat())
    recipe.method.credit(group := group.unfolded())
    assert "Hm." not in sampler.chat.decode(group.samples[1].prompt.ids) and all(group.samples[1].mask)
    assert [round(sample.advantages[0], 2) for sample in group.samples] == [-0.71, -0.71, 0.71]


DRAWS = {
    "the process's generator": lambda self, seed: random.random(),
    "its own": lambda self, seed: self.generator.random(),
    "the seed": lambda self, seed: seed,
    "the system's": lambda self, seed: secrets.randbits(60),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=list(DRAWS))
def test_a_group_starts_from_one_state(draw):
    class Hidden(TextEnvironment):
        def __init__(self):
            self.generator = random.Random()

        def reset(self, seed, **row):
            self.secret = draw(self, seed)

        def step(self, reply):
            return "", self.secret, True

    before = random.getstate()
    groups, _, _ = roll(recipe_with(env=Hidden, group_size=3), in_turn("a"), [SUM, replace(SUM, question="Other.")])
    assert [group.tied for group in groups] == [True, True] and random.getstate() == before
    assert groups[0].samples[0].reward != groups[1].samples[0].reward


def test_unequal_starts_that_no_copy_can_mend_are_refused_and_all_is_closed(monkeypatch):
    class Unruly(Counter):
        def reset(self, **row):
            return secrets.token_hex()

    monkeypatch.setattr(Counter, "closed", 0)
    with pytest.raises(UserError, match="same_start=false"):
        roll(recipe_with(env=Unruly), in_turn("a"))
    assert Counter.closed == 2


def test_without_score_failures_an_environment_that_fails_leaves_its_episode_unscored_until_most_do():
    class Brittle(Guess):
        def step(self, reply):
            return "", 1 / int(reply), True

    recipe = recipe_with(env=Brittle, group_size=3, score_failures=False)
    assert [sample.reward for sample in roll(recipe, iter("102"))[0][0].samples] == [1, None, 0.5]
    with pytest.raises(RunError, match=r"(?s)2 of 3 episodes failed.*ZeroDivisionError"):
        roll(recipe, iter("100"))


@contextmanager
def openenv_server(kind):
    """With its default of one session at a time."""
    server = pytest.importorskip("openenv.core.env_server")

    class Said(server.Action):
        text: str

    class Moved(server.Action):
        number: int

    class Seen(server.Observation):
        hint: str = ""

    class Game(server.Environment):
        state = server.State()

        def reset(self, seed=None, episode_id=None, **more):
            return Seen(hint=f" Game {seed}.")

        def step(self, action, **more):
            won = getattr(action, "text", "") == "7" or getattr(action, "number", 0) == 7
            return Seen(hint="Higher.", reward=1.0 if won else -0.25, done=won)

    if kind == "mcp":
        from fastmcp import FastMCP
        from openenv.core.env_server import mcp_environment, mcp_types

        class Shouting(mcp_environment.MCPEnvironment):
            state = server.State()

            def __init__(self):
                (tools := FastMCP("shouting")).tool(lambda word: word.upper(), name="shout", description="Shouts.")
                super().__init__(tools)

            def reset(self, seed=None, episode_id=None, **more):
                return server.Observation()

            def _step_impl(self, action, **more):
                return server.Observation()

        app = server.create_fastapi_app(Shouting, mcp_types.CallToolAction, mcp_types.CallToolObservation)
    else:
        app = server.create_fastapi_app(Game, Said if kind == "text" else Moved, Seen)
    with listening(app) as url:
        yield f"openenv:{url.removesuffix('/v1')}"


@pytest.mark.parametrize(
    ("kind", "replies", "second", "reward"),
    [
        ("text", ["1", "7"], "Higher.", 0.75),
        ("fields", [call("act", number=1), call("act", number="x"), call("act", number=7)], "Higher.", 0.75),
        ("mcp", [call("shout", word="hey"), r"\boxed{5}"], "HEY", 1),
    ],
)
def test_an_openenv_server(kind, replies, second, reward):
    with openenv_server(kind) as env:
        (group,), logged, _ = roll(recipe_with(env=env), in_turn(*replies))
    assert [sample.reward for sample in group.samples] == [reward] * 2 and logged["episode/turns"] == len(replies)
    assert group.samples[0].info["messages"][1]["content"] == second
    assert group.samples[0].prompt == group.samples[1].prompt and logged["episode/failures"] == (kind == "fields")
    with pytest.raises(UserError, match="No OpenEnv server answers"):
        recipe_with(env=env)
