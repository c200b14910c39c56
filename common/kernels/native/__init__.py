"""CPU kernels in C, which `build.py` compiles. Without a compiler, torch is used.

They take raw pointers, so these wrappers ensure the dtype and layout that they assume.
"""

import copy
import ctypes
import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from . import build

LINE = 64
"""The bytes of a cache line."""
TILE = 32
"""Weights in bfloat16 are multiplied in blocks of this side."""
LANES = 16
"""The numbers in the widest vector."""
HEAD_SIZES = range(LANES, 513, LANES)
"""Attention reads a head in whole vectors, and holds some on the stack."""
_WORD, _REAL = [ctypes.c_int64], [ctypes.c_double]
SIGNATURES = {
    "product": _WORD * 5,
    "norm": _WORD * 6 + _REAL,
    "norm_backward": _WORD * 7 + _REAL,
    "gate": _WORD * 5,
    "gate_backward": _WORD * 6,
    "rotate": _WORD * 9,
    "attend": _WORD * 12 + _REAL,
    "layer": _WORD * 9 + _REAL * 3,
    "on_tree": _WORD * 2 + _REAL,
}


@cache
def library(*flags: str) -> Any:
    if loaded := build.load(*flags):
        for name, signature in SIGNATURES.items():
            getattr(loaded, name).argtypes = signature
    return loaded


