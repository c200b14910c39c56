"""What `compare` does."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from ..recipe import Recipe
from ..resolving.precedence import Choice
from ..runs import starts, weights
from ..runs.compare.summary import summarise, tokens_of
from ..runs.compare.sweep import Contest, Trial, check_read
from ..runs.compare.tables import comparison_tables, doubts, markdown
from ..runs.outputs import COMPARISON_FILES, OutputFile, check_outside_data, inputs_of, sources_of
from ..runs.report.page import write_report
from ..runs.resuming import check_resume
from ..system.errors import RunError, UserError, log
from ..system.progress import is_first_process
from ..training.plan import active_stages
from ..training.validation import HELD_OUT, load_rows
from .catalog import Catalog
from .opening import open_recipe
from .training import plan, train

MATCHED_WITHIN = 0.1
MATCHING_TRIES = 3


def _finish(trial: Trial, place: str, contest: Contest) -> None:
    recipe, run = trial.recipe, trial.run
    starts.check_comparable(recipe, run)
    finished = run.exists() and run.record()["status"] == "finished"
    log.info(f"[{place}] {trial}: {'already finished' if finished else 'training'}")
    if not finished:
        planned = plan(recipe, resumed=run)
        from ..sampling.engines.choosing import expecting

        with expecting([recipe.workload() for recipe in contest.recipes()]):
            train(planned, run, "resume", strict=True)
        return
    weights.move_start(run, recipe.settings.model)
    rows = load_rows(recipe)
    check_resume(run, recipe, rows, rows.hashes(recipe), strict=True)


def _match_tokens(contest: Contest) -> None:
    """Scale each baseline's steps until it spends what the method does. Schedules need their length in advance."""

    def pilot(variant: str) -> Trial:
        _finish(trial := contest.pilot(variant), "counting tokens", contest)
        return trial

    wanted = tokens_of(pilot(contest.names[0]).run)
    for name in contest.matched:
        for _ in range(MATCHING_TRIES):
            trial = pilot(name)
            share, period = tokens_of(trial.run) / wanted, trial.recipe.settings.steps_per_rollout
            taken = weights.last(trial.run).step
            steps = max(1, round(taken / share / period)) * period
            if abs(share - 1) <= MATCHED_WITHIN or steps == taken:
                break
            contest.steps[name] = steps


def _check_scorable(recipe: Recipe) -> None:
    """A method that trains without labels still needs them to be compared."""
    if not recipe.task.transductive:
        return
    rows = load_rows(recipe)
    for flag, problems in (("--eval-data", rows.held_out), ("--validation-data", rows.validation)):
        if problems and (reason := recipe.task.lacks_headline(problems)):
            raise UserError(
                f"compare goes by {recipe.headline} on the rows that are scored, and {reason}. "
                f"Name some labelled rows with {flag}. To adapt without any, use train."
            )


def compare(contest: Contest, overwrite: bool = False) -> dict[str, Any]:
    """Train what is not finished yet, then write the comparison into its folder."""
    out = contest.out
    as_json, as_text, page = files = [OutputFile(out / name, "compare", overwrite) for name in COMPARISON_FILES]
    check_outside_data(out, sources_of(contest.first))
    for file in files:
        file.check([*inputs_of(contest.first), contest.choice.config])
    for trial in [*contest.sweep_trials(), *contest.final_trials(contest.sweep_trials())]:
        starts.check_comparable(trial.recipe, trial.run)
    _check_scorable(contest.first)
    if contest.matched:
        _match_tokens(contest)
    tried = contest.sweep_trials()
    for number, trial in enumerate(tried, 1):
        rivals = [other for other in tried if other.variant == trial.variant]
        try:
            _finish(trial, f"sweep {number}/{len(tried)}", contest)
        except RunError as error:  # A value at which training diverges has lost, and the others go on.
            if trial is rivals[-1] and all(other.score() is None for other in rivals):
                raise
            log.warning(f"{trial} failed, and cannot be chosen. {error}")
        if trial is rivals[-1]:
            check_read(rivals)
    final = contest.final_trials(tried)
    for number, trial in enumerate(final, 1):
        _finish(trial, f"{number}/{len(final)}", contest)
    starts.check_same_start([trial.run for trial in final])
    summary = summarise(final, tried, out, contest.match)
    if is_first_process():
        for doubt in doubts(summary):
            log.warning(doubt)
        as_json.write_text(json.dumps(summary, indent=2, ensure_ascii=False) + "\n")
        as_text.write_text(markdown(comparison_tables(summary)))
        write_report([out], page.path, overwrite)
    return summary


def contest(
    catalog: Catalog,
    method: str,
    choice: Choice,
    variants: Sequence[str] | None,
    seeds: int,
    out: Path | None,
    sweeps: dict[str, list[str]] | None = None,
    match: str = "steps",
) -> Contest:
    recipe = open_recipe(catalog, method, choice, True)
    if sweeps and not recipe.settings.validation_data:
        choice = replace(choice, flags=choice.flags | {"validation_data": [HELD_OUT]})
    out = out or Path("runs") / f"compare-{recipe.name}-{recipe.preset}"
    rows = cache(lambda: load_rows(recipe).train)
    selection = catalog.select(method, choice)
    return Contest(selection, choice, variants, seeds, out, lambda own: active_stages(own, rows()), sweeps, match)
