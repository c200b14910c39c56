"""Attention over a token tree, in which each token sees its ancestors and itself."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...kernels import native
from .interface import AttentionOptions, ScanStep
from .layout import TokenRun, TokenTree, stacked
from .recurrent import Segments

IMPLEMENTATION = "shared_prefix"
BATCH_AREA = 2**21
"""Most query × key pairs that short runs are padded into for one call. Longer runs go one by one."""
CPU_CALL_AREA = 2**14
"""The overhead of one more call on a CPU, in query × key pairs."""
PIECE_QUERIES = 128
"""Under a sliding window, runs are cut into pieces of this many queries, or of half the window if that is more."""
CPU_KEYS = 1024
"""Up to this many keys, a CPU's kernel gains little from a causal mask, so such runs are split too."""
GPU_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""All but cuDNN's, which builds a plan for every new shape."""


def attention_type(value: Tensor) -> torch.dtype:
    """float32 on a CPU, where bfloat16 is slower for attention's small matrices of ever new shapes."""
    return torch.float32 if value.is_cpu else value.dtype


@dataclass
class _Row:
    """One row of a padded batch: adjacent runs that attend to a single copy of their ancestors."""

    runs: list[TokenRun]
    queries: int
    keys: int
    window: int | None

    @property
    def causal(self) -> bool:
        """Whether it needs no mask. After a short prefix, dummy queries for the prefix cost less than a mask."""
        slack = 2 if self.keys > CPU_KEYS else 1.25
        return len(self.runs) == 1 and self.keys <= min(slack * self.queries, self.window or self.keys)

    def slots(self) -> tuple[np.ndarray, np.ndarray]:
        """The slots of its queries, and those of its keys."""
        if len(self.runs) == 1:
            (run,) = self.runs
            return run.slots[0 if self.causal else run.start :], run.slots
        queries = np.concatenate([run.slots[run.start :] for run in self.runs])
        return queries, np.unique(np.concatenate([run.slots for run in self.runs]))

    def visible(self, keys: np.ndarray) -> np.ndarray:
        """The [queries, keys] attention mask. It relies on slots increasing along a path."""
        parts = []
        for run in self.runs:
            depths = np.searchsorted(run.slots, keys).clip(max=len(run.slots) - 1)
            behind = np.arange(run.start, len(run.slots))[:, None] - depths
            parts.append((run.slots[depths] == keys) & (behind >= 0) & (behind < (self.window or len(run.slots))))
        return np.concatenate(parts)


