"""The supervised and preference stages on the token tree, against TRL's own padded trainers."""

import itertools
import sys
from pathlib import Path

import contract
import kit
import pytest
import sharded_cli
import torch
from grpo_recipes.common.runs.folder import RunFolder
from grpo_recipes.common.samples import Message, assistant, user
from grpo_recipes.common.settings import StageSettings
from grpo_recipes.common.stages import Preference, Supervised
from grpo_recipes.common.system import world
from grpo_recipes.common.training import supervised, tree_trainers
from grpo_recipes.common.training.job import Job
from grpo_recipes.common.weights.loading import load_chat

ON_TWO = (("sft", 0), ("dpo", 0), ("dpo", 2))
RULEBOOK = Message("system", ("Step by step, then give the final result. " * 2,))


def run_stage(kind, model, folder, fast, lora_rank=0):
    """Three steps of plain gradient descent, in which any difference between gradients stays visible."""
    settings = {"trl": {"optim": "sgd", "max_grad_norm": 0}, "pack_tokens": 60, "train_vision": True}
    recipe = kit.make_recipe("expo", variant="grpo", fast=fast, **settings)
    job = Job(kind, recipe, RunFolder(Path(folder)), chat := load_chat(model, recipe.settings), model)
    (job.run.stages / kind).mkdir(parents=True, exist_ok=True)
    stage = StageSettings(steps=3, batch_size=8, micro_batch_size=2, learning_rate=0.05, lora_rank=lora_rank)
    if kind == "dpo":
        pairs = [(group.samples[i], group.samples[i + 1]) for group in kit.rollouts(chat) for i in range(3)]
        supervised.run_preference(job, Preference(kind, stage, 8, pairs[:8], lambda given, _: given, beta=0.5), model)
    else:
        questions = [user(*[kit.noise(i % 2)] * chat.sees_images, "The sum " * (i % 3 + 1)) for i in range(8)]
        examples = [
            [RULEBOOK, asked, assistant("is " * i), user("?"), assistant("1")] for i, asked in enumerate(questions)
        ]
        supervised.run_supervised(
            job, Supervised(kind, stage, 8, lambda _: examples, whole_sequence=kind == "pretrain")
        )


def assert_same_training(kind, model, fast, padded):
    start, ends = kit.weights(model), [kit.weights(run / "stages" / kind / "model") for run in (fast, padded)]
    kit.assert_close(*(torch.cat([(end[name] - start[name]).flatten() for name in start]) for end in ends), 2e-3)
    logs = [kit.read_jsonl(run / "metrics.jsonl") for run in (fast, padded)]
    assert len(logs[0]) == 3
    for ours, theirs in zip(*logs, strict=True):
        # Left out: TRL's mean logits, and which way the first step's margins of zero were rounded.
        skipped = ("seconds/", "logits/", *["rewards/accuracies"] * (theirs["step"] == 1))
        for name in (name for name in theirs if not name.startswith(skipped)):
            # A supervised step's means are over its tokens here, and over its micro-batches' means in TRL.
            loose = kind != "dpo" and name in ("entropy", "mean_token_accuracy")
            assert ours[name] == pytest.approx(theirs[name], abs=0.06 if loose else 1e-3), name


@pytest.mark.parametrize(
    ("kind", "name", "lora_rank"),
    [
        ("sft", "llama", 0),
        ("sft", "qwen3", 2),
        ("pretrain", "idefics3", 0),
        ("dpo", "qwen2", 0),
        ("dpo", "llama", 2),
        ("sft", "qwen3_moe", 0),
        ("dpo", "qwen3_moe", 0),
    ],
)
def test_a_stage_on_the_tree_trains_and_logs_as_trl_does(models, tmp_path, monkeypatch, kind, name, lora_rank):
    passes, score = [], tree_trainers.score
    monkeypatch.setattr(tree_trainers, "score", lambda *given, **named: passes.append(1) or score(*given, **named))
    run_stage(kind, models(name), tmp_path / "padded", False, lora_rank)
    assert not passes
    run_stage(kind, models(name), tmp_path / "fast", True, lora_rank)
    assert passes
    assert_same_training(kind, models(name), tmp_path / "fast", tmp_path / "padded")


@pytest.mark.parametrize("kind", ["sft", "dpo"])
def test_a_model_without_the_router_of_its_class_trains_as_in_trl(models, tmp_path, kind):
    model, changes = models("granitemoehybrid"), []
    for fast in (True, False):
        run_stage(kind, model, run := tmp_path / str(fast), fast)
        start, end = kit.weights(model), kit.weights(run / "stages" / kind / "model")
        changes.append(torch.cat([(end[name] - start[name]).flatten() for name in start]))
        assert [row["aux_loss"] for row in kit.read_jsonl(run / "metrics.jsonl")] == [0] * 3
    kit.assert_close(*changes, 2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["replicated", "sharded"])
def test_two_processes_train_as_trl_does(models, tmp_path, layout):
    done = contract.launch(__file__, models(), tmp_path, layout)
    assert done.returncode == 0, done.stderr[-4000:]
    for kind, rank in ON_TWO:
        assert_same_training(kind, models(), *(tmp_path / f"{kind}-{rank}-{fast}" for fast in (True, False)))


if __name__ == "__main__":
    if sys.argv[3] == "sharded":
        sharded_cli.shard_on_cpus()
    world.start()
    for (stage, adapter_rank), shared in itertools.product(ON_TWO, (True, False)):
        run_stage(stage, sys.argv[1], f"{sys.argv[2]}/{stage}-{adapter_rank}-{shared}", shared, adapter_rank)
