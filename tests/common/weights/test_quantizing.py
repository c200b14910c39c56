"""Adapters on 4-bit weights, with the real bitsandbytes."""

import contract
import kit
import pytest
import torch
from grpo_recipes.common.sampling.memory.budget import Budget
from grpo_recipes.common.sampling.memory.machine import Machine
from grpo_recipes.common.sampling.memory.shapes import shape_of
from grpo_recipes.common.sampling.policies import Policies
from grpo_recipes.common.settings import Settings
from grpo_recipes.common.weights.loading import load_chat, load_model
from transformers import AutoModelForCausalLM

FOUR_BITS = kit.sets(quantize="4bit", lora_rank=2, learning_rate=0.02, kl_weight=0.1)
IDS = torch.arange(20, 40)[None]


@pytest.fixture
def train(models, tmp_path):
    return ("train", "expo", *contract.small_flags(models(), tmp_path / "rows.jsonl"), "--steps", 4, *FOUR_BITS)


@pytest.mark.parametrize("name", ["qwen2", "llava"])
def test_the_tree_equals_the_padded_path_and_only_the_decoder_is_rounded(models, name):
    policies = kit.load_policies(models(name), Settings(quantize="4bit", lora_rank=2))
    kit.shake_adapters(policies)
    network = policies.first
    rounded = {weight for weight in network.module.parameters() if weight.dtype == torch.uint8}
    assert len(rounded) == 14 and rounded <= set(network.decoder.layers.parameters()) and network.shares
    pack = kit.pack_for(network.chat)
    fast = kit.numbers(network, [pack])
    network.shares = False
    for actual, expected in zip(fast, kit.numbers(network, [pack]), strict=True):
        kit.assert_close(actual, expected)


def test_the_estimate_counts_the_bytes_that_are_held(models):
    recipe = kit.make_recipe("expo", quantize="4bit")
    model = load_model(models(), recipe.settings, frozen=True)
    held = sum(w.nbytes + (w.quant_state.absmax.nbytes if w.dtype == torch.uint8 else 0) for w in model.parameters())
    shape = shape_of(model.config.to_dict())
    widened = 4 * shape.hidden * shape.inner
    estimate = Budget(recipe.workload(), shape, Machine(1, False), 1, bfloat16=False).evaluation()["weights"]
    assert estimate - widened == pytest.approx(held, rel=0.02)


def test_a_run_resumes_exactly(cli, train):
    contract.check_resume(cli, *train)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_export_gives_the_logits_that_were_trained(cli, train, models, monkeypatch, dtype):
    loaded, load = [], Policies.load
    monkeypatch.setattr(Policies, "load", lambda *a, **k: loaded.append(load(*a, **k)) or loaded[-1])
    cli(*train, *kit.sets(dtype=dtype, steps=2), "--out", "run")
    assert {weight.dtype for weight in kit.weights("run/model").values()} == {torch.float32}
    trained, tolerance = loaded[0].first.module.eval()(IDS).logits.float(), 1e-4 if dtype == "float32" else 0.03
    cli("export", "run", "--out", "merged")
    cli("export", "run", "--out", "adapter", "--adapter")
    assert {weight.dtype for weight in kit.weights("merged").values()} == {torch.float32}
    kit.assert_close(AutoModelForCausalLM.from_pretrained("merged")(IDS).logits, trained, tolerance)
    adapter = load("adapter", load_chat("adapter", Settings()), Settings(), {"default": True}).first.module
    kit.assert_close(adapter(IDS).logits, trained, tolerance)


def test_a_supervised_stage_needs_an_adapter_too(cli, models):
    train = ("train", "convrec", "--config", kit.small_config("convrec")[0], "--model", models(), *FOUR_BITS)
    assert "sft.lora_rank=16" in cli(*train, code=2).err
    cli(*train, *kit.sets(sft__lora_rank=2, sft__learning_rate=0.02), "--out", "run")
    assert not kit.same_weights("run/stages/sft/model", models())
    assert {weight.dtype for weight in kit.weights("run/stages/sft/model").values()} == {torch.float32}
