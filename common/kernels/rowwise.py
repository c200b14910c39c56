"""RMS norm, SwiGLU gate and rotary embedding, native where possible. Backward functions overwrite `gradient`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import native


def _inverse_rms(x: Tensor, epsilon: float) -> Tensor:
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    return length.square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()


def norm(x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    return native.norm(x, gain, epsilon) if native.takes(x) else (x * _inverse_rms(x, epsilon)).mul_(gain)


def norm_backward(gradient: Tensor, x: Tensor, gain: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """The gradients of x and of the gain. With n = x·scale: ∂x = scale · (∂n − n · mean(∂n · n))."""
    if native.takes(x):
        return native.norm_backward(gradient, x, gain, epsilon)
    scale = _inverse_rms(x, epsilon)
    along = gradient * (unit := x * scale)
    mean = (along @ gain.float())[:, None] / len(gain)
    return gradient.mul_(gain).addcmul_(unit, mean, value=-1).mul_(scale), along.sum(0)


class Norm(torch.autograd.Function):
    """`norm` with a gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
        ctx.save_for_backward(x)
        ctx.norm = gain, epsilon
        return norm(x, gain, epsilon)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x,), size = ctx.saved_tensors, gradient.shape[-1]
        rows = gradient.clone(memory_format=torch.contiguous_format).view(-1, size)  # Another node may read it too.
        to_x, to_gain = norm_backward(rows, x.reshape(-1, size), *ctx.norm)
        return to_x.view(x.shape), to_gain, None


def gate(x: Tensor) -> Tensor:
    """silu(gates) · values, which are the two halves of each row."""
    if native.takes(x):
        return native.gate(x)
    gates, values = x.chunk(2, -1)
    return F.silu(gates).mul_(values)


def gate_backward(gradient: Tensor, x: Tensor) -> Tensor:
    if native.takes(x):
        return native.gate_backward(gradient, x)
    gates, values = x.chunk(2, -1)
    return torch.cat([torch.ops.aten.silu_backward(gradient * values, gates), gradient.mul_(F.silu(gates))], -1)


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.angles = cos, sin
        return native.rotate(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.angles
        return native.rotate(gradient, cos, -sin.roll(sin.shape[-1] // 2, -1)), None, None


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply the rotary embedding to [tokens, heads, dim]."""
    if native.takes(x):
        return _Rotation.apply(x, cos, sin) if x.requires_grad else native.rotate(x, cos, sin)
    first, second = x.chunk(2, -1)
    return torch.addcmul(x * cos.view(len(x), 1, -1), torch.cat([-second, first], -1), sin.view(len(x), 1, -1))
