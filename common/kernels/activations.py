"""Saving activation memory by recomputing cheap results from tensors that autograd saves anyway.

A decoder layer saves the outputs of its norms, its activation function and its gate, as well as their inputs.
Those are nearly half of its activations, and a CPU recomputes them faster than it maps fresh memory.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ..system.allocator import release_if_short
from .rowwise import norm

RELEASE_BYTES = 2**29
_FORMULAS: dict[str, Callable[[Any], Tensor]] = {
    "MulBackward0": lambda node: node._saved_self * node._saved_other,
    "NormBackward": lambda node: norm(*node.saved_tensors, *node.norm),
    "SiluBackward0": lambda node: torch.nn.functional.silu(node._saved_self),
    "GeluBackward0": lambda node: torch.nn.functional.gelu(node._saved_self, approximate=node._saved_approximate),
}


def _keep(tensor: Tensor) -> Callable[[], Tensor]:
    whole = tensor if tensor._base is None else tensor._base  # A linear layer keeps a flattened view.
    node, shape = whole.grad_fn, tensor.shape
    if (
        node is not None
        and tensor.grad_fn is not None  # So `node` runs, and drops its operands, only after this is read back.
        and (formula := _FORMULAS.get(node.name()))
        and all(source is not None for source, _ in node.next_functions)  # Otherwise an operand was not kept.
        and whole._version == 0
        and tensor.numel() == whole.numel()
        and tensor.is_contiguous()
        and whole.is_contiguous()
    ):
        return lambda: formula(node).reshape(shape)
    kept = tensor.detach()
    return lambda: kept


def lean_activations(device: torch.device) -> AbstractContextManager:
    """Wraps a forward pass. A GPU is left alone, because launching kernels is what limits it."""
    if device.type != "cpu":
        return nullcontext()
    handled = 0

    def counted(tensor: Tensor) -> Tensor:
        """glibc seldom reuses the gaps between saved tensors, so check now and then whether they are needed."""
        nonlocal handled
        if (handled := handled + tensor.nbytes) > RELEASE_BYTES:
            handled = 0
            release_if_short()
        return tensor

    return torch.autograd.graph.saved_tensors_hooks(lambda x: _keep(counted(x)), lambda restore: counted(restore()))
