"""Matrix products on a CPU. oneDNN's are faster than BLAS's on some, and it can keep a weight in its own layout."""

from collections.abc import Callable
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from . import native

SMALLEST = 2**16
"""For a smaller weight, oneDNN's call costs more than it saves."""
SMALLEST_PRODUCT = 2**23
"""From this many multiplications on it also pays for a small weight, such as an adapter's."""
FEWEST_ROWS = 256
"""With fewer rows, a plain product is faster than oneDNN's weight gradient."""


@cache
def _has_onednn(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available() or not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


@cache
def _blas_is_slower() -> bool:
    """torch's BLAS is Intel's MKL, which gains from AVX-512 only on Intel's CPUs. With AVX2 alone, it beats oneDNN."""
    intel = hasattr(torch.cpu, "get_capabilities") and "Intel" in torch.cpu.get_capabilities()["cpu_name"]
    return not intel and torch.backends.cpu.get_cpu_capability() == "AVX512"


def suits_onednn(weight: Tensor, dtype: torch.dtype, packed: bool = False, rows: int = 0) -> bool:
    if dtype == torch.float32 and not packed and not _blas_is_slower():
        return False
    large = weight.numel() >= SMALLEST or rows * weight.numel() >= SMALLEST_PRODUCT
    return weight.is_cpu and large and _has_onednn(dtype) and bool(torch.backends.mkldnn.enabled)


def compute_type(weight: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else weight.dtype


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x·Wᵀ + bias in x's type, with no gradient."""
    weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
    return _onednn(weight, bias, x) if suits_onednn(weight, x.dtype, rows=len(x)) else F.linear(x, weight, bias)


def weight_gradient(gradient: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """gradientᵀ·x, for [tokens, features] operands."""
    if len(x) < FEWEST_ROWS:
        return product(gradient.T, x.T)
    if x.dtype != torch.float32 or not suits_onednn(weight, x.dtype):
        return gradient.T @ x
    return torch.ops.aten.mkldnn_linear_backward_weights(gradient.to_mkldnn(), x.to_mkldnn(), weight, False)[0]


def _onednn(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x.to(weight.dtype), weight, bias, "none", [], "")


def gains_by_preparing(weight: Tensor, dtype: torch.dtype) -> bool:
    return suits_onednn(weight, dtype, packed=True) or (
        weight.numel() >= SMALLEST and native.takes_weight(weight, dtype)
    )


def prepared(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """A linear layer with a prepacked weight. With few rows, packing would otherwise take half of each call."""
    weight, bias = weight.detach().to(dtype), None if bias is None else bias.to(dtype)
    if native.takes_weight(weight, dtype):
        return native.Linear(weight, bias)
    if suits_onednn(weight, dtype, packed=True):
        return partial(_onednn, torch.ops.mkldnn._reorder_linear_weight(weight, 16), bias)
    return lambda x: F.linear(x.to(dtype), weight, bias)


def adapted(base: Callable[[Tensor], Tensor], a: Tensor, b: Tensor) -> Callable[[Tensor], Tensor]:
    """A `prepared` layer with x·Aᵀ·Bᵀ added."""
    if isinstance(base, native.Linear):
        return base.adapted(a, b)
    return lambda x: base(x).add_(F.linear(F.linear(x.to(a.dtype), a), b))
