"""Comparing runs that have already finished, from their stored evaluations. None of their code is run."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...resolving.yamltext import flatten
from ...system.errors import UserError, log
from ..folder import RunFolder
from .summary import Scores, stored_scores, summarise

_SCORING = ("checker", "answer_format", "labels")
_REWARDS = ("reward", "reward_weights", "env", "agent")
_CONDITIONS = ("model", "prompt", "max_new_tokens", "eval.max_new_tokens", "eval.samples", "eval.temperature")


def differing(settings: Sequence[dict[str, Any]], names: Sequence[str]) -> str:
    """Each of `names` whose value is not the same in all `settings`, with two of its values."""
    values = {name: list(dict.fromkeys(repr(one.get(name)) for one in settings)) for name in names}
    return ", ".join(f"{name} ({' against '.join(seen[:2])})" for name, seen in values.items() if seen[1:])


def _as_accuracy(run: RunFolder, when: str) -> Scores:
    """A run's scores with pass@1 renamed: it and accuracy are both the share of correct replies."""
    evaluation, rows = stored_scores(run, when)
    metrics = {"accuracy" if name == "pass@1" else name: m for name, m in evaluation["metrics"].items()}
    return evaluation | {"metrics": metrics, "headline": "accuracy"}, rows


def _arms(runs: Sequence[RunFolder]) -> dict[str, list[RunFolder]]:
    """Runs that differ only in their seed are one arm, if all arms then have the same seeds. Else each run is one."""
    groups: dict[str, list[RunFolder]] = {}
    for run in runs:
        groups.setdefault(repr(run.stored_config() | {"seed": None}), []).append(run)
    arms = [sorted(group, key=lambda run: run.record()["seed"]) for group in groups.values()]
    if len(arms) < 2 or len({tuple(run.record()["seed"] for run in arm) for arm in arms}) > 1:
        arms = [[run] for run in runs]
    root = os.path.commonpath([run.path.parent for run in runs])
    return {os.path.relpath(arm[0].path, root) + f" and {len(arm) - 1} more" * bool(arm[1:]): arm for arm in arms}


def summarise_finished(paths: Sequence[Path], out: Path) -> dict[str, Any]:
    runs = [RunFolder(path) for path in paths]
    for run in runs:
        if run.record()["status"] != "finished" or not run.has_evaluation("after"):
            raise UserError(f"{run.path} has not finished. Finish it with train --out ... --resume.")
    if len({run.path for run in runs}) < max(2, len(runs)):
        raise UserError("Name two run folders or more, each once.")
    settings = [flatten(run.settings()) for run in runs]
    headlines = {stored_scores(run, "after")[0]["headline"] for run in runs}
    if len(headlines) > 1 and headlines != {"pass@1", "accuracy"}:
        raise UserError(
            f"The runs have different main scores, {' and '.join(sorted(headlines))}. Name runs of one task."
        )
    summary = summarise(_arms(runs), out, _as_accuracy if len(headlines) > 1 else stored_scores, one_seed_counts=True)
    if found := differing(settings, (*_SCORING, *(_REWARDS if "mean_reward" in headlines else ()))):
        raise UserError(f"The runs were scored differently: {found}. Score them alike with eval --run RUN --set.")
    if found := differing(settings, _CONDITIONS):
        log.warning(f"The runs also differ in {found}.")
    return summary
