"""Matrix products on a CPU. oneDNN's are faster than BLAS's on AMD, and it can keep a weight in its own layout."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

SMALLEST = 2**16
"""For a smaller weight, oneDNN's call costs more than it saves."""


@cache
def _has_onednn(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available() or not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def suits_onednn(weight: Tensor, dtype: torch.dtype) -> bool:
    return weight.is_cpu and weight.numel() >= SMALLEST and _has_onednn(dtype)


def compute_type(weight: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else weight.dtype


def product(x: Tensor, weight: Tensor) -> Tensor:
    """x·Wᵀ in x's type, with no gradient."""
    weight = weight.to(x.dtype)
    return packed_product(weight, None, x) if suits_onednn(weight, x.dtype) else F.linear(x, weight)


def pack(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy laid out for products with a few rows, which otherwise spend half their time rearranging it."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach().to(dtype), 16)


def packed_product(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x.to(weight.dtype), weight, bias, "none", [], "")
