"""Windows, sinks, recurrent states and scaled logits on the tree, and what the probe keeps off it."""

import families
import kit
import numpy as np
import pytest
import torch
import transformers
from grpo_recipes.common.kernels import matmul
from grpo_recipes.common.kernels.vocabulary import LogitTransform
from grpo_recipes.common.samples import Prompt, Sample
from grpo_recipes.common.sampling.decoding import cascade, prefix_cache
from grpo_recipes.common.sampling.decoding.engine import generate
from grpo_recipes.common.sampling.generation import Request, Sampling
from grpo_recipes.common.sampling.probe import enable_sharing
from grpo_recipes.common.scoring import fused
from grpo_recipes.common.scoring import network as network_module
from grpo_recipes.common.scoring.network import Network
from grpo_recipes.common.scoring.packing import each_pack, make_packs
from grpo_recipes.common.scoring.projection_cache import CachedProjections
from grpo_recipes.common.scoring.score import score
from grpo_recipes.common.scoring.tree import attention
from grpo_recipes.common.scoring.tree.layout import TokenPath
from grpo_recipes.common.text.chat import Chat
from trees import (
    assert_equals_the_padded_path,
    assert_same_draws,
    counted,
    distinct,
    engine_for,
    random_samples,
    two_turns,
)


def probed(name, dtype=torch.float32, bfloat16=False, **changes):
    processor, model = families.build(name, **changes)
    network = Network(model.to(dtype), Chat(processor), bfloat16)
    enable_sharing(network)
    return network


@pytest.mark.parametrize(
    "name",
    ["granite", "gemma2", "gemma4_text", "gpt_oss", "qwen3_5", "lfm2"]
    + [
        pytest.param(name, marks=pytest.mark.slow)
        for name in ("cohere", "mistral", "gemma3_text", "olmo3", "qwen3_moe", "qwen3_5_moe_text", "lfm2_moe")
    ],
)
def test_scores_gradients_and_draws_equal_the_padded_path(monkeypatch, name):
    monkeypatch.setattr(attention, "PIECE_QUERIES", 7)
    monkeypatch.setattr(cascade, "LEVEL_TOKENS", 0)
    network = kit.network_of(name)
    assert network.shares and network.shares_images
    drawn = two_turns(network, engine_for(network))
    network.module.train()
    assert_equals_the_padded_path(network, random_samples(network.chat, 1), 10**6)
    network.module.gradient_checkpointing_enable({"use_reentrant": False})
    samples = random_samples(network.chat, 4, count=11)
    assert any(child.children for pack in make_packs(network, samples, 16) for child in pack.children)
    assert_equals_the_padded_path(network, samples, 16)
    network.shares = False
    assert_same_draws(drawn, two_turns(network, engine_for(network)))


def test_recurrent_states_cross_trunks_under_adapters():
    network = kit.network_of("qwen3_5_text", lora=True)
    assert_equals_the_padded_path(network, random_samples(network.chat, 1), 25)


@pytest.mark.parametrize("name", ["gemma3", "gemma4"])
def test_a_gemma_that_also_sees_images_shares_its_text(name):
    tokenizer, text = families.build(f"{name}_text")
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(name, text_config=text.config, vision_config=vision)
    network = Network(transformers.AutoModelForImageTextToText.from_config(config).eval(), Chat(tokenizer))
    enable_sharing(network)
    assert network.shares
    assert_equals_the_padded_path(network, random_samples(network.chat, 1), 40)


def test_the_fused_layer_keeps_to_a_window(monkeypatch):
    monkeypatch.setattr(matmul, "SMALLEST", 0)
    network = probed("qwen3", use_sliding_window=True, sliding_window=4, max_window_layers=1)
    assert network.shares and len(fused.standard_layers(network.decoder)) == 2
    assert_equals_the_padded_path(network, random_samples(network.chat, 1), 40)


@pytest.mark.parametrize("loaded", ["eager", "flash_attention_2"])
def test_the_model_keeps_the_attention_that_it_was_loaded_with(loaded):
    processor, model = families.build("qwen2")
    model.train().gradient_checkpointing_enable()
    network = Network(model, Chat(processor))
    expected = kit.numbers(network, [pack := kit.pack_for(network.chat)])
    model.config._attn_implementation = loaded  # FlashAttention is not installed, so any use of it would fail.
    enable_sharing(network)
    for actual, other in zip(kit.numbers(network, [pack]), expected, strict=True):
        kit.assert_close(actual, other)
    assert network.shares and model.config._attn_implementation == loaded


