"""A model takes the tree by the layers that it has, whatever its class."""

import families
import kit
import pytest
import torch
import transformers
from grpo_recipes.common.kernels import matmul, native
from grpo_recipes.common.sampling import probe
from grpo_recipes.common.scoring.network import Network
from grpo_recipes.common.scoring.packing import make_packs
from grpo_recipes.common.scoring.score import score
from grpo_recipes.common.scoring.tree import parts, recurrent
from grpo_recipes.common.text.chat import Chat
from trees import assert_equals_the_padded_path, engine_for, random_samples, two_turns


def probed(model, processor):
    network = Network(model, Chat(processor))
    probe.enable_sharing(network)
    return network


def built(name, **changes):
    return probed(*families.build(name, **changes)[::-1])


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("granitemoehybrid", {"position_embedding_type": "rope", "residual_multiplier": 0.3, "logits_scaling": 4.0}),
        ("qwen3_5_text", {}),
    ],
)
def test_a_hybrid_class_with_attention_alone_takes_the_tree(name, changes):
    network = built(name, layer_types=["full_attention"] * 2, **changes)
    assert network.shares and not network.recurrent_layers
    assert_equals_the_padded_path(network, random_samples(network.chat, 1), 40)


@pytest.mark.parametrize(
    ("name", "changes"),
    [("granitemoehybrid", {}), ("falcon_h1", {}), ("qwen3_5_text", {})]
    + [
        pytest.param(*case, marks=pytest.mark.slow)
        for case in [("bamba", {}), ("nemotron_h", {}), ("falcon_h1", {"mamba_rms_norm": True}), ("qwen3_next", {})]
    ],
)
def test_recurrent_layers_equal_the_padded_path(monkeypatch, name, changes):
    monkeypatch.setattr(recurrent, "CHUNK", 7)
    monkeypatch.setattr(recurrent, "DELTA_CHUNK", 5)
    processor, model = families.build(name, **changes)
    for path, parameter in model.named_parameters():  # As initialised, most heads forget within a token.
        if path.endswith(("A_log", "dt_bias", ".D", "conv1d.bias")):
            parameter.data.normal_(-2 * path.endswith("A_log"))
    network = probed(model, processor)
    assert network.shares and network.recurrent_layers
    drawn = two_turns(network, engine_for(network))
    assert_equals_the_padded_path(network, random_samples(network.chat, 1), 10**6)
    network.module.train().gradient_checkpointing_enable({"use_reentrant": False})
    samples = random_samples(network.chat, 4, count=11)
    assert any(child.children for pack in make_packs(network, samples, 16) for child in pack.children)
    assert_equals_the_padded_path(network, samples, 16)
    network.shares = False
    sampled = [logprob for sample in drawn for logprob in sample.sampler_logprobs]
    assert score(network, drawn).logprobs.tolist() == pytest.approx(sampled, abs=2e-4)


@pytest.mark.parametrize("name", ["granitemoehybrid", "falcon_h1", "nemotron_h"])
def test_mamba_layers_take_adapters(name):
    network = kit.network_of(name, lora=True)
    assert network.shares
    assert_equals_the_padded_path(network, random_samples(network.chat, 1), 25)


def test_a_model_without_attention_takes_the_tree():
    network = built("granitemoehybrid", layer_types=["linear_attention"] * 2)
    assert network.shares
    assert_equals_the_padded_path(network, random_samples(network.chat, 1), 25)


@pytest.mark.parametrize(
    ("name", "lora", "norms"),
    [("gemma3_text", False, 6), ("qwen3_5_text", True, 2), ("olmo3", False, 4), ("cohere", False, 0)],
)
def test_any_layer_s_products_and_rms_norms_run_on_the_fast_kernels(monkeypatch, name, lora, norms):
    monkeypatch.setattr(matmul, "SMALLEST", 0)
    monkeypatch.setattr(matmul, "FEWEST_ROWS", 0)
    monkeypatch.setattr(matmul, "_blas_is_slower", lambda: True)
    network, calls, onednn = kit.network_of(name, lora), [], matmul._onednn
    if not (native.library() and matmul.suits_onednn(torch.ones(1), torch.float32)):
        pytest.skip("needs a C compiler and oneDNN")
    for path, parameter in network.module.named_parameters():
        if "norm" in path:
            parameter.data += torch.linspace(-0.3, 0.3, len(parameter))
    layer, samples = network.decoder.layers[0], random_samples(network.chat, 1)
    assert sum("Norm" in type(part).__name__ for part in parts.faster_parts(layer)) == norms
    monkeypatch.setattr(matmul, "_onednn", lambda weight, *rest: calls.append(weight) or onednn(weight, *rest))
    assert_equals_the_padded_path(network, samples, 10**6)
    assert any(weight is layer.mlp.down_proj.weight for weight in calls)
    network.module.train().gradient_checkpointing_enable({"use_reentrant": False})
    assert_equals_the_padded_path(network, samples, 16)
    assert not any("forward" in vars(part) for part in network.decoder.modules())


def test_a_recurrent_layer_is_known_by_its_parts():
    processor, model = families.build("lfm2")
    layer = model.model.layers[0].conv
    layer.__class__ = type("Renamed", (type(layer),), {})
    assert probed(model, processor).shares


def test_one_unknown_recurrent_layer_keeps_a_model_off_the_tree(notices):
    processor, model = families.build("lfm2", layer_types=["conv", "full_attention", "conv"], num_hidden_layers=3)
    model.model.layers[2].conv.add_module("other", transformers.activations.ACT2FN["relu"])
    assert not probed(model, processor).shares and "recurrent layers of an unknown kind" in notices.text


def test_mamba_1_is_not_taken_for_mamba_2(notices):
    network = built("jamba", attn_layer_offset=1, attn_layer_period=2, num_experts=1, use_mamba_kernels=False)
    assert not network.shares and "recurrent layers of an unknown kind" in notices.text


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("llava", "gemma3_text", None),
        ("gemma3", "gemma3_text", "an image's tokens attend to later ones"),
        ("gemma4", "gemma4_text", "its layers look up each token's id"),
    ],
)
def test_images_are_refused_for_what_a_model_does_with_them(name, text, reason):
    tokenizer, decoder = families.build(text)
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(name, text_config=decoder.config, vision_config=vision)
    network = Network(transformers.AutoModelForImageTextToText.from_config(config), Chat(tokenizer))
    assert probe._image_reason(network) == reason
