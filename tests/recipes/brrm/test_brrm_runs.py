"""Whole runs, and a trained judge in use."""

import json
from pathlib import Path

import contract
import kit
import pytest
import yaml
from grpo_recipes.cli import main
from grpo_recipes.common.evaluation import solving
from grpo_recipes.common.system.errors import UserError
from grpo_recipes.recipes.brrm import judge_reward
from grpo_recipes.recipes.brrm.builtin import tiny

SMALL = Path(__file__).with_name("small.yaml")
PAIRS = [{"prompt": f"Say {n}.", "chosen": str(n), "rejected": "No."} for n in range(6)]


@pytest.fixture(scope="module")
def run(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("brrm") / "run"
    main(["train", "brrm", "--config", str(SMALL), "--model", models(), "--out", str(folder)])
    return folder


def test_both_stages_train_and_the_run_folder_is_whole(cli, run):
    assert any(record["grad_norm"] > 0 for record in contract.history(run) if "reward" in record)
    assert not kit.same_weights(run / "stages/warm_start/model", run / "model")
    contract.check_run_folder(cli, "brrm", run)


def test_resume(cli, run):
    rows = kit.write_jsonl("pairs.jsonl", tiny.rows("faults/train")[:10])
    warm = kit.sets(warm_start__steps=2, warm_start__learning_rate=1e-4)
    data = ("--data", rows, "--eval-data", "builtin:faults/test")
    contract.check_resume(cli, "train", "brrm", "--config", SMALL, "--model", run, *data, *warm)
    assert any(record["grad_norm"] > 0 for record in contract.history("whole") if "reward" in record)


def test_predict_keeps_both_turns(cli, run):
    rows = [{"prompt": "q", "response_1": "a", "response_2": "b"}, {"prompt": "q", "responses": ["a", "b", "c"]}]
    room = ("--set", "eval.max_new_tokens=200")  # A first turn that is cut off gets no second.
    cli("predict", "brrm", "--run", run, "--data", kit.write_jsonl("rows.jsonl", rows), "--out", "judged.jsonl", *room)
    judged = kit.read_jsonl("judged.jsonl")
    assert [len(row["judgements"]) for row in judged] == [2, 6]
    assert all(len(j["turns"]) == 2 and all(j["turns"]) for row in judged for j in row["judgements"])


@pytest.mark.parametrize("preset", ["gpu", "paper"])
def test_large_presets_plan_offline_and_take_a_step(cli, models, preset):
    plan = yaml.safe_load(cli("train", "brrm", "--preset", preset, "--dry-run").out)["plan"]
    assert list(plan["stages"]) == ["rl"]
    small = kit.sets(problems=4, group_size=2, max_new_tokens=4, eval__max_new_tokens=4, eval__limit=1)
    data = ("--data", kit.write_jsonl("pairs.jsonl", PAIRS), "--out", "run")
    result = cli("train", "brrm", "--preset", preset, "--model", models(), "--steps", 1, *data, *small)
    assert len(contract.history("run")) == 1
    assert "no trace kept the format" in " ".join(result.err.split())


@pytest.mark.parametrize("variant", ["direct", "graded"])
def test_the_control_and_the_graded_judge_take_a_step_on_the_tiny_task(cli, models, variant):
    flags = ("--variant", variant, "--model", models(), "--steps", 1, "--out", "run")
    cli("train", "brrm", "--preset", "tiny", *flags, *kit.sets(problems=1, eval__limit=2, validation_data="[]"))
    assert [record["format_failures"] for record in contract.history("run")] == [1], "a random model keeps no format"


def script_the_judge(monkeypatch):
    """From here on a judge prefers the response that sorts last, and the first of two equal ones."""

    def reply(prompt, _):
        first, second = (prompt.partition(f"<response{n}>")[2].partition("</response")[0] for n in (1, 2))
        return f"<verdict>\\boxed{{{1 if first >= second else 2}}}</verdict>"

    monkeypatch.setattr(solving, "load_engine", lambda recipe, model, chat: kit.Scripted(chat, reply))


def test_a_trained_judge_rewards_as_it_predicts(cli, run):
    row = tiny.rows("faults/test")[0]
    cli("predict", "brrm", "--run", run, "--data", kit.write_jsonl("row.jsonl", [row]), "--out", "judged.jsonl")
    rewards = judge_reward(run)([row["prompt"]] * 2, [row["chosen"], row["rejected"]])
    assert rewards == kit.read_jsonl("judged.jsonl")[0]["scores"] and sum(rewards) > 0


def test_stock_grpo_takes_a_step_with_the_judge_as_its_reward(models, run, tmp_path, monkeypatch):
    """The small judge loses the format on a random policy's text, so a scripted one beside it supplies a gradient."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    arguments = GRPOConfig(
        str(tmp_path),
        max_steps=1,
        per_device_train_batch_size=3,
        num_generations=3,
        max_completion_length=6,
        learning_rate=1e-3,
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        report_to="none",
        save_strategy="no",
    )
    data = Dataset.from_dict({"prompt": [[{"role": "user", "content": "bees"}]] * 2})
    trained = judge_reward(run)
    script_the_judge(monkeypatch)
    scripted = judge_reward(models(), strict=False)
    scripted.__name__ = "scripted"
    trainer = GRPOTrainer(models(), [trained, scripted], arguments, data)
    trainer.train()
    logged = trainer.state.log_history[0]
    assert 0 <= logged["rewards/brrm_judge/mean"] <= 0.5
    assert logged["rewards/scripted/mean"] == pytest.approx(0.5) and logged["grad_norm"] > 0


def test_rewards_are_win_shares_within_a_prompt_or_against_a_reference(models, monkeypatch):
    script_the_judge(monkeypatch)
    batch = {"prompts": ["p", "q", "p", "q", "p"], "completions": ["aaa", "b", "a", "c", "aa"]}
    assert judge_reward(models(), strict=False)(**batch) == [1, 0, 0, 1, 0.5]
    against = judge_reward(models(), "gold", strict=False)
    assert against(**batch, gold=["b"] * 5) == [0, 0.5, 0, 1, 0]
    with pytest.raises(UserError, match="no column 'gold'"):
        against(**batch)
    with pytest.raises(UserError, match="two responses"):
        judge_reward(models())(["p"], ["a"])
    with pytest.raises(UserError, match="max_prompt_tokens"):
        judge_reward(models(), max_prompt_tokens=10)(**batch)


@pytest.mark.slow
def test_the_tiny_preset_learns_to_judge(cli):
    cli("train", "brrm", "--preset", "tiny", "--out", "run")
    before, after = (json.loads(Path(f"run/evals/{name}.json").read_text()) for name in ("before", "after"))
    assert after["n"] >= 1000 and before["metrics"]["format_failure_rate"]["value"] < 0.02
    assert after["metrics"]["accuracy"]["low"] > max(0.75, before["metrics"]["accuracy"]["high"])
