"""Random token trees against the padded path, and what each pass sends through the decoder."""

from dataclasses import replace
from functools import cache
from unittest import mock

import kit
import numpy as np
import pytest
import torch
from grpo_recipes.common.kernels import matmul as kernels
from grpo_recipes.common.kernels import vocabulary
from grpo_recipes.common.samples import Prompt, Sample
from grpo_recipes.common.sampling.decoding import cascade, prefix_cache
from grpo_recipes.common.sampling.decoding.engine import LocalEngine, generate
from grpo_recipes.common.sampling.generation import Request, Sampler, Sampling
from grpo_recipes.common.scoring import fused, projections
from grpo_recipes.common.scoring import network as network_module
from grpo_recipes.common.scoring.packing import each_pack, make_packs
from grpo_recipes.common.scoring.projection_cache import CachedProjections
from grpo_recipes.common.scoring.score import score
from grpo_recipes.common.scoring.tree.attention import AttentionOptions, TreeAttention
from grpo_recipes.common.scoring.tree.layout import TokenPath, TokenTree
from grpo_recipes.common.training.update import Updater
from hypothesis import given, settings
from hypothesis import strategies as st
from trees import (
    assert_equals_the_padded_path,
    assert_same_draws,
    counted,
    distinct,
    engine_for,
    numbers,
    random_samples,
    random_sequences,
    two_turns,
)

shared_network = cache(kit.network_of)


def attention_over(sequences, window=None):
    tree = TokenTree([TokenPath(np.array(ids), np.arange(len(ids))) for ids in sequences])
    attention, blank = TreeAttention(tree), torch.zeros(len(tree), 1, len(tree))
    with mock.patch("grpo_recipes.common.kernels.native.HEAD_SIZES", ()):
        weights = attention.attend(None, blank, blank, torch.eye(len(tree))[:, None], AttentionOptions(1.0, window))[
            :, 0
        ]
    return tree, weights, *attention.kernels.values()


@given(st.integers(0, 2**16), st.sampled_from([None, None, 1, 4, 25]))
def test_each_distinct_token_has_one_place_and_sees_its_ancestors_only(seed, window):
    sequences = random_sequences(np.random.default_rng(seed), 14)
    with mock.patch("grpo_recipes.common.scoring.tree.attention.PIECE_QUERIES", 7):
        tree, weights, _ = attention_over(sequences, window)
    assert len(tree) == distinct(sequences)
    visible = torch.zeros_like(weights)
    for slots in tree.slots:
        for depth, slot in enumerate(slots):
            visible[slot, slots[: depth + 1][-(window or 0) :]] = 1
    torch.testing.assert_close(weights, visible / visible.sum(1, keepdim=True))


def test_tiny_branches_read_one_copy_of_their_prefix_and_attention_is_linear_in_them():
    def shapes(count, length):
        return attention_over([[0] * 100 + [1 + i] * length for i in range(count)])[2].shapes

    assert shapes(9, 5) == [(1, 105, 105), (1, 40, 140)]
    areas = [np.prod(shapes(count, 10), axis=1).sum() for count in (6, 26, 46)]
    assert areas[2] - areas[1] == areas[1] - areas[0]


@settings(max_examples=25)
@given(st.integers(0, 2**16), st.sampled_from([1, 12, 40, 10**6]), st.booleans())
def test_a_random_tree_equals_the_padded_path_however_it_is_cut(seed, budget, prefix_packs):
    network = shared_network("llama")
    assert_equals_the_padded_path(network, random_samples(network.chat, seed), budget, prefix_packs)


@pytest.mark.parametrize(("lora", "checkpointing"), [(False, None), (True, False), (False, True)])
@pytest.mark.parametrize("name", kit.ARCHITECTURES)
def test_trunks_equal_the_padded_path_in_every_family(name, lora, checkpointing):
    network = kit.network_of(name, lora)
    network.module.train()
    if checkpointing is not None:
        network.module.gradient_checkpointing_enable({"use_reentrant": checkpointing})
    samples = random_samples(network.chat, 4, count=11)
    assert any(child.children for pack in make_packs(network, samples, 16) for child in pack.children)
    assert_equals_the_padded_path(network, samples, 16)


@given(st.integers(0, 2**16), st.booleans())
def test_packs_keep_every_sample_once_and_stay_within_the_budget(seed, shares):
    network = shared_network("llama")
    samples, seen = random_samples(network.chat, seed, count=30), []
    network.shares = shares
    packs, network.shares = make_packs(network, samples, 300), True

    def check(pack):
        seen.extend(pack.samples)
        assert pack.prefix_length + pack.tokens <= 300

    each_pack(packs, check)
    assert sorted(map(id, seen)) == sorted(map(id, samples))


