"""Cutting the token tree of a step's samples into forward passes by a token budget."""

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
from .tree.layout import Path, Tree, overlaps

TRUNK_GAIN = 1 / 8
"""A prefix gets a pass of its own when that saves this share of the budget. A shorter one is repeated."""
DEEPEST = 24
"""Below this many branch points, a subtree is cut in halves, so that nesting grows only with its logarithm."""


@dataclass(eq=False)
class Pack:
    """One forward pass: samples of one policy and temperature, or a trunk.

    A trunk is a prefix that the packs in `children` continue. It has no samples, and neither has a filler.
    """

    samples: list[Sample] = field(default_factory=list)
    paths: list[Path] = field(default_factory=list)
    """One for each sample, or a trunk's own. The plain path has none."""
    held: int = 0
    """How many leading tokens come from the trunk above."""
    children: list["Pack"] = field(default_factory=list)
    borrowed: dict[Any, Tensor] = field(default_factory=dict)
    lent: dict[Any, Tensor] = field(default_factory=dict)
    """A trunk's states, which are its children's `borrowed`."""

    def tree(self) -> Tree:
        return Tree(self.paths, [np.arange(self.held)] * len(self.paths), self.held)

    @property
    def tokens(self) -> int:
        """What its pass sends through the decoder."""
        return len(self.tree()) if self.paths else len(self.samples) * max(map(_length, self.samples), default=0)


def _length(sample: Sample) -> int:
    return len(sample.prompt.ids) + len(sample.ids)


def make_packs(
    network: Network, samples: Sequence[Sample], budget: int, trunks: bool = True, routing: bool = False
) -> list[Pack]:
    """Packs within `budget`, with the trunks above them, except that no sample is ever cut.

    Without `trunks`, each pack stands alone, and a prefix is repeated in each pack that needs it.
    `routing` is as `score` will get it.
    """
    packs: list[Pack] = []
    kinds: dict[tuple[float, bool], list[Sample]] = {}
    for sample in samples:
        kinds.setdefault((sample.temperature, network.takes([sample.prompt])), []).append(sample)
    for (_, shares), own in kinds.items():
        if shares:
            packs += _Cutter(own, network.paths(own, last=routing), budget, network.image_cost, trunks).packs()
        else:
            packs += _padded_packs(own, budget, network.image_cost)
    if network.sharded:  # Every pass gathers weights, so all processes must make the same passes.
        _align(packs, world.gather(_outline(packs)))
    return packs


def each_pack(packs: list[Pack], forward: Callable[[Pack], Tensor | None]) -> None:
    """Run `forward` on every pack, and its loss backward. A trunk goes backward once, after its children."""
    for pack in packs:
        loss = forward(pack)
        each_pack(pack.children, forward)
        if loss is not None:
            loss.backward()
        pack.lent.clear()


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


class _Cutter:
    """A subtree is a range of the sorted paths. One that fits in a pack is never split."""

    def __init__(self, samples: list[Sample], paths: list[Path], budget: int, image_cost: int, trunks: bool) -> None:
        order = sorted(range(len(paths)), key=lambda i: paths[i].spelling)
        self.samples, self.paths = [samples[i] for i in order], [paths[i] for i in order]
        self.budget, self.image_cost, self.trunks = budget, image_cost, trunks
        self.overlaps = overlaps(self.paths)
        self.added = np.cumsum([self._cost(*pair) for pair in zip(self.paths, self.overlaps, strict=True)])

    def packs(self, parts: list[range] | None = None, held: int = 0, room: int = 0, depth: int = 0) -> list[Pack]:
        room = room or self.budget
        pieces: list[range | Pack] = []
        for piece in (p for part in parts or [range(len(self.paths))] for p in self._pieces(part, held, room, depth)):
            if pieces and isinstance(last := pieces[-1], range) and isinstance(piece, range):
                both, alone = range(last.start, piece.stop), max(self._size(last, held), self._size(piece, held))
                if self._size(both, held) <= max(room, alone):
                    pieces[-1] = both
                    continue
            pieces.append(piece)
        return [
            p if isinstance(p, Pack) else Pack(self.samples[p.start : p.stop], self.paths[p.start : p.stop], held)
            for p in pieces
        ]

    def _pieces(self, part: range, held: int, room: int, depth: int) -> Iterator[range | Pack]:
        if len(part) == 1 or self._size(part, held) <= room:
            yield part
            return
        inner = self.overlaps[part.start + 1 : part.stop]
        cuts = (part.start + 1 + np.flatnonzero(inner == inner.min())).tolist()
        cuts = cuts if depth < DEEPEST else [part.start + len(part) // 2]
        # A path's last token is always read anew, so a trunk ends before it: a recurrent layer cannot step back.
        common = min(int(inner.min()), len(self.paths[part.start]) - 1)
        branches = [range(*ends) for ends in pairwise([part.start, *cuts, part.stop])]
        prefix = self.paths[part.start].head(common)
        # A trunk stays in memory under its children, which always get a quarter of the budget.
        left = max(room - self._cost(prefix, held), self.budget // 4, 1)
        repeats = min(len(part), math.ceil(self._size(part, common) / left)) - 1
        if self.trunks and repeats * self._cost(prefix, held) > TRUNK_GAIN * self.budget:
            trunk = Pack([], [prefix], held, self.packs(branches, common, left, depth + 1))
            for child in trunk.children:
                child.borrowed = trunk.lent
            yield trunk
        elif common and self._cost(prefix, held) > room - left:
            yield from self.packs(branches, held, self._cost(prefix, held) + left, depth + 1)
        else:
            for branch in branches:
                yield from self._pieces(branch, held, room, depth + 1)

    def _cost(self, path: Path, start: int) -> int:
        return len(path) - start + self.image_cost * sum(places[0] >= start for _, places in path.images)

    def _size(self, part: range, held: int) -> int:
        return self._cost(self.paths[part.start], held) + self.added[part.stop - 1] - self.added[part.start]


def _outline(packs: list[Pack]) -> list:
    packs.sort(key=lambda pack: -len(pack.children))
    return [_outline(pack.children) for pack in packs]


def _align(packs: list[Pack], outlines: list[list]) -> None:
    """Add fillers until `packs` holds every process's outline."""
    packs += [Pack() for _ in range(max(map(len, outlines), default=0) - len(packs))]
    for i, pack in enumerate(packs):
        _align(pack.children, [outline[i] for outline in outlines if i < len(outline)])
