"""Layers for eager decoding, where fixed weights are multiplied by a few rows at a time."""

from collections.abc import Callable
from functools import cached_property, partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from ...kernels import native
from ...kernels.matmul import gains_by_preparing
from ...scoring.fused import PackedLayer
from ...scoring.network import Network
from ...scoring.projection_cache import ProjectionCache
from ...scoring.projections import Projection, other_linears, plain_linear, standard_layers
from ...scoring.tree.interface import SharedPrefix
from ...scoring.tree.parts import faster_parts
from ...scoring.tree.switch import Forwards, decoder_layers
from .cascade import CascadeAttention

PACKED_BYTES = 2**31
"""The most that a CPU spends on repacked copies of weights."""


class _NativeStack:
    """Adjacent layers that have a native form. In a decoding step, the first one's forward pass runs them all."""

    def __init__(self, packed: list[PackedLayer], layers: list[native.Layer], cache: ProjectionCache | None) -> None:
        self.packed, self.layers, self.cache, self.stepped = packed, layers, cache, False
        self.attention = [(layer.attention, vars(layer.attention).get("sliding_window")) for layer in packed]
        self.projections = [
            ((module.layer, number), width)
            for module, layer in zip(packed, layers, strict=True)
            for number, width in enumerate(layer.widths)
        ]

    def forwards(self) -> Forwards:
        return {layer.layer: partial(self._forward, layer) for layer in self.packed}

    def _forward(self, layer: PackedLayer, x: Tensor, **given: Any) -> Tensor:
        if layer is self.packed[0]:
            y = self._step(x, given["position_embeddings"], given["shared_prefix"])
            self.stepped, x = y is not None, x if y is None else y
        return x if self.stepped else layer(x, **given)

    def _step(self, x: Tensor, angles: tuple, shared: SharedPrefix) -> Tensor | None:
        """None in a prefill, and where the projection cache fits only some rows."""
        cache = self.cache if self.cache and self.cache.count else None
        if not isinstance(shared, CascadeAttention) or (cache and cache.count != x.shape[1]):
            return None
        tables = [table for attention in self.attention if (table := shared.table(*attention))]
        if len(tables) < len(self.layers):
            return None
        buffers = [cache.buffer(*projection) for projection in self.projections] if cache else None
        return native.step(self.layers, x, angles[0], angles[1], tables, buffers)


class PackedWeights:
    """On a CPU: fused layers, with their weights repacked for its kernels."""

    def __init__(self, network: Network, policy_count: int = 1) -> None:
        """For the policy that is active on `network`. `policy_count` policies share the memory limit."""
        self.network, self.room = network, PACKED_BYTES // policy_count
        self.proj_cache: ProjectionCache | None = None
        """Where the layers in `forwards` cache their projections' outputs for the update."""

    @cached_property
    def forwards(self) -> Forwards:
        network, forwards = self.network, dict[torch.nn.Module, Callable[..., Tensor]]()
        decoder, head = network.decoder, network.base.get_output_embeddings()
        if not head.weight.is_cpu:
            return forwards
        dtype = torch.bfloat16 if network.bfloat16 else head.weight.dtype
        frozen, self.proj_cache = network.caches_for_sampling()
        standard, packed = standard_layers(decoder), dict[Any, PackedLayer]()
        for layer in decoder_layers(decoder):
            if not (projections := standard.get(layer)):
                forwards |= {layer: layer.forward} | faster_parts(layer)  # Its hook would do this at every step.
            elif self._fits([weight for projection in projections for weight in projection.weights], dtype):
                products = [projection.packed(dtype, frozen) for projection in projections]
                forwards[layer] = packed[layer] = PackedLayer(layer, projections, products, proj_cache=self.proj_cache)
        whole = {layer: found for layer in packed if (found := packed[layer].as_native())}
        for layers in (
            list(run) for is_native, run in groupby(decoder_layers(decoder), whole.__contains__) if is_native
        ):
            stack = _NativeStack(
                [packed[layer] for layer in layers], [whole[layer] for layer in layers], self.proj_cache
            )
            forwards |= stack.forwards()
        heads = {head: Projection(linear)} if (linear := plain_linear(head)) else {}
        for module, projection in (heads | other_linears(decoder, standard)).items():
            if gains_by_preparing(projection.weights[0], dtype) and self._fits(projection.weights, dtype):
                forwards[module] = projection.packed(dtype, frozen)
                if self.proj_cache and module is not head:
                    forwards[module] = self.proj_cache.recording(module, forwards[module])
        return forwards

    def _fits(self, weights: list[Tensor], dtype: torch.dtype) -> bool:
        size = sum(weight.numel() for weight in weights) * dtype.itemsize
        if size > self.room:
            return False
        self.room -= size
        return True
