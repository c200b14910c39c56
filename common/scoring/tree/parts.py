"""Faster forward passes on a CPU for the parts of any decoder layer: its linear layers and its RMS norms."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ...kernels import native, rowwise
from ...kernels.linear import linear_forwards

_norms: WeakKeyDictionary[torch.nn.Module, tuple[float, int] | None] = WeakKeyDictionary()


@torch.no_grad()
def _as_rms_norm(module: Any) -> tuple[float, int] | None:
    """Its epsilon and what it adds to its gain, if that is what it computes. Families differ, so it is tried."""
    epsilon = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    if not isinstance(epsilon, float) or len(inspect.signature(type(module).forward).parameters) != 2:
        return None
    x = torch.linspace(-1, 3, 2 * len(module.weight)).view(1, 2, -1) * epsilon**0.5
    try:
        expected = type(module).forward(module, x)
    except (RuntimeError, ValueError, IndexError):  # It takes another shape.
        return None
    for offset in (0, 1):
        found = rowwise.norm(x, module.weight + offset, epsilon)
        if found.shape == expected.shape and torch.allclose(found, expected, rtol=1e-5, atol=0):
            return epsilon, offset
    return None


def _norm(module: Any, epsilon: float, offset: int, x: Tensor) -> Tensor:
    if not native.takes(x) or x.shape[-1] != len(module.weight):
        return type(module).forward(module, x)
    gain = module.weight + offset if offset else module.weight
    norm = rowwise.Norm.apply if torch.is_grad_enabled() else rowwise.norm
    if x.ndim == 4 and x.transpose(1, 2).is_contiguous():  # Heads come first, while memory has tokens first.
        return norm(x.transpose(1, 2), gain, epsilon).transpose(1, 2)
    return norm(x, gain, epsilon)


def faster_parts(layer: torch.nn.Module) -> dict[torch.nn.Module, Callable[..., Tensor]]:
    modules = list(layer.modules())
    forwards = linear_forwards([module for module in modules if "forward" not in vars(module)])
    for module in modules:
        gain = module._parameters.get("weight") if len(module._parameters) == 1 else None
        if type(gain) is torch.nn.Parameter and gain.ndim == 1 and native.takes(gain):
            if module not in _norms:
                _norms[module] = _as_rms_norm(module)
            if found := _norms[module]:
                forwards[module] = partial(_norm, module, *found)
    return forwards
