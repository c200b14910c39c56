"""Whole runs with a teacher: what they need, what they refuse and what they report."""

import json
import shutil
from pathlib import Path

import contract
import families
import grpo_recipes
import kit
import pytest
import yaml
from grpo_recipes.common.sampling import policies
from grpo_recipes.common.scoring import frozen
from grpo_recipes.common.scoring.tiny_model import build_processor

LABELS = ["refund", "card lost", "top up"]
TICKETS = [{"question": f"Ticket {n} is about {LABELS[n % 3]}.", "answer": LABELS[n % 3]} for n in range(24)]
PROMPTS = [{"prompt": f"Tell me of {word}."} for word in ("sums", "steps", "ends", "rows", "cats", "tea")]
SILENT_GAME = """
import grpo_recipes

class Game(grpo_recipes.TextEnvironment):
    def reset(self, seed, **row):
        return "Begin."

    def step(self, reply):
        return "Go on.", None, False
"""


@pytest.fixture
def command(models):
    def words(*more, rows=PROMPTS, method="grpo", **settings):
        small = kit.sets(**{"problems": 4, "max_new_tokens": 6, "eval__holdout": 0.3} | settings)
        data = ("--data", kit.write_jsonl("rows.jsonl", rows)) if rows else ()
        return ("train", method, "--preset", "tiny", "--model", models(), *data, "--steps", 2, *small, *more)

    return words


@pytest.fixture
def read_by_teacher(monkeypatch):
    """The text of each sequence that a teacher was given."""
    texts, rerendered = [], frozen.rerendered

    def noted(sample, student, teacher):
        read = rerendered(sample, student, teacher)
        texts.append(teacher.decode([*read.prompt.ids, *read.ids], control=True))
        return read

    monkeypatch.setattr(frozen, "rerendered", noted)
    return texts


def stored(run="run"):
    return yaml.safe_load(Path(run, "config.yaml").read_text())


def evaluation(name, run="run"):
    return json.loads(Path(run, "evals", f"{name}.json").read_text())


def test_it_stands_alone_on_prompts_and_reports_agreement_with_the_teacher(cli, command, models):
    result = cli(*command("--distill", models("qwen2"), "--steps", 12, "--out", "run", learning_rate=3e-3))
    history, before, after = contract.history("run"), evaluation("before"), evaluation("after")
    assert "tied" not in result.err + result.out and not contract.record("run")["warnings"][1:]
    assert stored()["prompt"] == "{question}"
    assert all(line["tokens/sampled"] <= 4 * 6 for line in history)
    assert history[-1]["loss/distill"] < 0.8 * history[0]["loss/distill"]
    assert after["headline"] == "teacher_agreement" and "teacher_agreement" in result.out
    assert after["metrics"]["teacher_logprob"]["value"] > before["metrics"]["teacher_logprob"]["value"]
    contract.check_run_folder(cli, "grpo", "run")


def test_a_model_agrees_with_itself(cli, command, models):
    cli(*command("--distill", models(), "--steps", 0, "--out", "run"))
    metrics = evaluation("after")["metrics"]
    assert metrics["teacher_agreement"]["value"] == metrics["teacher_same_reply"]["value"] == 1


def test_a_student_is_asked_and_confined_as_its_teacher_s_run_was(cli, command, read_by_teacher):
    wording = "One of {labels}? {question}"
    cli(*command("--out", "teacher", rows=TICKETS, prompt=wording, lora_rank=2, max_new_tokens=12, group_size=4))
    unanswered = [{"question": row["question"]} for row in TICKETS[6:]]
    test = kit.write_jsonl("test.jsonl", TICKETS[:6])
    cli(*command("--distill", "teacher", "--eval-data", test, "--out", "run", rows=unanswered, max_new_tokens=12))
    assert all(stored()[name] == stored("teacher")[name] for name in ("prompt", "labels", "checker", "constrain"))
    assert evaluation("after")["headline"] == "accuracy" and stored()["constrain"]
    assert all(line["loss/distill"] > 0 and line["loss/format"] > 0 for line in contract.history("run"))

    read_by_teacher.clear()
    cli(*command("--distill", "teacher", "--out", "short", rows=unanswered, prompt="{question}", max_new_tokens=12))
    assert stored("short")["prompt"] == "{question}" and evaluation("after", "short")["headline"] == "teacher_agreement"
    assert read_by_teacher and all("One of card lost, refund, top up? Ticket" in text for text in read_by_teacher)


def test_a_method_that_makes_its_own_rewards_keeps_its_checker_and_its_wording(models, tmp_path):
    data = kit.write_jsonl(tmp_path / "rows.jsonl", [{"question": row["question"]} for row in contract.ROWS])
    plain, taught = (
        kit.make_recipe("spine", "demo", data=data, **more) for more in ({}, {"distill": {"model": models()}})
    )
    assert taught.settings.model_dump(exclude={"distill"}) == plain.settings.model_dump(exclude={"distill"})


def test_rows_without_answers_take_their_checker_from_the_scored_rows(models, tmp_path):
    data = kit.write_jsonl(tmp_path / "rows.jsonl", PROMPTS)
    test = kit.write_jsonl(tmp_path / "test.jsonl", TICKETS)
    settings = kit.make_recipe("grpo", "demo", data=data, eval_data=test, distill={"model": models()}).settings
    assert (settings.checker, settings.labels) == ("choice", sorted(LABELS))
    assert (settings.problems, settings.learning_rate, settings.trl.lr_scheduler_type) == (16, 5e-4, "linear")


