"""Rewards that a model gives: which weights they came from, and judges that only go by position."""

import json
import re
from pathlib import Path

import grpo_recipes
import kit
import pytest
import torch
from grpo_recipes.common.data.questions import Question
from grpo_recipes.common.evaluation import solving
from grpo_recipes.common.evaluation.journal import Journal
from grpo_recipes.common.grading.rewards import Reply
from grpo_recipes.common.samples import user
from grpo_recipes.common.settings.teacher import JudgeSettings
from grpo_recipes.common.system.errors import UserError
from grpo_recipes.common.task import Step
from grpo_recipes.common.teacher.rubric import RubricReward
from grpo_recipes.recipes.brrm import judge_reward
from judging import recipe, verdict
from stand_in import said, serving
from transformers import AutoModelForSequenceClassification, AutoTokenizer

ROWS = [{"prompt": f"Say {n}", "ideal": "zzz", "answer": "!"} for n in range(3)]


def scorer(base, seed):
    torch.manual_seed(seed)
    model = AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
    model.save_pretrained("scorer")
    AutoTokenizer.from_pretrained(base).save_pretrained("scorer")
    return model


class Room(grpo_recipes.TextEnvironment):
    """An episode in an environment is rewarded while that is open, so its reward is saved with it."""

    def reset(self, **row):
        return "Go on."

    def step(self, reply):
        return "Done.", 0.0, True


@pytest.mark.parametrize("as_object", [False, True])
def test_a_continued_evaluation_uses_the_reward_model_as_it_is_now(cli, models, monkeypatch, as_object):
    def evaluate(seed, **more):
        model = scorer(models(), seed)
        given = {"reward": model if as_object else "model:scorer", "data": data, "env": Room, "max_new_tokens": 2}
        return grpo_recipes.evaluate("grpo", model=models(), **given, **more)["metrics"]["mean_reward"]["value"]

    data, add = kit.write_jsonl("rows.jsonl", ROWS), Journal.add

    def interrupted(*arguments):
        add(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Journal, "add", interrupted)
        evaluate(0, out="out.jsonl")
    assert evaluate(1, out="out.jsonl") == evaluate(1) != evaluate(0)


def test_saved_rewards_are_not_reused_under_other_weights(cli, models):
    def outputs_and_score(seed, outputs=None):
        scorer(models(), seed)
        task, problems = kit.make_recipe("grpo", reward=["model:scorer"]), [Question(id="1", question="Say it.")]
        drawn = task.draw(problems, kit.scripted(lambda *_: "Yes"))
        outputs = outputs or [{"outputs": ["Yes"]} | task.rewarder.rewarded(problems, drawn)[0]]
        return outputs, task.rewarder.metrics(problems, outputs)["mean_reward"].value

    outputs, first = outputs_and_score(0)
    assert outputs_and_score(1, outputs)[1] == outputs_and_score(1)[1] != first


def test_a_run_notices_other_weights_in_a_reward_object(cli, models):
    small = {"model": models(), "data": ROWS, "problems": 1, "group_size": 2, "max_new_tokens": 2, "out": "run"}
    grpo_recipes.train("grpo", reward=scorer(models(), 0), steps=1, **small)
    grpo_recipes.train("grpo", reward=scorer(models(), 1), steps=2, resume=True, **small)
    assert any(
        "the model that --reward" in change for change in json.loads(Path("run/run.json").read_text())["changes"]
    )


def judge_by(monkeypatch, prefers_first):
    def reply(prompt, _):
        shown = (prompt.partition(f"<response{n}>")[2].partition("</response")[0] for n in (1, 2))
        return verdict(1 if prefers_first(*shown) else 2)

    monkeypatch.setattr(solving, "load_engine", lambda recipe, model, chat: kit.Scripted(chat, reply))


@pytest.fixture
def trained(cli, models):
    """A judge's run, and the words that score saved replies with it."""
    pairs = [{"prompt": f"Say {n}", "chosen": "b", "rejected": "a"} for n in range(4)]
    settings = kit.sets(strict="false", procedure="direct", engine="local", max_new_tokens=60, dtype="float32")
    data = ("--data", kit.write_jsonl("pairs.jsonl", pairs), "--model", models())
    saved = kit.write_jsonl("said.jsonl", [{"outputs": ["m"]}] * len(ROWS))
    scoring = ("eval", "grpo", "--data", kit.write_jsonl("rows.jsonl", ROWS), "--predictions", saved, "--json")

    def train():
        cli("train", "brrm", "--preset", "gpu", *data, "--steps", 0, *settings, "--out", "judge")
        return (*scoring, "--reward", "judge:judge")

    return train


@pytest.mark.parametrize("side", ["first", "second"])
def test_a_judge_whose_evaluation_shows_one_position_is_refused(cli, trained, monkeypatch, side):
    judge_by(monkeypatch, lambda first, second: side == "first")
    assert f"shown {side} in 100% of its verdicts (order_consistency 0%)" in cli(*trained(), code=2).err


def test_a_setting_names_the_judge_s_reference_column(cli, trained, monkeypatch, models):
    judge_by(monkeypatch, lambda first, second: first > second)
    words = trained()
    results = [cli(*words), cli(*words, "--set", "judge.reference=ideal")]
    assert [json.loads(result.out)["metrics"]["mean_reward"]["value"] for result in results] == [1, 0]
    wrong = ("--reward", "judge:judge", "--set", "judge.reference=idea")
    assert "'idea'" in cli(*words[:-2], *wrong, code=2).err
    assert "ideal" in cli("train", "grpo", "--data", "rows.jsonl", "--model", models(), *wrong, "--dry-run", code=2).err


def test_a_judge_that_keeps_to_one_position_on_the_user_s_replies_stops(models, monkeypatch):
    judge_by(monkeypatch, lambda first, second: True)
    reward = recipe(strict=False, procedure="direct").as_reward(models())
    assert reward(["p"] * 30, ["same"] * 30, answer=["same"] * 30) == [0.5] * 30
    with pytest.raises(UserError, match="shown first in all its 30 verdicts"):
        reward(["p"] * 5, list("abcde"))
    with pytest.raises(UserError, match="shown first in all its 30 verdicts"):
        judge_reward(models(), strict=False, procedure="direct")(["p"] * 6, list("abcdef"))


@pytest.mark.parametrize("side", ["first", "last"])
def test_so_does_a_rubric_s_judge(tmp_path, monkeypatch, side):
    pytest.importorskip("openai")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (rubric := tmp_path / "rubric.md").write_text("Be brief.")

    def by_position(body):
        labels = re.findall(r"(\S+): SCORE", body["messages"][1]["content"])[:: 1 if side == "last" else -1]
        return said("\n".join(f"{label}: {score}" for score, label in enumerate(labels)), "stop")

    groups = [
        [Reply(Question(id="1", question="Say"), "Say", f"{n} {m}", None, {}, [user("Say")]) for m in range(2 + n % 2)]
        for n in range(24)
    ]
    with serving() as server, pytest.raises(UserError, match=f"shown {side} in all its 24 verdicts"):
        server.reply = by_position
        settings = JudgeSettings(model="big", base_url=server.url, api_key_env=None)
        RubricReward("rubric", str(rubric), settings, 0).score(groups, Step())
