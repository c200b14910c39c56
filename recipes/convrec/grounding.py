"""Remap, Reflect and Adjust: from a teacher's lists to a score for every dialogue and catalog item."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
from scipy import sparse
from scipy.optimize import minimize

BLOCK = 2**21
"""Scores computed at once."""
KEPT_BYTES = 3 * 2**30
"""Adjust keeps this much of the scores between its passes, and computes the rest again."""


@dataclass(frozen=True)
class Scores:
    """s = weight ⊙ (queries · itemsᵀ + extra) + bias, as factors: the [dialogues, items] matrix is never built."""

    queries: np.ndarray
    items: np.ndarray
    extra: sparse.csr_array
    weight: np.ndarray | float = 1.0
    bias: np.ndarray | float = 0.0

    def blocks(self, first: int = 0) -> Iterator[tuple[slice, np.ndarray]]:
        """Consecutive rows and their scores, from block number `first` on."""
        size = max(1, BLOCK // len(self.items))
        for start in range(first * size, len(self.queries), size):
            rows = slice(start, start + size)
            yield rows, (self.queries[rows] @ self.items.T + self.extra[rows].toarray()) * self.weight + self.bias


def matrix(rows: Sequence[dict[int, float]], columns: int) -> sparse.csr_array:
    values = np.fromiter((value for row in rows for value in row.values()), np.float32)
    indices = np.fromiter((column for row in rows for column in row), np.int64)
    return sparse.csr_array((values, indices, np.cumsum([0, *map(len, rows)])), shape=(len(rows), columns))


def positions(lists: Sequence[Sequence[int]], names: int) -> sparse.csr_array:
    """p = 1/√k for the teacher's k-th item. A repeated item keeps its first place."""
    return matrix([{name: k**-0.5 for k, name in reversed(list(enumerate(row, 1)))} for row in lists], names)


def remap(
    p: sparse.csr_array,
    identity: sparse.csr_array,
    suggested: np.ndarray,
    dialogues: np.ndarray,
    items: np.ndarray,
    context_weight: float,
) -> Scores:
    """s1 = pᵀ(S + I) + λc. Embeddings have unit length, so S = suggested · itemsᵀ and c = dialogues · itemsᵀ."""
    return Scores(p @ suggested + context_weight * dialogues, items, p @ identity)


def exact_matches(p: sparse.csr_array, identity: sparse.csr_array) -> Scores:
    """s1 = pᵀI: what is left without Remap."""
    return Scores(np.zeros((p.shape[0], 0), np.float32), np.zeros((identity.shape[1], 0), np.float32), p @ identity)


def reflect(scores: Scores, ratings: sparse.csr_array, rating_weight: float) -> Scores:
    """s2 = s1 + 0.5 · rating, where an item that was not rated has 0."""
    return replace(scores, extra=scores.extra + rating_weight * ratings)


def adjust(
    scores: Scores, targets: sparse.csr_array, weight_penalty: float, bias_penalty: float, iterations: int
) -> Scores:
    """s3 = w ⊙ s2 + b, minimising −Σ_rows Σ_{v ∈ targets} log softmax(s3)_v + λ_w‖w − 1‖² + λ_b‖b‖²."""
    kept = list(islice(scores.blocks(), KEPT_BYTES // (4 * max(BLOCK, len(scores.items)))))
    per_row = targets.sum(axis=1).astype(np.float32)

    def blocks() -> Iterator[tuple[slice, np.ndarray]]:
        yield from kept
        yield from scores.blocks(len(kept))

    # The targets' term is linear in (w, b), with these coefficients.
    counts = targets.sum(axis=0).astype(float)
    observed = np.stack([sum(targets[rows].multiply(s).sum(axis=0).astype(float) for rows, s in blocks()), counts])
    start, penalties = np.array([[1.0], [0.0]]), np.array([[weight_penalty], [bias_penalty]])
    scale = 1 / np.sqrt(counts + 1)  # Curvature grows with an item's count. Evening it out saves passes.

    def objective(x: np.ndarray) -> tuple[float, np.ndarray]:
        change = x.reshape(2, -1) * scale
        w, b = (start + change).astype(np.float32)
        loss = (penalties * change**2 - observed * (start + change)).sum()
        gradient = 2 * penalties * change - observed
        for rows, s in blocks():
            z = s * w
            z += b
            z -= (peak := z.max(axis=1, keepdims=True))
            total = np.exp(z, out=z).sum(axis=1)
            loss += per_row[rows] @ (np.log(total, dtype=float) + peak[:, 0])
            mass = per_row[rows] / total
            gradient[1] += mass @ z
            gradient[0] += mass @ np.multiply(z, s, out=z)
        return loss, (gradient * scale).ravel()

    fit = minimize(objective, np.zeros(observed.size), jac=True, method="L-BFGS-B", options={"maxiter": iterations})
    w, b = (start + fit.x.reshape(2, -1) * scale).astype(np.float32)
    return replace(scores, weight=w, bias=b)


def top(scores: Scores, count: int, excluded: Sequence[Sequence[int]], floor: float = -np.inf) -> list[list[int]]:
    """Each row's best items that score above `floor`, best first."""
    lists = []
    for rows, block in scores.blocks():
        for row, banned in zip(block, excluded[rows], strict=True):
            row[list(banned)] = -np.inf
            best = np.sort(np.argpartition(-row, min(count, len(row)) - 1)[:count])
            best = best[np.argsort(-row[best], kind="stable")]
            lists.append(best[row[best] > floor].tolist())
    return lists
