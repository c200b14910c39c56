"""Evaluation figures with 95% intervals, and running means for the training log."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace

import numpy as np

Z = 1.959964


@dataclass(frozen=True)
class Metric:
    value: float
    low: float
    high: float
    items: tuple[float, ...] = field(default=(), repr=False)
    """The per-problem scores, for paired comparisons."""
    is_fraction: bool = field(default=True, repr=False, compare=False)

    def as_dict(self) -> dict[str, float]:
        return {"value": self.value, "low": self.low, "high": self.high}


Metrics = dict[str, Metric]


def wilson(share: float, n: int) -> tuple[float, float]:
    centre = (share + Z**2 / (2 * n)) / (1 + Z**2 / n)
    half = Z * math.sqrt(share * (1 - share) / n + Z**2 / (4 * n**2)) / (1 + Z**2 / n)
    return max(0.0, min(share, centre - half)), min(1.0, max(share, centre + half))


def fraction(scores: Iterable[float]) -> Metric:
    """The mean of per-problem scores in [0, 1].

    The interval is over problems, so a problem's several samples count as one observation. It is Wilson's
    for all-or-nothing, constant or few scores, where the normal one is too narrow, and else the normal one.
    """
    values = np.array(list(scores), dtype=float)
    mean, n = float(values.mean()), len(values)
    if n < 30 or np.ptp(values) == 0 or np.isin(values, (0, 1)).all():
        low, high = wilson(mean, n)
    else:
        half = Z * float(values.std(ddof=1)) / math.sqrt(n)
        low, high = max(0.0, mean - half), min(1.0, mean + half)
    return Metric(mean, low, high, tuple(values.tolist()))


def quantity(amounts: Iterable[float], counts: bool = False) -> Metric:
    """The mean of per-problem amounts that are not fractions, such as rewards, or `counts` of turns or tokens.

    All-or-nothing rewards have the interval that the same scores have as a fraction.
    """
    values = np.array(list(amounts), dtype=float)
    if not counts and np.isin(values, (0, 1)).all():
        return replace(fraction(values), is_fraction=False)
    mean = float(values.mean())
    half = Z * float(values.std(ddof=1)) / math.sqrt(len(values)) if len(values) > 1 else 0.0
    return Metric(mean, mean - half, mean + half, tuple(values.tolist()), is_fraction=False)


def with_interval_of(metric: Metric, other: Metric) -> Metric:
    """`metric`, with an interval that reaches as far to each side as `other`'s does."""
    low, high = metric.value - (other.value - other.low), metric.value + (other.high - other.value)
    if metric.is_fraction and 0 <= metric.value <= 1:
        low, high = max(0.0, low), min(1.0, high)
    return replace(metric, low=low, high=high)


def weighted(parts: Collection[Metric]) -> Metric:
    """The mean of independent parts with equal weights. Their distances to each bound add in quadrature."""
    shares = np.ones(len(parts)) / len(parts)
    value = float(shares @ [part.value for part in parts])
    below = float(np.linalg.norm(shares * [part.value - part.low for part in parts]))
    above = float(np.linalg.norm(shares * [part.high - part.value for part in parts]))
    return Metric(value, value - below, value + above)


def by_key(keys: Iterable[str | None], scores: Iterable[float]) -> Metrics:
    """One fraction per distinct key. Rows without a key are left out."""
    split: dict[str, list[float]] = {}
    for key, score in zip(keys, scores, strict=True):
        if key is not None:
            split.setdefault(key, []).append(score)
    return {key: fraction(split[key]) for key in sorted(split)}


def pass_at_k(n: int, correct: int, k: int) -> float:
    """The unbiased estimate 1 − C(n − c, k) / C(n, k)."""
    return 1 - math.comb(n - correct, k) / math.comb(n, k)


class Tally:
    """Named means and sums that merge across packs and processes."""

    def __init__(self) -> None:
        self.entries: dict[str, tuple[float, float | None]] = {}

    def add(self, name: str, total: float, count: float | None = 1) -> None:
        """Add to a mean, or with `count=None` to a sum."""
        old_total, old_count = self.entries.get(name, (0.0, 0.0))
        self.entries[name] = (old_total + float(total), None if count is None else (old_count or 0) + count)

    def merge(self, other: "Tally") -> None:
        for name, (total, count) in other.entries.items():
            self.add(name, total, count)

    def result(self) -> dict[str, float]:
        return {name: total / (count or 1) for name, (total, count) in self.entries.items() if count != 0}
