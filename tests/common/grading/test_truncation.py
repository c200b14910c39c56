"""Replies that are cut off, and answers that cannot fit."""

import kit
import pytest
from grpo_recipes.common.data.problems import load
from grpo_recipes.common.task import Step

ROWS = [{"question": f"Note {word}", "answer": label} for word, label in zip("abcd", ["van", "till"] * 2, strict=True)]
RUNS_ON = "van\n" + "and so on " * 30


def rewards(recipe, *replies):
    problem = load(recipe, recipe.settings.data, "train")[0]
    recipe.settings.group_size = len(replies)
    (group,) = recipe.roll_out([problem], kit.scripted(iter(replies), max_new_tokens=40), Step())
    return [sample.reward for sample in group.members]


@pytest.mark.parametrize(
    ("method", "preset", "expected"),
    [("grpo", "demo", 0.5), ("grpo", "gpu", 0.5), ("expo", "demo", 0.5), ("grpo", "paper", 1), ("expo", "paper", 1)],
)
def test_a_right_reply_that_runs_on_earns_less(tmp_path, method, preset, expected):
    recipe = kit.make_recipe(method, preset, "grpo", data=kit.write_jsonl(tmp_path / "rows.jsonl", ROWS))
    assert rewards(recipe, "van", RUNS_ON, "till", "till\n" + "on " * 99) == [1, expected, 0, 0]


@pytest.mark.parametrize(("best", "worst", "cut"), [(4, 0, 2), (-2, -8, -3), (0, -8, -4)])
def test_so_it_does_under_a_users_reward_of_any_sign(tmp_path, best, worst, cut):
    (file := tmp_path / "score.py").write_text(
        f"def score(completions, **_):\n    return [{best} if 'van' in text else {worst} for text in completions]\n"
    )
    recipe = kit.make_recipe("grpo", data=kit.write_jsonl(tmp_path / "rows.jsonl", ROWS), reward=f"{file}:score")
    assert rewards(recipe, "van", RUNS_ON, "till") == [best, cut, worst]


def test_and_in_a_team(tmp_path):
    data = kit.write_jsonl(tmp_path / "rows.jsonl", ROWS)
    recipe = kit.make_recipe("atgrpo", "demo", data=data, env="question", team=False, group_size=2)
    ended, cut = rewards(recipe, "van", RUNS_ON)
    assert cut == ended / 2 > 0


@pytest.mark.parametrize("method", ["grpo", "expo", "atgrpo", "trimpi"])
@pytest.mark.parametrize("preset", ["tiny", "demo", "paper"])
def test_built_in_tasks_and_papers_keep_their_rewards(method, preset):
    assert kit.make_recipe(method, preset).settings.truncation_penalty == 0


def test_an_answer_that_cannot_fit_is_refused(cli, models):
    rows = [{"question": f"Name {word}", "answer": word} for word in ("Oslo", "Lima", "Bern", "long " * 20 + "name")]
    kit.write_jsonl("rows.jsonl", rows)
    flags = ["--preset", "tiny", "--model", models(), "--data", "rows.jsonl", "--set", "max_new_tokens=8"]
    for command in (["train", "grpo", "--dry-run"], ["train", "grpo"], ["eval", "grpo"]):
        assert "cannot fit in max_new_tokens=8: id 4" in cli(*command, *flags, code=2).err
    assert "They are skipped" in cli("eval", "grpo", *flags, "--set", "bad_rows=skip").err
    cli("train", "grpo", "--dry-run", *flags, "--set", "max_new_tokens=200")
