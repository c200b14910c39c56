"""What was learned reaches an export and the next stage, or the command stops and says what keeps it."""

import shutil
from pathlib import Path

import contract
import grpo_recipes
import kit
import pytest
import torch
from grpo_recipes.common.sampling.policies import Policies
from grpo_recipes.common.system.errors import UserError
from grpo_recipes.common.training import supervised
from transformers import AutoModelForCausalLM

IDS = torch.arange(20, 40)[None]
FOUR_BITS = kit.sets(quantize="4bit", lora_rank=2)


def said(result):
    return " ".join(result.err.split())


@pytest.fixture
def train(cli, models):
    """From weights that bfloat16 holds exactly, as those of published models are."""
    shutil.copytree(models(), "base")
    AutoModelForCausalLM.from_pretrained("base", dtype=torch.bfloat16).float().save_pretrained("base")
    return ("train", "expo", *contract.small_flags("base"), "--steps", 1, "--set", "trl.warmup_steps=0")


def warm_start(rate, rank=2):
    shown = kit.write_jsonl("shown.jsonl", [{"prompt": "Say 1.", "completion": "1"}] * 2)
    stage = {"steps": 2, "batch_size": 2, "learning_rate": rate, "lora_rank": rank}
    return ("--demonstrations", shown, *kit.sets(**{f"warm_start__{name}": value for name, value in stage.items()}))


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("warmed", [False, True])
def test_an_export_that_would_round_the_update_away_is_refused(cli, train, rank, warmed):
    cli(*train, *(warm_start(0.02) if warmed else ()), *kit.sets(lora_rank=rank, learning_rate=2e-6), "--out", "run")
    refusal = said(cli("export", "run", "--out", "half", "--dtype", "bfloat16", code=2))
    assert "--dtype float32" in refusal and ("--adapter" in refusal) == bool(rank) and not list(Path().glob("*half*"))
    with pytest.raises(UserError, match="Rounding to bfloat16"):
        grpo_recipes.load("run").export("half", dtype="bfloat16")
    if rank:
        cli("export", "run", "--out", "half", "--dtype", "bfloat16", "--adapter")


def test_a_large_update_is_exported_in_bfloat16_and_a_tiny_adapter_not_in_float16(cli, train):
    cli(*train, *kit.sets(lora_rank=2, learning_rate=0.02), "--out", "large")
    cli("export", "large", "--out", "half", "--dtype", "bfloat16")
    assert {weight.dtype for weight in kit.weights("half").values()} == {torch.bfloat16}
    cli(*train, *kit.sets(lora_rank=2, learning_rate=1e-8), "--out", "tiny-step")
    assert "keeps only" in said(cli("export", "tiny-step", "--out", "never", "--dtype", "float16", "--adapter", code=2))


def test_what_was_learned_on_4_bits_reaches_the_next_stage_the_next_run_and_the_exports(cli, train, monkeypatch):
    ends, starts, finish, load = [], [], supervised._finish, Policies.load

    def finishing(job, trainer, folder):
        finish(job, trainer, folder)
        ends.append(trainer.model.eval()(IDS).logits)

    def loading(*given, **options):
        policies = load(*given, **options)
        if options.get("training"):
            starts.append((policies.first.module, policies.first.module(IDS).logits))
            assert sum(weight.dtype == torch.uint8 for weight in policies.first.module.parameters()) == 14
        return policies

    monkeypatch.setattr(supervised, "_finish", finishing)
    monkeypatch.setattr(Policies, "load", loading)
    train = (*train, *FOUR_BITS, "--set", "learning_rate=0.003")
    cli(*train, *warm_start(0.003), "--out", "run")
    kit.assert_close(starts[0][1], ends[0])
    trained = starts[0][0].eval()(IDS).logits
    assert not contract.not_saved("run")

    cli("export", "run", "--out", "merged")
    kit.assert_close(AutoModelForCausalLM.from_pretrained("merged")(IDS).logits, trained)
    cli("export", "run", "--out", "adapter", "--adapter")
    assert "BitsAndBytesConfig" not in Path("adapter/README.md").read_text()
    kit.assert_close(AutoModelForCausalLM.from_pretrained("adapter")(IDS).logits, trained)
    for start in ("run", "adapter"):
        cli(*train, "--model", start, "--out", f"after-{start}")
        kit.assert_close(starts[-1][1], trained)


def test_a_run_does_not_round_the_full_weights_of_the_run_before_it_to_4_bits(cli, train):
    cli(*train, "--out", "first")
    again = (*train, *FOUR_BITS, "--model", "first", "--out", "run")
    assert "--set quantize=null" in said(cli(*again, code=2))
    cli(*again, "--resume", "--set", "quantize=null")


def test_a_stage_does_not_round_a_small_warm_start_to_bfloat16(cli, train):
    train = (*train, *kit.sets(lora_rank=2, dtype="bfloat16"))
    cli(*train, *warm_start(0.02), "--out", "large")
    small = (*train, *warm_start(2e-6), "--out", "run")
    assert "--set dtype=float32" in said(cli(*small, code=2))
    cli(*small, "--resume", "--set", "dtype=float32")
