"""The decoder layer of the Llama and Qwen families, with few calls, few copies, and little kept.

A CPU trains and decodes with it, and a GPU decodes with it under CUDA graphs. Any other layer, and one with
activation checkpointing or an adapter other than plain LoRA, runs its own forward pass.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from peft.tuners import lora
from torch import Tensor

from ..kernels import native, rowwise
from ..kernels.matmul import compute_type, prepared, product, suits_onednn, weight_gradient
from .reuse import Recall, Reuse
from .tree.attention import Rule, attention_type
from .tree.switch import Forwards

LAYERS = {"LlamaDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer", "Qwen3VLTextDecoderLayer"}
PRODUCTS = (slice(0, 3), slice(3, 4), slice(4, 6), slice(6, 7))
"""The projections of a layer that read the same input."""
Frozen = dict[int, native.Linear]
"""Repacked weights that adapters sit on. No step changes them, so they outlive a rollout."""
Known = Callable[[Callable[[], Tensor]], list[Tensor]] | None
"""From an input, products that need not be computed, with their biases and adapters."""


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
    if type(module) is not lora.Linear or module.merged or not (base := _projection(module.base_layer)):
        return None
    names = [] if module.disable_adapters else [name for name in module.active_adapters if name in module.lora_A]
    if not names:
        return base
    a, b, dropout = (part[names[0]] for part in (module.lora_A, module.lora_B, module.lora_dropout))
    if len(names) > 1 or module.lora_variant or b.bias is not None or (dropout.training and getattr(dropout, "p", 0)):
        return None
    return base._replace(adapter=(a.weight, b.weight, module.scaling[names[0]]))


def standard_layers(decoder: Any) -> dict[Any, list[Projection]]:
    """Each with its projections: query, key, value, output, gate, up and down."""
    layers = {}
    for layer in getattr(decoder, "layers", ()):
        if type(layer).__name__ not in LAYERS or decoder.config.hidden_act != "silu":
            continue
        modules = [getattr(layer.self_attn, f"{name}_proj") for name in "qkvo"]
        modules += [layer.mlp.gate_proj, layer.mlp.up_proj, layer.mlp.down_proj]
        own = [projection for projection in map(_projection, modules) if projection]
        checkpointed = layer.gradient_checkpointing and layer.training
        if len(own) == len(modules) and all(projection.bias is None for projection in own[3:]) and not checkpointed:
            layers[layer] = own
    return layers


def fused_layers(decoder: Any, recall: Recall | None = None) -> Forwards:
    layers = standard_layers(decoder) if decoder.device.type == "cpu" else {}
    if recall and len(layers) < len(decoder.layers):  # Another layer may have dropout, which sampling had not.
        recall = None
    return {layer: partial(_layer, layer, own, recall) for layer, own in layers.items()}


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
    return [weight_gradient(own, x, weight) if weight.requires_grad else None for own, weight in pairs]


def _products(x: Callable[[], Tensor], weights: tuple[Tensor, ...], known: Known) -> tuple[Tensor, ...]:
    """The input is worked out only if some product needs it."""
    x = cache(x)
    first = known(x) if known else []
    return (*first, *(product(x(), weight) for weight in weights[len(first) :]))


class _Normed(torch.autograd.Function):
    """The products of an RMS norm with several weights. The norm is not kept."""

    @staticmethod
    def forward(
        ctx: Any, known: Known, x: Tensor, epsilon: float, gain: Tensor, *weights: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(x)
        ctx.norm, ctx.weights = (gain, epsilon), weights
        return _products(lambda: rowwise.norm(x, gain, epsilon).to(compute_type(gain)), weights, known)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        to_weights = _to_weights(gradients, ctx.weights, rowwise.norm(x, *ctx.norm).to(gradients[0].dtype))
        to_x, to_gain = rowwise.norm_backward(_to_input(gradients, ctx.weights).float(), x, *ctx.norm)
        return None, to_x, None, to_gain, *to_weights


class _Gated(torch.autograd.Function):
    """The products of x, or of silu(gate) · x, with several weights. The gated product is not kept."""

    @staticmethod
    def forward(ctx: Any, known: Known, gate: Tensor | None, x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(gate, x)
        ctx.weights = weights
        return _products(lambda: x if gate is None else rowwise.gate(gate, x), weights, known)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        gate, x = ctx.saved_tensors
        to_gated = _to_input(gradients, ctx.weights)
        if gate is None:
            return None, None, to_gated, *_to_weights(gradients, ctx.weights, x)
        to_weights = _to_weights(gradients, ctx.weights, rowwise.gate(gate, x))
        return None, *rowwise.gate_backward(to_gated, gate, x), *to_weights


class _Included(torch.autograd.Function):
    """y, which already includes a bias and an adapter's scale · narrow·Bᵀ. They only need their gradients."""

    @staticmethod
    def forward(
        ctx: Any, y: Tensor, bias: Tensor | None, narrow: Tensor | None, b: Tensor | None, scale: float
    ) -> Tensor:
        ctx.save_for_backward(narrow)
        ctx.mark_dirty(y)
        ctx.b, ctx.scale = b, scale
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (narrow,), (_, on_bias, on_narrow, on_b, _) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            gradient,
            gradient.sum(0) if on_bias else None,
            (gradient @ ctx.b.to(gradient.dtype)).mul_(ctx.scale) if on_narrow else None,
            (gradient.T @ narrow).mul_(ctx.scale) if on_b else None,
            None,
        )


