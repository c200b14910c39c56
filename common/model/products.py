"""The linear layers of decoding, whose weights stay fixed and meet a few rows at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from .network import Network

PACKED_BYTES = 2**31
"""The most that a CPU spends on repacked copies of weights."""
SMALLEST = 2**16
"""Smaller weights stay in a CPU's cache, where a plain product is as fast."""


def _packed(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x.to(weight.dtype), weight, bias, "none", [], "")


def _thin(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    """For a few dozen rows, BLAS computes W·xᵀ up to twice as fast as x·Wᵀ, which repacks W each call."""
    rows = x.reshape(-1, x.shape[-1])
    if not 8 <= len(rows) <= 48:
        return F.linear(x, weight, bias)
    product = torch.mm(weight, rows.T).T.contiguous().view(*x.shape[:-1], -1)
    return product if bias is None else product + bias


def _cast(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    return F.linear(x, weight, bias)


def _can_pack(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available() or not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


class Products:
    """A CPU gets weights in oneDNN's own layout, and a GPU gets them in the type that it computes in."""

    def __init__(self, network: Network) -> None:
        self.network = network

    @contextmanager
    def installed(self, prepare: bool) -> Iterator[None]:
        forwards = self._forwards if prepare else {}
        for layer, forward in forwards.items():
            vars(layer)["forward"] = forward
        try:
            yield
        finally:
            for layer in forwards:
                del vars(layer)["forward"]

    @cached_property
    def _forwards(self) -> dict[torch.nn.Module, Callable[[Tensor], Tensor]]:
        forwards: dict[torch.nn.Module, Callable[[Tensor], Tensor]] = {}
        room = PACKED_BYTES
        for layer in (*self.network.decoder.modules(), self.network.base.get_output_embeddings()):
            if type(layer) is not torch.nn.Linear or "forward" in vars(layer):
                continue
            weight, dtype = layer.weight.detach(), torch.bfloat16 if self.network.bfloat16 else layer.weight.dtype
            bias = None if layer.bias is None else layer.bias.detach().to(dtype)
            if not weight.is_cpu:
                forwards[layer] = partial(_cast, weight.to(dtype), bias)
            elif weight.numel() < SMALLEST:
                continue
            elif _can_pack(dtype) and (room := room - weight.numel() * dtype.itemsize) >= 0:
                forwards[layer] = partial(_packed, torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype), 16), bias)
            else:
                forwards[layer] = partial(_thin, layer.weight, bias)
        return forwards
