"""The token tree: sequences laid out so that each distinct token has one place.

Once sequences are sorted, each shares with its predecessor all that it shares with any earlier one. So a tree is
a list of runs: what each sequence adds, and the places of the ancestors that it attends to.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from ...samples import Picture

NOWHERE = np.zeros(0, dtype=np.int64)


def picture_key(picture: Picture) -> int:
    """What stands for each of an image's tokens. It is negative, so it equals no token id."""
    return -1 - (int.from_bytes(hashlib.sha256(picture.key.encode()).digest()[:8]) >> 2)


@dataclass(frozen=True, eq=False)
class Path:
    """A sequence as the decoder reads it. Where two paths start with equal keys, their states are equal."""

    keys: np.ndarray
    positions: np.ndarray
    """Rotary positions: [length], or [3, length] for models that place image tokens on a grid."""
    images: tuple[tuple[Picture, np.ndarray], ...] = ()
    """Each image, and where its tokens stand."""

    def __len__(self) -> int:
        return len(self.keys)

    @cached_property
    def spelling(self) -> bytes:
        """The order in which paths are sorted."""
        return self.keys.tobytes()

    def extended(self, ids: Sequence[int]) -> "Path":
        following = self.positions.max() + 1 + np.arange(len(ids))
        following = np.broadcast_to(following, (*self.positions.shape[:-1], len(ids)))
        keys = np.concatenate([self.keys, np.array(ids, dtype=np.int64)])
        return Path(keys, np.concatenate([self.positions, following], axis=-1), self.images)

    def head(self, length: int) -> "Path":
        images = tuple((picture, places) for picture, places in self.images if places[0] < length)
        return Path(self.keys[:length], self.positions[..., :length], images)

    def shared(self, other: "Path") -> int:
        """The length of the common prefix."""
        length = min(len(self), len(other))
        differs = self.keys[:length] != other.keys[:length]
        return int(differs.argmax()) if differs.any() else length


def overlaps(paths: Sequence[Path]) -> np.ndarray:
    """How many tokens each path shares with the one before it."""
    return np.array([0, *(path.shared(before) for before, path in pairwise(paths))])


def stacked(rows: list[np.ndarray]) -> np.ndarray:
    """Rows of places, padded with place 0."""
    grid = np.zeros((len(rows), max(map(len, rows))), dtype=np.int64)
    for target, row in zip(grid, rows, strict=True):
        target[: len(row)] = row
    return grid


@dataclass
class TokenRun:
    """The tokens that one path adds to a tree: those from `start` on."""

    path: Path
    places: np.ndarray
    start: int
    overlap: int
    """How many tokens it shares with the run before it."""

    def __len__(self) -> int:
        return len(self.places) - self.start


class Tree:
    """Places below `first` hold tokens that an earlier pass has read. `known` gives each path's leading ones."""

    def __init__(self, paths: Sequence[Path], known: Sequence[np.ndarray] = (), first: int = 0) -> None:
        self.first = self.end = first
        self.runs: list[TokenRun] = []
        self.places = [NOWHERE] * len(paths)
        """For each path, in the given order, the place of each token. The last token is always read anew."""
        order = sorted(range(len(paths)), key=lambda i: paths[i].spelling)
        before = NOWHERE
        for i, overlap in zip(order, overlaps([paths[i] for i in order]).tolist(), strict=True):
            path = paths[i]
            shared = before[:overlap] if overlap and before[overlap - 1] >= first else NOWHERE
            prefix = max(shared, known[i][: len(path) - 1] if known else NOWHERE, key=len)
            added = len(path) - len(prefix)
            before = self.places[i] = np.concatenate([prefix, np.arange(self.end, self.end + added)])
            self.end += added
            if added:
                self.runs.append(TokenRun(path, before, len(prefix), overlap))

    @cached_property
    def lineage(self) -> np.ndarray:
        """Each place's parent, or −1, and in a second row its depth."""
        parents, depths = both = np.full((2, self.end), -1, dtype=np.int64)
        for run in self.runs:
            parents[run.places[1:]], depths[run.places] = run.places[:-1], np.arange(len(run.places))
        return both

    def __len__(self) -> int:
        """The tokens that a pass over the tree reads."""
        return self.end - self.first
