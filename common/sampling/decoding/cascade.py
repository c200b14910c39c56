"""Cascade attention for eager decoding: sequences share their prompts' KV cache, and each has one for its new tokens.

Prompts are stored in one or two levels: a prefix that several share, and the rest of each. A level holds one copy
of each of its parts, and all the sequences that continue a part attend to it in one matmul.

Keys and scores are in float32 on every device: where queries and keys have large biases, bfloat16 loses the scores.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels import native
from ...scoring.tree.interface import AttentionOptions, ScanStep
from ...scoring.tree.layout import TokenPath, overlaps
from .part_store import PartStore
from .prefix_cache import PrefixCache, States

LEVEL_TOKENS = 512
"""The padded tokens that a second level must save to be worth its extra calls."""
GROWTH = 32
"""The fewest tokens by which the sequences' KV cache grows."""
PADDING = 2**30
"""The distance given to padding, which is outside every window."""


def _split_levels(paths: list[TokenPath]) -> tuple[int, np.ndarray, np.ndarray]:
    """The cheapest split of sorted prompts into levels: its padded size, and each prompt's group and shared length."""
    lengths, shared = np.array([len(path) for path in paths]), overlaps(paths)
    best = len(paths) * lengths.max(), np.zeros_like(lengths), np.zeros_like(lengths)
    for least in np.unique(shared[shared > 0]):
        starts = shared < least
        groups = starts.cumsum() - 1
        common = np.minimum.reduceat(np.where(starts, lengths, shared), np.flatnonzero(starts))
        common = common.clip(max=common[np.bincount(groups) > 1].max())
        tokens = len(common) * common.max() + len(paths) * (lengths - common[groups]).max()
        if tokens + LEVEL_TOKENS < best[0]:
            best = tokens + LEVEL_TOKENS, groups, common[groups]
    return best


def padded_tokens(paths: list[TokenPath]) -> int:
    return _split_levels(paths)[0]


class _Level:
    def __init__(self, store: PartStore, part_of: np.ndarray, after: np.ndarray, device: torch.device) -> None:
        """For each prompt, `part_of` has its part's row in `store`, and `after` its tokens that follow this level."""
        self.kv, self.parts, self.length = store.kv, len(store.lengths), int(store.lengths.max())
        self.part_of, self.ends, self.after = part_of, store.lengths[part_of], after
        distances = self.ends[:, None] - np.arange(self.length)
        self.distances = np.where(distances > 0, distances + after[:, None], PADDING)
        """For each prompt, the distance from each key to the first generated token."""
        self.device = device

    def assign_slots(self, prompts: list[int]) -> None:
        """Map sequences, given by their prompts, to slots in a padded [parts, width] batch."""
        taken, columns, parts = [0] * self.parts, [], self.part_of[prompts].tolist()
        for part in parts:
            columns.append(taken[part])
            taken[part] += 1
        self.width = max(taken)
        slots = [part * self.width + column for part, column in zip(parts, columns, strict=True)]
        self.slots = None if slots == list(range(self.parts * self.width)) else torch.tensor(slots, device=self.device)

    def spans(self, prompts: list[int], reach: int) -> np.ndarray:
        """For each sequence: its part, and the range of its keys within the last `reach` tokens of the prompt."""
        spans = np.stack([self.part_of, (self.ends + self.after - reach).clip(0), self.ends], axis=1, dtype=np.int64)
        return spans[prompts]

    def product(self, x: Tensor, kv: Tensor) -> Tensor:
        """[sequences, kv heads, heads per kv, m] times each sequence's part of [parts, kv heads, m, n]."""
        if self.slots is not None:
            x = x.new_zeros(self.parts * self.width, *x.shape[1:]).index_copy_(0, self.slots, x)
        x = x.unflatten(0, (-1, self.width)).transpose(1, 2).flatten(2, 3) @ kv
        x = x.unflatten(2, (self.width, -1)).transpose(1, 2).flatten(0, 1)
        return x if self.slots is None else x.index_select(0, self.slots)


