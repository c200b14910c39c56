"""A method against its baselines: the same start, the same problems, several seeds."""

import math
import os
from collections.abc import Callable
from pathlib import Path
from statistics import fmean, stdev, variance
from typing import Any

from ...resolving.upgrades import FORMAT_VERSION
from ...system.errors import UserError
from ...system.files import read_jsonl
from ..folder import RunFolder
from .sweep import Trial
from .tables import at_edge

NO_DIFFERENCE = "no clear difference"
TOKENS = ("tokens/sampled", "tokens/trained")
Scores = tuple[dict[str, Any], list[dict[str, Any]]]
"""An evaluation's summary, and its line for each test row."""
Scorer = Callable[[RunFolder, str], Scores]


def stored_scores(run: RunFolder, when: str) -> Scores:
    evaluation = run.evaluation(when)
    return (evaluation, read_jsonl(run.evals / f"{when}.jsonl")) if evaluation else ({"metrics": {}}, [])


def paired_difference(
    first: list[float], second: list[float], by_problem: list[float], one_seed_counts: bool = False
) -> dict[str, Any]:
    """The mean of the seeds' differences, with a 95% t interval.

    The variance is that over seeds plus, where `by_problem` gives each problem's mean difference, that of the
    choice of problems, which all seeds share. One seed gives no interval, and so no verdict, unless
    `one_seed_counts`: the interval is then about these two models, and not about their methods.
    """
    from scipy.stats import t

    differences = [a - b for a, b in zip(first, second, strict=True)]
    mean = fmean(differences)
    if len(differences) < 2 and not (one_seed_counts and by_problem[1:]):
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


def tokens_of(run: RunFolder) -> float:
    """The tokens that a run sampled plus those that it trained on, in RL."""
    return sum(total(run.history(), name) for name in TOKENS)


def _spread(values: list[float]) -> dict[str, Any]:
    return {"mean": fmean(values), "std": stdev(values) if values[1:] else None, "values": values}


def _variant(runs: list[RunFolder], out: Path, scorer: Scorer) -> dict[str, Any]:
    def metrics(name: str) -> dict[str, Any]:
        found = [scorer(run, name)[0]["metrics"] for run in runs]
        shared = [metric for metric in found[0] if all(metric in other for other in found)]
        return {metric: _spread([seed[metric]["value"] for seed in found]) for metric in shared}

    def mean(read: Callable[[RunFolder], float]) -> float:
        return round(fmean(map(read, runs)), 1)

    return {
        "runs": [os.path.relpath(run.path, out) for run in runs],
        "before": metrics("before"),
        "after": metrics("after"),
        "steps": runs[0].record()["last_step"],
        "collapsed": [run.record()["seed"] for run in runs if run.record().get("collapse")],
        "tokens_sampled": mean(lambda run: total(run.history(), "tokens/sampled")),
        "tokens_trained": mean(lambda run: total(run.history(), "tokens/trained")),
        "seconds": mean(lambda run: run.record()["seconds"]),
    }


def _same_row(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Methods keep different fields of a row, so those that both kept decide."""
    shared = first.keys() & second.keys() - {"id"}
    return all(first[name] == second[name] for name in shared) if shared else first == second


def _check_same_rows(runs: list[RunFolder]) -> None:
    first, *others = (read_jsonl(run.held_out) for run in runs)
    for run, rows in zip(runs[1:], others, strict=True):
        if len(rows) != len(first) or not all(map(_same_row, first, rows)):
            raise UserError(
                f"{runs[0].path} and {run.path} were evaluated on different rows ({len(first):,} and {len(rows):,}). "
                "Train them with the same --eval-data and eval.limit."
            )


def _problem_differences(first: list[RunFolder], second: list[RunFolder], scorer: Scorer) -> list[float]:
    """Of the problems that every run has a score for. Copies of a problem count once."""
    scores = ([line.get("score") for line in scorer(run, "after")[1]] for run in (*first, *second))
    copies: dict[str, list[float]] = {}
    for row, *by_run in zip(read_jsonl(first[0].held_out), *scores, strict=True):
        if None not in by_run:
            difference = fmean(by_run[: len(first)]) - fmean(by_run[len(first) :])
            copies.setdefault(repr(row | {"id": None}), []).append(difference)
    return list(map(fmean, copies.values()))


def summarise_sweep(tried: list[Trial], final: list[Trial], out: Path) -> dict[str, Any]:
    chosen = {(trial.variant, trial.point) for trial in final}
    trials: list[dict[str, Any]] = [
        {
            "variant": trial.variant,
            "set": list(trial.point),
            "run": str(trial.run.path.relative_to(out.expanduser().resolve())),
            "validation": trial.score(),
            "tokens": tokens_of(trial.run),
            "chosen": (trial.variant, trial.point) in chosen,
        }
        for trial in tried
    ]
    flagged = [trial | {"at_edge": at_edge(trial, trials)} for trial in trials]
    return {"n": final[0].run.record()["validation_rows"], "trials": flagged}


def summarise(
    arms: dict[str, list[RunFolder]], out: Path, scorer: Scorer, one_seed_counts: bool = False
) -> dict[str, Any]:
    """What `compare.json` holds: each arm's scores over its seeds, and the first arm's differences from the others."""
    runs, (method, *others) = [run for arm in arms.values() for run in arm], arms
    _check_same_rows(runs)
    results = {name: _variant(arm, out.expanduser().resolve(), scorer) for name, arm in arms.items()}
    record, headline = runs[0].record(), scorer(runs[0], "after")[0]["headline"]  # It may depend on the rows.
    if any(headline not in result["after"] for result in results.values()):
        raise UserError(f"The evaluation rows give no {headline} to compare. Give --eval-data with labels.")
    scores = {name: result["after"][headline]["values"] for name, result in results.items()}
    by_problem = {name: _problem_differences(arms[method], arms[name], scorer) for name in others}
    return {
        "format_version": FORMAT_VERSION,
        "method": record["method"],
        "title": method,
        "preset": record["preset"],
        "headline": headline,
        "amounts": sorted({name for run in runs for name in scorer(run, "after")[0]["amounts"]}),
        "checkpoint": "last",
        "match": None,
        "seeds": [run.record()["seed"] for run in arms[method]],
        "n": record["eval_rows"],
        "hardware": record["hardware"],
        "versions": record["versions"],
        "variants": results,
        "differences": {
            name: paired_difference(scores[method], scores[name], by_problem[name], one_seed_counts) for name in others
        },
        "published": None,
        "sweep": None,
    }
