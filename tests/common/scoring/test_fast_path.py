"""The fast path against the plain one."""

from contextlib import nullcontext

import kit
import pytest
import torch
from grpo_recipes.common.kernels import activations, vocabulary
from grpo_recipes.common.samples import Sample, user
from grpo_recipes.common.sampling.decoding.engine import generate
from grpo_recipes.common.sampling.generation import Request, Sampling
from grpo_recipes.common.sampling.probe import enable_sharing
from grpo_recipes.common.scoring import score as scoring
from grpo_recipes.common.scoring.network import Network
from grpo_recipes.common.scoring.score import score
from grpo_recipes.common.scoring.tree import attention
from grpo_recipes.common.text.chat import Chat
from grpo_recipes.common.weights.loading import lora_config
from kit import network_of, numbers, pack_for, prompts_for
from peft import get_peft_model
from trees import assert_equals_the_padded_path


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("name", kit.ARCHITECTURES)
def test_scores_and_gradients_equal_the_plain_path(name, lora, checkpointing):
    network = network_of(name, lora)
    assert network.shares
    network.module.train()
    if checkpointing:
        network.module.gradient_checkpointing_enable()
    pack = pack_for(network.chat)
    fast = numbers(network, [pack])
    network.shares = False
    for packs in ([pack], [[sample] for sample in pack]):
        for actual, expected in zip(fast, numbers(network, packs), strict=True):
            kit.assert_close(actual, expected)


def test_long_spans_scored_one_by_one_give_the_same(monkeypatch):
    network = network_of("llama")
    batched = numbers(network, [pack_for(network.chat)])
    monkeypatch.setattr(attention, "BATCH_AREA", 1)
    for actual, expected in zip(numbers(network, [pack_for(network.chat)]), batched, strict=True):
        kit.assert_close(actual, expected)


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("trained_head", [False, True])
@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)], ids=["logprobs", "entropy", "both"])
def test_a_tiled_vocabulary_equals_the_whole_softmax(monkeypatch, used, trained_head, biased):
    monkeypatch.setattr(vocabulary, "CPU_TILE", 1)  # Tiles of 512, 512 and 76.
    torch.manual_seed(0)
    targets = torch.tensor([0, 511, 512, 512, 1023, 1024, 1099])
    hidden, weight = (3 * torch.randn(7, 32)).requires_grad_(), torch.randn(1100, 32, requires_grad=trained_head)
    bias = torch.randn(1100) if biased else None
    every = (torch.nn.functional.linear(hidden, weight, bias).double() / 0.7).log_softmax(-1)
    whole = every[range(7), targets].float(), -(every.exp() * every).sum(-1).float()
    found = []
    for outputs in (vocabulary.project(hidden, weight, bias, targets, 0.7, entropy=1 in used), whole):
        values = torch.cat([outputs[i] for i in used])
        inputs = (hidden, weight) if trained_head else (hidden,)
        found.append((values, *torch.autograd.grad(values @ torch.linspace(-1, 2, len(values)), inputs)))
    for actual, expected in zip(*found, strict=True):
        kit.assert_close(actual, expected)


@pytest.mark.parametrize("bfloat16", [False, True])
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("name", ["qwen3", "idefics3"])
def test_recomputed_activations_change_no_bit(monkeypatch, name, lora, bfloat16):
    network = network_of(name, lora, "cpu", bfloat16)
    monkeypatch.setattr(activations, "RELEASE_BYTES", 2**16)
    lean = numbers(network, [pack_for(network.chat)])
    monkeypatch.setattr(scoring, "lean_activations", lambda device: nullcontext())
    assert all(map(torch.equal, lean, numbers(network, [pack_for(network.chat)])))


def test_a_gated_product_is_not_kept_for_the_backward_pass():
    gate, up, weight = (torch.randn(shape, requires_grad=True) for shape in ((1, 4, 8), (1, 4, 8), (2, 8)))
    with activations.lean_activations(torch.device("cpu")):
        product = torch.nn.functional.silu(gate) * up
        output = torch.nn.functional.linear(product, weight)
    expected = product[0].detach().sum(0).expand(2, -1)
    product.data.zero_()
    output.sum().backward()
    torch.testing.assert_close(weight.grad, expected)


