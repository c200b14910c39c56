"""RMS norm, SwiGLU gate and rotary embedding, each as one kernel in float32. They have no backward pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 4096
"""The values that one program handles."""


@triton.jit
def _tile(
    x: tl.tensor,
    count: tl.tensor,
    token_stride: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple:
    """This program's rows of [tokens, HEADS, SIZE]: their numbers, their starts, the columns, and which are inside."""
    rows = (tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)).to(tl.int64)[:, None]
    columns = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    return rows, x + rows // HEADS * token_stride + rows % HEADS * SIZE, columns, (rows < count) & (columns < SIZE)


@triton.jit(do_not_specialize=["count"])
def _norm(
    x: tl.tensor,
    y: tl.tensor,
    count: tl.tensor,
    token_stride: tl.tensor,
    gain: tl.tensor,
    epsilon: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows, starts, columns, inside = _tile(x, count, token_stride, HEADS, SIZE, BLOCK_ROWS, BLOCK)
    values = tl.load(starts + columns, inside, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values, 1) / SIZE + epsilon)[:, None]
    gains = tl.load(gain + columns, columns < SIZE).to(tl.float32)
    tl.store(y + rows * SIZE + columns, values * scale * gains, inside)


@triton.jit(do_not_specialize=["count"])
def _gate(
    x: tl.tensor,
    y: tl.tensor,
    count: tl.tensor,
    token_stride: tl.tensor,
    gates: tl.tensor,
    gate_stride: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows, starts, columns, inside = _tile(x, count, token_stride, HEADS, SIZE, BLOCK_ROWS, BLOCK)
    gate = tl.load(gates + rows * gate_stride + columns, inside, 0.0).to(tl.float32)
    values = tl.load(starts + columns, inside, 0.0).to(tl.float32)
    tl.store(y + rows * SIZE + columns, gate * tl.sigmoid(gate) * values, inside)


@triton.jit(do_not_specialize=["count"])
def _rotate(
    x: tl.tensor,
    y: tl.tensor,
    count: tl.tensor,
    token_stride: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows, starts, columns, inside = _tile(x, count, token_stride, HEADS, SIZE, BLOCK_ROWS, BLOCK)
    values = tl.load(starts + columns, inside, 0.0).to(tl.float32)
    partners = tl.load(starts + (columns + SIZE // 2) % SIZE, inside, 0.0).to(tl.float32)
    partners = tl.where(columns < SIZE // 2, -partners, partners)
    angles = rows // HEADS * SIZE + columns
    rotated = values * tl.load(cos + angles, inside, 0.0) + partners * tl.load(sin + angles, inside, 0.0)
    tl.store(y + rows * SIZE + columns, rotated, inside)


def _launch(
    kernel: triton.JITFunction, x: Tensor, dtype: torch.dtype, *operands: object, widest: int = 2**20
) -> Tensor:
    """`x` is [tokens, size] or [tokens, heads, size], and only its tokens may lie apart, as those of a slice do."""
    x = x if x[0].is_contiguous() else x.contiguous()
    y, size = x.new_empty(x.shape, dtype=dtype), x.shape[-1]
    count, block = x.numel() // size, min(triton.next_power_of_2(size), widest)
    rows = max(1, TILE // block)
    grid = triton.cdiv(count, rows), triton.cdiv(size, block)
    kernel[grid](x, y, count, x.stride(0), *operands, count // len(x), size, rows, block)
    return y


def norm(x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    """The RMS norm, in the type that autocast would give it before the next product."""
    device = x.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
    tokens = x.flatten(0, 1) if len(x) == 1 and x.ndim > 2 else x
    return _launch(_norm, tokens, dtype, gain, epsilon).view(x.shape)


def gate(x: Tensor) -> Tensor:
    """silu(gates) · values, which are the two halves of each row."""
    gates, values = x.chunk(2, -1)
    return _launch(_gate, values, x.dtype, gates, gates.stride(0), widest=TILE)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply the rotary embedding to [tokens, heads, dim]."""
    if not cos.numel() == sin.numel() == len(x) * x.shape[2]:
        raise ValueError(f"Angles of shape {cos.shape} do not fit {x.shape}.")
    return _launch(_rotate, x, x.dtype, cos.contiguous(), sin.contiguous())