def test_the_divergence_from_a_reference_has_both_models_scale_and_cap():
    network, reference, found = kit.network_of("gemma2", lora=True), kit.network_of("gemma2"), []
    pack = kit.pack_for(network.chat)
    for shares in (True, False):
        network.shares = reference.shares = shares
        found += score(network, pack, against=[score(reference, pack, keep=True)]).divergences
    kit.assert_close(*found, 1e-3)


@pytest.mark.parametrize(
    ("name", "changes"),
    [("granite", {"logits_scaling": 1.1}), ("cohere", {}), ("gemma4_text", {"final_logit_softcapping": 30.0})],
)
def test_the_probe_notices_a_dropped_scale_or_cap_in_bfloat16(monkeypatch, notices, name, changes):
    small = {"dtype": torch.bfloat16, "bfloat16": True, "initializer_range": 0.02, **changes}
    assert probed(name, **small).shares
    monkeypatch.setattr(LogitTransform, "of", lambda config: LogitTransform())
    assert not probed(name, **small).shares
    assert "logits differ" in notices.text


@pytest.mark.parametrize("fault", ["packed layer", "window"])
def test_the_probe_reaches_what_only_longer_runs_use(monkeypatch, notices, fault):
    monkeypatch.setattr(matmul, "SMALLEST", 0)
    if fault == "window":
        attend, table = cascade.CascadeAttention.attend, cascade.CascadeAttention.table  # Native layers read the table.
        monkeypatch.setattr(cascade.CascadeAttention, "table", lambda self, module, window: table(self, module, None))
        monkeypatch.setattr(
            cascade.CascadeAttention, "attend", lambda *given: attend(*given[:-1], given[-1]._replace(window=None))
        )
    else:
        monkeypatch.setattr(fused.PackedLayer, "_normed", lambda self, number, x: x)
    network = probed("qwen2", bfloat16=True, use_sliding_window=True, sliding_window=4096, max_window_layers=0)
    assert not network.shares and "decoded tokens differ" in notices.text
    assert network.decoder.config.sliding_window == network.decoder.layers[0].self_attn.sliding_window == 4096


LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [4.0] * 16, "factor": 4.0}


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}, "dynamic positions"),
        ("phi3", {"rope_parameters": LONGROPE}, "longrope positions"),
        ("phimoe", {"sliding_window": 100, "num_local_experts": 2}, "not told its sliding window"),
    ],
)
def test_a_model_that_cannot_share_falls_back_with_a_notice(name, changes, reason, notices):
    network = probed(name, **changes)
    assert not network.shares and reason in notices.text
    prompt = kit.prompts_for(network.chat)[1]
    (drawn,) = generate(network, [Request(prompt, 0)], Sampling(12), rows=4)
    scored = score(network, [Sample(prompt, drawn.ids, [True] * len(drawn.ids))])
    assert scored.logprobs.tolist() == pytest.approx(drawn.logprobs, abs=1e-4)


@pytest.mark.parametrize("name", ["gemma3_text", "qwen3_5_text"])
def test_episodes_that_come_back_in_any_order_are_not_read_again(monkeypatch, name):
    """Their tokens are several times what is kept of single turns, and take several passes to read."""
    monkeypatch.setattr(prefix_cache, "KEPT_TOKENS_PER_ROW", 32)
    monkeypatch.setattr(prefix_cache, "PREFILL_TOKENS_PER_ROW", 8)
    network, draw = kit.network_of(name), np.random.default_rng(0)
    engine, system = engine_for(network), draw.integers(10, 280, 60).tolist()
    network.chat.stop_ids = set(range(10, 60))
    problems = [system + draw.integers(10, 280, 12).tolist() for _ in range(8)]
    waiting, turns, drawn = dict(enumerate(problems * 8)), [0] * 64, []
    with engine.session(), counted(network) as tokens:
        while waiting:
            ready = [episode for episode in waiting if draw.random() < 0.6]
            requests = [Request(Prompt(tuple(waiting[episode])), draw.integers(2**30)) for episode in ready]
            completions = engine.generate(requests, Sampling(4), "default")
            for episode, request, reply in zip(ready, requests, completions, strict=True):
                drawn.append(
                    Sample(request.prompt, reply.ids, [True] * len(reply.ids), sampler_logprobs=reply.logprobs)
                )
                waiting[episode] = [*request.prompt.ids, *reply.ids, *draw.integers(10, 280, 9).tolist()]
                turns[episode] += 1
                if turns[episode] == 1 + episode % 8:
                    del waiting[episode]
    assert sum(tokens) <= 1.05 * distinct([[*sample.prompt.ids, *sample.ids[:-1]] for sample in drawn])
    network.shares, last = False, drawn[-12:]
    sampled = [logprob for sample in last for logprob in sample.sampler_logprobs]
    assert score(network, last).logprobs.tolist() == pytest.approx(sampled, abs=2e-4)


