"""Attention that computes each prompt once, plugged into transformers' `AttentionInterface`.

A forward pass that is given `shared_prefix=` holds its tokens in one unpadded row, and that object says who
attends to whom. Without it the model runs its ordinary SDPA.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

IMPLEMENTATION = "shared_prefix"
BATCH_AREA = 2**21
"""Most query × key pairs that short spans are padded into for one call. Longer spans go one by one."""
Span = tuple[range, range]
"""The positions of a run of tokens, and of the prefix that it also sees."""


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    shared = kwargs.pop("shared_prefix", None)
    if shared is None:
        return sdpa_attention_forward(module, query, key, value, mask, **kwargs)
    tokens_first = (x[0].transpose(0, 1).to(value.dtype) for x in (query, key, value))
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    return shared.attend(module, *tokens_first, scale)[None], None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)


def padded(ranges: Sequence[range], device: torch.device) -> tuple[Tensor, Tensor]:
    """The ranges as rows of indices, and which entries are real."""
    starts = torch.tensor([r.start for r in ranges], device=device)[:, None]
    lengths = torch.tensor([len(r) for r in ranges], device=device)[:, None]
    offsets = torch.arange(max(map(len, ranges)), device=device)
    real = offsets < lengths
    return (starts + offsets) * real, real


def take(x: Tensor, index: Tensor) -> Tensor:
    """[tokens, heads, dim] → [rows, heads, length, dim]."""
    return x.index_select(0, index.flatten()).unflatten(0, index.shape).transpose(1, 2)


@dataclass
class _Row:
    """A prefix, or adjacent suffixes that read one copy of theirs."""

    own: range
    prefix: range
    starts: list[int]
    """For each token, where in the row its own suffix starts."""


def _rows(spans: list[Span]) -> list[_Row]:
    """Suffixes share a row up to half the prefix's length, which bounds what is spent on pairs that are masked."""
    rows: list[_Row] = []
    for own, prefix in (span for span in spans if span[0]):
        if rows and rows[-1].prefix == prefix and rows[-1].own.stop == own.start:
            row = rows[-1]
            length = len(row.own) + len(own)
            if 2 * length <= len(prefix) and length * (len(prefix) + length) <= BATCH_AREA:
                row.starts += [len(row.own)] * len(own)
                row.own = range(row.own.start, own.stop)
                continue
        rows.append(_Row(own, prefix, [0] * len(own)))
    return rows


def _similar(rows: list[_Row]) -> list[list[_Row]]:
    """Batches of prefixes and of suffixes, each within `BATCH_AREA` once padded."""
    batches: list[list[_Row]] = []
    for kind in (False, True):
        batch: list[_Row] = []
        prefix = 0
        for row in sorted((row for row in rows if bool(row.prefix) == kind), key=lambda row: len(row.own)):
            prefix = max(prefix, len(row.prefix))
            if not batch or (len(batch) + 1) * len(row.own) * (prefix + len(row.own)) > BATCH_AREA:
                batch, prefix = [], len(row.prefix)
                batches.append(batch)
            batch.append(row)
    return batches


@dataclass
class _Batch:
    queries: Tensor
    keys: Tensor
    mask: Any
    real: Tensor

    @classmethod
    def of(cls, rows: list[_Row], device: torch.device) -> "_Batch":
        own, real = padded([row.own for row in rows], device)
        if not rows[0].prefix:
            return cls(own, own, None, real)
        prefix, seen = padded([row.prefix for row in rows], device)
        keys, length = torch.cat([prefix, own], dim=1), own.shape[1]
        if len(rows) == 1 and not any(rows[0].starts):
            return cls(own, keys, causal_lower_right(length, keys.shape[1]), real)
        starts = torch.tensor([row.starts + [0] * (length - len(row.own)) for row in rows], device=device)
        places = torch.arange(length, device=device)
        causal = (starts[:, :, None] <= places) & (places <= places[:, None])
        return cls(own, keys, torch.cat([seen[:, None].expand(-1, length, -1), causal], dim=2)[:, None], real)

    def bias(self, dtype: torch.dtype) -> Any:
        """The mask in its additive form, made once. SDPA would make and keep one for each layer."""
        if type(self.mask) is Tensor and self.mask.dtype == torch.bool:
            self.mask = torch.zeros_like(self.mask, dtype=dtype).masked_fill_(~self.mask, -torch.inf)
        return self.mask


