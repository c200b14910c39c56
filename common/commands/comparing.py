"""What `compare` does."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from ..evaluation.shared_starts import sharing_starts
from ..recipe import Recipe
from ..resolving.precedence import Choice, resolve
from ..resolving.presets import folder_of
from ..resolving.yamltext import read_settings, read_yaml
from ..runs import starts, weights
from ..runs.compare.arms import Arm, Variants, method_arms, variant_arms
from ..runs.compare.finished import differing, summarise_finished
from ..runs.compare.summary import Scores, stored_scores, summarise, summarise_sweep, tokens_of
from ..runs.compare.sweep import Contest, Trial, check_read
from ..runs.compare.tables import comparison_tables, doubts, markdown
from ..runs.folder import RunFolder
from ..runs.outputs import COMPARISON_FILES, Inputs, OutputFile, check_outside_data, inputs_of, sources_of
from ..runs.report.page import write_report
from ..runs.results import Evaluation
from ..runs.resuming import check_resume
from ..settings import Settings
from ..system.errors import RunError, UserError, log
from ..system.progress import is_first_process
from ..training.plan import active_stages
from ..training.validation import HELD_OUT, load_rows
from .catalog import Catalog
from .opening import given, open_recipe, vouch
from .training import Training, plan

MATCHED_WITHIN = 0.1
MATCHING_TRIES = 3
_TASK_SETTINGS = ("model", "checker", "answer_format", "reward", "tools", "env", "agent", "max_new_tokens", "eval")


def _finish(trial: Trial, place: str, contest: Contest) -> None:
    recipe, run = trial.recipe, trial.run
    starts.check_comparable(recipe, run)
    finished = run.exists() and run.record()["status"] == "finished"
    log.info(f"[{place}] {trial}: {'already finished' if finished else 'training'}")
    if not finished:
        planned = plan(recipe, resumed=run)
        from ..sampling.engines.choosing import expecting

        with expecting([recipe.workload() for recipe in contest.recipes()]):
            Training(planned, run.path, run, "resume").start(strict=True)
        return
    weights.move_start(run, recipe.settings.model)
    rows = load_rows(recipe)
    check_resume(run, recipe, rows, rows.hashes(recipe), strict=True)


def _match_tokens(contest: Contest) -> None:
    """Retrain each baseline with scaled steps until its tokens match the method's. Schedules need a fixed length."""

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


def _check_same_task(first: Recipe, other: Recipe) -> None:
    """Refuse two methods that would not start from the same model, or would see other rows or prompts."""

    def refuse(difference: str) -> UserError:
        return UserError(
            f"{first.name} and {other.name} do not share a task: {difference}. Give both the same --model, --data and "
            "--eval-data, or compare each alone with plain GRPO on its task."
        )

    if found := differing([recipe.settings.model_dump() for recipe in (first, other)], _TASK_SETTINGS):
        raise refuse(f"they differ in {found}")
    if first.settings.model == "tiny" and first.task.tiny_model() != other.task.tiny_model():
        raise refuse("each has a different tiny model")
    ours = load_rows(first)
    try:
        theirs = load_rows(other)
    except UserError as error:
        raise refuse(f"{other.name} cannot read the rows ({error})") from error
    for split, name in (("held_out", "test"), ("validation", "validation"), ("train", "training")):
        if [row.id for row in getattr(ours, split)] != [row.id for row in getattr(theirs, split)]:
            raise refuse(f"their {name} rows differ")
    for row, same_row in zip(ours.held_out, theirs.held_out, strict=True):
        if first.task.conversation(row) != other.task.conversation(same_row):
            raise refuse(f"their prompts differ, as for row {row.id}")


def _summarise(contest: Contest, final: list[Trial], tried: list[Trial]) -> dict[str, Any]:
    recipe = final[0].recipe
    test_rows = cache(lambda: {row.id: row for row in load_rows(recipe).held_out})

    @cache
    def scorer(run: RunFolder, when: str) -> Scores:
        """Another method's saved replies are scored again by the first one's task, so that all are scored alike."""
        evaluation, lines = stored_scores(run, when)
        if run.record()["method"] == recipe.name:
            return evaluation, lines
        again = Evaluation.of(recipe, evaluation["model"], [test_rows()[line["id"]] for line in lines], lines)
        return again.summary(), again.records()

    arms = {name: [trial.run for trial in final if trial.variant == name] for name in contest.names}
    published = folder_of(type(recipe)) / "published.yaml"
    return summarise(arms, contest.out, scorer) | {
        "title": recipe.title,
        "match": contest.match,
        "published": read_yaml(published) if recipe.preset == "paper" and published.exists() else None,
        "sweep": summarise_sweep(tried, final, contest.out) if tried else None,
    }


