"""What sampling has computed, kept for the prompts that continue it."""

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
from ...scoring.reuse import Reuse
from ...scoring.tree.attention import Past, TreeAttention
from ...scoring.tree.layout import NOWHERE, Path, Tree, overlaps

PREFILL_TOKENS_PER_ROW = 256
"""With `sample_rows`, bounds the new tokens that one pass reads."""
KEPT_TOKENS_PER_ROW = 512
"""With `sample_rows`, bounds the tokens kept from one batch to the next, until a prompt continues an earlier one."""
CPU_SHARE, GPU_SHARE = 1 / 4, 1 / 8
"""They always stay within this share of the device's memory."""
States = dict[Any, Tensor]
"""Each recurrent layer's state after one token."""


@dataclass
class _Snapshot:
    places: np.ndarray
    states: States
    continued: bool = False


def _grown(x: Tensor, places: int, used: int) -> Tensor:
    grown = x.new_empty(places, *x.shape[1:])
    grown[:used] = x[:used]
    return grown


class PrefixCache(Past):
    """One policy's token tree. It only grows, and starts afresh once it is past its limit.

    Keys and values are kept for every token. A recurrent state is far larger, and kept only where paths end or part.
    """

    def __init__(self, rows: int, sharers: int = 1) -> None:
        self.rows, self.sharers = rows, sharers
        self.states: dict[Any, list[Tensor]] = {}
        """Each layer's keys and values, as [places, heads, dim]."""
        self.paths: list[tuple[Path, np.ndarray]] = []
        """In sorted order, each with the places of its tokens."""
        self.snapshots: OrderedDict[bytes, _Snapshot] = OrderedDict()
        """By the spelling of the path up to there. The first is the next to go."""
        self.size = self.bytes = self.room = 0
        self.turns = False
        """Whether a prompt has continued an earlier one."""
        self._passing: dict[int, States] = {}
        self._stops: list[int] = []

    @property
    def limit(self) -> int:
        return self.room if self.turns else min(self.room, self.rows * KEPT_TOKENS_PER_ROW)

    @property
    def batch_tokens(self) -> int:
        """The prompt tokens that are decoded together. Lanes hold a copy of them."""
        return max(self.rows * PREFILL_TOKENS_PER_ROW, self.room // 2)

    def tensors(self) -> list[Tensor]:
        return [x for pair in self.states.values() for x in pair]

    def clear(self) -> None:
        """Forget every token. The memory stays where it is."""
        self.paths, self.snapshots, self.size = [], OrderedDict(), 0

    def make_room(self, paths: list[Path], in_use: Sequence[np.ndarray] = ()) -> Sequence[np.ndarray]:
        """Before `paths` are read: past the limit, keep only the places that are `in_use`. Returns where those are."""
        self.turns = self.turns or any(
            path.shared(other) == len(other) < len(path) for path in paths for other, _ in self._neighbours(path)
        )
        if self.size <= self.limit:
            return in_use
        self.clear()
        kept = np.unique(np.concatenate([NOWHERE, *in_use]))
        if tensors := self.tensors() if len(kept) else []:
            index, self.size = torch.from_numpy(kept).to(tensors[0].device), len(kept)
            for x in tensors:
                x[: len(kept)] = x.index_select(0, index)
        return [np.searchsorted(kept, places) for places in in_use]

    def reserve(self, places: int, headroom: float) -> None:
        """Have memory for so many places. Where it has to grow, it grows to `headroom` times that."""
        for pair in self.states.values():
            pair[:] = (x if len(x) >= places else _grown(x, int(headroom * places), self.size) for x in pair)

    def new_tokens(self, paths: list[Path]) -> int:
        """How many tokens of sorted paths have yet to be read."""
        return sum(self._unread(paths))

    def read(
        self, network: Network, paths: list[Path], reuse: Reuse | None
    ) -> tuple[Tensor, list[np.ndarray], list[States]]:
        """Read what is new in sorted paths. Returns each one's last output, its places and its last states."""
        hidden, places, carried = zip(*(self._read(network, own, reuse) for own in self._passes(paths)), strict=True)
        return torch.cat(hidden), [x for own in places for x in own], [x for own in carried for x in own]

    def _unread(self, paths: list[Path]) -> Iterator[int]:
        for path, overlap in zip(paths, overlaps(paths), strict=True):
            yield len(path) - max(overlap, len(self._longest(path)))

    def _passes(self, paths: list[Path]) -> Iterator[list[Path]]:
        start = tokens = 0
        for i, new in enumerate(self._unread(paths)):
            if tokens and tokens + new > self.rows * PREFILL_TOKENS_PER_ROW:
                yield paths[start:i]
                start, tokens = i, 0
            tokens += new
        yield paths[start:]

    def _read(
        self, network: Network, paths: list[Path], reuse: Reuse | None
    ) -> tuple[Tensor, list[np.ndarray], list[States]]:
        known = seen = [self._longest(path)[: len(path) - 1] for path in paths]
        if network.mixers:
            starts = [self._nearest(path) for path in paths]
            known = [start.places if start else NOWHERE for start in starts]
            self._passing = {int(start.places[-1]): start.states for start in starts if start}
        tree = Tree(paths, known, self.size)
        # Tokens that are read again for want of a state leave one, so that they are not read a third time.
        parted = (places[len(own) - 1] for places, own in zip(tree.places, seen, strict=True) if len(own))
        self._stops = [*parted, *(places[-1] for places in tree.places)]
        if reuse:
            reuse.expect_tree(tree)
        hidden = network.read(tree, TreeAttention(tree, self)).last_hidden_state[0]
        self.size = tree.end
        memory = torch.cuda.get_device_properties(hidden.device).total_memory * GPU_SHARE if hidden.is_cuda else None
        self.bytes = int((memory or psutil.virtual_memory().total * CPU_SHARE) / self.sharers)
        self.room = self.bytes // max(1, sum(x[0].nbytes for x in self.tensors()))
        for path, places in zip(paths, tree.places, strict=True):
            self.note(path, places)
        passing, self._passing = self._passing, {}
        for run in tree.runs if passing else ():
            for depth in run.start + np.flatnonzero(np.isin(run.places[run.start :], list(passing))):
                self.note_states(run.path.head(int(depth) + 1), run.places[: depth + 1], passing[run.places[depth]])
        ends = [int(places[-1]) for places in tree.places]
        return hidden[[end - tree.first for end in ends]], tree.places, [passing.get(end, {}) for end in ends]

    def join(self, module: Any, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        return self.write(self.size, module, key, value)

    def stops(self) -> list[int]:
        return self._stops

    def state(self, module: Any, place: int) -> Tensor:
        return self._passing[place][module]

    def keep(self, module: Any, states: dict[int, Tensor], output: Tensor) -> Tensor:
        for place, state in states.items():
            self._passing.setdefault(place, {})[module] = state
        return output

    def write(self, start: int, module: Any, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        pair, end = self.states.setdefault(module, [key[:0], value[:0]]), start + len(key)
        for i, new in enumerate((key, value)):
            if len(pair[i]) < end:
                pair[i] = _grown(pair[i], max(end, min(2 * end, self.limit)), start)
            pair[i][start:end] = new
        return pair[0][:end], pair[1][:end]

    def note(self, path: Path, places: np.ndarray) -> None:
        self.paths.insert(self._rank(path), (path, places))

    def note_states(self, path: Path, places: np.ndarray, states: States) -> None:
        """A snapshot that one path has gone on from is the next to go, and one that several have is the last."""
        if not states:
            return
        if before := self._nearest(path):
            self.snapshots.move_to_end(path.head(len(before.places)).spelling, last=before.continued)
            before.continued = True
        self.snapshots[path.spelling] = _Snapshot(places, {module: x.clone() for module, x in states.items()})
        most = self.bytes // sum(x.nbytes for x in states.values())
        while len(self.snapshots) > (most if self.turns else min(most, 2 * self.rows)):
            self.snapshots.popitem(last=False)

    def _nearest(self, path: Path) -> _Snapshot | None:
        """The last snapshot before the path's end."""
        earlier = path.spelling[:-1]
        return self.snapshots.get(max(filter(earlier.startswith, self.snapshots), key=len, default=b""))

    def _rank(self, path: Path) -> int:
        return bisect_left(self.paths, path.spelling, key=lambda entry: entry[0].spelling)

    def _neighbours(self, path: Path) -> list[tuple[Path, np.ndarray]]:
        rank = self._rank(path)
        return self.paths[max(0, rank - 1) : rank + 1]

    def _longest(self, path: Path) -> np.ndarray:
        """The places of the longest known prefix, which one of the path's two neighbours has."""
        return max((places[: path.shared(other)] for other, places in self._neighbours(path)), key=len, default=NOWHERE)
