"""The kernels of `native.c`, compiled once in a process, in half a second. Without GCC, torch does their work.

They take bare addresses, so whatever they assume about a tensor is settled here.
"""

import ctypes
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...system.errors import log

COMPILE = ("gcc", "-O2", "-ftree-vectorize", "-fno-trapping-math", "-march=native", "-fopenmp", "-shared", "-fPIC")
HEAD_MULTIPLE = 16
"""Attention reads a head in whole vectors."""
_WORD, _REAL = ctypes.c_int64, ctypes.c_double
SIGNATURES = {
    "norm": [_WORD] * 6 + [_REAL],
    "gate": [_WORD] * 5,
    "rotate": [_WORD] * 9,
    "product": [_WORD] * 8,
    "attend": [_WORD] * 12 + [_REAL],
}


@cache
def library() -> ctypes.CDLL | None:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        built, source = f"{folder}/native.so", Path(__file__).with_suffix(".c")
        try:
            subprocess.run([*COMPILE, source, "-o", built, "-lm"], check=True, capture_output=True)
            loaded = ctypes.CDLL(built)
        except (OSError, subprocess.CalledProcessError):
            log.info("With GCC installed, sampling on this CPU would be about twice as fast.")
            return None
    for name, signature in SIGNATURES.items():
        getattr(loaded, name).argtypes = signature
    return loaded


def takes(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.float32 and library() is not None


def _run(name: str, shape: Sequence[int], *arguments: Tensor | float) -> Tensor:
    y = torch.empty(shape, dtype=torch.float32)
    words = [x.data_ptr() if isinstance(x, Tensor) else x for x in arguments]
    getattr(library(), name)(torch.get_num_threads(), y.data_ptr(), *words)
    return y


def _dense(x: Tensor) -> Tensor:
    return x.float().contiguous()


def norm(x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    return _run("norm", x.shape, _dense(x), x.numel() // gain.numel(), gain.numel(), _dense(gain), epsilon)


def gate(x: Tensor) -> Tensor:
    *rows, both = x.shape
    return _run("gate", (*rows, both // 2), _dense(x), x.numel() // both, both // 2)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """[tokens, heads, dim], by the angles of [tokens, dim]."""
    (tokens, heads, size), x = x.shape, _by_token(x)
    if not cos.numel() == sin.numel() == tokens * size:
        raise ValueError(f"Angles of shape {cos.shape} do not fit {x.shape}.")
    return _run("rotate", x.shape, x, tokens, x.stride(0), heads, size, _dense(cos), _dense(sin))


def _by_token(x: Tensor) -> Tensor:
    """[tokens, heads, dim] in which each token's numbers are adjacent."""
    return x.float() if x.stride()[1:] == (x.shape[2], 1) else _dense(x)


class Linear:
    """A linear layer with a copy of its weight, in the order in which `product` reads it."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.outputs, self.inputs = weight.shape
        panel = library().panel()  # type: ignore[union-attr]
        weight = F.pad(weight, (0, 0, 0, -self.outputs % panel)) if self.outputs % panel else weight
        self.weight = _dense(weight.unflatten(0, (-1, panel)).mT)
        self.bias = 0 if bias is None else _dense(bias)

    def __call__(self, x: Tensor) -> Tensor:
        *rows, inputs = x.shape
        if inputs != self.inputs:
            raise ValueError(f"A layer of {self.inputs} inputs was given {x.shape}.")
        sizes = (x.numel() // inputs, inputs, self.outputs)
        return _run("product", (*rows, self.outputs), _dense(x), *sizes, self.weight, self.bias)


class Store(NamedTuple):
    keys: Tensor
    """Contiguous, in float32, as [parts, kv heads, room, dim]."""
    values: Tensor
    spans: np.ndarray
    """For each lane: its part, the first key that it sees, and the end. In int64."""


def attend(query: Tensor, key: Tensor, value: Tensor, stores: list[Store], scale: float) -> Tensor:
    """One token for each lane, as [lanes, heads, dim]. Writes its key and value where the last store's span ends."""
    (lanes, heads, size), value = key.shape, _by_token(value)
    if not all(store.keys.is_contiguous() and store.values.is_contiguous() for store in stores):
        raise ValueError("Stored keys and values must be contiguous.")
    rows = [(keys.data_ptr(), values.data_ptr(), keys.shape[2], spans.ctypes.data) for keys, values, spans in stores]
    table = np.array(rows, dtype=np.int64)
    sizes = (value.stride(0), lanes, heads, query.shape[1] // heads, size)
    return _run("attend", query.shape, _dense(query), _dense(key), value, *sizes, table.ctypes.data, len(stores), scale)