def test_only_the_teacher_reads_the_context_and_a_killed_run_resumes(cli, command, read_by_teacher):
    Path("rules.md").write_text("Never shout.")
    contract.check_resume(cli, *command("--steps", 3, distill__context="rules.md", lora_rank=2))
    assert read_by_teacher and all("Never shout.\n\nTell me of" in text for text in read_by_teacher)
    assert "shout" not in Path("whole/rollouts/step-000001.jsonl").read_text()
    assert (
        json.loads(cli("eval", "grpo", "--run", "whole", "--json").out)["metrics"]
        == evaluation("after", "whole")["metrics"]
    )
    Path("rules.md").write_text("Always shout.")
    assert "rules.md" in cli("train", "grpo", "--out", "whole", "--resume", "--steps", 4, code=2).err


def test_a_killed_run_on_two_tasks_resumes_though_only_one_has_answers(cli, command, models):
    labelled = ("--data", kit.write_jsonl("tickets.jsonl", TICKETS))
    train = command(*labelled, "--distill", models("qwen3"), "--steps", 3, max_new_tokens=12, trl__save_steps=1)
    cli(*train, "--out", "whole")
    with contract.killed_at("rl", 2):
        cli(*train, "--out", "broken")
    cli(*train, "--out", "broken", "--resume")
    contract.assert_same_run("whole", "broken")
    assert {name: task["checker"] for name, task in stored("whole")["tasks"].items()} == {
        "rows": "text",
        "tickets": "choice",
    }
    assert all(line["loss/distill"] > 0 for line in contract.history("whole"))


def test_episodes_without_a_reward_are_distilled_turn_by_turn(cli, command, models, read_by_teacher):
    Path("game.py").write_text(SILENT_GAME)
    flags = ("--env", "game.py:Game", "--distill", models("qwen2"), "--out", "run")
    cli(*command(*flags, rows=None, turns=2, group_size=2, eval__limit=2))
    assert all(line["loss/distill"] > 0 for line in contract.history("run"))
    assert all("Begin." in text and "Go on." in text for text in read_by_teacher)
    assert evaluation("after")["headline"] == "teacher_agreement"


def test_a_changed_teacher_is_noticed_at_resume(cli, command, models):
    shutil.copytree(models("qwen2"), "teacher")
    cli(*command("--distill", "teacher", "--out", "run"))
    shutil.copytree(models("qwen3"), "teacher", dirs_exist_ok=True)
    assert "the model that distill.model names" in cli("train", "grpo", "--out", "run", "--resume", "--steps", 3).err


def test_an_unfit_teacher_is_refused_before_any_weights_load(cli, command, models, monkeypatch):
    shutil.copytree(models(), "other")
    build_processor(["Quite different words, in another order."] * 3, families.SPEC).save_pretrained("other")
    monkeypatch.setattr(policies, "load_model", None)
    assert "another vocabulary" in cli(*command("--distill", "other"), code=2).err
    assert "--distill ./absent" in cli(*command("--distill", "./absent"), code=2).err
    assert "distill.context" in cli(*command(distill__context="absent.md"), code=2).err
    assert "dynamic_sampling" in cli(*command("--distill", models(), dynamic_sampling=1), code=2).err
    dpo = command("--distill", models(), "--variant", "dpo-offline", rows=contract.ROWS, method="expo")
    assert "RL stage" in cli(*dpo, code=2).err


def test_the_dry_run_counts_the_teacher_s_memory_and_one_sample_a_problem(cli, command, models):
    shutil.copytree(models(), "large")
    config = json.loads(Path("large/config.json").read_text()) | {"hidden_size": 2048, "intermediate_size": 8192}
    Path("large/config.json").write_text(json.dumps(config | {"num_hidden_layers": 20}))
    plan = yaml.safe_load(cli(*command("--distill", "large", "--dry-run")).out)["plan"]
    assert 3.7 < plan["memory_parts"]["teacher"] < 4.2
    assert plan["stages"]["rl"]["samples_per_rollout"] == 4


@pytest.mark.parametrize("method", ["brrm", "convrec", "atgrpo"])
def test_it_adds_to_the_methods_that_bring_their_own_task(cli, models, method):
    config, kind = kit.small_config(method)
    cli("train", method, "--config", config, "--model", models(kind), "--distill", models("qwen3"), "--out", "run")
    assert any(line.get("loss/distill", 0) > 0 for line in contract.history("run"))


def test_trimpi_distils_from_the_model_that_reads_its_policy(cli, models, read_by_teacher):
    config, kind = kit.small_config("trimpi")
    cli("train", "trimpi", "--config", config, "--model", models(kind), "--variant", "distill", "--out", "run")
    steps = [line for line in contract.history("run") if line["stage"] == "rl"]
    assert all(line["loss/distill"] > 0 and "reward/with_policy" not in line for line in steps)
    assert steps and read_by_teacher


def test_the_api_takes_a_run_and_compare_gives_every_arm_the_teacher(models, tmp_path):
    small = {"preset": "tiny", "model": models(), "steps": 1, "problems": 2, "max_new_tokens": 4}
    teacher = grpo_recipes.train("grpo", data=PROMPTS, distill=models("qwen2"), out=tmp_path / "teacher", **small)
    found = grpo_recipes.compare("grpo", data=PROMPTS, distill=teacher, seeds=1, out=tmp_path / "compared", **small)
    assert list(found["variants"]) == ["grpo", "untrained"]
    assert all("teacher_agreement" in variant["after"] for variant in found["variants"].values())
