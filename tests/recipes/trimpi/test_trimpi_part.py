"""`--with trimpi` on other methods."""

import kit
import openai
import pytest
from grpo_recipes.common.data.problems import load
from grpo_recipes.common.metrics import Tally
from grpo_recipes.common.system.errors import UserError
from grpo_recipes.common.task import Step
from playing import add, call, recipe_with, roll

RULE = "Always answer seven."


@pytest.fixture
def added(tmp_path):
    (tmp_path / "rules.md").write_text(RULE)
    return lambda method, **more: kit.make_recipe(
        method, **{"parts": ["trimpi"], "policy": str(tmp_path / "rules.md"), "group_size": 4} | more
    )


def obedient():
    return kit.scripted(lambda prompt, _: "\\boxed{7}" if RULE in prompt else "\\boxed{1}")


def test_half_of_a_group_sees_the_policy_and_evaluation_does_not(added, tmp_path):
    recipe, sampler, tally = added("grpo"), obedient(), Tally()
    problems = load(recipe, [kit.write_jsonl(tmp_path / "rows.jsonl", [{"question": "Pick.", "answer": 7}])], "train")
    (group,) = recipe.roll_out(problems, sampler, Step())
    assert [sample.reward for sample in group.samples] == [0, 1, 0, 1]
    assert {sample.prompt for sample in group.samples} == {sampler.chat.prompt(recipe.conversation(problems[0]))}
    assert [sample.sampler_logprobs is None for sample in group.samples] == [False, True, False, True]
    recipe.method.observe([group], tally)
    assert tally.result() == {"reward/with_policy": 1, "reward/without_policy": 0, "rescued_groups": 1}
    assert set(recipe.harness.solve(problems, sampler)[0]["outputs"]) == {"\\boxed{1}"}
    assert [RULE in recipe.all_contexts(problems[0], purpose)[-1][0].text for purpose in ("train", "eval")] == [
        True,
        False,
    ]


@pytest.mark.parametrize("method", ["spine", "expo", "convrec", "brrm"])
def test_every_other_method_trains_both_halves_without_the_policy(added, method):
    recipe, sampler = added(method), obedient()
    for group in recipe.roll_out(
        load(recipe, recipe.settings.eval_data or recipe.settings.data, "train")[:1], sampler, Step()
    ):
        saw = [bool(s.sampled_under) and RULE in sampler.chat.decode(s.sampled_under.ids) for s in group.members]
        assert saw == [False, True, False, True]
        assert not any(RULE in sampler.chat.decode([*s.prompt.ids, *s.ids]) for s in group.samples)


def asker(row, base_url, api_key):
    client = openai.OpenAI(base_url=base_url, api_key=api_key)
    asked = [{"role": "user", "content": row["prompt"]}]
    return client.chat.completions.create(model="any", messages=asked).choices[0].message.content


@pytest.mark.parametrize("way", [{"tools": [add]}, {"agent": asker}])
def test_half_of_a_groups_episodes_see_it(tmp_path, way):
    def reply(prompt, policy):
        calls = "tools" in way and prompt.count("<|assistant|>") == 1
        return call(a=2, b=3) if calls else "\\boxed{5}" if RULE in prompt else "\\boxed{1}"

    (tmp_path / "rules.md").write_text(RULE)
    recipe = recipe_with(parts=["trimpi"], policy=str(tmp_path / "rules.md"), group_size=4, **way)
    (group,), _, sampler = roll(recipe, reply)
    assert [sample.reward for sample in group.samples] == [0, 1, 0, 1]
    (prompt,) = {sample.prompt for sample in group.samples}
    assert RULE not in sampler.chat.decode(prompt.ids)
    assert all(all(sample.mask) == ("agent" in way) for sample in group.samples)


@pytest.mark.parametrize(
    ("method", "more", "message"),
    [("grpo", {"policy": ""}, "--set policy=FILE"), ("trimpi", {}, "already"), ("atgrpo", {}, "each role")],
)
def test_what_cannot_work_is_refused(added, method, more, message):
    with pytest.raises(UserError, match=message):
        added(method, **more).check_all("train")
