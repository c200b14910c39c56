"""Recall and NDCG (with and without the authors' filter), rates of invalid lines, and the popularity baseline."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from ...common.metrics import Metrics, fraction, quantity
from ...common.task import Output, truncation_rate
from .catalog import Catalog
from .config import ConvRecSettings
from .data import Dialogue
from .lists import Judged, Lines, dcg, judge, list_rates, relevance

CUTOFFS = (5, 10, 15, 20)


def recall(hits: np.ndarray, targets: int) -> float:
    """Hits over the number of targets."""
    return float(hits.sum()) / targets


def ndcg(hits: np.ndarray, targets: int) -> float:
    """DCG over that of a list as long as `hits` with the targets first; 0 for an empty list."""
    ideal = min(targets, len(hits))
    return min(1.0, dcg(hits) / dcg(np.ones(ideal))) if ideal else 0.0


def at_cutoffs(hits: np.ndarray, targets: int, prefix: str = "") -> dict[str, float]:
    return {f"{prefix}{metric.__name__}@{k}": metric(hits[:k], targets) for metric in (recall, ndcg) for k in CUTOFFS}


def filtered_hits(judged: Sequence[Judged]) -> np.ndarray:
    """Relevance after dropping seen and unknown lines. The ideal list is then no longer than what is left."""
    kept = [line for line in judged if line.verdict not in ("seen", "unknown")]
    return relevance(kept, len(kept))


def exactly_filtered_hits(lines: Sequence[str], problem: Dialogue, catalog: Catalog, exclude_seen: bool) -> np.ndarray:
    """`filtered_hits` by the authors' rules, in which letter case counts.

    A line stays if it has a catalog item's title and year, and no seen item has that title. Each target marks the
    first line with its title and a near year, even one that another target has marked.

    The line parser is still ours. Theirs deletes brackets and leading marks inside titles and always needs a year, so a
    few items, such as `(500) Days of Summer`, can match here and not there.
    """
    seen = {item.title for item in problem.seen if exclude_seen}
    named = [item for item, index in map(catalog.read, lines) if index is not None and item == catalog[index]]
    kept = [item for item in named if item.title not in seen]
    hits = np.zeros(len(kept))
    for target in problem.targets:
        near = [item.title == target.title and item.matches(target, catalog.year_tolerance) for item in kept]
        if any(near):
            hits[near.index(True)] = 1
    return hits


def most_popular(training: Iterable[Dialogue], catalog: Catalog) -> list[str]:
    """Catalog items by how often they are a training row's target."""
    counts = Counter(catalog.find(target) for problem in training for target in problem.targets)
    return [catalog[index].label for index, _ in counts.most_common() if index is not None]


def _reply_metrics(text: str, problem: Dialogue, catalog: Catalog, settings: ConvRecSettings) -> dict[str, float]:
    lines, exclude = Lines.of(text, settings.constrain).items, settings.exclude_seen
    judged = judge(lines, problem, catalog, exclude)
    kept = exactly_filtered_hits(lines, problem, catalog, exclude) if settings.exact_filter else filtered_hits(judged)
    targets, depth = len(problem.targets), max(settings.list_length, min(len(judged), CUTOFFS[-1]))
    hits = relevance(judged, CUTOFFS[-1])  # An invalid line keeps its rank, and a short list is padded with misses.
    return {
        **at_cutoffs(hits, targets),
        **at_cutoffs(kept, targets, "filtered_"),
        **list_rates(judged[:depth]),
        "mean_items": len(judged),
        **{f"hit_rate/rank_{k:02d}": hit for k, hit in enumerate(hits, 1)},
    }


def score(
    problems: Sequence[Dialogue],
    outputs: Sequence[Output],
    catalog: Catalog,
    settings: ConvRecSettings,
    popular: Sequence[str] = (),
) -> Metrics:
    scores = defaultdict(list)
    for problem, output in zip(problems, outputs, strict=True):
        per_reply = [_reply_metrics(text, problem, catalog, settings) for text in output["outputs"]]
        for name in per_reply[0]:
            scores[name].append(fmean(reply[name] for reply in per_reply))
        if popular:
            length = max(settings.list_length, int(per_reply[0]["mean_items"]))  # As many guesses as the model had.
            judged = judge(popular[: CUTOFFS[-1] + len(problem.seen)], problem, catalog, settings.exclude_seen)
            unseen = [line for line in judged if line.verdict != "seen"][:length]
            for name, value in at_cutoffs(relevance(unseen, CUTOFFS[-1]), len(problem.targets), "popularity_").items():
                scores[name].append(value)
    metrics = {name: (quantity if name.startswith("mean_") else fraction)(values) for name, values in scores.items()}
    return metrics | truncation_rate(outputs)


def recommendations(text: str, problem: Dialogue, catalog: Catalog, settings: ConvRecSettings) -> list[dict[str, Any]]:
    """The reply's catalog items in its order, without seen ones and repeats."""
    judged = judge(Lines.of(text, settings.constrain).items, problem, catalog, settings.exclude_seen)
    entries = [catalog.entries[i] for verdict, i in judged if i is not None and verdict in ("hit", "miss")]
    return [
        {"rank": rank, **entry.item._asdict(), **({"id": entry.id} if entry.id else {})}
        for rank, entry in enumerate(entries[: settings.list_length], 1)
    ]
