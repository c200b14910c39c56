"""AT-GRPO with the tools, environments and agents that plain GRPO takes."""

import json
from itertools import cycle
from pathlib import Path

import contract
import kit
import openai
import pytest
from grpo_recipes import TextEnvironment
from grpo_recipes.common.system.errors import UserError
from playing import add, call, recipe_with, roll
from scripted_team import rewards

LOCK = """
from grpo_recipes import TextEnvironment

class Lock(TextEnvironment):
    def reset(self, **row):
        self.said = ""
        return "Open it."

    def step(self, reply):
        self.said += reply
        return "Go on.", len(self.said) / 10, False
"""


class Combination(TextEnvironment):
    """Pays only after the third reply, and only for a, b, c."""

    def reset(self, **row):
        self.said = []
        return "Open it."

    def step(self, reply):
        self.said.append(reply)
        return f"Heard [{''.join(self.said)}]", float(self.said == list("abc")), len(self.said) == 3


def chosen(group):
    return next(sample.text for sample in group.samples if sample.label == "chosen")


@pytest.mark.parametrize(
    ("variant", "expected", "path"),
    [(None, [[0, 1], [1, 1], [1, 1]], "abc"), ("first", [[0, 1], [0, 0], [0, 0]], "xcc")],
)
def test_a_reward_at_the_end_reaches_the_first_turn(variant, expected, path):
    openings = iter("xa")

    def reply(prompt, policy):
        return next(openings) if "Heard" not in prompt else "b" if "[a]" in prompt and "[ab]" not in prompt else "c"

    groups, logged, sampler = roll(recipe_with("atgrpo", variant, env=Combination), reply)
    assert (rewards(groups), "".join(map(chosen, groups))) == (expected, path)
    assert [(group.name, group.parent) for group in groups[:2]] == [("turn 1", None), ("turn 2", "turn 1")]
    assert all(len({s.prompt for s in group.samples}) == 1 and all(group.samples[0].mask) for group in groups)
    assert (len(sampler.engine.requests), logged["episode/replay_differs"]) == (2 * (3 + 2 + 1), 0)


def test_a_call_is_compared_by_the_answer_that_it_leads_to():
    calls = iter([call(a=2, b=4), call(a=2, b=3)])

    def reply(prompt, policy):
        after = prompt.partition("<|assistant|>")[2]
        return next(calls) if "add" not in after else f"\\boxed{{{5 if '3' in after else 6}}}"

    recipe = recipe_with("atgrpo", tools=[add])
    (first, second), _, _ = roll(recipe, reply)
    recipe.method.credit(first)
    assert rewards([first, second]) == [[0, 1], [1, 1]] and first.samples[1].advantages.min() > 0
    before = (*first.samples[1].prompt.ids, *first.samples[1].ids)
    assert second.samples[0].prompt.ids[: len(before)] == before


def pair(row, base_url, api_key):
    def ask(role, text):
        client = openai.OpenAI(base_url=base_url, api_key=api_key)
        return (
            client.chat.completions.create(model=role, messages=[{"role": "user", "content": text}])
            .choices[0]
            .message.content
        )

    draft = ask("writer", "Write.")
    for _ in range(1 + (draft == "good")):
        ask("critic", f"Rate: {draft}")
    return float(draft == "good")


@pytest.mark.parametrize("per_role", [False, True])
def test_an_agent_gets_a_group_for_each_role(per_role):
    roles = {"policies": "per-role", "roles": ["writer", "critic"]} if per_role else {}
    recipe, drafts = recipe_with("atgrpo", agent=pair, **roles), cycle(["good", "poor"])
    groups, _, _ = roll(recipe, lambda prompt, _: "fine" if "Rate" in prompt else next(drafts))
    for group, name, count in zip(groups, ("critic", "writer"), (2, 1), strict=True):
        recipe.method.credit(group)
        assert (group.name, {s.policy for s in group.samples}) == (name, {name if per_role else "default"})
        assert sorted(s.advantages[0] for s in group.samples) == pytest.approx([-0.7071, *[0.7071] * count], abs=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"agent": pair, "policies": "per-role"}, "--set roles="),
        ({"tools": [add], "policies": "per-role"}, "Only an --agent"),
        ({"tools": [add], "parts": ["expo"]}, "do not end in an answer"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        recipe_with("atgrpo", **settings)


def test_a_run_in_an_environment_trains_and_opens_again(cli, models):
    Path("lock.py").write_text(LOCK)
    small = kit.sets(turns=2, problems=1, group_size=2, max_new_tokens=3, eval__limit=2, validation_data="[]")
    cli(
        "train",
        "atgrpo",
        "--preset",
        "tiny",
        "--model",
        models(),
        "--env",
        "lock.py:Lock",
        "--steps",
        1,
        "--out",
        "run",
        *small,
    )
    assert [record["episode/turns"] for record in contract.history("run")] == [2]
    assert json.loads(cli("eval", "atgrpo", "--run", "run", "--json").out)["metrics"]["mean_turns"]["value"] == 2