def test_thousands_of_nested_prefixes_are_packed_with_little_repetition():
    network, seen, tokens = kit.network_of("llama"), [], []
    ids = np.random.default_rng(0).integers(10, 200, 2001).tolist()
    samples = [Sample(Prompt((*ids[:end], 250)), [ids[end]], [True]) for end in range(1, 2001)]
    each_pack(make_packs(network, samples, 256), lambda pack: seen.extend(pack.samples) or tokens.append(pack.tokens))
    assert sorted(map(id, seen)) == sorted(map(id, samples))
    assert sum(tokens) <= 4 * 4000


def test_decoding_takes_attention_scores_in_float32():
    """A GPU hands it bfloat16. Scores near 1,000 would be rounded to multiples of four."""
    torch.manual_seed(0)
    query, key, value = ((torch.randn(9, 1, 16) / 16 + bias).bfloat16() for bias in (16, 16, 0))
    kept, path = prefix_cache.PrefixCache(1), TokenPath(np.arange(8), np.arange(8))
    kept.write(0, "layer", key[:8], value[:8])
    decoding = cascade.CascadeAttention(kept, [path], [np.arange(8)], [{}], 4)
    decoding.advance([(0, 0)])
    actual = decoding.attend("layer", query[8:], key[8:], value[8:], attention.AttentionOptions(0.25))
    expected = (query[8].double() @ key[:, 0].double().T / 4).softmax(-1) @ value[:, 0].double()
    kit.assert_close(actual[0].float(), expected.float(), 0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("bfloat16", [False, True])
@pytest.mark.parametrize("name", ["gemma2", "gemma4_text", "gpt_oss", "qwen3_5_text", "lfm2"])
def test_on_a_gpu_scores_gradients_and_draws_equal_the_padded_path(name, bfloat16):
    network, tolerance = kit.network_of(name, False, "cuda", bfloat16), 0.15 if bfloat16 else 5e-3
    assert network.shares
    drawn = two_turns(network, engine_for(network))
    network.module.train().gradient_checkpointing_enable()
    assert_equals_the_padded_path(network, random_samples(network.chat, 4, count=5), 16, tolerance=tolerance)
    network.shares = False
    sampled = torch.tensor(np.concatenate([sample.sampler_logprobs for sample in drawn]))
    kit.assert_close(sampled.float(), score(network, drawn).logprobs.cpu(), tolerance)


def test_the_tree_s_attention_never_takes_cudnn_s_kernel(monkeypatch):
    """It plans for every new shape, and the drop-in leaves the switch for the whole process alone."""
    monkeypatch.setattr(
        attention.F, "scaled_dot_product_attention", lambda *_, **__: torch.backends.cuda.cudnn_sdp_enabled()
    )
    off_the_cpu = torch.zeros(1, 1, 2, 8, device="meta")
    with torch.nn.attention.sdpa_kernel([torch.nn.attention.SDPBackend.CUDNN_ATTENTION]):
        assert (
            attention._attended(off_the_cpu, off_the_cpu, off_the_cpu, None, attention.AttentionOptions(1.0)) is False
        )


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("name", sorted(set(families.SPECIAL) - {"llama", "granite"}))
def test_layers_that_are_not_fused_reuse_the_samplers_outputs(monkeypatch, name, lora):
    monkeypatch.setattr(matmul, "SMALLEST", 0)
    monkeypatch.setattr(network_module, "CACHE_BYTES", 2**18 if lora else 2**25)
    network, found, lookup = kit.network_of(name, lora), [], CachedProjections.lookup
    monkeypatch.setattr(CachedProjections, "lookup", lambda *given: found.append(lookup(*given)) or found[-1])
    samples = two_turns(network, engine_for(network), network.before_update(0))
    written = network.proj_cache.written
    assert len(written) >= 6 and set(written.values()) == {network.proj_cache.size}
    assert_equals_the_padded_path(network, samples, 40, tolerance=3e-4)  # Gemma 4 magnifies the sampler's rounding.
    assert any(found)


def test_outputs_are_kept_where_attention_has_no_native_kernel(monkeypatch):
    monkeypatch.setattr(matmul, "SMALLEST", 0)
    network = kit.network_of("llama", head_dim=24)
    samples = two_turns(network, engine_for(network), network.before_update(0))
    assert set(network.proj_cache.written.values()) == {network.proj_cache.size}
    assert_equals_the_padded_path(network, samples, 40)


def test_outputs_are_not_kept_for_a_model_with_dropout(monkeypatch):
    monkeypatch.setattr(matmul, "SMALLEST", 0)
    with (network := kit.network_of("mistral", attention_dropout=0.1)).before_update(0):
        assert network.proj_cache is None
