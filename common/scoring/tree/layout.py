"""The token tree: a trie of sequences, in which each distinct token gets one slot of the KV cache.

A sorted sequence has its longest common prefix with the one before it. So the tree is a list of runs: the tokens
that each sequence adds, and the slots of the ancestors that they attend to.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from ...samples import Picture

NO_SLOTS = np.zeros(0, dtype=np.int64)


def picture_key(picture: Picture) -> int:
    """The key of each of an image's tokens. It is negative, so it equals no token id."""
    return -1 - (int.from_bytes(hashlib.sha256(picture.key.encode()).digest()[:8]) >> 2)


@dataclass(frozen=True, eq=False)
class TokenPath:
    """A sequence as decoder input. `keys` has token ids and image keys, so equal prefixes have equal states."""

    keys: np.ndarray
    positions: np.ndarray
    """Rotary positions: [length], or [3, length] for models that place image tokens on a grid."""
    images: tuple[tuple[Picture, np.ndarray], ...] = ()
    """Each image, with the indices of its tokens."""

    def __len__(self) -> int:
        return len(self.keys)

    @cached_property
    def key_bytes(self) -> bytes:
        """The keys as bytes, by which paths are sorted and looked up."""
        return self.keys.tobytes()

    def extended(self, ids: Sequence[int]) -> "TokenPath":
        following = self.positions.max() + 1 + np.arange(len(ids))
        following = np.broadcast_to(following, (*self.positions.shape[:-1], len(ids)))
        keys = np.concatenate([self.keys, np.array(ids, dtype=np.int64)])
        return TokenPath(keys, np.concatenate([self.positions, following], axis=-1), self.images)

    def head(self, length: int) -> "TokenPath":
        images = tuple((picture, indices) for picture, indices in self.images if indices[0] < length)
        return TokenPath(self.keys[:length], self.positions[..., :length], images)

    def shared(self, other: "TokenPath") -> int:
        """The length of the common prefix."""
        length = min(len(self), len(other))
        differs = self.keys[:length] != other.keys[:length]
        return int(differs.argmax()) if differs.any() else length


def overlaps(paths: Sequence[TokenPath]) -> np.ndarray:
    """How many tokens each path shares with the one before it."""
    return np.array([0, *(path.shared(before) for before, path in pairwise(paths))])


def stacked(rows: list[np.ndarray]) -> np.ndarray:
    """Rows of slots as one matrix, padded with slot 0."""
    grid = np.zeros((len(rows), max(map(len, rows))), dtype=np.int64)
    for target, row in zip(grid, rows, strict=True):
        target[: len(row)] = row
    return grid


@dataclass
class TokenRun:
    """The tokens that one path adds to a tree: those from `start` on."""

    path: TokenPath
    slots: np.ndarray
    start: int
    overlap: int
    """How many tokens it shares with the run before it."""

    def __len__(self) -> int:
        return len(self.slots) - self.start


class TokenTree:
    """Slots below `first` were computed by an earlier pass. `known` has those of each path's cached prefix."""

    def __init__(self, paths: Sequence[TokenPath], known: Sequence[np.ndarray] = (), first: int = 0) -> None:
        self.first = self.end = first
        self.runs: list[TokenRun] = []
        self.slots = [NO_SLOTS] * len(paths)
        """For each path, in the given order, the slot of each token. The last token is always recomputed."""
        order = sorted(range(len(paths)), key=lambda i: paths[i].key_bytes)
        before = NO_SLOTS
        for i, overlap in zip(order, overlaps([paths[i] for i in order]).tolist(), strict=True):
            path = paths[i]
            shared = before[:overlap] if overlap and before[overlap - 1] >= first else NO_SLOTS
            prefix = max(shared, known[i][: len(path) - 1] if known else NO_SLOTS, key=len)
            added = len(path) - len(prefix)
            before = self.slots[i] = np.concatenate([prefix, np.arange(self.end, self.end + added)])
            self.end += added
            if added:
                self.runs.append(TokenRun(path, before, len(prefix), overlap))

    @cached_property
    def ancestry(self) -> np.ndarray:
        """[2, slots]: each slot's parent (−1 for a root), and its depth."""
        parents, depths = both = np.full((2, self.end), -1, dtype=np.int64)
        for run in self.runs:
            parents[run.slots[1:]], depths[run.slots] = run.slots[:-1], np.arange(len(run.slots))
        return both

    def __len__(self) -> int:
        """The number of new tokens, which a forward pass over the tree computes."""
        return self.end - self.first
