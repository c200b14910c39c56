"""Random token trees, and comparisons with the padded path."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import kit
import numpy as np
import pytest
import torch
from grpo_recipes.common.samples import Prompt, Sample, user
from grpo_recipes.common.sampling.decoding.engine import LocalEngine
from grpo_recipes.common.sampling.generation import Sampler, Sampling
from grpo_recipes.common.scoring.packing import each_pack, make_packs
from grpo_recipes.common.scoring.score import score

LETTERS = ("a", "b", "c", "d", "e")


def distinct(sequences):
    return len({tuple(ids[:end]) for ids in sequences for end in range(1, len(ids) + 1)})


@contextmanager
def counted(network):
    tokens = []
    with network.decoder.register_forward_hook(lambda _, __, output: tokens.append(output[0].shape[1])):
        yield tokens


def random_sequences(draw, count, longest=30):
    """Each continues a random part of an earlier one, with few distinct tokens, so that more is shared by chance."""
    sequences = [[10, 11]]
    for _ in range(count):
        earlier = sequences[draw.integers(len(sequences))]
        kept = earlier[: max(2, len(earlier) - draw.choice([0, 1, 3, 20]))]
        sequences.append(kept + draw.integers(10, 13, draw.choice([0, 1, 3, longest])).tolist())
    return sequences


def random_samples(chat, seed, count=9):
    draw, samples = np.random.default_rng(seed), []
    starts = [Prompt(()), *kit.prompts_for(chat)[2:]]
    if chat.sees_images:  # The same first image and ids, then another image.
        starts.append(chat.prompt([user("And", kit.noise(1, (120, 60)), "or", kit.noise(2), "?")]))
    for ids in random_sequences(draw, count):
        cut = draw.integers(1, len(ids))
        mask = [*(draw.random(len(ids) - cut - 1) < 0.7).tolist(), True]
        samples.append(Sample(starts[draw.integers(len(starts))].extended(ids[:cut]), ids[cut:], mask, temperature=0.7))
    return samples


def numbers(network, samples, budget, prefix_packs=True):
    """Log-probabilities, entropies, and the gradient of a loss that ties each sample's tokens together."""
    found = {}

    def forward(pack):
        scored = score(network, pack, entropy=True)
        loss, lengths = 0 * scored.logprobs.sum(), [sample.length for sample in pack.samples]
        parts = (x.split(lengths) for x in scored[:2]) if lengths else ((), ())
        for sample, logprobs, entropy in zip(pack.samples, *parts, strict=True):
            found[sample] = torch.stack([logprobs, entropy]).detach()
            loss = loss + (samples.index(sample) - 2.5) * logprobs.mean() ** 2 + entropy.sum()
        return loss

    each_pack(make_packs(network, samples, budget, prefix_packs), forward)
    gradient = torch.cat([p.grad.flatten() for p in network.module.parameters() if p.grad is not None])
    network.module.zero_grad()
    return *torch.cat([found[sample] for sample in samples], dim=1), gradient


def assert_equals_the_padded_path(network, samples, budget, prefix_packs=True, tolerance=1e-4):
    fast = numbers(network, samples, budget, prefix_packs)
    network.shares = False
    try:
        for actual, expected in zip(fast, numbers(network, samples, 10**6), strict=True):
            kit.assert_close(actual, expected, tolerance)
    finally:
        network.shares = True


def engine_for(network, rows=64):
    policies = SimpleNamespace(use=lambda name: network, distinct=[network], networks={"default": network})
    return LocalEngine(policies, rows)


def two_turns(network, engine, keeping=None):
    chat = network.chat
    sampler = Sampler(engine, chat, Sampling(12, temperature=0.5, top_k=3, stop=LETTERS))
    rulebook = "Step by step. " * 8
    images = [[kit.noise(0)], [kit.noise(0)], [kit.noise(1)]] if chat.sees_images else [[], [], []]
    prompts = [chat.prompt([user(rulebook, *shown, "The sum " * i)]) for i, shown in enumerate(images)]
    with engine.session(), keeping or nullcontext():
        first = [sample for group in sampler.sample(prompts, 5) for sample in group]
        second = sampler.sample([sample.context(chat.encode("then give")) for sample in first], 2)
    return first + [sample for group in second for sample in group]


def assert_same_draws(actual, expected):
    assert [sample.ids for sample in actual] == [sample.ids for sample in expected]
    for sample, other in zip(actual, expected, strict=True):
        assert sample.sampler_logprobs == pytest.approx(other.sampler_logprobs, abs=2e-4)
