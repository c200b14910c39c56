"""A linear layer with its gradient on a CPU, together with its adapter and the norm or gate before it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import rowwise
from .matmul import compute_type, product, suits_onednn, weight_gradient

Product = Callable[[Tensor], Tensor]
Lookup = Callable[[Product, Tensor], Tensor]
"""Applies a function to the rows of x, except to those whose results are cached."""
GATE = "gate"


def joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat(tensors) if tensors[1:] else tensors[0]


def project(
    x: Tensor,
    weights: list[Tensor],
    bias: Tensor | None,
    adapter: tuple[Tensor, Tensor] | None = None,
    first: Any = None,
    lookup: Lookup | None = None,
) -> Tensor:
    """u·Wᵀ + bias + u·Aᵀ·Bᵀ, for W the `weights` joined. u is x after `first`: an RMS norm, `GATE`, or None."""
    rows, gain = x if x.ndim == 2 else x.reshape(-1, x.shape[-1]), getattr(first, "weight", None)
    y = _Projected.apply(lookup, first, rows, gain, bias, *adapter or (None, None), *weights)
    return y if x.ndim == 2 else y.view(*x.shape[:-1], y.shape[1])


def linear_forwards(modules: list[torch.nn.Module]) -> dict[torch.nn.Module, Product]:
    """Forward passes on oneDNN for the plain linear layers among `modules`, when they compute in float32."""
    return {
        module: partial(project, weights=[module.weight], bias=module.bias)
        for module in modules
        if type(module) is torch.nn.Linear
        and type(module.weight) is torch.nn.Parameter
        and compute_type(module.weight) == module.weight.dtype == torch.float32
        and suits_onednn(module.weight, torch.float32)
    }


def _input(x: Tensor, first: Any, dtype: torch.dtype) -> Tensor:
    if first is GATE:
        return rowwise.gate(x).to(dtype)
    return (rowwise.norm(x, first.weight, first.variance_epsilon) if first else x).to(dtype)


class _Projected(torch.autograd.Function):
    """Only x is saved: the backward pass computes u again."""

    @staticmethod
    def forward(
        ctx: Any,
        lookup: Lookup | None,
        first: Any,
        x: Tensor,
        gain: Tensor | None,
        bias: Tensor | None,
        a: Tensor | None,
        b: Tensor | None,
        *weights: Tensor,
    ) -> Tensor:
        dtype = compute_type(weights[0])
        ctx.save_for_backward(x)
        ctx.first, ctx.weights = first, list(weights)
        ctx.adapter = None if a is None or b is None else (a.to(dtype), b.to(dtype))

        def compute(rows: Tensor) -> Tensor:
            y = product(u := _input(rows, first, dtype), joined(ctx.weights), bias)
            return y.addmm_(product(u, ctx.adapter[0]), ctx.adapter[1].T) if ctx.adapter else y

        return lookup(compute, x).to(dtype) if lookup else compute(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x,), first, weight = ctx.saved_tensors, ctx.first, joined(ctx.weights)
        u, to_u = _input(x, first, gradient.dtype), product(gradient, weight.T)
        to_gain = to_a = to_b = None
        to_bias = gradient.sum(0) if ctx.needs_input_grad[4] else None
        to_weights: Any = [None] * len(ctx.weights)
        if any(ctx.needs_input_grad[7:]):
            to_weights = weight_gradient(gradient, u, weight).split([len(part) for part in ctx.weights])
        if ctx.adapter:
            a, b = ctx.adapter
            to_low_rank = product(gradient, b.T)
            to_a, to_b = product(to_low_rank.T, u.T), product(product(u, a).T, gradient.T).T
            to_u.addmm_(to_low_rank, a)
        if first is GATE:
            to_u = rowwise.gate_backward(to_u, x)
        elif first:
            to_u, to_gain = rowwise.norm_backward(to_u.float(), x, first.weight, first.variance_epsilon)
        return None, None, to_u, to_gain, to_bias, to_a, to_b, *to_weights
