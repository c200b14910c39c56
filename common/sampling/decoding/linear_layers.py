"""Linear layers for eager decoding, where fixed weights are multiplied by a few rows at a time."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from ...kernels.matmul import gains_by_preparing, prepared
from ...scoring.fused import PRODUCTS, PackedLayer, can_pack, packed, standard_layers
from ...scoring.network import Network
from ...scoring.projection_cache import ProjectionCache
from ...scoring.tree.switch import Forwards

PACKED_BYTES = 2**31
"""The most that a CPU spends on repacked copies of weights."""


class PackedWeights:
    """On a CPU: fused layers, with their weights repacked for its kernels."""

    def __init__(self, network: Network, policy_count: int = 1) -> None:
        """For the policy that is active on `network`. `policy_count` policies share the memory limit."""
        self.network, self.room = network, PACKED_BYTES // policy_count
        self.proj_cache: ProjectionCache | None = None
        """Where the layers in `forwards` cache their projections' outputs for the update."""

    @cached_property
    def forwards(self) -> Forwards:
        self.proj_cache = self.network.proj_cache
        decoder, head = self.network.decoder, self.network.base.get_output_embeddings()
        dtype = torch.bfloat16 if self.network.bfloat16 else head.weight.dtype
        forwards: dict[torch.nn.Module, Callable[..., Tensor]] = {}
        for layer, projections in standard_layers(decoder).items() if head.weight.is_cpu else ():
            if can_pack(projections, dtype) and self._fits([projection.weight for projection in projections], dtype):
                products = [packed(projections[part], dtype, self.network.frozen_products) for part in PRODUCTS]
                forwards[layer] = PackedLayer(layer, projections, products, proj_cache=self.proj_cache)
        done = {module for layer in forwards for module in layer.modules()}
        for linear in (head, *decoder.modules()):
            plain = type(linear) is torch.nn.Linear and linear not in done
            if plain and gains_by_preparing(linear.weight, dtype) and self._fits([linear.weight], dtype):
                forwards[linear] = prepared(linear.weight, linear.bias, dtype)
        return forwards

    def _fits(self, weights: list[Tensor], dtype: torch.dtype) -> bool:
        size = sum(weight.numel() for weight in weights) * dtype.itemsize
        if size > self.room:
            return False
        self.room -= size
        return True