@pytest.mark.parametrize("name", kit.ARCHITECTURES)
def test_sampling_equals_the_plain_path_however_it_is_batched(name):
    network = network_of(name)
    prompts = prompts_for(network.chat)
    requests = [Request(prompt, seed) for seed, prompt in enumerate(prompts * 3 + prompts[:1])]
    sampling = Sampling(max_new_tokens=36, temperature=0.6, stop=("a", "b", "c", "d", "e"))
    fast = generate(network, requests, sampling, rows=64)
    assert len({len(completion.ids) for completion in fast}) > 2  # Rows were dropped along the way.
    assert [c.ids for c in generate(network, requests, sampling, rows=2)] == [c.ids for c in fast]
    network.shares = False
    for actual, expected in zip(fast, generate(network, requests, sampling, rows=64), strict=True):
        assert (actual.ids, actual.truncated) == (expected.ids, expected.truncated)
        assert actual.logprobs == pytest.approx(expected.logprobs, abs=1e-4)


def test_full_vocabulary_kl_equals_the_plain_path():
    network, reference = network_of("llama", lora=True), network_of("llama")
    pack, found = pack_for(network.chat), []
    for shares in (True, False):
        network.shares = reference.shares = shares
        with torch.no_grad():
            against = score(reference, pack, keep=True)
        (divergence,) = score(network, pack, against=[against]).divergences
        weight = next(p for p in network.module.parameters() if p.requires_grad)
        found.append((divergence, *torch.autograd.grad(divergence.sum(), weight)))
    for actual, expected in zip(*found, strict=True):
        kit.assert_close(actual, expected, 1e-3)


@pytest.mark.parametrize("shares", [True, False])
def test_images_matter_and_a_sampled_placeholder_is_harmless(shares):
    network = network_of("idefics3")
    network.shares, chat = shares, network.chat
    ids = [20, network.base.config.image_token_id, 21]
    pack = [Sample(chat.prompt([user(kit.noise(seed), "?")]), ids, [True] * 3) for seed in (0, 1)]
    first, second = score(network, pack).logprobs.view(2, 3)
    assert first.isfinite().all()
    assert (first - second).abs().max() > 1e-3


@pytest.mark.parametrize(("frozen", "passes"), [(True, 1), (False, 2)])
def test_an_image_is_encoded_once_per_group_and_once_per_step_when_frozen(frozen, passes):
    processor, model = kit.build("idefics3")
    network = Network(get_peft_model(model, lora_config(model, 2, None)) if frozen else model, Chat(processor))
    enable_sharing(network)
    calls = []
    model.model.vision_model.register_forward_hook(lambda *_: calls.append(1))
    prompt = network.chat.prompt([user(kit.noise(0), "?")])
    drawn = generate(network, [Request(prompt, seed) for seed in range(8)], Sampling(3), rows=8)
    score(network, [Sample(prompt, c.ids, [True] * len(c.ids)) for c in drawn])
    assert len(calls) == passes


def test_a_packs_images_are_encoded_in_one_batch():
    network, batches = network_of("llava"), []
    network.base.model.vision_tower.register_forward_hook(lambda _, __, out: batches.append(len(out[0])))
    score(network, [Sample(network.chat.prompt([user(kit.noise(seed % 3), "?")]), [20], [True]) for seed in range(6)])
    assert batches == [3]


@pytest.mark.parametrize("bfloat16", [False, True])
def test_the_probe_notices_image_features_that_miss_a_layer(monkeypatch, notices, bfloat16):
    assert network_of("qwen3_vl", bfloat16=bfloat16).shares_images
    features = Network._features
    monkeypatch.setattr(Network, "_features", lambda *arguments: features(*arguments)[:, :1])
    network = network_of("qwen3_vl", bfloat16=bfloat16)
    assert "differ by" in notices.text
    assert [network.uses_tree([prompt]) for prompt in prompts_for(network.chat)] == [True, True, False, False]
    if not bfloat16:
        assert_equals_the_padded_path(network, pack_for(network.chat), 40)