def _pieces(runs: list[TokenRun], window: int | None, cpu: bool) -> Iterator[TokenRun]:
    """Split runs and drop the ancestors outside the window, so that windowed attention is linear in length."""
    step = max(PIECE_QUERIES, (window or 0) // 2)
    for run in runs:
        length = len(run.slots)
        short = cpu and length <= CPU_KEYS and run.start >= PIECE_QUERIES // 2
        uncut = 0 if short else window or length
        ends = [*range(max(run.start + step, uncut), length - step // 4, step), length]
        for start, end in zip([run.start, *ends], ends, strict=False):
            unseen, overlap = max(0, start + 1 - (window or length)), run.overlap if start == run.start else start
            yield TokenRun(run.path, run.slots[unseen:end], start - unseen, max(0, overlap - unseen))


def _rows(runs: Iterable[TokenRun], window: int | None) -> list[_Row]:
    """Merge runs into a row while they add at most half to the shared prefix, which bounds the masked-out work."""
    rows: list[_Row] = []
    for run in runs:
        if rows:
            row = rows[-1]
            queries, keys = row.queries + len(run), row.keys + len(run.slots) - run.overlap
            if 2 * max(queries, keys - run.start) <= run.start and queries * keys <= BATCH_AREA:
                row.runs.append(run)
                row.queries, row.keys = queries, keys
                continue
        rows.append(_Row([run], len(run), len(run.slots), window))
    return rows


def _batches(rows: list[_Row], call_area: int) -> list[list[_Row]]:
    """Batches of rows whose padding costs less than further calls would."""
    batches: list[list[_Row]] = []
    for causal in (True, False):
        batch: list[_Row] = []
        queries = keys = real = 0
        for row in sorted((row for row in rows if row.causal == causal), key=lambda row: row.queries * row.keys):
            row_queries = row.keys if causal else row.queries
            queries, keys, real = max(queries, row_queries), max(keys, row.keys), real + row_queries * row.keys
            if not batch or (len(batch) + 1) * queries * keys > min(BATCH_AREA, 1.25 * real + call_area):
                batch, queries, keys, real = [], row_queries, row.keys, row_queries * row.keys
                batches.append(batch)
            batch.append(row)
    return batches


def _in_rows(x: Tensor, rows: int) -> Tensor:
    """[tokens, heads, dim] → [rows, heads, length, dim]."""
    return x.unflatten(0, (rows, -1)).transpose(1, 2)


def _with_sinks(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor, scale: float) -> Iterator[Tensor]:
    """Emulate attention sinks: prepend a key, and add a feature through which its score equals the sink's."""
    extra = (sinks / scale).to(query.dtype)[:, None].expand(len(query), -1, 1)
    yield F.pad(torch.cat([query, extra], -1), (0, 7))  # Kernels for GPUs need a multiple of eight.
    key = F.pad(key, (0, 8, 0, 0, 1, 0))
    key[0, :, -8] = 1
    yield key
    yield F.pad(value, (0, 8, 0, 0, 1, 0))


def _attended(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, options: AttentionOptions) -> Tensor:
    """Attention on [rows, heads, length, dim]. Without `bias` it is causal."""
    if options.cap is None:
        grouped = query.shape[1] != key.shape[1]
        with nullcontext() if query.is_cpu else sdpa_kernel(GPU_KERNELS):
            return F.scaled_dot_product_attention(
                query, key, value, bias, is_causal=bias is None, scale=options.scale, enable_gqa=grouped
            )
    scores = (query @ key.mT * (options.scale / options.cap)).tanh() * options.cap
    bias = scores.new_full(scores.shape[-2:], -torch.inf).triu(1) if bias is None else bias
    return (scores + bias).softmax(-1, dtype=torch.float32).to(value.dtype) @ value


class _Padded:
    """SDPA over batches of padded rows."""

    def __init__(self, tree: TokenTree, like: Tensor, window: int | None, sink: bool) -> None:
        self.shapes: list[tuple[int, int, int]] = []
        self.biases: list[Tensor | None] = []
        all_queries, all_keys, order, start = [], [], np.empty(len(tree), dtype=np.int64), 0
        for batch in _batches(
            _rows(_pieces(tree.runs, window, like.is_cpu), window), CPU_CALL_AREA if like.is_cpu else BATCH_AREA
        ):
            slots = [row.slots() for row in batch]
            queries, keys = (stacked(list(side)) for side in zip(*slots, strict=True))
            visible = None if batch[0].causal else self._visible(batch, slots, (*queries.shape, keys.shape[1]))
            dummies = int(sink and visible is None)  # A causal row needs a query for each key.
            if sink:
                queries, keys = np.pad(queries, ((0, 0), (dummies, 0))), np.pad(keys + 1, ((0, 0), (1, 0)))
            self.shapes.append((*queries.shape, keys.shape[1]))
            self.biases.append(None if visible is None else self._bias(visible, sink, like))
            all_queries.append((queries.ravel() - tree.first).clip(0))
            all_keys.append(keys.ravel())
            for row, (at, _) in zip(batch, slots, strict=True):
                order[at[-row.queries :] - tree.first] = start + dummies + len(at) + np.arange(-row.queries, 0)
                start += queries.shape[1]
        self.queries, self.keys, self.order = (
            torch.from_numpy(x).to(like.device) for x in (np.concatenate(all_queries), np.concatenate(all_keys), order)
        )

    @staticmethod
    def _visible(batch: list[_Row], slots: list[tuple[np.ndarray, np.ndarray]], shape: tuple) -> np.ndarray:
        visible = np.zeros(shape, dtype=bool)
        for target, row, (queries, keys) in zip(visible, batch, slots, strict=True):
            target[: len(queries), : len(keys)] = row.visible(keys)
            target[len(queries) :, 0] = True
        return visible

    @staticmethod
    def _bias(visible: np.ndarray, sink: bool, like: Tensor) -> Tensor:
        """The mask in its additive form, made once. SDPA would make and keep one for each layer."""
        hidden = torch.from_numpy(np.pad(~visible, ((0, 0), (0, 0), (int(sink), 0)))).to(like.device)
        return like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)[:, None]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        size = value.shape[-1]
        if options.sinks is not None:
            query, key, value = _with_sinks(query, key, value, options.sinks, options.scale)
        key, value = key.index_select(0, self.keys), value.index_select(0, self.keys)
        if query.is_cuda or options.cap:  # Only the CPU kernel takes grouped heads together with a mask.
            key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
        queries = query.index_select(0, self.queries).split([rows * length for rows, length, _ in self.shapes])
        keys, values = (x.split([rows * length for rows, _, length in self.shapes]) for x in (key, value))
        outputs = [
            _attended(_in_rows(q, rows), _in_rows(k, rows), _in_rows(v, rows), bias, options)
            for (rows, _, _), bias, q, k, v in zip(self.shapes, self.biases, queries, keys, values, strict=True)
        ]
        output = torch.cat([x.transpose(1, 2).flatten(0, 1) for x in outputs]).index_select(0, self.order)
        return output if options.sinks is None else output[..., :size]


class PastStates:
    """The KV cache and recurrent states that connect a forward pass to earlier and later ones. This one is empty."""

    def update(self, module: Any, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Take the keys and values of the new tokens, and return them appended to the cached ones."""
        return key, value

    def snapshot_slots(self) -> list[int]:
        """The slots whose recurrent states should be saved, besides those where the tree ends or branches."""
        return []

    def state(self, module: Any, slot: int) -> Tensor:
        raise KeyError(slot)

    def save_states(self, module: Any, states: dict[int, Tensor], output: Tensor) -> Tensor:
        """Take a recurrent layer's states by slot, and pass its output through."""
        return output


class TreeAttention:
    """The `SharedPrefix` of one pass over a tree. Work and memory are linear in the number of runs."""

    def __init__(self, tree: TokenTree, past: PastStates | None = None) -> None:
        self.tree, self.past = tree, past or PastStates()
        self.kernels: dict[tuple[int | None, bool], _Padded] = {}
        """By window, and by whether there are sinks."""
        self.window_applied = False
        """Whether some layer's sliding window has excluded a token."""
        self.segments: Segments | None = None

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        slides = options.window and any(len(run.slots) > options.window for run in self.tree.runs)
        self.window_applied |= bool(slides)
        if options.plain and native.takes_heads(key, value):
            states = self.past.update(module, key, value)
            return native.OnTree.apply(query, *states, self.tree.ancestry, options.window, options.scale)
        if (kind := (options.window if slides else None, options.sinks is not None)) not in self.kernels:
            self.kernels[kind] = _Padded(self.tree, query, *kind)
        return self.kernels[kind](query, *self.past.update(module, key, value), options)

    def scan(self, module: Any, step: ScanStep, x: Tensor, empty: Tensor) -> Tensor:
        self.segments = self.segments or Segments(self.tree, self.past.snapshot_slots(), x.device)
        output, states = self.segments.scan(step, x, lambda at: empty if at < 0 else self.past.state(module, at))
        return self.past.save_states(module, states, output)
