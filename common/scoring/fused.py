"""A fused decoder layer for the Llama and Qwen families, with fewer calls, copies and saved activations.

A CPU trains and decodes with it, and a GPU decodes with it under CUDA graphs. Any other layer, and one with
activation checkpointing or an adapter other than plain LoRA, runs its own forward pass.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels import native, rowwise
from ..kernels.matmul import compute_type, prepared, product, suits_onednn, weight_gradient
from .projection_cache import CachedProjections, ProjectionCache
from .tree.attention import attention_type
from .tree.interface import AttentionOptions, SharedPrefix
from .tree.switch import Forwards

LAYERS = {"LlamaDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer", "Qwen3VLTextDecoderLayer"}
PRODUCTS = (slice(0, 3), slice(3, 4), slice(4, 6), slice(6, 7))
"""A layer's projections grouped by their input: query, key and value; output; gate and up; down."""
Frozen = dict[int, native.Linear]
"""Repacked base weights under LoRA. They are frozen, so they are kept between rollouts."""
Lookup = Callable[[Callable[[], Tensor]], list[Tensor]] | None
"""Returns the projections' cached outputs, bias and adapter included. It gets the input lazily, for cache misses."""


class Projection(NamedTuple):
    """x·Wᵀ + bias + scale · x·Aᵀ·Bᵀ."""

    weight: Tensor
    bias: Tensor | None
    adapter: tuple[Tensor, Tensor, float] | None = None

    def merged(self) -> Tensor:
        if self.adapter is None:
            return self.weight
        a, b, scale = self.adapter
        return torch.addmm(self.weight, b, a, alpha=scale)

    def apply(self, x: Tensor) -> Tensor:
        """In x's type, with no gradient."""
        y = product(x, self.weight)
        if self.adapter:
            a, b, scale = self.adapter
            y.addmm_(product(x, a), b.T.to(y.dtype), alpha=scale)
        return y if self.bias is None else y.add_(self.bias)


def _projection(module: Any) -> Projection | None:
    if type(module) is torch.nn.Linear:
        return Projection(module.weight, module.bias)
    is_lora = (type(module).__module__, type(module).__name__) == ("peft.tuners.lora.layer", "Linear")  # No import.
    if not is_lora or module.merged or not (base := _projection(module.base_layer)):
        return None
    names = [] if module.disable_adapters else [name for name in module.active_adapters if name in module.lora_A]
    if not names:
        return base
    a, b, dropout = (part[names[0]] for part in (module.lora_A, module.lora_B, module.lora_dropout))
    if len(names) > 1 or module.lora_variant or b.bias is not None or (dropout.training and getattr(dropout, "p", 0)):
        return None
    return base._replace(adapter=(a.weight, b.weight, module.scaling[names[0]]))


def standard_layers(decoder: Any) -> dict[Any, list[Projection]]:
    """The layers that can be fused, each with its projections: query, key, value, output, gate, up and down."""
    layers = {}
    for layer in getattr(decoder, "layers", ()):
        if type(layer).__name__ not in LAYERS or decoder.config.hidden_act != "silu":
            continue
        modules = [getattr(layer.self_attn, f"{name}_proj") for name in "qkvo"]
        modules += [layer.mlp.gate_proj, layer.mlp.up_proj, layer.mlp.down_proj]
        found = [projection for projection in map(_projection, modules) if projection]
        checkpointed = layer.gradient_checkpointing and layer.training
        if len(found) == len(modules) and all(p.bias is None for p in found[3:]) and not checkpointed:
            layers[layer] = found
    return layers


def fused_layers(decoder: Any, cached: CachedProjections | None = None) -> Forwards:
    layers = standard_layers(decoder) if decoder.device.type == "cpu" else {}
    if cached and len(layers) < len(decoder.layers):  # An unfused layer may apply dropout, unlike in sampling.
        cached = None
    return {layer: partial(_layer, layer, projections, cached) for layer, projections in layers.items()}


def _to_input(gradients: tuple[Tensor, ...], weights: tuple[Tensor, ...]) -> Tensor:
    total = product(gradients[0], weights[0].T)
    for gradient, weight in zip(gradients[1:], weights[1:], strict=True):
        if suits_onednn(weight, total.dtype):
            total += product(gradient, weight.T)
        else:
            total.addmm_(gradient, weight.to(total.dtype))
    return total


def _to_weights(gradients: tuple[Tensor, ...], weights: tuple[Tensor, ...], x: Tensor) -> list[Tensor | None]:
    pairs = zip(gradients, weights, strict=True)
    return [weight_gradient(gradient, x, weight) if weight.requires_grad else None for gradient, weight in pairs]