def takes(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.float32 and library() is not None


def takes_heads(key: Tensor, value: Tensor) -> bool:
    return key.shape == value.shape and key.shape[-1] in HEAD_SIZES and takes(value)


def _run(name: str, y: Tensor, *arguments: Tensor | float) -> Tensor:
    words = [x.data_ptr() if isinstance(x, Tensor) else x for x in arguments]
    getattr(library(), name)(torch.get_num_threads(), y.data_ptr(), *words)
    return y


def _empty(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu")


def large(shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    """An empty tensor from NumPy, which asks for huge pages. They are mapped several times as fast."""
    size = math.prod(shape) * dtype.itemsize
    memory = torch.from_numpy(np.empty(size + 2 * LINE, dtype=np.uint8))  # `product` reads two bytes past the end.
    return memory[-memory.data_ptr() % LINE :][:size].view(dtype).view(*shape)


def _dense(x: Tensor) -> Tensor:
    return x.float().contiguous()


def _by_token(x: Tensor) -> Tensor:
    """[tokens, heads, dim] in which each token's numbers are adjacent."""
    return x.float() if x.stride()[1:] == (x.shape[2], 1) else _dense(x)


def norm(x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    return _run("norm", _empty(*x.shape), _dense(x), x.numel() // len(gain), len(gain), _dense(gain), epsilon)


def norm_backward(gradient: Tensor, x: Tensor, gain: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    to_gain = _empty(torch.get_num_threads(), len(gain)).zero_()
    return _run("norm_backward", _dense(gradient), to_gain, _dense(x), *x.shape, _dense(gain), epsilon), to_gain.sum(0)


def gate(x: Tensor) -> Tensor:
    rows, size = len(x), x.shape[1] // 2
    return _run("gate", _empty(rows, size), _dense(x), rows, size)


def gate_backward(gradient: Tensor, x: Tensor) -> Tensor:
    return _run("gate_backward", _empty(*x.shape), _dense(gradient), _dense(x), *gradient.shape)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    (tokens, heads, size), x = x.shape, _by_token(x)
    if not cos.numel() == sin.numel() == tokens * size:
        raise ValueError(f"Angles of shape {cos.shape} do not fit {x.shape}.")
    return _run("rotate", _empty(*x.shape), x, tokens, x.stride(0), heads, size, _dense(cos), _dense(sin))


def takes_weight(weight: Tensor, dtype: torch.dtype) -> bool:
    """Whether `Linear` can compute with it in this type."""
    if dtype == torch.bfloat16:
        return weight.is_cpu and weight.shape[1] % TILE == 0 and library() is not None and bool(library().has_tiles())
    return dtype == weight.dtype and takes(weight)


def _fields(*values: Tensor | int) -> Tensor:
    """A C struct of addresses and words."""
    return torch.tensor([x.data_ptr() if isinstance(x, Tensor) else x for x in values], device="cpu")


def _panels(weight: Tensor) -> Tensor:
    """A copy of the weight, laid out in the order in which `product` reads it."""
    panel = TILE if weight.dtype == torch.bfloat16 else library().panel()
    weight = F.pad(weight, (0, 0, 0, -len(weight) % panel)) if len(weight) % panel else weight
    if weight.dtype == torch.bfloat16:  # A tile has 16 columns of 16 pairs, which move as one number each.
        pairs = weight.contiguous().view(torch.int32).view(len(weight) // TILE, 2, 16, -1, 16)
        panels = pairs.permute(0, 3, 1, 4, 2)
    else:
        panels = weight.unflatten(0, (-1, panel)).mT
    return large(panels.shape, panels.dtype).copy_(panels)


def _as_pairs(weight: Tensor) -> Tensor | None:
    """A float32 weight in bfloat16, two numbers to a word, if that loses nothing. Most checkpoints are stored so."""
    if weight.shape[1] % 2 or not torch.equal(weight[0].bfloat16(), weight[0]):
        return None
    narrow = weight.bfloat16().contiguous()
    return narrow.view(torch.int32) if torch.equal(narrow, weight) else None


class Linear:
    """A linear layer with its own copy of a weight, whose type is that of the arithmetic. Results are in float32."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        (self.outputs, self.inputs), self.dtype = weight.shape, weight.dtype
        pairs = _as_pairs(weight) if self.dtype == torch.float32 else None
        self.kind = self.dtype == torch.bfloat16, pairs is not None
        bias = F.pad(_empty(self.outputs).zero_() if bias is None else _dense(bias), (0, library().panel()))
        self.arrays: list[Tensor | int] = [_panels(weight if pairs is None else pairs), bias, 0, 0]
        self.fields = _fields(*self.arrays, self.inputs, self.outputs, 0, *self.kind)

    def adapted(self, a: Tensor, b: Tensor) -> "Linear":
        """The layer that adds x·Aᵀ·Bᵀ. It shares this one's weight."""
        twin, gap = copy.copy(self), -len(a) % (TILE if self.dtype == torch.bfloat16 else LANES)
        down = _panels(a.to(self.dtype)) if self.dtype == torch.bfloat16 else _dense(F.pad(a.T, (0, gap)))
        twin.arrays = [*self.arrays[:2], down, _panels(F.pad(b, (0, gap)).to(self.dtype))]
        twin.fields = _fields(*twin.arrays, self.inputs, self.outputs, len(a) + gap, *self.kind)
        return twin

    def __call__(self, x: Tensor) -> Tensor:
        *rows, inputs = x.shape
        if inputs != self.inputs:
            raise ValueError(f"A layer of {self.inputs} inputs was given {x.shape}.")
        return _run("product", _empty(*rows, self.outputs), _dense(x), x.numel() // inputs, self.fields)


class KVStore(NamedTuple):
    keys: Tensor
    """Contiguous, in float32, as [parts, kv heads, room, dim]."""
    values: Tensor
    spans: np.ndarray
    """For each sequence, in int64: the part that it attends to, and the start and end of its keys there."""


class KVTable:
    """One layer's stores, as the kernels read them. It holds while only the values of their arrays change."""

    def __init__(self, stores: list[KVStore]) -> None:
        if not all(k.is_contiguous() and v.is_contiguous() and spans.flags.c_contiguous for k, v, spans in stores):
            raise ValueError("Stored keys, values and spans must be contiguous.")
        self.stores, self.sequences = stores, len(stores[-1].spans)
        self.fields = _fields(*(x for k, v, spans in stores for x in (k, v, k.shape[2], spans.ctypes.data)))
        self.words = self.fields.data_ptr(), len(stores)


def attend(query: Tensor, key: Tensor, value: Tensor, table: KVTable, scale: float) -> Tensor:
    """Attention for one token per sequence, [sequences, heads, dim]. Its key and value go to the last store."""
    (sequences, heads, size), value = key.shape, _by_token(value)
    sizes = (value.stride(0), sequences, heads, query.shape[1] // heads, size)
    return _run("attend", _empty(*query.shape), _dense(query), _dense(key), value, *sizes, *table.words, scale)


class Layer:
    """A decoding step of a whole layer. `gains` are its two norms', then those of queries and keys if it has them."""

    def __init__(
        self,
        linears: list[Linear],
        gains: list[Tensor],
        heads: list[int],
        epsilon: float,
        scale: float,
        residual: float,
    ) -> None:
        self.linears, self.gains, self.reals = linears, [_dense(gain) for gain in gains], (epsilon, scale, residual)
        self.widths, self.size = [linear.outputs for linear in linears], linears[1].inputs // heads[0]
        arrays: list[Tensor | int] = [*(linear.fields for linear in linears), *self.gains, *[0] * (4 - len(gains))]
        sizes = (linears[0].inputs, linears[3].inputs, heads[1], heads[0] // heads[1], self.size)
        self.fields = _fields(*arrays, *sizes)


def step(
    layers: list[Layer], x: Tensor, cos: Tensor, sin: Tensor, tables: list[KVTable], products: list[Tensor] | None
) -> Tensor:
    """One token of each sequence through layers of one size.

    `products` has a contiguous [sequences, width] for each of each layer's `widths`, to hold that projection's output.
    """
    (first, *_), sequences = layers, tables[0].sequences
    if x.numel() != sequences * first.widths[-1] or not cos.numel() == sin.numel() == sequences * first.size:
        raise ValueError(f"States of shape {x.shape} and angles of {cos.shape} do not fit {sequences} sequences.")
    products = products or [_empty(sequences, width) for width in first.widths] * len(layers)
    y, cos, sin, outputs = _empty(*x.shape).copy_(x), _dense(cos), _dense(sin), _fields(*products)
    states, angles = (torch.get_num_threads(), y.data_ptr(), sequences), (cos.data_ptr(), sin.data_ptr())
    calls = [
        (*states, layer.fields.data_ptr(), row.data_ptr(), *angles, *table.words, *layer.reals)
        for layer, table, row in zip(layers, tables, outputs.view(len(layers), -1), strict=True)
    ]
    for arguments in calls:  # Each layer's weights push Python out of the CPU's caches, so little of it runs here.
        library().layer(*arguments)
    return y


class OnTree(torch.autograd.Function):
    """Attention in which a token sees its last `window` ancestors. The queries are those of the last slots."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, ancestry: np.ndarray, window: int | None, scale: float
    ) -> Tensor:
        """`ancestry` has each slot's parent, or −1, and in a second row its depth. In int64."""
        slots, (_, heads, size) = ancestry.shape[1], key.shape
        if len(key) < slots:
            raise ValueError(f"A tree of {slots} slots was given {len(key)} keys.")
        sizes = (len(query), slots, heads, query.shape[1] // heads, size, window or slots)
        ctx.tree = (*sizes, ancestry[0].ctypes.data, ancestry[1].ctypes.data)
        ctx.ancestry, ctx.scale = ancestry, scale
        y, *given = _empty(*query.shape), _empty(*query.shape[:2]), _dense(query), _dense(key), _dense(value)
        _run("on_tree", _fields(*ctx.tree, y, *given, 0, 0, 0), scale)
        ctx.save_for_backward(y, *given)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved = [_dense(x) for x in ctx.saved_tensors]
        sums = _empty(torch.get_num_threads(), 2, ctx.ancestry.shape[1], *saved[-1].shape[1:]).zero_()
        gradient, to_query = _dense(gradient), _empty(*gradient.shape)
        _run("on_tree", _fields(*ctx.tree, *saved, gradient, to_query, sums), ctx.scale)
        return to_query, *sums.sum(0), None, None, None
