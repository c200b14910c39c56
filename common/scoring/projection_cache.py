"""Caching the linear layers' outputs during sampling on a CPU, so that the update's forward pass can skip them.

They are a third of the update's arithmetic, and half of it under LoRA.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..kernels.native import large
from .tree.layout import TokenPath, TokenTree

ROOT, UNKNOWN = -1, -2
"""Special row numbers: the parent of a path's first token, and a token that is not cached."""


class ProjectionCache:
    """The projections' outputs for a rollout's first `capacity` tokens, one row for each token."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.reserved, self.size = capacity, 0, 0
        self.weights: tuple[Hashable, ...] = ()
        """The checksums of the weights that computed them."""
        self.rows: dict[tuple[int, int], int] = {}
        """Each token's row, by its parent's row and its key."""
        self.stores: dict[Any, Tensor] = {}
        self.used: set[int] = set()
        self.span: slice | None = None
        """The rows that the current forward pass writes."""

    def reserve(self, tokens: int) -> bool:
        """Make room for a batch of at most so many tokens, as far as the capacity goes. False if it is used up."""
        if self.size + tokens > self.reserved:
            self.reserved = min(self.capacity, max(self.size + tokens, 2 * self.reserved))
        self.span = None
        return self.size < self.capacity

    def find(self, path: TokenPath) -> list[int]:
        rows, row = [], ROOT
        for key in path.keys.tolist():
            rows.append(row := self.rows.get((row, key), UNKNOWN))
        return rows

    def allocate(self, parents: Sequence[int], keys: Sequence[int]) -> list[int]:
        """Allocate rows for a decoding step that adds one token after each of `parents`, and return them."""
        start, rows = self.size, [self._add(*token) for token in zip(parents, keys, strict=True)]
        self.span = slice(start, self.size)
        return rows

    def allocate_tree(self, tree: TokenTree) -> None:
        start = self.size
        for run in tree.runs:
            row = self.find(run.path.head(run.start))[-1] if run.start else ROOT
            for key in run.path.keys[run.start :][: self.capacity - self.size].tolist():
                row = self._add(row, key)
        self.span = slice(start, self.size)

    def _add(self, parent: int, key: int) -> int:
        if self.size == self.capacity:
            return UNKNOWN
        self.size += 1
        return UNKNOWN if parent == UNKNOWN else self.rows.setdefault((parent, key), self.size - 1)

    @property
    def count(self) -> int:
        """How many of the current pass's tokens are cached."""
        return self.span.stop - self.span.start if self.span else 0

    def buffer(self, name: Any, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """The buffer for the current pass's outputs of one projection."""
        if len(old := self.stores.get(name, ())) < self.reserved:
            self.stores[name] = large((self.reserved, width), dtype)
            if isinstance(old, Tensor):
                self.stores[name][: len(old)] = old
        return self.stores[name][self.span]

    def write(self, name: Any, products: Tensor) -> Tensor:
        if self.count:
            width = products.shape[-1]
            self.buffer(name, width, products.dtype).copy_(products.view(-1, width)[: self.count])
        return products


class CachedProjections:
    """The cached projection outputs for one forward pass of the update."""

    def __init__(self, cache: ProjectionCache, tree: TokenTree) -> None:
        rows = np.concatenate([cache.find(run.path)[run.start :] for run in tree.runs])
        cache.used.update(rows[rows >= 0].tolist())
        self.stores = cache.stores if (rows >= 0).any() else {}
        self.last = len(cache.used) == len(cache.rows)
        """Whether no later pass needs the cache, so that it can be freed for this pass's activations."""
        self.rows, self.missing = torch.from_numpy(rows.clip(0)), torch.from_numpy(np.flatnonzero(rows < 0))

    def lookup(self, name: Any) -> Callable[[Callable[[Tensor], Tensor], Tensor], Tensor] | None:
        """A function that reads one projection's outputs, and computes those that are missing from x."""
        store = self.stores.pop(name, None) if self.last else self.stores.get(name)
        if store is None:
            return None

        def outputs(project: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
            y = store.index_select(0, self.rows)
            if len(self.missing):
                y.index_copy_(0, self.missing, project(x.index_select(0, self.missing)).to(y.dtype))
            return y

        return outputs