class CascadeAttention:
    """The `SharedPrefix` of eager decoding, for sequences of up to `limit` new tokens."""

    _first_positions: Tensor
    _masks: dict[int | None, Tensor | None]
    _spans: dict[int | None, np.ndarray]
    """For each window, [levels + 1, sequences, 3], which is updated in place: the spans of every `native.KVStore`."""
    _tables: dict[Any, native.KVTable | None]

    def __init__(
        self,
        cache: PrefixCache,
        prompts: list[TokenPath],
        slots: list[np.ndarray],
        recurrent: list[States],
        limit: int,
    ) -> None:
        self.cache, self.prompts, self.slots, self.limit = cache, prompts, slots, limit
        self.like = [*cache.tensors(), *recurrent[0].values()][0].new_empty(0)
        _, groups, common = _split_levels(prompts)
        shared = {group: at[:length] for group, at, length in zip(groups, slots, common, strict=True)}
        rests = [at[length:] for at, length in zip(slots, common, strict=True)]
        rest_lengths = np.array([len(rest) for rest in rests])
        shared_store, rest_store = cache.part_stores()
        self.levels = [
            _Level(store, store.hold(cache.kv, parts)[part_of], after, self.like.device)
            for store, parts, part_of, after in (
                (shared_store, list(shared.values()), groups, rest_lengths),
                (rest_store, rests, np.arange(len(prompts)), 0 * rest_lengths),
            )
            if any(map(len, parts))
        ]
        self.generated = {
            module: [x.new_zeros(len(prompts), x.shape[1], 0, x.shape[3]) for x in pair]
            for module, pair in self.levels[0].kv.items()
        }
        """Each layer's keys and values of the generated tokens, as [sequences, kv heads, capacity, dim]."""
        self.recurrent = {module: torch.stack([states[module] for states in recurrent]) for module in recurrent[0]}
        """Each recurrent layer's state, as [sequences, ...]."""
        self.prompt_of = list(range(len(prompts)))
        self.length = self.capacity = 0
        self._starts = np.array([path.positions.max() + 1 for path in prompts])

    def finish(self, written: dict[int, list[int]]) -> None:
        """Copy finished sequences, given with their generated tokens, to the prefix cache if it has room."""
        start, sequences = self.cache.size, list(written)
        if not sequences or not self.length or start + len(sequences) * self.length > self.cache.limit:
            return
        index = torch.tensor(sequences, device=self.like.device)
        for module, pair in self.generated.items():
            kv = (x[:, :, : self.length].index_select(0, index).transpose(1, 2).flatten(0, 1) for x in pair)
            self.cache.write(start, module, *kv)
        self.cache.size += len(sequences) * self.length
        for seq, added in zip(sequences, np.arange(start, self.cache.size).reshape(len(sequences), -1), strict=True):
            prompt = self.prompt_of[seq]
            path, slots = self.prompts[prompt].extended(written[seq]), np.concatenate([self.slots[prompt], added])
            self.cache.insert(path, slots)
            self.cache.save_snapshot(path, slots, {module: x[seq] for module, x in self.recurrent.items()})

    def advance(self, next_tokens: list[tuple[int, int]]) -> list[int]:
        """Set `tokens` and `positions` from each running row's (sequence, next token). Returns its new sequence."""
        order = self._arrange(list(dict.fromkeys(next_tokens)))
        sources = [seq for seq, _ in order]
        if not self.length or sources != list(range(len(self.prompt_of))):
            self._move(sources, len(next_tokens))
            self._assign_slots()
        if self.length == self.capacity:
            added = min(max(GROWTH, self.length // 2), self.limit - self.length)
            self.capacity, self._tables = self.capacity + added, {}
            for pair in self.generated.values():
                pair[:] = (F.pad(x[: len(next_tokens)], (0, 0, 0, added)) for x in pair)
        self.tokens = torch.tensor([token for _, token in order], device=self.like.device)
        self.positions = self._first_positions + self.length
        self.length += 1
        self._masks = {window: x for window, x in self._masks.items() if window is None}
        for window, spans in self._spans.items():
            spans[:] = self._spans_in(window)
        sequences = {branch: seq for seq, branch in enumerate(order)}
        return [sequences[branch] for branch in next_tokens]

    def _arrange(self, branches: list[tuple[int, int]]) -> list[tuple[int, int]]:
        """Keep sequences at their indices and put new branches in the gaps, so that little is copied."""
        if not self.length:
            return branches
        staying = {branch[0]: branch for branch in reversed(branches)}
        spare = (branch for branch in branches if branch[0] >= len(branches) or staying[branch[0]] != branch)
        return [staying.get(seq) or next(spare) for seq in range(len(branches))]

    def _move(self, sources: list[int], rows: int) -> None:
        """Reorder the KV cache by `sources`. It is sized for `rows`, since each may branch into a sequence."""
        moves = [(new, old) for new, old in enumerate(sources) if new != old]
        targets, origins = torch.tensor(moves, dtype=torch.long, device=self.like.device).reshape(-1, 2).T
        for pair in self.generated.values():
            for i, x in enumerate(pair):
                if not self.length:
                    pair[i] = x.new_zeros(rows, *x.shape[1:])
                elif moves:
                    x[targets, :, : self.length] = x[origins, :, : self.length]
        for module, x in self.recurrent.items():
            if not self.length:
                self.recurrent[module] = x[sources + [0] * (rows - len(sources))]
            elif moves:
                x[targets] = x[origins]
        self.prompt_of = [self.prompt_of[seq] for seq in sources]

    def _assign_slots(self) -> None:
        device = self.like.device
        for level in self.levels:
            level.assign_slots(self.prompt_of)
        self._distances = np.concatenate([level.distances[self.prompt_of] for level in self.levels], axis=1)
        self._masks, self._spans, self._tables = {}, {}, {}
        starts = torch.from_numpy(self._starts[self.prompt_of]).to(device)
        self._first_positions = starts.expand(*self.prompts[0].positions.shape[:-1], -1)

    def _mask(self, window: int | None) -> Tensor | None:
        """For each sequence, a mask of the prompt keys that are padding or outside the window."""
        if window not in self._masks:
            masked = self._distances + (self.length - 1) >= (window or PADDING)
            self._masks[window] = torch.from_numpy(masked).to(self.like.device)[:, None, None] if masked.any() else None
        return self._masks[window]

    def _spans_in(self, window: int | None) -> np.ndarray:
        reach = (window or PADDING) - self.length
        generated = [(seq, max(0, -reach), self.length) for seq in range(len(self.prompt_of))]
        return np.array([*(level.spans(self.prompt_of, reach) for level in self.levels), generated], dtype=np.int64)

    def table(self, module: Any, window: int | None) -> native.KVTable | None:
        """The keys and values that each sequence attends to, if the native kernels support them."""
        if module not in self._tables:
            if window not in self._spans:
                self._spans[window] = self._spans_in(window)
            pairs = [*(level.kv[module] for level in self.levels), self.generated[module]]
            stores = [native.KVStore(k, v, spans) for (k, v), spans in zip(pairs, self._spans[window], strict=True)]
            self._tables[module] = native.KVTable(stores) if native.takes_heads(*pairs[-1]) else None
        return self._tables[module]

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        if options.plain and (table := self.table(module, options.window)):
            return native.attend(query, key, value, table, options.scale)
        first = max(0, self.length - (options.window or self.length))
        keys, values = (x[: len(key), :, first : self.length] for x in self.generated[module])
        keys[:, :, -1], values[:, :, -1] = key, value
        # [sequences, kv heads, heads per kv, dim]
        grouped = (query.float() * options.scale).unflatten(1, (key.shape[1], -1))
        levels = [] if first else self.levels
        on_prompts = [level.product(grouped, level.kv[module][0][:, :, : level.length].mT) for level in levels]
        logits, count = torch.cat([*on_prompts, grouped @ keys.mT], dim=-1), keys.shape[2]
        if options.cap:
            logits = logits.div_(options.cap).tanh_().mul_(options.cap)
        if levels and (mask := self._mask(options.window)) is not None:
            logits[..., :-count].masked_fill_(mask, -torch.inf)
        weights = logits.softmax(-1)
        if options.sinks is not None:
            weights *= (logits.logsumexp(-1) - options.sinks.view(key.shape[1], -1)).sigmoid()[..., None]
        *on_levels, on_new = weights.to(value.dtype).split([*(level.length for level in levels), count], dim=-1)
        output = on_new @ values
        for level, part in zip(levels, on_levels, strict=True):
            output += level.product(part, level.kv[module][1][:, :, : level.length])
        return output.flatten(1, 2)

    def scan(self, module: Any, step: ScanStep, x: Tensor, empty: Tensor) -> Tensor:
        state = self.recurrent[module][: len(x)]
        output, new = step(x[:, None], state, None)
        if new is not state:
            state.copy_(new)
        return output[:, 0]
