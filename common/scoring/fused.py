"""A fused decoder layer for the Llama, Qwen and Granite families, with fewer calls, copies and saved activations.

A CPU trains and decodes with it, and a GPU decodes with it under CUDA graphs. Any other layer, and one with
activation checkpointing or an adapter other than plain LoRA, runs its own forward pass.
"""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..kernels import native, rowwise
from ..kernels.matmul import compute_type, product, weight_gradient
from .projection_cache import CachedProjections, ProjectionCache
from .projections import Product, Projection, joined, other_linears, standard_layers
from .tree.attention import attention_type
from .tree.interface import AttentionOptions, SharedPrefix
from .tree.switch import Forwards

Lookup = Callable[[Product, Tensor], Tensor]
"""Applies a function to the rows of x, except to those whose results are cached."""
GATE = "gate"


def fused_layers(decoder: Any, cached: CachedProjections | None = None) -> Forwards:
    """With `cached`, the linear layers of all other layers read their outputs from it too."""
    if decoder.device.type != "cpu":
        return {}
    layers = standard_layers(decoder)
    forwards = {layer: partial(_layer, layer, projections, cached) for layer, projections in layers.items()}
    if cached:
        for module, projection in other_linears(decoder, layers).items():
            forwards[module] = partial(_linear, module, projection, cached)
    return forwards


def _input(x: Tensor, first: Any, dtype: torch.dtype) -> Tensor:
    """x after the step that comes `first`: an RMS norm, the gate, or None."""
    if first is GATE:
        return rowwise.gate(x).to(dtype)
    return (rowwise.norm(x, first.weight, first.variance_epsilon) if first else x).to(dtype)


class _Projected(torch.autograd.Function):
    """u·Wᵀ + bias + u·Aᵀ·Bᵀ, for u = `_input(x)`. Only x is saved: the backward pass computes u again."""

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

        def project(rows: Tensor) -> Tensor:
            y = product(u := _input(rows, first, dtype), joined(ctx.weights))
            if ctx.adapter:
                y.addmm_(product(u, ctx.adapter[0]), ctx.adapter[1].T)
            return y if bias is None else y.add_(bias)

        return lookup(project, x).to(dtype) if lookup else project(x)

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


def _project(projection: Projection, lookup: Lookup | None, first: Any, x: Tensor) -> Tensor:
    adapter = (projection.a(), projection.b()) if projection.adapters else (None, None)
    gain = getattr(first, "weight", None)
    return _Projected.apply(lookup, first, x, gain, projection.bias(), *adapter, *projection.weights)


def _linear(module: Any, projection: Projection, cached: CachedProjections, x: Tensor) -> Tensor:
    lookup = cached.lookup(module) if x.shape[:-1] == (1, cached.count) else None
    return _project(projection, lookup, None, x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], -1)


def _attend(
    layer: Any, heads: list[int], x: Tensor, angles: tuple, shared: SharedPrefix, kernels: ModuleType
) -> Tensor:
    """From queries, keys and values side by side, which have so many `heads`, to [tokens, heads × dim]."""
    attention = layer.self_attn
    query, key, value = x.view(-1, sum(heads), attention.head_dim).split_with_sizes(heads, 1)
    if hasattr(attention, "q_norm"):
        query, key = attention.q_norm(query), attention.k_norm(key)
    dtype = attention_type(value)
    query, key = kernels.rotate(query.to(dtype), *angles), kernels.rotate(key.to(dtype), *angles)
    options = AttentionOptions(attention.scaling, vars(attention).get("sliding_window"))
    with torch.autocast(value.device.type, enabled=False):
        return shared.attend(attention, query, key, value.to(dtype), options).flatten(1).to(value.dtype)


def _heads(layer: Any, projections: list[Projection]) -> list[int]:
    return [len(weight) // layer.self_attn.head_dim for weight in projections[0].weights]


def _residual_factor(layer: Any) -> float:
    return vars(layer).get("residual_multiplier", 1.0)


def _layer(
    layer: Any,
    projections: list[Projection],
    cached: CachedProjections | None,
    x: Tensor,
    *,
    position_embeddings: tuple,
    shared_prefix: SharedPrefix,
    **_: Any,
) -> Tensor:
    def project(number: int, first: Any, x: Tensor) -> Tensor:
        return _project(projections[number], cached.lookup((layer, number)) if cached else None, first, x)

    x, factor = x.squeeze(0).float(), _residual_factor(layer)
    inputs = project(0, layer.input_layernorm, x)
    attended = _attend(layer, _heads(layer, projections), inputs, position_embeddings, shared_prefix, rowwise)
    x = x.add(project(1, None, attended), alpha=factor)
    return x.add(project(3, GATE, project(2, layer.post_attention_layernorm, x)), alpha=factor)[None]


class PackedLayer:
    """The fused layer for decoding, when the weights are fixed and can be repacked."""

    def __init__(
        self,
        layer: Any,
        projections: list[Projection],
        products: list[Product],
        kernels: ModuleType = rowwise,
        proj_cache: ProjectionCache | None = None,
    ) -> None:
        """`products` has a matmul for each projection. `kernels` has a device's `norm`, `gate` and `rotate`."""
        self.products, self.kernels = products, kernels
        self.layer, self.attention, self.proj_cache = layer, layer.self_attn, proj_cache
        self.norms = [
            (norm.weight, norm.variance_epsilon) for norm in (layer.input_layernorm, layer.post_attention_layernorm)
        ]
        self.heads, self.factor = _heads(layer, projections), _residual_factor(layer)
        self.native_layer = None
        if len(linears := [linear for linear in products if isinstance(linear, native.Linear)]) == len(products):
            gains = [gain for gain, _ in self.norms]
            if hasattr(self.attention, "q_norm"):
                gains += [self.attention.q_norm.weight, self.attention.k_norm.weight]
            constants = self.norms[0][1], self.attention.scaling, self.factor
            self.native_layer = native.Layer(linears, gains, self.heads, *constants)

    def _native_step(self, x: Tensor, angles: tuple, shared_prefix: SharedPrefix) -> Tensor | None:
        """A decoding step as one native call, or None where it cannot be, as when the cache fits only some rows."""
        layer, cache, stores_of = self.native_layer, self.proj_cache, getattr(shared_prefix, "stores", None)
        if not (layer and stores_of and (cache.count if cache else 0) in (0, x.shape[1])):
            return None
        stores, buffers = stores_of(self.attention, vars(self.attention).get("sliding_window")), None
        if stores and cache and cache.count:
            buffers = [cache.buffer((self.layer, i), width) for i, width in enumerate(layer.widths)]
        return layer(x, angles[0], angles[1], stores, buffers) if stores else None

    def __call__(self, x: Tensor, *, position_embeddings: tuple, shared_prefix: SharedPrefix, **_: Any) -> Tensor:
        if (y := self._native_step(x, position_embeddings, shared_prefix)) is not None:
            return y
        x = x.float()
        inputs = self._product(0, self._normed(0, x))
        attended = _attend(self.layer, self.heads, inputs, position_embeddings, shared_prefix, self.kernels)
        x = x.add(self._product(1, attended), alpha=self.factor)
        gated = self.kernels.gate(self._product(2, self._normed(1, x))[0])
        return x.add_(self._product(3, gated), alpha=self.factor)

    def _product(self, number: int, x: Tensor) -> Tensor:
        y = self.products[number](x)
        return self.proj_cache.write((self.layer, number), y) if self.proj_cache else y

    def _normed(self, number: int, x: Tensor) -> Tensor:
        return self.kernels.norm(x, *self.norms[number])
