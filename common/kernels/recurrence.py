"""The recurrences of Mamba-2 and of the gated delta rule, and the causal convolution that comes before both.

For each token, S = exp(decay) · S + key ⊗ value, and the output is query · S. The delta rule writes, in place of the
value, beta times what the decayed S gets wrong of it. A token whose inputs are all zero leaves S unchanged.

The heads of a group share their queries and keys:
  query, key    [rows, length, groups, key size]
  value         [rows, length, groups, heads, value size]
  decay, beta   [rows, length, groups, heads, 1]
  state         [rows, groups, key size, heads, value size]
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def one_token(query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None, state: Tensor) -> Tensor:
    """The output for a length of one. `state` is changed in place."""
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    memory = state.mul_(decay.exp().transpose(1, 2)).flatten(3)
    if beta is not None:
        value = (value - (key @ memory).view(value.shape)) * beta.transpose(1, 2)
    return (query @ memory.addcmul_(key.mT, value.flatten(3))).view(len(state), 1, -1)


def _decayed(log_decay: Tensor) -> Tensor:
    """exp, kept from overflowing in entries that are masked later, and from the subnormal numbers that slow a CPU."""
    return F.hardtanh(log_decay, -20, 1).exp()


class _Inverse(torch.autograd.Function):
    """The inverse of I + x's part below the diagonal. Unlike a solver's, its backward pass is two matmuls."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        identity = torch.eye(x.shape[-1], dtype=x.dtype, device=x.device)
        inverse = torch.linalg.solve_triangular(x, identity, upper=False, left=False, unitriangular=True)
        ctx.save_for_backward(inverse)
        return inverse

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (inverse,) = ctx.saved_tensors
        return (inverse.mT @ gradient @ inverse.mT).tril_(-1).neg_()


def in_chunks(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None, state: Tensor, size: int
) -> tuple[Tensor, Tensor]:
    """The outputs as [rows, length, features], and the last state. Within a chunk, the recurrence is attention."""
    (rows, length), size = query.shape[:2], min(size, query.shape[1])

    def cut(x: Tensor) -> Tensor:
        """To [chunks, rows × groups, size, ...]."""
        x = torch.cat([x, x.new_zeros(rows, -length % size, *x.shape[2:])], 1) if length % size else x
        return x.unflatten(1, (-1, size)).movedim((1, 3), (0, 2)).contiguous().flatten(1, 2)

    query, key, value, total = cut(query), cut(key), cut(value), cut(decay).cumsum(2)
    by_head, shape = total.transpose(2, 3), value.shape[1:]
    between = _decayed(by_head - by_head.mT).tril()
    so_far, remaining, whole = _decayed(total), _decayed(total[:, :, -1:] - total), _decayed(total[:, :, -1:])
    corrections: Any = [None] * len(query)
    if beta is not None:  # Each token's error depends on what the earlier ones wrote, which is a triangular system.
        beta = cut(beta).transpose(2, 3)
        corrections = _Inverse.apply((key @ key.mT)[:, :, None] * between * beta) * beta.mT
    memory, written, carried = state.flatten(0, 1), [], []
    for q, k, v, correction, before, after, across in zip(
        query, key, value, corrections, so_far, remaining, whole, strict=True
    ):
        flat = memory.flatten(2)
        if correction is not None:
            error = torch.addcmul(v, k.bmm(flat).view(shape), before, value=-1)
            v = (correction @ error.transpose(1, 2)).transpose(1, 2)
        written.append(v)
        carried.append(q.bmm(flat))
        memory = torch.addcmul(k.mT.bmm((v * after).flatten(2)).view(memory.shape), memory, across)
    value = value if beta is None else torch.stack(written)
    within = ((query @ key.mT)[:, :, None] * between) @ value.transpose(2, 3)
    output = torch.addcmul(within.transpose(2, 3), torch.stack(carried).view(value.shape), so_far)
    output = output.unflatten(1, (rows, -1)).movedim((0, 2), (1, 3)).flatten(3).flatten(1, 2)
    return output[:, :length], memory.view(state.shape)


class Convolution(torch.autograd.Function):
    """Each channel of [rows, length, channels] with its own [taps, channels], where all taps fall within x.

    Autograd would fill a tensor with zeros for each tap.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Tensor) -> Tensor:
        ctx.save_for_backward(x, taps)
        length = x.shape[1] - len(taps) + 1
        output = x[:, :length] * taps[0]
        for shift in range(1, len(taps)):
            output.addcmul_(x[:, shift : shift + length], taps[shift])
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        x, taps = ctx.saved_tensors
        spans = [slice(shift, shift + gradient.shape[1]) for shift in range(len(taps))]
        to_x = gradient.new_zeros(x.shape)
        for span, tap in zip(spans, taps, strict=True):
            to_x[:, span].addcmul_(gradient, tap)
        if not ctx.needs_input_grad[1]:
            return to_x, None
        products = torch.empty_like(gradient)
        return to_x, torch.stack([torch.mul(gradient, x[:, span], out=products).sum((0, 1)) for span in spans])
