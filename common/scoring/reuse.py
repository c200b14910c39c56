"""The update's forward pass repeats the sampler's, so a CPU keeps the sampler's weight products and skips them there.

They are a third of the update's arithmetic, and half of it under LoRA.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..kernels.native import large
from .tree.layout import Path, Tree

ROOT, UNKNOWN = -1, -2
"""As rows: the parent of a path's first token, and a token that was not kept."""


class Reuse:
    """The products of a rollout's first `room` tokens, a row for each."""

    def __init__(self, room: int) -> None:
        self.room, self.size = room, 0
        self.owner: Hashable = None
        """Stands for the weights that made them."""
        self.rows: dict[tuple[int, int], int] = {}
        """By the row of a token's parent, and its key."""
        self.stores: dict[Any, Tensor] = {}
        self.used: set[int] = set()
        self.span: slice | None = None
        """The rows of the pass that is being written."""

    def takes(self, owner: Hashable) -> bool:
        """Whether passes with these weights are kept. The first weights to ask are."""
        self.owner, self.span = self.owner or owner, None
        return owner == self.owner and self.size < self.room

    def find(self, path: Path) -> list[int]:
        rows, row = [], ROOT
        for key in path.keys.tolist():
            rows.append(row := self.rows.get((row, key), UNKNOWN))
        return rows

    def expect(self, parents: Sequence[int], keys: Sequence[int]) -> list[int]:
        """Announce a pass of one token after each of `parents`. Returns their rows."""
        start, rows = self.size, [self._add(*token) for token in zip(parents, keys, strict=True)]
        self.span = slice(start, self.size)
        return rows

    def expect_tree(self, tree: Tree) -> None:
        start = self.size
        for run in tree.runs:
            row = self.find(run.path.head(run.start))[-1] if run.start else ROOT
            for key in run.path.keys[run.start :][: self.room - self.size].tolist():
                row = self._add(row, key)
        self.span = slice(start, self.size)

    def _add(self, parent: int, key: int) -> int:
        if self.size == self.room:
            return UNKNOWN
        self.size += 1
        return UNKNOWN if parent == UNKNOWN else self.rows.setdefault((parent, key), self.size - 1)

    @property
    def count(self) -> int:
        """How many of the announced pass's tokens are kept."""
        return self.span.stop - self.span.start if self.span else 0

    def place(self, name: Any, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Where their products go."""
        if name not in self.stores:  # Memory is taken only as it is written.
            self.stores[name] = large((self.room, width), dtype)
        return self.stores[name][self.span]

    def write(self, name: Any, products: Tensor) -> Tensor:
        if self.count:
            width = products.shape[-1]
            self.place(name, width, products.dtype).copy_(products.view(-1, width)[: self.count])
        return products


class Recall:
    """What `reuse` has of one pass of the update."""

    def __init__(self, reuse: Reuse, tree: Tree) -> None:
        rows = np.concatenate([reuse.find(run.path)[run.start :] for run in tree.runs])
        reuse.used.update(rows[rows >= 0].tolist())
        self.stores = reuse.stores if (rows >= 0).any() else {}
        self.last = len(reuse.used) == len(reuse.rows)
        """Whether no later pass needs the products, whose memory then goes to this pass's activations."""
        self.rows, self.missing = torch.from_numpy(rows.clip(0)), torch.from_numpy(np.flatnonzero(rows < 0))

    def take(self, name: Any) -> Tensor | None:
        return self.stores.pop(name, None) if self.last else self.stores.get(name)

    def products(
        self, store: Tensor, x: Callable[[], Tensor], layers: Sequence[Any], dtype: torch.dtype
    ) -> list[Tensor]:
        """x through each of the projections `layers`, whose results stand side by side in `store`."""
        parts = [
            part.index_select(0, self.rows).to(dtype) for part in store.split([len(own.weight) for own in layers], 1)
        ]
        if len(self.missing):
            rest = x().index_select(0, self.missing)
            for part, own in zip(parts, layers, strict=True):
                part.index_copy_(0, self.missing, own.apply(rest))
        return parts
