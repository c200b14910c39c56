"""The geometry of the report's charts. The template draws them as SVG."""

import math
from dataclasses import dataclass

import numpy as np

WIDTH, HEIGHT = 300, 110
MAX_POINTS = 200


@dataclass
class Chart:
    title: str
    lines: list[tuple[int, str]]
    """A colour's number, and the points of an SVG polyline."""
    low: float
    high: float
    end: str
    """The label at the right end of the horizontal axis."""


def chart(title: str, series: list[tuple[int, list[tuple[float, float]]]], end: str = "step {}") -> Chart | None:
    """Long series are averaged into `MAX_POINTS` buckets, so the page does not grow with the run."""
    thinned = []
    for colour, points in series:
        if finite := [point for point in points if math.isfinite(point[1])]:
            buckets = np.array_split(np.array(finite), min(len(finite), MAX_POINTS))
            thinned.append((colour, np.array([bucket.mean(axis=0) for bucket in buckets])))
    if not thinned:
        return None
    values = np.concatenate([points[:, 1] for _, points in thinned])
    low, high, last = float(values.min()), float(values.max()), max(points[-1][0] for _, points in series if points)
    lines = []
    for colour, means in thinned:
        xs = means[:, 0] / (last or 1) * WIDTH
        ys = HEIGHT * (1 - (means[:, 1] - low) / (high - low)) if high > low else np.full(len(xs), HEIGHT / 2)
        pairs = [f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys, strict=True)]
        lines.append((colour, " ".join(pairs if pairs[1:] else pairs * 2)))
    return Chart(title, lines, low, high, end.format(last))