class PackLayout:
    """Prefixes and their suffixes. Work and memory are linear in the number of suffixes."""

    def __init__(self, spans: list[Span], device: torch.device) -> None:
        self.batches = [_Batch.of(batch, device) for batch in _similar(_rows(spans))]
        self.order = torch.empty(sum(len(span[0]) for span in spans), dtype=torch.long, device=device)
        start = 0
        for batch in self.batches:
            self.order[batch.queries[batch.real]] = start + batch.real.flatten().nonzero()[:, 0]
            start += batch.real.numel()

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if query.is_cuda:  # Only the CPU kernel takes grouped heads together with a mask.
            key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
        outputs = [
            F.scaled_dot_product_attention(
                take(query, batch.queries),
                take(key, batch.keys),
                take(value, batch.keys),
                attn_mask=batch.bias(query.dtype),
                is_causal=batch.mask is None,
                scale=scale,
                enable_gqa=query.shape[1] != key.shape[1],
            )
            .transpose(1, 2)
            .flatten(0, 1)
            for batch in self.batches
        ]
        return torch.cat(outputs).index_select(0, self.order)


class SharedCache:
    """The keys and values of decoding: one copy per prompt, and each row's own tokens."""

    def __init__(self, prompts: list[range], owners: list[int], device: torch.device) -> None:
        self.layout: PackLayout | None = PackLayout([(span, range(0)) for span in prompts], device)
        """Set while the prompts are being read."""
        self.index, real = padded(prompts, device)
        self.padding = None if real.all() else ~real[:, None, None]
        self.prefix: dict[Any, list[Tensor]] = {}
        self.own: dict[Any, list[Tensor]] = {}
        self.length = 0
        self.owners, self.device = owners, device
        self._seat()

    def _seat(self) -> None:
        """Give each row a seat in a [prompts, width] grid, so that a prompt's rows meet its keys at once."""
        taken = [0] * len(self.index)
        places = []
        for owner in self.owners:
            places.append(taken[owner])
            taken[owner] += 1
        self.width = max(taken)
        seats = [owner * self.width + place for owner, place in zip(self.owners, places, strict=True)]
        full = seats == list(range(len(taken) * self.width))
        self.seats = None if full else torch.tensor(seats, device=self.device)

    def advance(self, kept: list[int]) -> None:
        """Make room for one more token, keeping only these rows in this order."""
        self.layout = None
        if len(kept) < len(self.owners):
            moves = [(new, old) for new, old in enumerate(kept) if new != old]
            targets, sources = torch.tensor(moves, dtype=torch.long, device=self.device).reshape(-1, 2).T
            for pair in self.own.values():
                for i, x in enumerate(pair):
                    x[targets, :, : self.length] = x[sources, :, : self.length]
                    pair[i] = x[: len(kept)]
            self.owners = [self.owners[row] for row in kept]
            self._seat()
        self.length += 1

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if self.layout is not None:
            self.prefix[module] = [take(x, self.index).contiguous() for x in (key, value)]
            return self.layout.attend(module, query, key, value, scale)
        prefix_keys, prefix_values = self.prefix[module]
        own_keys, own_values = self._append(module, key, value)
        grouped = (query * scale).unflatten(1, (key.shape[1], -1))  # [rows, kv heads, heads per kv, dim]
        on_prefix = self._to_grid(grouped) @ prefix_keys.mT
        if self.padding is not None:
            on_prefix.masked_fill_(self.padding, -torch.inf)
        logits = torch.cat([self._to_rows(on_prefix), grouped @ own_keys.mT], dim=-1)
        weights = logits.softmax(-1, dtype=torch.float32).to(value.dtype)
        from_prefix = self._to_rows(self._to_grid(weights[..., : -self.length]) @ prefix_values)
        return (from_prefix + weights[..., -self.length :] @ own_values).flatten(1, 2)

    def _append(self, module: Any, key: Tensor, value: Tensor) -> list[Tensor]:
        pair = self.own.setdefault(module, [x[:, :, None][:, :, :0] for x in (key, value)])
        for i, new in enumerate((key, value)):
            if pair[i].shape[2] < self.length:
                pair[i] = F.pad(pair[i], (0, 0, 0, max(32, self.length // 2)))
            pair[i][:, :, self.length - 1] = new
        return [x[:, :, : self.length] for x in pair]

    def _to_grid(self, x: Tensor) -> Tensor:
        if self.seats is not None:
            x = x.new_zeros(len(self.index) * self.width, *x.shape[1:]).index_copy_(0, self.seats, x)
        return x.unflatten(0, (-1, self.width)).transpose(1, 2).flatten(2, 3)

    def _to_rows(self, x: Tensor) -> Tensor:
        x = x.unflatten(2, (self.width, -1)).transpose(1, 2).flatten(0, 1)
        return x if self.seats is None else x.index_select(0, self.seats)