@pytest.mark.parametrize("budget", [40, 150, 10**6])
def test_a_rulebook_larger_than_a_pack_and_equal_completions_go_through_once(budget):
    network, rulebook = shared_network("llama"), tuple(range(10, 110))
    samples = [
        Sample(Prompt((*rulebook, *[120 + problem] * 12)), [130 + member // 2] * 9, [True] * 9)
        for problem in range(4)
        for member in range(6)
    ]
    with counted(network) as tokens:
        numbers(network, samples, budget)
    assert sum(tokens) == 100 + 4 * (12 + 3 * 8)


@pytest.mark.parametrize("name", kit.ARCHITECTURES)
def test_a_second_turn_reads_only_new_tokens_and_draws_what_the_padded_path_does(monkeypatch, name):
    network = kit.network_of(name)
    monkeypatch.setattr(cascade, "LEVEL_TOKENS", 0)
    monkeypatch.setattr(kernels, "SMALLEST", 0)
    with counted(network) as tokens:
        drawn = two_turns(network, engine_for(network))
    assert sum(tokens) == distinct([path.keys.tolist() for path in network.paths(drawn)])
    network.shares = False
    assert_same_draws(drawn, two_turns(network, engine_for(network)))


def test_a_full_history_starts_afresh_and_changes_no_draw(monkeypatch):
    network = shared_network("qwen3")
    expected = two_turns(network, engine_for(network))
    monkeypatch.setattr(prefix_cache, "KEPT_TOKENS_PER_ROW", 25)
    assert_same_draws(two_turns(network, engine_for(network, rows=4)), expected)


def test_nothing_is_remembered_once_the_weights_may_have_changed():
    network = kit.network_of("llama")
    engine, requests = engine_for(network), [Request(Prompt(tuple(range(10, 40))), 0)]
    with engine.session():
        engine.generate(requests, Sampling(9), "default")
    for parameter in network.module.parameters():
        parameter.data.mul_(1.5)
    with engine.session():
        assert engine.generate(requests, Sampling(9), "default") == generate(network, requests, Sampling(9), 4)


def test_the_sampler_gives_what_a_pass_before_credit_would(models):
    recipe = kit.make_recipe("spine", updates_per_rollout=1)
    policies = kit.load_policies(models(), recipe.settings)
    chat, updater = policies.first.chat, Updater(policies, recipe.settings)
    first, second = kit.prompts_for(chat)
    (drawn,) = Sampler(LocalEngine(policies, 8), chat, Sampling(9, temperature=0.7, top_p=0.5)).sample([first], 3)
    moved, copies = drawn[0].under(second), [replace(sample, values={}) for sample in drawn]
    assert updater.fill_from_sampler([*drawn, moved]) == [moved]
    updater.prescore(copies, entropy=True)
    for sample, copy in zip(drawn, copies, strict=True):
        for name in ("logprobs", "entropy"):
            assert sample.values[name] == pytest.approx(copy.values[name], abs=1e-4)


def test_no_stop_token_is_drawn_before_the_least_length():
    network = kit.network_of("llama")
    network.chat.stop_ids = set(range(280))
    requests = [Request(Prompt((10, 11)), seed) for seed in range(6)]
    assert min(len(c.ids) for c in generate(network, requests, Sampling(9, min_new_tokens=4), rows=8)) == 5


DENSE_GRANITE = {"layer_types": ["full_attention"] * 2, "position_embedding_type": "rope", "residual_multiplier": 0.3}


@pytest.mark.parametrize(("bfloat16", "tolerance"), [(False, 1e-4), (True, 0.05)])
@pytest.mark.parametrize(
    ("name", "trained"),
    [
        ("llama", "all"),
        ("qwen2", "all"),
        ("qwen3", "lora"),
        ("qwen2", "mlp"),
        ("granite", "lora"),
        ("dense granite", "all"),
    ],
)
def test_the_fused_layer_equals_the_models_own(monkeypatch, name, trained, bfloat16, tolerance):
    name, changes = ("granitemoehybrid", DENSE_GRANITE) if name == "dense granite" else (name, {})
    network = kit.network_of(name, trained == "lora", bfloat16=bfloat16, **changes)
    for parameter in network.module.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter) * (parameter.ndim == 1)  # Gains and biases.
    if trained == "mlp":  # Frozen weights are loaded in the type that they compute in.
        network.module.to(torch.bfloat16 if bfloat16 else torch.float32).requires_grad_(False)
        network.decoder.layers[0].mlp.requires_grad_(True)
    monkeypatch.setattr(kernels, "SMALLEST", 0)
    monkeypatch.setattr(kernels, "FEWEST_ROWS", 0)
    assert len(fused.standard_layers(network.decoder)) == 2
    assert_equals_the_padded_path(network, random_samples(network.chat, 1), 40, tolerance=tolerance)
    drawn = two_turns(network, engine_for(network))
    network.shares = False
    sampled = torch.tensor(np.concatenate([sample.sampler_logprobs for sample in drawn]))
    kit.assert_close(sampled.float(), score(network, drawn).logprobs, tolerance)


@pytest.mark.parametrize("kept", [0, 2**15, 10**9])
def test_logits_may_be_kept_or_computed_again(monkeypatch, kept):
    network = kit.network_of("llama")
    network.module.resize_token_embeddings(1500, mean_resizing=False)
    monkeypatch.setattr(vocabulary, "CPU_TILE", 1)  # Three tiles.
    monkeypatch.setattr(vocabulary, "KEPT_LOGITS", kept)
    assert_equals_the_padded_path(network, random_samples(network.chat, 2), 10**6)


@pytest.mark.parametrize(
    ("name", "lora", "room", "budget"),
    [
        ("qwen2", False, 2**23, 10**6),
        ("qwen2", True, 2**18, 40),
        ("qwen3", True, 2**23, 40),
        ("llava", False, 2**19, 90),
    ],
)
def test_an_update_reuses_the_sampler_s_products_as_far_as_they_were_kept(monkeypatch, name, lora, room, budget):
    network, computed = kit.network_of(name, lora), []
    for parameter in network.module.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter) * (parameter.ndim == 1)  # Gains and biases.
    monkeypatch.setattr(kernels, "SMALLEST", 0)
    monkeypatch.setattr(network_module, "CACHE_BYTES", room)
    lookup = CachedProjections.lookup
    monkeypatch.setattr(
        CachedProjections, "lookup", lambda self, name: computed.extend(self.missing) or lookup(self, name)
    )
    samples = two_turns(network, engine_for(network), network.before_update(0))
    kept = network.proj_cache
    assert_equals_the_padded_path(network, samples, budget)
    assert len(kept.used) == len(kept.rows) > 0 and not kept.stores
    assert bool(computed) == (kept.size == kept.capacity) == (room < 2**23)


