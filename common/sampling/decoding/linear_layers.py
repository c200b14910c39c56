"""Linear layers for eager decoding, where fixed weights are multiplied by a few rows at a time."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from ...kernels.matmul import gains_by_preparing
from ...scoring.fused import PackedLayer
from ...scoring.network import Network
from ...scoring.projection_cache import ProjectionCache
from ...scoring.projections import Projection, other_linears, plain_linear, standard_layers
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
        network, forwards = self.network, dict[torch.nn.Module, Callable[..., Tensor]]()
        decoder, head = network.decoder, network.base.get_output_embeddings()
        if not head.weight.is_cpu:
            return forwards
        dtype = torch.bfloat16 if network.bfloat16 else head.weight.dtype
        frozen, self.proj_cache = network.caches_for_sampling()
        for layer, projections in (standard := standard_layers(decoder)).items():
            if self._fits([weight for projection in projections for weight in projection.weights], dtype):
                products = [projection.packed(dtype, frozen) for projection in projections]
                forwards[layer] = PackedLayer(layer, projections, products, proj_cache=self.proj_cache)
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
