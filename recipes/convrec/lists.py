"""A reply as a ranked list. One split into lines gives both the items and each token's rank."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from ...common.grading.answers import after_thinking
from .catalog import Catalog
from .data import Dialogue

Verdict = Literal["hit", "miss", "seen", "duplicate", "inexact", "unknown"]


@dataclass(frozen=True)
class Lines:
    items: list[str]
    """Every line that is not blank. Each takes a rank, whether or not it names anything."""
    ranks: list[int]
    """Per line of the text, from 0. A blank line belongs to the item before it."""

    @classmethod
    def of(cls, text: str, skip_thinking: bool | None = False) -> "Lines":
        """With `skip_thinking`, a `<think>` block holds no items, and shares the first rank."""
        items, ranks = [], []
        if skip_thinking:
            text = "\n" * text.rpartition("</think>")[0].count("\n") + after_thinking(text)
        for line in text.split("\n"):
            if line.strip():
                items.append(line.strip())
            ranks.append(max(0, len(items) - 1))
        return cls(items, ranks)

    def token_ranks(self, pieces: Sequence[str]) -> np.ndarray:
        """A token has the rank of its first visible character, and a newline that of the item it closes."""
        ranks, line = [], 0
        for piece in pieces:
            visible = piece.lstrip()
            leading = piece.count("\n") - visible.count("\n") if visible else 0
            ranks.append(self.ranks[min(line + leading, len(self.ranks) - 1)])
            line += piece.count("\n")
        return np.array(ranks, dtype=int)


class Judged(NamedTuple):
    verdict: Verdict
    position: int | None
    """The catalog item that the line names."""


def judge(
    lines: Sequence[str], problem: Dialogue, catalog: Catalog, exclude_seen: bool = True, exact: bool = False
) -> list[Judged]:
    """A line is a hit if it names a new catalog item that matches a target which no earlier line used up."""
    unused = list(problem.targets)
    seen = {index for item in problem.seen for index in catalog.matching(item)} if exclude_seen else set()
    judged, listed = [], set()
    for line in lines:
        written, index = catalog.read(line)
        verdict: Verdict = "miss"
        if index is None:
            verdict = "unknown"
        elif index in seen:
            verdict = "seen"
        elif index in listed:
            verdict = "duplicate"
        elif exact and written != catalog[index]:
            verdict = "inexact"
        elif near := [target for target in unused if catalog.is_hit(target, written, index)]:
            unused.remove(min(near, key=(catalog[index] if written.year is None else written).years_from))
            verdict = "hit"
        if verdict != "inexact":
            listed.add(index)
        judged.append(Judged(verdict, index))
    return judged


def relevance(judged: Sequence[Judged], length: int) -> np.ndarray:
    """rel_1 … rel_N. Absent ranks score 0."""
    hits = [float(line.verdict == "hit") for line in judged[:length]]
    return np.array(hits + [0.0] * (length - len(hits)))


def discounts(length: int) -> np.ndarray:
    """1 / log2(k + 1) for k = 1 … length."""
    return 1 / np.log2(np.arange(length) + 2)


def dcg(relevance: np.ndarray) -> float:
    """Σ_k rel_k / log2(k + 1): plain GRPO's reward for the whole list."""
    return float(relevance @ discounts(len(relevance)))


def list_rates(judged: Sequence[Judged]) -> dict[str, float]:
    """Shares of a list's lines. All are 0 for an empty list."""
    known, size = [line.position for line in judged if line.position is not None], len(judged) or 1
    return {
        "in_catalog_rate": len(known) / size,
        "duplicate_rate": (len(known) - len(set(known))) / size,
        "seen_rate": sum(line.verdict == "seen" for line in judged) / size,
    }
