"""Caching the linear layers' outputs during sampling on a CPU, so that the update's forward pass can skip them.

They are a third of the update's arithmetic, and half of it under LoRA.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..kernels.linear import Lookup, Product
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
        self.starts: list[int] = []
        """The first row of each block. The cache grows by a further block, so that no turn copies the earlier ones."""
        self.stores: dict[Any, dict[int, Tensor]] = {}
        """Each projection's blocks, by their first row."""
        self.used: set[int] = set()
        self.span: slice | None = None
        """The rows that the current forward pass writes."""
        self.tokens = 0
        """The tokens of that pass, for which there may be too few rows."""
        self.written: Counter[Any] = Counter()
        """The rows that each projection has written. Only one that wrote each row exactly once is read back."""

    def reserve(self, tokens: int) -> bool:
        """Make room for a batch of at most so many tokens, as far as the capacity goes. False if it is used up."""
        if self.size + tokens > self.reserved and self.reserved < self.capacity:
            self.starts.append(self.size)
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
        self.span, self.tokens = slice(start, self.size), len(rows)
        return rows

    def allocate_tree(self, tree: TokenTree) -> None:
        start = self.size
        for run in tree.runs:
            row = self.find(run.path.head(run.start))[-1] if run.start else ROOT
            for key in run.path.keys[run.start :][: self.capacity - self.size].tolist():
                row = self._add(row, key)
        self.span, self.tokens = slice(start, self.size), len(tree)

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
        assert self.span
        self.written[name] += self.count
        blocks, start = self.stores.setdefault(name, {}), self.starts[-1]
        if start not in blocks:
            blocks[start] = large((self.reserved - start, width), dtype)
        return blocks[start][self.span.start - start : self.span.stop - start]

    def write(self, name: Any, products: Tensor) -> Tensor:
        if self.count:
            width = products.shape[-1]
            self.buffer(name, width, products.dtype).copy_(products.view(-1, width)[: self.count])
        return products

    def recording(self, name: Any, product: Product) -> Product:
        """`product`, with its outputs cached whenever it is given the pass's tokens as one row."""
        return lambda x: self.write(name, product(x)) if x.shape[:-1] == (1, self.tokens) else product(x)


class CachedProjections:
    """The cached projection outputs for one forward pass of the update."""

    def __init__(self, cache: ProjectionCache, tree: TokenTree) -> None:
        rows = np.concatenate([cache.find(run.path)[run.start :] for run in tree.runs])
        cache.used.update(rows[rows >= 0].tolist())
        self.stores = cache.stores if (rows >= 0).any() else {}
        self.whole = {name for name, count in cache.written.items() if count == cache.size}
        self.last = len(cache.used) == len(cache.rows)
        """Whether no later pass needs the cache, so that it can be freed for this pass's activations."""
        self.count, self.missing = len(rows), torch.from_numpy(np.flatnonzero(rows < 0))
        self.places: dict[int, tuple[Tensor, Tensor]] = {}
        """For each block: the tokens of the pass that it holds, and their rows in it."""
        for start, end in pairwise([*cache.starts, cache.size]):
            if len(tokens := np.flatnonzero((start <= rows) & (rows < end))):
                self.places[start] = torch.from_numpy(tokens), torch.from_numpy(rows[tokens] - start)

    def lookup(self, name: Any) -> Lookup | None:
        """A function that reads one projection's outputs, and computes those that are missing from x."""
        store = self.stores.pop(name, None) if self.last else self.stores.get(name)
        if store is None or name not in self.whole:
            return None

        def outputs(project: Product, x: Tensor) -> Tensor:
            parts = [store[start].index_select(0, rows) for start, (_, rows) in self.places.items()]
            y = parts[0]
            if len(y) < self.count:
                y = y.new_empty(self.count, y.shape[1])
                for part, (tokens, _) in zip(parts, self.places.values(), strict=True):
                    y.index_copy_(0, tokens, part)
            if len(self.missing):
                y.index_copy_(0, self.missing, project(x.index_select(0, self.missing)).to(y.dtype))
            return y

        return outputs
