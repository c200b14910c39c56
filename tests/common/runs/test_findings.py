"""What a run says of itself at its end: its move from the base, scores that fell, and rows before and after."""

import contract
import kit
import pytest
import torch
from grpo_recipes.common.data.questions import Question
from grpo_recipes.common.metrics import fraction, quantity
from grpo_recipes.common.runs.report.rows import confusion
from grpo_recipes.common.runs.results import Evaluation
from grpo_recipes.common.samples import assistant, user
from grpo_recipes.common.settings import Settings
from grpo_recipes.common.training.general import EXCHANGES
from grpo_recipes.common.weights.loading import load_chat, load_model
from grpo_recipes.recipes.expo import ExPO


def moved_by_hand(base, trained):
    chat, gaps = load_chat(base, Settings()), []
    pair = [load_model(str(source), Settings()) for source in (base, trained)]
    for request, reply in EXCHANGES:
        sample = chat.demonstration([user(request), assistant(reply)])
        ids = torch.tensor([[*sample.prompt.ids, *sample.ids]])
        with torch.no_grad():
            old, new = (model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None]) for model in pair)
        gaps.append((new - old)[-len(sample.ids) :].abs())
    return torch.cat(gaps).mean().item()


def test_a_large_move_from_the_base_is_measured_and_warned_of(cli, models):
    train = ("train", "expo", *contract.small_flags(models()), "--steps", 2, "--set", "trl.warmup_steps=0")
    result = cli(*train, "--set", "learning_rate=0.3", "--out", "far")
    assert contract.record("far")["drift"] == pytest.approx(moved_by_hand(models(), "far/model"), abs=1e-3)
    assert "moved far from its base" in " ".join(result.err.split()) and "on general prompts" in result.out


def test_a_run_without_rl_measures_its_move_too(cli, models):
    flags = ("--config", kit.small_config("spine")[0], "--model", models(), "--variant", "sealong", "--out", "run")
    cli("train", "spine", *flags, *kit.sets(sft__steps=2, sft__batch_size=2, sft__learning_rate=1e-3))
    record = contract.record("run")
    assert record["drift"] == pytest.approx(moved_by_hand(models(), "run/model"), abs=1e-3)
    assert record["drift"] > 0 and not record["warnings"]


def test_a_validation_score_that_falls_while_the_reward_rises_is_warned_of(cli, models, monkeypatch):
    shares, rewards = iter([0.9, 0.6]), iter(range(1000))

    def score(self, problems, outputs):
        right = round(100 * next(shares)) if problems[0].id == "v" else 50
        return {"pass@1": fraction([1] * right + [0] * (100 - right))}

    monkeypatch.setattr(ExPO, "score", score)
    monkeypatch.setattr(ExPO, "reward", lambda *_: float(next(rewards)))
    validation = kit.write_jsonl("validation.jsonl", [{"id": "v", "question": "Say 1.", "answer": 1}])
    flags = (*contract.small_flags(models()), "--set", "truncation_penalty=0")  # Every reply here is cut off.
    cli("train", "expo", *flags, "--steps", 2, "--validation-data", validation, "--out", "run")
    record = contract.record("run")
    [told] = [text for text in record["warnings"] if "score fell" in text]
    assert "validation score fell from 90.0%" in told and "reward rose (3.5 → 11.5)" in told
    assert "--checkpoint best" in told and not record["collapse"]


@pytest.mark.parametrize("scores", [[1] * 6 + [0] * 18, [1] * 24, [0] * 24, [0.25, 0.5, 0] * 8])
def test_one_score_has_one_interval(scores):
    recipe = kit.make_recipe("grpo")
    problems = [Question(id=str(n), question=str(n)) for n in range(24)]
    recipe.score = lambda *_: {"accuracy": fraction(scores), "mean_reward": quantity(scores)}
    found = Evaluation.of(recipe, "", problems, [{"outputs": [""]}] * 24).summary()
    assert found["metrics"]["accuracy"] == found["metrics"]["mean_reward"] and found["amounts"] == ["mean_reward"]


def test_labels_are_counted_by_what_was_given_for_them():
    recipe = kit.make_recipe("grpo", checker="choice", labels=["cat", "dog"])
    pairs = [("cat", "Cat."), ("Cat", "dog"), ("dog", "dog"), ("dog", "no idea"), ("dog", "dog")]
    problems = [Question(id=str(n), question=str(n), answer=gold) for n, (gold, _) in enumerate(pairs)]
    found = Evaluation.of(recipe, "", problems, [{"outputs": [text]} for _, text in pairs]).summary()
    assert confusion(found) == {"columns": ["cat", "dog", "(none)"], "rows": {"cat": [1, 1, 0], "dog": [0, 2, 1]}}
    many = {str(n): {str(n): 9, "0": n} for n in range(1, 40)}
    assert confusion({"confusion": many})["mistakes"][0] == (("39", "0"), 39)


def test_each_run_of_a_comparison_is_a_wandb_run_of_its_own(cli, models, monkeypatch, tmp_path):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true", "DIR": tmp_path}.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    wandb = pytest.importorskip("wandb")
    flags = (*contract.small_flags(models()), "--steps", 1, "--set", "report_to=wandb")
    cli("compare", "expo", *flags, "--variants", "expo,grpo", "--seeds", 1, "--out", "c")
    assert wandb.run is None
    wandb.teardown()
    logs = [file.read_bytes() for file in sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))]
    assert sorted((b"c/expo/seed-0" in log, b"c/grpo/seed-0" in log) for log in logs) == [(False, True), (True, False)]