@pytest.mark.parametrize("change", ["step", "adapter", "last number", "frozen number", "scale"])
def test_products_of_other_weights_are_not_reused(monkeypatch, change):
    network = kit.network_of("llama", lora=True)
    monkeypatch.setattr(kernels, "SMALLEST", 0)
    network.module.add_adapter("other", network.module.peft_config["default"])
    samples = two_turns(network, engine_for(network), network.before_update(0))
    down = network.decoder.layers[0].mlp.down_proj
    if change == "step":
        score(network, samples[:1]).logprobs.sum().backward()
        torch.optim.AdamW(network.module.parameters(), 0.1, fused=True).step()
        network.module.zero_grad()
    elif change == "adapter":
        network.module.set_adapter("other")
    elif change == "scale":
        down.scaling["default"] *= 9
    else:
        (down.base_layer if change == "frozen number" else down.lora_B["default"]).weight.data[-1, -1] += 5
    assert network.proj_cache.stores
    assert_equals_the_padded_path(network, samples, 10**6)


def test_a_frozen_base_is_repacked_only_when_it_changes(monkeypatch):
    network, packed, prepared = kit.network_of("llama", lora=True), [], projections.prepared
    monkeypatch.setattr(projections, "prepared", lambda *given: packed.append(1) or prepared(*given))
    network.frozen_products.clear()
    two_turns(network, engine_for(network))
    once, down = len(packed), network.decoder.layers[0].mlp.down_proj
    for changed, times in ((down.lora_B["default"], 1), (down.base_layer, 2)):
        changed.weight.data[-1, -1] += 5
        drawn = two_turns(network, engine_for(network))
        sampled = torch.tensor(np.concatenate([sample.sampler_logprobs for sample in drawn]))
        kit.assert_close(sampled.float(), score(network, drawn).logprobs)
        assert len(packed) == times * once > 0


@pytest.mark.parametrize("room", [1, 2])
@pytest.mark.parametrize("name", ["idefics3", "qwen2_5_vl", "qwen3_vl", "llava"])
def test_an_update_goes_back_through_the_towers_pass_from_sampling(monkeypatch, name, room):
    network, encoded = kit.network_of(name), []
    samples = two_turns(network, engine_for(network))
    expected = numbers(network, samples, 40)
    network.weights_changed()
    monkeypatch.setattr(kernels, "SMALLEST", 0)
    monkeypatch.setattr(kernels, "FEWEST_ROWS", 0)
    with network.before_update(room * network.image_cost):
        assert_same_draws(two_turns(network, engine_for(network)), samples)
    run = network.vision._run
    monkeypatch.setattr(network.vision, "_run", lambda images, tokens: encoded.extend(images) or run(images, tokens))
    for actual, other in zip(numbers(network, samples, 10**6), expected, strict=True):
        kit.assert_close(actual, other, 1e-4)
    assert len(encoded) == 2 - room and not network.vision.graphs
