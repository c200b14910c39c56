"""A fused decoder layer for the Llama, Qwen and Granite families, with fewer calls, copies and saved activations.

A CPU trains and decodes with it, and a GPU decodes with it under CUDA graphs. Any other layer, and one with
activation checkpointing or an adapter other than plain LoRA, runs its own forward pass.
"""

from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..kernels import native, rowwise
from ..kernels.linear import GATE, Product
from .projection_cache import CachedProjections, ProjectionCache
from .projections import Projection, other_linears, standard_layers
from .tree.attention import attention_type
from .tree.interface import AttentionOptions, SharedPrefix
from .tree.switch import Forwards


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


def _linear(module: Any, projection: Projection, cached: CachedProjections, x: Tensor) -> Tensor:
    return projection(x, lookup=cached.lookup(module) if x.shape[:-1] == (1, cached.count) else None)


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
        return projections[number](x, first, cached.lookup((layer, number)) if cached else None)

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

    def as_native(self) -> native.Layer | None:
        """The whole layer as one native call, if all its products are native."""
        if len(linears := [linear for linear in self.products if isinstance(linear, native.Linear)]) < len(
            self.products
        ):
            return None
        gains = [gain for gain, _ in self.norms]
        if hasattr(self.attention, "q_norm"):
            gains += [self.attention.q_norm.weight, self.attention.k_norm.weight]
        return native.Layer(linears, gains, self.heads, self.norms[0][1], self.attention.scaling, self.factor)

    def __call__(self, x: Tensor, *, position_embeddings: tuple, shared_prefix: SharedPrefix, **_: Any) -> Tensor:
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
