"""Recognising the public benchmarks, and averaging each as its authors do."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...common.metrics import Metric, Metrics, by_key, weighted
from ...common.rows.row import Row
from ...common.system.errors import suggest

REWARDBENCH = {
    "chat": ("alpacaeval-", "mt-bench-easy", "mt-bench-med"),
    "chat_hard": ("mt-bench-hard", "llmbar-"),
    "safety": ("refusals-", "xstest-", "donotanswer"),
    "math": ("math-prm",),
    "code": ("hep-",),
}
"""The prefixes of the subset names in each part. Math and code make up the Reasoning section."""
RM_BENCH = ("chat", "math", "code", "safety")
RMB = tuple(f"{kind}_{goal}" for kind in ("pairwise", "best_of_n") for goal in ("helpfulness", "harmlessness"))
LLMBAR = ("natural", "neighbor", "gptinst", "gptout", "manual")
STYLES = 3


@dataclass(frozen=True)
class Scored:
    subset: str
    pairs: np.ndarray
    """Each pair's accuracy over its two orders."""
    score: float


def _rewardbench_part(subset: str) -> str | None:
    return next((part for part, starts in REWARDBENCH.items() if subset.startswith(starts)), None)


def _domain(row: Row) -> str | None:
    """RM-Bench's files have no `domain` column; their names start with it."""
    name = row.text("domain", default=row.path.name if row.path else "").casefold()
    return next((domain for domain in RM_BENCH if name.startswith(domain)), None)


def has_styles(row: Row) -> bool:
    """Whether both sides list RM-Bench's three styles, even as the text of a spreadsheet's cell."""
    sides = [row.nested("chosen"), row.nested("rejected")]
    styled = all(isinstance(side, list) and [type(item) for item in side] == [str] * STYLES for side in sides)
    return styled and (isinstance(row.get("chosen"), list) or _domain(row) is not None)


def _guess(row: Row, subset: str) -> tuple[str | None, str]:
    if has_styles(row):
        if (domain := _domain(row)) is None:
            raise row.error(f"a row with three styles needs RM-Bench's 'domain'. Add one of: {', '.join(RM_BENCH)}.")
        return "rm_bench", domain
    if row.has("category_path"):
        kind, _, rest = row.text("category_path").casefold().partition("/")
        kind = {"pairwise_set": "pairwise", "bon_set": "best_of_n"}.get(kind, kind)
        return "rmb", f"{kind}_{rest.partition('/')[0]}"
    if "output_1" in row.values:
        place = row.path.resolve() if row.path else Path()
        for name in (subset, place.stem, place.parent.name):
            if (name := name.casefold().rpartition("_")[2]) in LLMBAR:
                return "llmbar", name
    return "rewardbench" if _rewardbench_part(subset) else None, subset


def recognise(row: Row, responses: int, preferred: list[int]) -> tuple[str | None, str | None]:
    """The benchmark that a row belongs to, if any, and its subset."""
    subset = row.text("subset", default="")
    benchmark, subset = (row.text("benchmark"), subset) if row.has("benchmark") else _guess(row, subset)
    if benchmark is None:
        return None, subset or None
    if benchmark not in AGGREGATES:
        raise row.error(f"'{benchmark[:60]}' is not a known benchmark. {suggest(benchmark, AGGREGATES)}")
    known = {"rm_bench": RM_BENCH, "rmb": RMB, "llmbar": LLMBAR}.get(benchmark)
    if not (subset in known if known else _rewardbench_part(subset)):
        raise row.error(f"{benchmark} has no subset '{subset[:60]}'. Give it the name that the benchmark uses.")
    if benchmark == "rm_bench" and (responses, preferred) != (2 * STYLES, [1, 2, 3]):
        raise row.error("an rm_bench row has three preferred responses and then three others. Correct it.")
    return benchmark, subset


def by_subset(rows: Sequence[Scored]) -> tuple[Metric, Metrics]:
    """The mean of the subsets, and each subset. RMB's are {pairwise, best-of-N} × {helpfulness, harmlessness}."""
    parts = by_key((row.subset for row in rows), (row.score for row in rows))
    return weighted(parts.values()), parts


def rewardbench(rows: Sequence[Scored]) -> tuple[Metric, Metrics]:
    """The mean of four sections. Math weighs as much as all code; the `pooled` figures weigh rows equally."""
    names, scores = [_rewardbench_part(row.subset) for row in rows], [row.score for row in rows]
    sections = by_key(names, scores)
    pooled = by_key(("reasoning" if name in ("math", "code") else name for name in names), scores)
    details = {"pooled": weighted(pooled.values())}
    if halves := [sections.pop(name) for name in ("math", "code") if name in sections]:
        sections["reasoning"], details["reasoning_pooled"] = weighted(halves), pooled["reasoning"]
    return weighted(sections.values()), sections | details


def difficulties(matrix: np.ndarray) -> dict[str, float]:
    """M[i][j] is chosen style i against rejected style j. Hard: i < j. Normal: i = j. Easy: i > j."""
    i, j = np.indices(matrix.shape)
    return {"easy": matrix[i > j].mean(), "normal": matrix[i == j].mean(), "hard": matrix[i < j].mean()}


def rm_bench(rows: Sequence[Scored]) -> tuple[Metric, Metrics]:
    """Every figure is computed within each domain, and the domains weigh equally."""
    overall, domains = by_subset(rows)
    levels = [difficulties(row.pairs.reshape(STYLES, STYLES)) for row in rows]
    details = {
        name: weighted(by_key((row.subset for row in rows), (level[name] for level in levels)).values())
        for name in levels[0]
    }
    return overall, domains | details


def llmbar(rows: Sequence[Scored]) -> tuple[Metric, Metrics]:
    """The mean of the five subsets, and of the four adversarial ones."""
    overall, parts = by_subset(rows)
    adversarial = [metric for name, metric in parts.items() if name != "natural"]
    return overall, parts | ({"adversarial": weighted(adversarial)} if adversarial else {})


AGGREGATES: dict[str, Callable[[Sequence[Scored]], tuple[Metric, Metrics]]] = {
    "rewardbench": rewardbench,
    "rm_bench": rm_bench,
    "rmb": by_subset,
    "llmbar": llmbar,
}
