"""The KV cache that lets a prompt reuse the prefix it shares with earlier prompts and completions."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

from ...scoring.network import Network
from ...scoring.projection_cache import ProjectionCache
from ...scoring.tree.attention import PastStates, TreeAttention
from ...scoring.tree.layout import NO_SLOTS, TokenPath, TokenTree, overlaps
from .part_store import PartStore

PREFILL_TOKENS_PER_ROW = 256
"""Times `sample_rows`, the most new tokens in one prefill pass."""
KEPT_TOKENS_PER_ROW = 512
"""Times `sample_rows`, the most tokens cached between batches, until a prompt continues an earlier one."""
CPU_SHARE, GPU_SHARE = 1 / 4, 1 / 8
"""The cache always stays within this share of the device's memory."""
States = dict[Any, Tensor]
"""Each recurrent layer's state after one token."""


@dataclass
class _Snapshot:
    slots: np.ndarray
    states: States
    continued: bool = False


def _grown(x: Tensor, slots: int, used: int) -> Tensor:
    grown = x.new_empty(slots, *x.shape[1:])
    grown[:used] = x[:used]
    return grown


class PrefixCache(PastStates):
    """One policy's cached token tree. It only grows, and is cleared once it exceeds its limit.

    Keys and values are kept for every token. A recurrent state is far larger, and kept only where paths end or branch.
    """

    def __init__(self, rows: int, policy_count: int = 1) -> None:
        self.rows, self.policy_count = rows, policy_count
        self.kv: dict[Any, list[Tensor]] = {}
        """Each layer's keys and values, as [slots, heads, dim]."""
        self.paths: list[tuple[TokenPath, np.ndarray]] = []
        """In sorted order, each with the slots of its tokens."""
        self.snapshots: OrderedDict[bytes, _Snapshot] = OrderedDict()
        """By the `key_bytes` of the path up to the snapshot, in order of eviction."""
        self.size = self.bytes = self.capacity = 0
        self.multi_turn = False
        """Whether a prompt has continued an earlier one."""
        self._part_stores = PartStore(), PartStore()
        self._pass_states: dict[int, States] = {}
        self._snapshot_slots: list[int] = []

    @property
    def limit(self) -> int:
        return self.capacity if self.multi_turn else min(self.capacity, self.rows * KEPT_TOKENS_PER_ROW)

    @property
    def batch_tokens(self) -> int:
        """The most prompt tokens in one decoding batch. Eager decoding makes a copy of them."""
        return max(self.rows * PREFILL_TOKENS_PER_ROW, self.capacity // 2)

    def tensors(self) -> list[Tensor]:
        return [x for pair in self.kv.values() for x in pair]

    def clear(self) -> None:
        """Forget every token. The memory stays where it is."""
        self.paths, self.snapshots, self.size = [], OrderedDict(), 0
        self._part_stores = PartStore(), PartStore()

    def part_stores(self) -> tuple[PartStore, PartStore]:
        """For a batch's shared prefixes, and for the rest of its prompts.

        They are kept from turn to turn on a CPU. A GPU copies quickly, and has less memory to spare.
        """
        keeps = self.multi_turn and all(x.is_cpu for x in self.tensors())
        return self._part_stores if keeps else (PartStore(), PartStore())

    def make_room(self, paths: list[TokenPath], in_use: Sequence[np.ndarray] = ()) -> Sequence[np.ndarray]:
        """If over the limit, evict all but the slots `in_use` before prefilling `paths`. Returns their new slots."""
        self.multi_turn = self.multi_turn or any(
            path.shared(other) == len(other) < len(path) for path in paths for other, _ in self._neighbours(path)
        )
        if self.size <= self.limit:
            return in_use
        self.clear()
        kept = np.unique(np.concatenate([NO_SLOTS, *in_use]))
        if tensors := self.tensors() if len(kept) else []:
            index, self.size = torch.from_numpy(kept).to(tensors[0].device), len(kept)
            for x in tensors:
                x[: len(kept)] = x.index_select(0, index)
        return [np.searchsorted(kept, slots) for slots in in_use]

    def reserve(self, slots: int, headroom: float) -> None:
        """Have memory for so many slots. Where it has to grow, it grows to `headroom` times that."""
        for pair in self.kv.values():
            pair[:] = (x if len(x) >= slots else _grown(x, int(headroom * slots), self.size) for x in pair)

    def new_tokens(self, paths: list[TokenPath]) -> int:
        """How many tokens of sorted paths are not cached yet."""
        return sum(self._uncached(paths))

    def prefill(
        self, network: Network, paths: list[TokenPath], proj_cache: ProjectionCache | None
    ) -> tuple[Tensor, list[np.ndarray], list[States]]:
        """Prefill sorted paths. Returns each one's last hidden state, its slots and its final recurrent states."""
        passes = [self._prefill_pass(network, chunk, proj_cache) for chunk in self._passes(paths)]
        hidden, slots, recurrent = zip(*passes, strict=True)
        return torch.cat(hidden), [x for chunk in slots for x in chunk], [x for chunk in recurrent for x in chunk]

    def _uncached(self, paths: list[TokenPath]) -> Iterator[int]:
        for path, overlap in zip(paths, overlaps(paths), strict=True):
            yield len(path) - max(overlap, len(self._longest(path)))

    def _passes(self, paths: list[TokenPath]) -> Iterator[list[TokenPath]]:
        start = tokens = 0
        for i, new in enumerate(self._uncached(paths)):
            if tokens and tokens + new > self.rows * PREFILL_TOKENS_PER_ROW:
                yield paths[start:i]
                start, tokens = i, 0
            tokens += new
        yield paths[start:]

    def _prefill_pass(
        self, network: Network, paths: list[TokenPath], proj_cache: ProjectionCache | None
    ) -> tuple[Tensor, list[np.ndarray], list[States]]:
        known = seen = [self._longest(path)[: len(path) - 1] for path in paths]
        if network.recurrent_layers:
            starts = [self._nearest(path) for path in paths]
            known = [start.slots if start else NO_SLOTS for start in starts]
            self._pass_states = {int(start.slots[-1]): start.states for start in starts if start}
        tree = TokenTree(paths, known, self.size)
        # Where cached tokens are recomputed for lack of a recurrent state, save one, so that it happens only once.
        branch_points = (slots[len(cached) - 1] for slots, cached in zip(tree.slots, seen, strict=True) if len(cached))
        self._snapshot_slots = [*branch_points, *(slots[-1] for slots in tree.slots)]
        if proj_cache:
            proj_cache.allocate_tree(tree)
        hidden = network.forward_tree(tree, TreeAttention(tree, self)).last_hidden_state[0]
        self.size = tree.end
        memory = torch.cuda.get_device_properties(hidden.device).total_memory * GPU_SHARE if hidden.is_cuda else None
        self.bytes = int((memory or psutil.virtual_memory().total * CPU_SHARE) / self.policy_count)
        self.capacity = self.bytes // max(1, sum(x[0].nbytes for x in self.tensors()))
        for path, slots in zip(paths, tree.slots, strict=True):
            self.insert(path, slots)
        pass_states, self._pass_states = self._pass_states, {}
        for run in tree.runs if pass_states else ():
            for depth in run.start + np.flatnonzero(np.isin(run.slots[run.start :], list(pass_states))):
                self.save_snapshot(run.path.head(int(depth) + 1), run.slots[: depth + 1], pass_states[run.slots[depth]])
        ends = [int(slots[-1]) for slots in tree.slots]
        return hidden[[end - tree.first for end in ends]], tree.slots, [pass_states.get(end, {}) for end in ends]

    def update(self, module: Any, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        return self.write(self.size, module, key, value)

    def snapshot_slots(self) -> list[int]:
        return self._snapshot_slots

    def state(self, module: Any, slot: int) -> Tensor:
        return self._pass_states[slot][module]

    def save_states(self, module: Any, states: dict[int, Tensor], output: Tensor) -> Tensor:
        for slot, state in states.items():
            self._pass_states.setdefault(slot, {})[module] = state
        return output

    def write(self, start: int, module: Any, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        pair, end = self.kv.setdefault(module, [key[:0], value[:0]]), start + len(key)
        for i, new in enumerate((key, value)):
            if len(pair[i]) < end:
                pair[i] = _grown(pair[i], max(end, min(2 * end, self.limit)), start)
            pair[i][start:end] = new
        return pair[0][:end], pair[1][:end]

    def insert(self, path: TokenPath, slots: np.ndarray) -> None:
        self.paths.insert(self._rank(path), (path, slots))

    def save_snapshot(self, path: TokenPath, slots: np.ndarray, states: States) -> None:
        """Save recurrent states. A snapshot that was continued once is evicted first, and one continued again last."""
        if not states:
            return
        if before := self._nearest(path):
            self.snapshots.move_to_end(path.head(len(before.slots)).key_bytes, last=before.continued)
            before.continued = True
        self.snapshots[path.key_bytes] = _Snapshot(slots, {module: x.clone() for module, x in states.items()})
        most = self.bytes // sum(x.nbytes for x in states.values())
        while len(self.snapshots) > (most if self.multi_turn else min(most, 2 * self.rows)):
            self.snapshots.popitem(last=False)

    def _nearest(self, path: TokenPath) -> _Snapshot | None:
        """The last snapshot before the path's end."""
        earlier = path.key_bytes[:-1]
        return self.snapshots.get(max(filter(earlier.startswith, self.snapshots), key=len, default=b""))

    def _rank(self, path: TokenPath) -> int:
        return bisect_left(self.paths, path.key_bytes, key=lambda entry: entry[0].key_bytes)

    def _neighbours(self, path: TokenPath) -> list[tuple[TokenPath, np.ndarray]]:
        rank = self._rank(path)
        return self.paths[max(0, rank - 1) : rank + 1]

    def _longest(self, path: TokenPath) -> np.ndarray:
        """The slots of the longest cached prefix, which one of the path's two sorted neighbours has."""
        return max((slots[: path.shared(other)] for other, slots in self._neighbours(path)), key=len, default=NO_SLOTS)