def _output_files(out: Path, overwrite: bool, inputs: Inputs = ()) -> list[OutputFile]:
    files = [OutputFile(out / name, "compare", overwrite) for name in COMPARISON_FILES]
    for file in files:
        file.check(inputs)
    return files


def _publish(summary: dict[str, Any], files: list[OutputFile], overwrite: bool) -> dict[str, Any]:
    if is_first_process():
        for doubt in doubts(summary):
            log.warning(doubt)
        if files:
            as_json, as_text, page = files
            as_json.write_text(json.dumps(summary, indent=2, ensure_ascii=False) + "\n")
            as_text.write_text(markdown(comparison_tables(summary)))
            write_report([page.path.parent], page.path, overwrite)
    return summary


def names_runs(catalog: Catalog, names: Sequence[str]) -> bool:
    """Whether the arguments are run folders, and not methods."""
    methods = [name in catalog.names() or ".py" in name or ":" in name for name in names]
    if all(RunFolder(Path(name)).exists() for name in names) and not all(methods):
        return True
    folders = [not method and ("/" in name or Path(name).is_dir()) for name, method in zip(names, methods, strict=True)]
    if any(folders) and any(methods):
        raise UserError("compare takes either methods to train or finished runs, and not some of each.")
    return any(folders)


def compare_runs(paths: Sequence[str], training_options: bool, out: Path | None, overwrite: bool) -> dict[str, Any]:
    """Trains nothing, and writes files only where `out` is given."""
    if training_options:
        raise UserError("Finished runs are compared as they are. Drop every option but --out and --overwrite.")
    if out and (run := RunFolder.around(out)):
        raise UserError(f"--out {out} is where the run {run.path} writes. Name another folder.")
    files = _output_files(out, overwrite) if out else []
    return _publish(summarise_finished(list(map(Path, paths)), out or Path()), files, overwrite)


@sharing_starts()
def compare(contest: Contest, overwrite: bool = False) -> dict[str, Any]:
    """Train what is not finished yet, then write the comparison into its folder."""
    out = contest.out
    check_outside_data(out, sources_of(contest.first))
    files = _output_files(out, overwrite, [*inputs_of(contest.first), contest.choice.config])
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
    return _publish(_summarise(contest, final, tried), files, overwrite)


def _method_arms(catalog: Catalog, methods: Sequence[str], choice: Choice) -> dict[str, Arm]:
    """A file's settings are shared out like the flags, unless the file says which method it is for."""
    written = read_settings(choice.config) if choice.config else {}
    flags, preset = given(Settings, replace(choice, assignments=())), choice.preset or written.get("preset")
    config = choice.config if "method" in written else None
    arms = method_arms(
        [catalog.select(name, choice) for name in methods], replace(choice, preset=preset, config=config, flags=flags)
    )
    first, *others = recipes = [resolve(arm.method, arm.choice) for arm in arms.values()]
    if config and (run := RunFolder.around(config)):
        for recipe in recipes:
            vouch(recipe, run, choice, True)
    for other in others:
        if other.name != first.name:
            _check_same_task(first, other)
    return arms


def contest(
    catalog: Catalog,
    methods: str | Sequence[str],
    choice: Choice,
    variants: Variants | None,
    seeds: int,
    out: Path | None,
    sweeps: dict[str, list[str]] | None = None,
    match: str = "steps",
) -> Contest:
    """The checked plan for comparing one method's variants, or several methods."""
    method, *others = [methods] if isinstance(methods, str) else methods
    if others and variants:
        raise UserError("--variants chooses among the variants of one method. Name one method, or drop --variants.")
    if others:
        arms = _method_arms(catalog, methods, choice)
        recipe = resolve((first := next(iter(arms.values()))).method, first.choice)
    else:
        recipe = open_recipe(catalog, method, choice, True)
        arms = variant_arms(catalog.select(method, choice), choice, variants)
    for arm in arms.values() if sweeps and not recipe.settings.validation_data else ():
        arm.choice = replace(arm.choice, flags=arm.choice.flags | {"validation_data": [HELD_OUT]})
    out = out or Path("runs") / f"compare-{'-'.join(arms) if others else recipe.name}-{recipe.preset}"
    rows = cache(lambda: load_rows(recipe).train)
    return Contest(arms, choice, seeds, out, lambda variant: active_stages(variant, rows()), sweeps, match)
