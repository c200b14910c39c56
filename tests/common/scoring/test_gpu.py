"""What differs on one GPU: kernels and bfloat16. Nothing is downloaded."""

import json
from pathlib import Path

import contract
import kit
import pytest
import torch
import trees
from grpo_recipes import recipes
from grpo_recipes.common.samples import Sample
from grpo_recipes.common.sampling.decoding import cascade
from grpo_recipes.common.sampling.decoding.engine import generate
from grpo_recipes.common.sampling.engines import choosing
from grpo_recipes.common.sampling.generation import Request, Sampling
from grpo_recipes.common.sampling.policies import Policies
from grpo_recipes.common.scoring.score import score
from grpo_recipes.common.settings import Settings
from grpo_recipes.common.weights.integrity import not_finite

pytestmark = pytest.mark.gpu
TOLERANCES = [("float32", 5e-3), ("bfloat16", 0.1)]


@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES)
@pytest.mark.parametrize(("lora", "checkpointing"), [(False, False), (False, True), (True, True)])
@pytest.mark.parametrize("name", kit.ARCHITECTURES)
def test_scores_and_gradients_equal_the_plain_path(name, lora, checkpointing, dtype, tolerance):
    network = kit.network_of(name, lora, "cuda", dtype == "bfloat16")
    assert network.shares
    network.module.train()
    if checkpointing:
        network.module.gradient_checkpointing_enable()
    pack = kit.pack_for(network.chat)
    fast = kit.numbers(network, [pack])
    network.shares = False
    for actual, expected in zip(fast, kit.numbers(network, [pack]), strict=True):
        kit.assert_close(actual, expected, tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES)
@pytest.mark.parametrize("budget", [16, 10**6])
@pytest.mark.parametrize("name", ["qwen3", "qwen3_vl"])
def test_a_random_tree_equals_the_padded_path(name, budget, dtype, tolerance):
    network = kit.network_of(name, False, "cuda", dtype == "bfloat16")
    network.module.train().gradient_checkpointing_enable()
    samples = trees.random_samples(network.chat, 3, count=11)
    trees.assert_equals_the_padded_path(network, samples, budget, tolerance=tolerance)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("name", kit.ARCHITECTURES)
def test_two_turns_draw_what_the_padded_path_does(monkeypatch, name, lora):
    network = kit.network_of(name, lora, "cuda")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(cascade, "LEVEL_TOKENS", 0)
    drawn = trees.two_turns(network, trees.engine_for(network))
    network.shares = False
    trees.assert_same_draws(drawn, trees.two_turns(network, trees.engine_for(network)))


@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES)
@pytest.mark.parametrize("shares", [True, False])
@pytest.mark.parametrize("name", kit.ARCHITECTURES)
def test_the_sampler_reports_the_models_own_probabilities(name, shares, dtype, tolerance):
    network = kit.network_of(name, False, "cuda", dtype == "bfloat16")
    network.shares = shares
    requests = [Request(prompt, seed) for seed, prompt in enumerate(kit.prompts_for(network.chat) * 3)]
    drawn = generate(network, requests, Sampling(max_new_tokens=36, stop=("a", "b", "c", "d", "e")), rows=64)
    assert len({len(completion.ids) for completion in drawn}) > 2  # Rows were dropped along the way.
    network.shares = False
    scored = score(
        network, [Sample(r.prompt, c.ids, [True] * len(c.ids)) for r, c in zip(requests, drawn, strict=True)]
    )
    sampled = torch.tensor([logprob for completion in drawn for logprob in completion.logprobs])
    assert (scored.logprobs.cpu() - sampled).abs().mean() < tolerance


@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES)
def test_the_gradient_equals_stock_grpo(models, tmp_path, dtype, tolerance):
    recipe = kit.make_recipe("expo", variant="grpo", dtype=dtype)
    policies = kit.load_policies(models(), recipe.settings)
    assert policies.first.device.type == "cuda" and policies.first.shares
    groups = kit.rollouts(policies.first.chat)
    _, gradient = kit.recipe_gradient(recipe, policies, groups)
    kit.assert_close(gradient, kit.stock_gradient(models(), groups, tmp_path)[1], tolerance)


def test_4_bit_weights_give_the_plain_paths_gradient(models):
    pytest.importorskip("bitsandbytes")
    policies = kit.load_policies(models("qwen2"), Settings(quantize="4bit", lora_rank=2))
    kit.shake_adapters(policies)
    network, pack = policies.first, kit.pack_for(policies.first.chat)
    assert network.device.type == "cuda" and network.shares
    fast = kit.numbers(network, [pack])
    network.shares = False
    for actual, expected in zip(fast, kit.numbers(network, [pack]), strict=True):
        kit.assert_close(actual, expected, 0.1)


def test_a_weight_that_is_not_finite_is_found_on_the_device():
    model = kit.build("llama")[1].to("cuda")
    assert not not_finite(model)
    model.model.norm.weight.data.fill_(torch.nan)
    assert not_finite(model) == ["model.norm.weight"]


def test_the_local_sampler_takes_fewer_rows_on_a_small_card(monkeypatch):
    recipe = kit.make_recipe("expo", engine="local", sample_rows=256, max_new_tokens=8192, lora_rank=2)
    policies, rows = Policies({"default": kit.network_of("llama", True, "cuda")}, ["default"]), []
    monkeypatch.setattr(choosing, "LocalEngine", lambda policies, most, *_: rows.append(most))
    for card in (80 * 2**30, 2 * 2**30):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda card=card: (card, card))
        choosing.open_engine(policies, recipe.workload())
    assert rows[0] == 256 > rows[1]


def test_attention_uses_no_kernel_that_plans_for_each_shape(models):
    network = kit.load_policies(models(), kit.make_recipe("expo").settings).first
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        kit.numbers(network, [kit.pack_for(network.chat)])
    kernels = {event.key for event in profile.key_averages() if "attention" in event.key}
    assert kernels and not any("cudnn" in kernel for kernel in kernels)


@pytest.mark.parametrize("settings", [{}, {"lora_rank": 4, "trl__gradient_checkpointing": True}], ids=["full", "lora"])
@pytest.mark.parametrize("method", recipes.names())
def test_every_recipe_trains_in_bfloat16(cli, models, method, settings):
    config, model = kit.small_config(method)
    train = ("train", method, "--config", config, "--model", models(model), "--out", "run")
    cli(*train, *kit.sets(engine="local", **settings))
    assert json.loads(Path("run/run.json").read_text())["hardware"]["gpu"]
    assert all(weight.isfinite().all() for weight in kit.weights("run/model").values())
    assert any(record["grad_norm"] > 0 for record in contract.history("run"))
    assert all(record.get("sampler_gap", 0) < 0.1 for record in contract.history("run"))
    cli("eval", method, "--run", "run")
    cli("export", "run", "--out", "exported")
