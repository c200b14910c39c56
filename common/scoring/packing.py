"""Splitting a step's token tree into micro-batches (packs) that fit a token budget."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
from torch import Tensor

from ..samples import Sample
from ..system import world
from .network import Network
from .tree.layout import TokenPath, TokenTree, overlaps

PREFIX_PACK_GAIN = 1 / 8
"""A prefix gets a separate pass when that saves this share of the budget. A shorter one is recomputed in each pack."""
DEEPEST = 24
"""Below this many branch points, a subtree is cut in halves, so that nesting grows only with its logarithm."""


@dataclass(eq=False)
class Pack:
    """One forward pass: samples of one policy and temperature, or a prefix that the packs in `children` continue.

    A prefix pack has no samples. Nor has the empty pack that keeps a process in step with the others under FSDP.
    """

    samples: list[Sample] = field(default_factory=list)
    paths: list[TokenPath] = field(default_factory=list)
    """One for each sample, or the prefix of a prefix pack. A padded batch has none."""
    prefix_length: int = 0
    """How many leading tokens the parent pack has computed."""
    children: list["Pack"] = field(default_factory=list)
    parent_states: dict[Any, Tensor] = field(default_factory=dict)
    shared_states: dict[Any, Tensor] = field(default_factory=dict)
    """A prefix pack's KV cache and recurrent states. The same dict is each child's `parent_states`."""

    def tree(self) -> TokenTree:
        return TokenTree(self.paths, [np.arange(self.prefix_length)] * len(self.paths), self.prefix_length)

    @property
    def tokens(self) -> int:
        """The number of tokens that its forward pass computes."""
        return len(self.tree()) if self.paths else len(self.samples) * max(map(_length, self.samples), default=0)


def _length(sample: Sample) -> int:
    return len(sample.prompt.ids) + len(sample.ids)


def make_packs(
    network: Network, samples: Sequence[Sample], budget: int, prefix_packs: bool = True, routing: bool = False
) -> list[Pack]:
    """Split samples into packs of at most `budget` tokens. A sample is never split, so a long one may exceed it.

    Without `prefix_packs`, a shared prefix is recomputed in each pack that needs it.
    `routing` must be what `score` will be given.
    """
    packs: list[Pack] = []
    kinds: dict[tuple[float, bool], list[Sample]] = {}
    for sample in samples:
        kinds.setdefault((sample.temperature, network.uses_tree([sample.prompt])), []).append(sample)
    for (_, shares), members in kinds.items():
        if shares:
            paths = network.paths(members, last=routing)
            packs += _Splitter(members, paths, budget, network.image_cost, prefix_packs).packs()
        else:
            packs += _padded_packs(members, budget, network.image_cost)
    if network.sharded:  # Every pass gathers weights, so all processes must make the same passes.
        _align(packs, world.gather(_outline(packs)))
    return packs


def each_pack(packs: list[Pack], forward: Callable[[Pack], Tensor | None]) -> None:
    """Run `forward` on every pack and backpropagate its loss. A prefix pack's backward pass follows its children's."""
    for pack in packs:
        loss = forward(pack)
        each_pack(pack.children, forward)
        if loss is not None:
            loss.backward()
        pack.shared_states.clear()


def in_order(packs: list[Pack]) -> Iterator[Pack]:
    """Every pack, in the order in which `each_pack` runs their forward passes."""
    for pack in packs:
        yield pack
        yield from in_order(pack.children)


def _padded_packs(samples: list[Sample], budget: int, image_cost: int) -> list[Pack]:
    packs: list[Pack] = []
    longest = images = 0
    for sample in samples:
        longest, images = max(longest, _length(sample)), images + len(sample.prompt.pictures)
        if not packs or (len(packs[-1].samples) + 1) * longest + images * image_cost > budget:
            longest, images = _length(sample), len(sample.prompt.pictures)
            packs.append(Pack())
        packs[-1].samples.append(sample)
    return packs


class _Splitter:
    """Splits the tree into packs. A subtree is a range of the sorted paths, and stays together if it fits."""

    def __init__(
        self, samples: list[Sample], paths: list[TokenPath], budget: int, image_cost: int, nested: bool
    ) -> None:
        order = sorted(range(len(paths)), key=lambda i: paths[i].key_bytes)
        self.samples, self.paths = [samples[i] for i in order], [paths[i] for i in order]
        self.budget, self.image_cost, self.nested = budget, image_cost, nested
        self.overlaps = overlaps(self.paths)
        self.added = np.cumsum([self._cost(*pair) for pair in zip(self.paths, self.overlaps, strict=True)])

    def packs(self, parts: list[range] | None = None, cached: int = 0, room: int = 0, depth: int = 0) -> list[Pack]:
        room = room or self.budget
        pieces: list[range | Pack] = []
        for piece in (p for part in parts or [range(len(self.paths))] for p in self._pieces(part, cached, room, depth)):
            if pieces and isinstance(last := pieces[-1], range) and isinstance(piece, range):
                both, alone = range(last.start, piece.stop), max(self._size(last, cached), self._size(piece, cached))
                if self._size(both, cached) <= max(room, alone):
                    pieces[-1] = both
                    continue
            pieces.append(piece)
        return [
            p if isinstance(p, Pack) else Pack(self.samples[p.start : p.stop], self.paths[p.start : p.stop], cached)
            for p in pieces
        ]

    def _pieces(self, part: range, cached: int, room: int, depth: int) -> Iterator[range | Pack]:
        if len(part) == 1 or self._size(part, cached) <= room:
            yield part
            return
        inner = self.overlaps[part.start + 1 : part.stop]
        cuts = (part.start + 1 + np.flatnonzero(inner == inner.min())).tolist()
        cuts = cuts if depth < DEEPEST else [part.start + len(part) // 2]
        # A path's last token is always recomputed, so the prefix ends before it: recurrent layers cannot rewind.
        common = min(int(inner.min()), len(self.paths[part.start]) - 1)
        branches = [range(*ends) for ends in pairwise([part.start, *cuts, part.stop])]
        prefix = self.paths[part.start].head(common)
        # The prefix stays in memory while its children run. They always get a quarter of the budget.
        left = max(room - self._cost(prefix, cached), self.budget // 4, 1)
        repeats = min(len(part), math.ceil(self._size(part, common) / left)) - 1
        if self.nested and repeats * self._cost(prefix, cached) > PREFIX_PACK_GAIN * self.budget:
            prefix_pack = Pack([], [prefix], cached, self.packs(branches, common, left, depth + 1))
            for child in prefix_pack.children:
                child.parent_states = prefix_pack.shared_states
            yield prefix_pack
        elif common and self._cost(prefix, cached) > room - left:
            yield from self.packs(branches, cached, self._cost(prefix, cached) + left, depth + 1)
        else:
            for branch in branches:
                yield from self._pieces(branch, cached, room, depth + 1)

    def _cost(self, path: TokenPath, start: int) -> int:
        return len(path) - start + self.image_cost * sum(indices[0] >= start for _, indices in path.images)

    def _size(self, part: range, cached: int) -> int:
        return self._cost(self.paths[part.start], cached) + self.added[part.stop - 1] - self.added[part.start]


def _outline(packs: list[Pack]) -> list:
    packs.sort(key=lambda pack: -len(pack.children))
    return [_outline(pack.children) for pack in packs]


def _align(packs: list[Pack], outlines: list[list]) -> None:
    """Add empty packs until `packs` has the nesting of every process's, which `outlines` gives."""
    packs += [Pack() for _ in range(max(map(len, outlines), default=0) - len(packs))]
    for i, pack in enumerate(packs):
        _align(pack.children, [outline[i] for outline in outlines if i < len(outline)])
