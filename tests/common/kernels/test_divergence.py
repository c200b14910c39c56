"""The CPU's KL divergence over tiles of the vocabulary equals the plain formula."""

import kit
import numpy as np
import pytest
import torch
from grpo_recipes.common.kernels import divergence as kernel
from grpo_recipes.common.kernels import vocabulary
from grpo_recipes.common.kernels.vocabulary import LogitTransform
from grpo_recipes.common.scoring.divergence import Distribution, Head, divergence


def distribution(seed, width, transform=LogitTransform(), trained=False):  # noqa: B008
    draw = torch.Generator().manual_seed(seed)
    states, weight = (torch.randn(rows, width, generator=draw).requires_grad_(trained) for rows in (9, 1300))
    return Distribution(states, np.arange(9), 0.7, Head(weight, None, transform))


@pytest.fixture
def tiled(monkeypatch):
    """The calls of the kernel, which gets three tiles."""
    calls, apply = [], kernel._TiledKL.apply
    monkeypatch.setattr(vocabulary, "CPU_TILE", 1)
    monkeypatch.setattr(kernel._TiledKL, "apply", lambda *given: calls.append(1) or apply(*given))
    return calls


@pytest.mark.parametrize(("cap", "calls"), [(None, 1), (5.0, 0)])
def test_value_and_gradients(tiled, cap, calls):
    ours, theirs = distribution(0, 16, LogitTransform(0.5), True), distribution(1, 24, LogitTransform(2.0, cap))
    log_p, log_q = (side.logits(torch.arange(9)).log_softmax(-1) for side in (ours, theirs))
    found = [
        (kl, *torch.autograd.grad(kl @ torch.linspace(-1, 2, 9), (ours.states, ours.head.weight)))
        for kl in (divergence(ours, theirs, {}), (log_p.exp() * (log_p - log_q)).sum(-1))
    ]
    for actual, expected in zip(*found, strict=True):
        kit.assert_close(actual, expected)
    assert len(tiled) == calls


def test_a_student_that_equals_its_teacher_gets_no_gradient_at_all(tiled):
    ours = distribution(0, 16, trained=True)
    (kl := divergence(ours, distribution(0, 16), {})).sum().backward()
    assert not (kl.any() or ours.states.grad.any() or ours.head.weight.grad.any())
