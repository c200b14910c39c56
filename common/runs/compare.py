"""A method against its baselines: the same start, the same problems, several seeds."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import fmean, stdev, variance
from typing import Any

from ..errors import UserError
from ..files import read_jsonl
from ..layers import Choice, folder_of, read_yaml, resolve, variants
from ..recipe import Recipe
from .folder import RunFolder

NO_DIFFERENCE = "no clear difference"


def planned_runs(
    method: type[Recipe], choice: Choice, names: list[str] | None, seeds: int, out: Path
) -> list[tuple[Recipe, RunFolder]]:
    """Seed by seed, so that an interrupted comparison has whole pairs. The first variant is the method."""
    names = list(dict.fromkeys(names or [next(iter(variants(method))), *method.baselines]))
    if len(names) < 2:
        raise UserError("--variants needs two names or more, such as METHOD,grpo.")
    if any(text.startswith("seed=") for text in choice.assignments):
        raise UserError("compare sets the seed of each run itself. Use --seeds N.")
    runs = [
        (resolve(method, replace(choice, variant=name, flags=choice.flags | {"seed": seed})), name, seed)
        for seed in range(seeds)
        for name in names
    ]
    if runs[0][0].settings == runs[1][0].settings:
        raise UserError(
            f"{names[0]} and {names[1]} come to the same settings, because --config or --set overrides what "
            "tells them apart. Remove that setting."
        )
    return [(recipe, RunFolder(out / name / f"seed-{seed}")) for recipe, name, seed in runs]


def paired_difference(first: list[float], second: list[float], by_problem: list[float]) -> dict[str, Any]:
    """The mean of the seeds' differences, with a 95% t interval.

    The variance is that over seeds plus, where `by_problem` gives each problem's mean difference, that of the
    choice of problems, which all seeds share. One seed gives no interval, and so no verdict.
    """
    from scipy.stats import t

    differences = [a - b for a, b in zip(first, second, strict=True)]
    mean = fmean(differences)
    if len(differences) < 2:
        return {"mean": mean, "low": None, "high": None, "verdict": NO_DIFFERENCE}
    parts = [(variance(values) / len(values), len(values) - 1) for values in (differences, by_problem) if values[1:]]
    total = sum(part for part, _ in parts)
    half = 0.0
    if total > 0:
        freedom = total**2 / sum(part**2 / degrees for part, degrees in parts)  # Welch–Satterthwaite
        half = float(t.ppf(0.975, freedom)) * math.sqrt(total)
    verdict = "better" if mean - half > 0 else "worse" if mean + half < 0 else NO_DIFFERENCE
    return {"mean": mean, "low": mean - half, "high": mean + half, "verdict": verdict}


def total(history: list[dict[str, Any]], name: str) -> float:
    """A per-step figure summed over a run, where one line of the log may stand for several steps."""
    amount = 0.0
    last: dict[str, int] = {}
    for record in history:
        amount += record.get(name, 0) * (record["step"] - last.get(record["stage"], 0))
        last[record["stage"]] = record["step"]
    return amount


def _spread(values: list[float]) -> dict[str, Any]:
    return {"mean": fmean(values), "std": stdev(values) if values[1:] else None, "values": values}


def _variant(runs: list[RunFolder], out: Path) -> dict[str, Any]:
    def metrics(name: str) -> dict[str, Any]:
        found = [(run.evaluation(name) or {})["metrics"] for run in runs]
        shared = [metric for metric in found[0] if all(metric in other for other in found)]
        return {metric: _spread([own[metric]["value"] for own in found]) for metric in shared}

    def mean(read: Callable[[RunFolder], float]) -> float:
        return round(fmean(map(read, runs)), 1)

    return {
        "runs": [str(run.path.relative_to(out)) for run in runs],
        "before": metrics("before"),
        "after": metrics("after"),
        "tokens_sampled": mean(lambda run: total(run.history(), "tokens/sampled")),
        "tokens_trained": mean(lambda run: total(run.history(), "tokens/trained")),
        "seconds": mean(lambda run: run.record()["seconds"]),
    }


def _problem_differences(first: list[RunFolder], second: list[RunFolder]) -> list[float]:
    """Empty unless both sides scored the same problems one by one."""
    sides = [[read_jsonl(run.evals / "after.jsonl") for run in runs] for runs in (first, second)]
    if [line["id"] for line in sides[0][0]] != [line["id"] for line in sides[1][0]]:
        raise UserError(
            f"{first[0].path} and {second[0].path} were evaluated on different rows. "
            "Give --eval-data, so that every variant gets the same ones."
        )
    if not all("score" in side[0][0] for side in sides):
        return []
    means = [[fmean(line["score"] for line in lines) for lines in zip(*side, strict=True)] for side in sides]
    return [a - b for a, b in zip(*means, strict=True)]


def summarise(runs: list[tuple[Recipe, RunFolder]], out: Path) -> dict[str, Any]:
    """What `compare.json` holds."""
    recipe, first = runs[0]
    grouped: dict[str, list[RunFolder]] = {}
    for own, run in runs:
        grouped.setdefault(own.variant, []).append(run)
    results = {name: _variant(folders, out.resolve()) for name, folders in grouped.items()}
    if any(recipe.headline not in result["after"] for result in results.values()):
        raise UserError(f"The evaluation rows give no {recipe.headline} to compare. Give --eval-data with labels.")
    scores = {name: result["after"][recipe.headline]["values"] for name, result in results.items()}
    method, *others = grouped
    published = folder_of(type(recipe)) / "published.yaml"
    return {
        "format_version": 1,
        "method": recipe.name,
        "title": recipe.title,
        "preset": recipe.preset,
        "headline": recipe.headline,
        "seeds": sorted({own.settings.seed for own, _ in runs}),
        "n": first.record()["eval_rows"],
        "hardware": first.record()["hardware"],
        "versions": first.record()["versions"],
        "variants": results,
        "differences": {
            name: paired_difference(scores[method], scores[name], _problem_differences(grouped[method], grouped[name]))
            for name in others
        },
        "published": read_yaml(published) if recipe.preset == "paper" and published.exists() else None,
    }