def _project(function: Any, operands: tuple, projections: list[Projection], known: Known) -> Iterator[Tensor]:
    """An adapter's A is one more weight that reads the same input."""
    weights = [own.weight for own in projections] + [own.adapter[0] for own in projections if own.adapter]
    products = function.apply(known, *operands, *weights)
    narrow = iter(products[len(projections) :])
    for y, own in zip(products, projections, strict=False):
        if known:
            yield _Included.apply(y, own.bias, *((next(narrow), *own.adapter[1:]) if own.adapter else (None, None, 0)))
            continue
        if own.adapter:
            y = y.addmm_(next(narrow), own.adapter[1].T.to(y.dtype), alpha=own.adapter[2])
        yield y if own.bias is None else y.add_(own.bias)


def _attend(
    attention: Any, query: Tensor, key: Tensor, value: Tensor, angles: tuple, shared_prefix: Any, kernels: ModuleType
) -> Tensor:
    """From [tokens, heads, dim] to [tokens, heads × dim]."""
    if hasattr(attention, "q_norm"):
        query, key = attention.q_norm(query), attention.k_norm(key)
    dtype = attention_type(value)
    query, key = kernels.rotate(query.to(dtype), *angles), kernels.rotate(key.to(dtype), *angles)
    rule = Rule(attention.scaling, vars(attention).get("sliding_window"))
    with torch.autocast(value.device.type, enabled=False):
        return shared_prefix.attend(attention, query, key, value.to(dtype), rule).flatten(1).to(value.dtype)


def _layer(
    layer: Any,
    projections: list[Projection],
    recall: Recall | None,
    x: Tensor,
    *,
    position_embeddings: tuple,
    shared_prefix: Any,
    **_: Any,
) -> Tensor:
    def project(number: int, function: Any, *operands: Any) -> Iterator[Tensor]:
        own, known = projections[PRODUCTS[number]], None
        if recall and (store := recall.take((layer, number))) is not None:
            known = partial(recall.products, store, layers=own, dtype=compute_type(own[0].weight))
        return _project(function, operands, own, known)

    x, first, second = x.squeeze(0).float(), layer.input_layernorm, layer.post_attention_layernorm
    inputs = project(0, _Normed, x, first.variance_epsilon, first.weight)
    query, key, value = (y.view(len(x), -1, layer.self_attn.head_dim) for y in inputs)
    attended = _attend(layer.self_attn, query, key, value, position_embeddings, shared_prefix, rowwise)
    x = next(project(1, _Gated, None, attended)).to(x.dtype).add_(x)
    gate, up = project(2, _Normed, x, second.variance_epsilon, second.weight)
    return next(project(3, _Gated, gate, up)).to(x.dtype).add_(x)[None]