def _products(x: Callable[[], Tensor], weights: tuple[Tensor, ...], lookup: Lookup) -> tuple[Tensor, ...]:
    """x times each weight. x is computed only if some result is not cached."""
    x = cache(x)
    first = lookup(x) if lookup else []
    return (*first, *(product(x(), weight) for weight in weights[len(first) :]))


class _Normed(torch.autograd.Function):
    """RMS norm followed by several matmuls. The backward pass recomputes the norm."""

    @staticmethod
    def forward(
        ctx: Any, lookup: Lookup, x: Tensor, epsilon: float, gain: Tensor, *weights: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(x)
        ctx.norm, ctx.weights = (gain, epsilon), weights
        return _products(lambda: rowwise.norm(x, gain, epsilon).to(compute_type(gain)), weights, lookup)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        to_weights = _to_weights(gradients, ctx.weights, rowwise.norm(x, *ctx.norm).to(gradients[0].dtype))
        to_x, to_gain = rowwise.norm_backward(_to_input(gradients, ctx.weights).float(), x, *ctx.norm)
        return None, to_x, None, to_gain, *to_weights


class _Gated(torch.autograd.Function):
    """Several matmuls of x, or of silu(gate) · x, which the backward pass recomputes."""

    @staticmethod
    def forward(ctx: Any, lookup: Lookup, gate: Tensor | None, x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(gate, x)
        ctx.weights = weights
        return _products(lambda: x if gate is None else rowwise.gate(gate, x), weights, lookup)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        gate, x = ctx.saved_tensors
        to_gated = _to_input(gradients, ctx.weights)
        if gate is None:
            return None, None, to_gated, *_to_weights(gradients, ctx.weights, x)
        to_weights = _to_weights(gradients, ctx.weights, rowwise.gate(gate, x))
        return None, *rowwise.gate_backward(to_gated, gate, x), *to_weights


class _Cached(torch.autograd.Function):
    """Attach gradients for the bias and the adapter's scale · low_rank·Bᵀ to a cached y that includes both."""

    @staticmethod
    def forward(
        ctx: Any, y: Tensor, bias: Tensor | None, low_rank: Tensor | None, b: Tensor | None, scale: float
    ) -> Tensor:
        ctx.save_for_backward(low_rank)
        ctx.mark_dirty(y)
        ctx.b, ctx.scale = b, scale
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (low_rank,), (_, on_bias, on_low_rank, on_b, _) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            gradient,
            gradient.sum(0) if on_bias else None,
            (gradient @ ctx.b.to(gradient.dtype)).mul_(ctx.scale) if on_low_rank else None,
            (gradient.T @ low_rank).mul_(ctx.scale) if on_b else None,
            None,
        )


def _project(function: Any, operands: tuple, projections: list[Projection], lookup: Lookup) -> Iterator[Tensor]:
    """Each projection's output. LoRA's A is treated as one more weight on the same input."""
    weights = [p.weight for p in projections] + [p.adapter[0] for p in projections if p.adapter]
    products = function.apply(lookup, *operands, *weights)
    low_rank = iter(products[len(projections) :])
    for y, p in zip(products, projections, strict=False):
        if lookup:
            yield _Cached.apply(y, p.bias, *((next(low_rank), *p.adapter[1:]) if p.adapter else (None, None, 0)))
            continue
        if p.adapter:
            y = y.addmm_(next(low_rank), p.adapter[1].T.to(y.dtype), alpha=p.adapter[2])
        yield y if p.bias is None else y.add_(p.bias)


def _attend(
    attention: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    angles: tuple,
    shared_prefix: SharedPrefix,
    kernels: ModuleType,
) -> Tensor:
    """From [tokens, heads, dim] to [tokens, heads × dim]."""
    if hasattr(attention, "q_norm"):
        query, key = attention.q_norm(query), attention.k_norm(key)
    dtype = attention_type(value)
    query, key = kernels.rotate(query.to(dtype), *angles), kernels.rotate(key.to(dtype), *angles)
    options = AttentionOptions(attention.scaling, vars(attention).get("sliding_window"))
    with torch.autocast(value.device.type, enabled=False):
        return shared_prefix.attend(attention, query, key, value.to(dtype), options).flatten(1).to(value.dtype)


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
    def project(number: int, function: Any, *operands: Any) -> Iterator[Tensor]:
        group, lookup = projections[PRODUCTS[number]], None
        if cached and (store := cached.take((layer, number))) is not None:
            lookup = partial(cached.products, store, layers=group, dtype=compute_type(group[0].weight))
        return _project(function, operands, group, lookup)

    x, first, second = x.squeeze(0).float(), layer.input_layernorm, layer.post_attention_layernorm
    inputs = project(0, _Normed, x, first.variance_epsilon, first.weight)
    query, key, value = (y.view(len(x), -1, layer.self_attn.head_dim) for y in inputs)
    attended = _attend(layer.self_attn, query, key, value, position_embeddings, shared_prefix, rowwise)
    x = next(project(1, _Gated, None, attended)).to(x.dtype).add_(x)
    gate, up = project(2, _Normed, x, second.variance_epsilon, second.weight)
    return next(project(3, _Gated, gate, up)).to(x.dtype).add_(x)[None]


def can_pack(projections: list[Projection], dtype: torch.dtype) -> bool:
    """Merging an adapter into bfloat16 would round it away, and only the native matmul keeps it separate."""
    return dtype == torch.float32 or all(native.takes_weight(p.weight, dtype) for p in projections if p.adapter)


def stacked_a(projections: list[Projection]) -> Tensor:
    """With `stacked_b`, the adapters of projections that share an input as one adapter of scale 1."""
    return torch.cat([projection.adapter[0] for projection in projections if projection.adapter])


def stacked_b(projections: list[Projection]) -> Tensor:
    return torch.block_diag(
        *(p.adapter[1] * p.adapter[2] if p.adapter else p.weight[:, :0].float() for p in projections)
    )


def packed(projections: list[Projection], dtype: torch.dtype, frozen: Frozen) -> Callable[[Tensor], Tensor]:
    """One CPU matmul for all the projections that share an input."""
    biases = [p.bias for p in projections if p.bias is not None]
    bias = torch.cat(biases) if biases else None
    if dtype == torch.float32 or not any(projection.adapter for projection in projections):
        return prepared(torch.cat([p.merged() for p in projections]), bias, dtype)
    if (key := id(projections[0].weight)) not in frozen:
        frozen[key] = native.Linear(torch.cat([p.weight for p in projections]).to(dtype), bias)
    return frozen[key].adapted(stacked_a(projections), stacked_b(projections))


class PackedLayer:
    """The fused layer for decoding, when the weights are fixed and can be repacked."""

    def __init__(
        self,
        layer: Any,
        projections: list[Projection],
        products: list[Callable[[Tensor], Tensor]],
        kernels: ModuleType = rowwise,
        proj_cache: ProjectionCache | None = None,
    ) -> None:
        """`products` has a matmul for each of `PRODUCTS`. `kernels` has a device's `norm`, `gate` and `rotate`."""
        self.products, self.kernels = products, kernels
        self.layer, self.attention, self.proj_cache = layer, layer.self_attn, proj_cache
        self.norms = [
            (norm.weight, norm.variance_epsilon) for norm in (layer.input_layernorm, layer.post_attention_layernorm)
        ]
        self.heads = [len(p.weight) // self.attention.head_dim for p in projections[:3]]
        linears = [linear for linear in products if isinstance(linear, native.Linear)]
        gains = [gain for gain, _ in self.norms]
        gains += (
            [self.attention.q_norm.weight, self.attention.k_norm.weight] if hasattr(self.attention, "q_norm") else []
        )
        self.native_layer = (
            native.Layer(linears, gains, self.norms[0][1], self.heads, self.attention.scaling)
            if len(linears) == len(PRODUCTS)
            else None
        )

    def _native_step(self, x: Tensor, angles: tuple, shared_prefix: SharedPrefix) -> Tensor | None:
        """A decoding step as one native call, or None where it cannot be, as when the cache fits only some rows."""
        layer, cache, stores_of = self.native_layer, self.proj_cache, getattr(shared_prefix, "stores", None)
        if not (layer and stores_of and (cache.count if cache else 0) in (0, x.shape[1])):
            return None
        stores, buffers = stores_of(self.attention, vars(self.attention).get("sliding_window")), None
        if cache and cache.count:
            buffers = [cache.buffer((self.layer, i), width) for i, width in enumerate(layer.widths)]
        return layer(x, angles[0], angles[1], stores, buffers) if stores else None

    def __call__(self, x: Tensor, *, position_embeddings: tuple, shared_prefix: SharedPrefix, **_: Any) -> Tensor:
        if (y := self._native_step(x, position_embeddings, shared_prefix)) is not None:
            return y
        x = x.float()
        inputs = self._product(0, self._normed(0, x))
        query, key, value = inputs.view(x.shape[1], -1, self.attention.head_dim).split_with_sizes(self.heads, 1)
        attended = _attend(self.attention, query, key, value, position_embeddings, shared_prefix, self.kernels)
        x = x + self._product(1, attended)
        return x.add_(self._product(3, self.kernels.gate(*self._product(2, self._normed(1, x))[0].chunk(2, -1))))

    def _product(self, number: int, x: Tensor) -> Tensor:
        y = self.products[number](x)
        return self.proj_cache.write((self.layer, number), y) if self.proj_cache else y

    def _normed(self, number: int, x: Tensor) -> Tensor:
        return self.kernels.norm(x, *self.norms[number])
