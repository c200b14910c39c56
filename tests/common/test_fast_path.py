"""The fast path against the plain one."""

from contextlib import nullcontext

import kit
import pytest
import torch
from grpo_recipes.common.model import activations, attention, scoring, vocabulary
from grpo_recipes.common.model.chat import Chat
from grpo_recipes.common.model.decoding import generate
from grpo_recipes.common.model.loading import lora_config
from grpo_recipes.common.model.network import Network
from grpo_recipes.common.model.packing import make_packs, tokens_in
from grpo_recipes.common.model.probe import enable_sharing
from grpo_recipes.common.model.sampler import Request, Sampling
from grpo_recipes.common.model.scoring import score
from grpo_recipes.common.samples import Prompt, Sample, user
from hypothesis import given
from hypothesis import strategies as st
from kit import network_of, numbers, pack_for, prompts_for
from peft import get_peft_model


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


@given(st.lists(st.tuples(st.integers(1, 40), st.lists(st.integers(0, 12), max_size=8)), min_size=1, max_size=3))
def test_a_token_sees_its_prefix_and_its_own_past_only(groups):
    spans, size = [], 0
    for prompt, lengths in groups:
        spans.append((prefix := range(size, size := size + prompt), range(0)))
        for length in lengths:
            spans.append((range(size, size := size + length), prefix))
    visible = torch.zeros(size, size)
    for own, prefix in spans:
        for token in own:
            visible[token, [*prefix, *range(own.start, token + 1)]] = 1
    blank, identity = torch.zeros(size, 1, size), torch.eye(size)[:, None]
    weights = attention.PackLayout(spans, torch.device("cpu")).attend(None, blank, blank, identity, 1.0)
    torch.testing.assert_close(weights[:, 0], visible / visible.sum(1, keepdim=True))


def test_short_suffixes_read_one_copy_of_their_prefix():
    suffixes = [(range(538 + 15 * i, 553 + 15 * i), range(538)) for i in range(8)]
    layout = attention.PackLayout([(range(538), range(0)), *suffixes], torch.device("cpu"))
    assert [batch.keys.numel() for batch in layout.batches] == [538, 538 + 8 * 15]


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


@pytest.mark.parametrize(("name", "reason"), [("mistral", "sliding_attention"), ("granite", "differ by")])
def test_a_model_that_cannot_share_falls_back_with_a_notice(name, reason, notices):
    network = network_of(name)
    assert not network.shares
    assert reason in notices.text
    prompt = prompts_for(network.chat)[1]
    (drawn,) = generate(network, [Request(prompt, 0)], Sampling(12), rows=4)
    scored = score(network, [Sample(prompt, drawn.ids, [True] * len(drawn.ids))])
    assert scored.logprobs.tolist() == pytest.approx(drawn.logprobs, abs=1e-4)


def test_full_vocabulary_kl_equals_the_plain_path():
    network, reference = network_of("llama", lora=True), network_of("llama")
    pack, found = pack_for(network.chat), []
    for shares in (True, False):
        network.shares = reference.shares = shares
        with torch.no_grad():
            against = score(reference, pack, keep=True)
        divergence = score(network, pack, against=against).divergence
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


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(1, 30)), min_size=1, max_size=40), st.booleans())
def test_packs_keep_every_sample_once_and_stay_within_the_budget(shapes, shared):
    samples = [Sample(Prompt((1,) * 10 * prompt), [2] * length, [True] * length) for prompt, length in shapes]
    packs = make_packs(samples, 80, shared)
    assert sorted(id(s) for pack in packs for s in pack) == sorted(map(id, samples))
    assert all(tokens_in(pack, shared) <= 80 for pack in packs)


def test_attention_grows_linearly_with_the_group():
    def area(size):
        suffixes = [(range(100 + 8 * i, 108 + 8 * i), range(100)) for i in range(size)]
        layout = attention.PackLayout([(range(100), range(0)), *suffixes], torch.device("cpu"))
        return sum(batch.queries.numel() * batch.keys.shape[1] for batch in layout.batches)

    assert area(80) - area(44) == area(44) - area(8)