def can_pack(projections: list[Projection], dtype: torch.dtype) -> bool:
    """Merged into bfloat16, an adapter would be rounded away. Only the native product keeps it apart."""
    return dtype == torch.float32 or all(native.takes_weight(p.weight, dtype) for p in projections if p.adapter)


def stacked_a(projections: list[Projection]) -> Tensor:
    """With `stacked_b`, the adapters of projections that share an input as one adapter of scale 1."""
    return torch.cat([projection.adapter[0] for projection in projections if projection.adapter])


def stacked_b(projections: list[Projection]) -> Tensor:
    return torch.block_diag(
        *(p.adapter[1] * p.adapter[2] if p.adapter else p.weight[:, :0].float() for p in projections)
    )


def packed(projections: list[Projection], dtype: torch.dtype, frozen: Frozen) -> Callable[[Tensor], Tensor]:
    """One product on a CPU for projections that share an input."""
    biases = [own.bias for own in projections if own.bias is not None]
    bias = torch.cat(biases) if biases else None
    if dtype == torch.float32 or not any(projection.adapter for projection in projections):
        return prepared(torch.cat([own.merged() for own in projections]), bias, dtype)
    if (key := id(projections[0].weight)) not in frozen:
        frozen[key] = native.Linear(torch.cat([own.weight for own in projections]).to(dtype), bias)
    return frozen[key].adapted(stacked_a(projections), stacked_b(projections))


class PackedLayer:
    """The same layer for weights that stay fixed during a rollout."""

    def __init__(
        self,
        layer: Any,
        projections: list[Projection],
        products: list[Callable[[Tensor], Tensor]],
        kernels: ModuleType = rowwise,
        reuse: Reuse | None = None,
    ) -> None:
        """`products` has one for each of `PRODUCTS`, and `kernels` a device's `norm`, `gate` and `rotate`."""
        self.products, self.kernels = products, kernels
        self.layer, self.attention, self.reuse = layer, layer.self_attn, reuse
        self.norms = [
            (norm.weight, norm.variance_epsilon) for norm in (layer.input_layernorm, layer.post_attention_layernorm)
        ]
        self.heads = [len(own.weight) // self.attention.head_dim for own in projections[:3]]
        linears = [own for own in self.products if isinstance(own, native.Linear)]
        gains = [gain for gain, _ in self.norms]
        gains += (
            [self.attention.q_norm.weight, self.attention.k_norm.weight] if hasattr(self.attention, "q_norm") else []
        )
        self.whole = (
            native.Layer(linears, gains, self.norms[0][1], self.heads, self.attention.scaling)
            if len(linears) == len(PRODUCTS)
            else None
        )

    def _at_once(self, x: Tensor, angles: tuple, lanes: Any) -> Tensor | None:
        """A decoding step in one call, unless `reuse` has room for only some of its products."""
        kept = self.reuse.count if self.reuse else 0
        if not (self.whole and hasattr(lanes, "stores") and kept in (0, x.shape[1])):
            return None
        stores, products = lanes.stores(self.attention, vars(self.attention).get("sliding_window")), None
        if self.reuse and kept:
            products = [self.reuse.place((self.layer, i), width) for i, width in enumerate(self.whole.widths)]
        return self.whole(x, angles[0], angles[1], stores, products) if stores else None

    def __call__(self, x: Tensor, *, position_embeddings: tuple, shared_prefix: Any, **_: Any) -> Tensor:
        if (y := self._at_once(x, position_embeddings, shared_prefix)) is not None:
            return y
        x = x.float()
        inputs = self._product(0, self._normed(0, x))
        query, key, value = inputs.view(x.shape[1], -1, self.attention.head_dim).split_with_sizes(self.heads, 1)
        attended = _attend(self.attention, query, key, value, position_embeddings, shared_prefix, self.kernels)
        x = x + self._product(1, attended)
        return x.add_(self._product(3, self.kernels.gate(*self._product(2, self._normed(1, x))[0].chunk(2, -1))))

    def _product(self, number: int, x: Tensor) -> Tensor:
        y = self.products[number](x)
        return self.reuse.write((self.layer, number), y) if self.reuse else y

    def _normed(self, number: int, x: Tensor) -> Tensor:
        return self.kernels.norm(x, *self.norms[number])
