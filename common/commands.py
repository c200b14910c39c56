"""What the commands that prepare, train and export do. Models are imported only when one is needed."""

import itertools
from dataclasses import replace
from pathlib import Path
from typing import Any

from .data.problems import stream, write_problems
from .data.sources import Unreachable
from .errors import RunError, UserError, log
from .files import write_json, write_text
from .layers import Choice, Tree, merge, parse_assignments, read_settings, resolve, validate
from .progress import is_first_process
from .recipe import Recipe
from .runs import trust, weights
from .runs.compare import summarise
from .runs.folder import CHOSEN, Mode, RunFolder
from .runs.outputs import Inputs, check_output, inputs_of
from .runs.report import write_report
from .runs.resuming import check_resume, check_sources
from .runs.sweep import Contest, Trial
from .runs.tables import comparison_tables, markdown
from .settings import Settings
from .training.plan import Plan
from .training.preflight import preflight
from .training.validation import Rows, load_rows

DTYPES = ("float32", "bfloat16", "float16")
_COMPARISON_FILES = ("compare.json", "compare.md", "report.html")
_FOR_LOADING = ("model", "dtype", "image_size", "chat_template_kwargs")


def prepare(recipe: Recipe, out: Path, more_inputs: Inputs = ()) -> int:
    check_output(out, [*inputs_of(recipe), *more_inputs])
    return write_problems(out, stream(recipe, recipe.settings.data, "prepare"))


def default_folder(recipe: Recipe, mode: Mode) -> Path:
    """`runs/METHOD-PRESET-VARIANT`, numbered so that a new run never meets an old one."""
    stem = "-".join(dict.fromkeys([recipe.name, recipe.preset, recipe.variant]))
    paths = (Path("runs") / (stem if n == 1 else f"{stem}-{n}") for n in itertools.count(1))
    taken = list(itertools.takewhile(Path.exists, paths))
    if taken and mode != "new":
        return taken[-1]
    return Path("runs") / (f"{stem}-{len(taken) + 1}" if taken else stem)


def _file_settings(choice: Choice) -> Tree:
    return {k: v for k, v in read_settings(choice.config).items() if k not in CHOSEN} if choice.config else {}


def given(section: type[Settings], choice: Choice) -> Tree:
    """The settings that the user wrote. A run's own `config.yaml` may be anyone's, and does not count."""
    own_file = {} if choice.config and RunFolder.around(choice.config) else _file_settings(choice)
    return merge(merge(own_file, choice.flags), parse_assignments(section, choice.assignments))


def vouch(recipe: Recipe, run: RunFolder, choice: Choice, training: bool) -> Recipe:
    """The recipe, unless it would run code that only `run` names."""
    named = given(recipe.settings_type, choice) | {"method": recipe.origin}  # Whoever has the class has run its file.
    trust.check(run, recipe.settings.model_dump(mode="json"), recipe.user_code(), named, training)
    return recipe


def on_run(run: RunFolder, choice: Choice) -> Choice:
    """The run's stored settings, with all that the user gave on top."""
    stored, written = run.settings(), _file_settings(choice)
    other_data = "data" in choice.flags or any(text.startswith("data=") for text in choice.assignments)
    # The run's test rows stay wherever `data` now is. A file's do not apply to other data than its own.
    for name in ("eval_data", "validation_data"):
        if other_data or name not in written:
            written[name] = stored.get(name, [])
    flags = merge(written, choice.flags)
    return replace(choice, preset=None, variant=None, config=run.config, flags=flags)


def for_run(method: type[Recipe], run: RunFolder, choice: Choice, training: bool = False) -> Recipe:
    """The recipe as a run had it, with the flags on top."""
    if (trained := run.record()["method"]) != method.name:
        raise UserError(f"{run.path} is a run of {trained}, not of {method.name}. Name that method.")
    return vouch(resolve(method, on_run(run, choice)), run, choice, training)


def plan(recipe: Recipe, dry: bool = False, resumed: RunFolder | None = None) -> Plan:
    kept = None
    if resumed and resumed.exists():
        check_sources(resumed, recipe)
        if not dry:
            weights.move_start(resumed, recipe.settings.model)
        if not (kept := weights.kept_start(resumed)):
            weights.check_present(resumed, recipe.settings.model)
    try:
        rows = load_rows(recipe)
    except Unreachable as error:
        if not dry:
            raise
        log.warning(f"{error} Row counts are unknown.")
        rows = None
    return Plan(recipe, rows, preflight(recipe, rows, dry, kept))


def train(planned: Plan, run: RunFolder, mode: Mode, strict: bool = False) -> None:
    from .training import pipeline

    assert isinstance(planned.splits, Rows)
    pipeline.train(planned.recipe, planned.splits, run, mode, strict)


def _finish(trial: Trial, place: str, contest: Contest) -> None:
    recipe, run = trial.recipe, trial.run
    finished = run.exists() and run.record()["status"] == "finished"
    log.info(f"[{place}] {trial}: {'already finished' if finished else 'training'}")
    if not finished:
        run.check("resume")
        planned = plan(recipe, resumed=run)
        from .model.engines import expecting

        with expecting(contest.recipes()):
            train(planned, run, "resume", strict=True)
        return
    weights.move_start(run, recipe.settings.model)
    rows = load_rows(recipe)
    check_resume(run, recipe, rows, rows.hashes(recipe), strict=True)
    for change in trust.code_changes(recipe, run):
        log.warning(f"Changed since {trial} finished: {change}.")


def compare(contest: Contest) -> dict[str, Any]:
    """Train what is not finished yet, then write the comparison into its folder."""
    out, tried = contest.out, contest.sweep_trials()
    for name in _COMPARISON_FILES:
        check_output(out / name, [*inputs_of(contest.first), contest.choice.config])
    for number, trial in enumerate(tried, 1):
        try:
            _finish(trial, f"sweep {number}/{len(tried)}", contest)
        except RunError as error:  # A value at which training diverges has lost, and the others go on.
            rivals = [other for other in tried if other.variant == trial.variant]
            if trial is rivals[-1] and all(other.score() is None for other in rivals):
                raise
            log.warning(f"{trial} failed, and cannot be chosen. {error}")
    final = contest.final_trials(tried)
    for number, trial in enumerate(final, 1):
        _finish(trial, f"{number}/{len(final)}", contest)
    summary = summarise(final, tried, out)
    if is_first_process():
        write_json(out / "compare.json", summary)
        write_text(out / "compare.md", markdown(comparison_tables(summary)))
        write_report([out], out / "report.html")
    return summary


def export(
    run: RunFolder, out: Path, choice: Choice, checkpoint: int | str | None, dtype: str, adapter: bool
) -> weights.Checkpoint:
    """Needs no recipe, and so runs none of the user's code."""
    found = weights.checkpoint(run, checkpoint)
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"{out} is not empty. Give --out a new folder.")
    if dtype not in DTYPES:
        raise UserError(f"dtype '{dtype}': choose from {', '.join(DTYPES)}.")
    if adapter and not weights.adapters(found.path):
        raise UserError(f"{run.path} holds full weights, and no adapter. Drop --adapter, or train with lora_rank.")
    stored, named = run.settings(), given(Settings, choice)
    tree = {name: stored[name] for name in _FOR_LOADING if name in stored}
    tree["trl"] = {"trust_remote_code": stored.get("trl", {}).get("trust_remote_code", False)}
    settings = validate(Settings, merge(tree, named))
    trust.check(run, settings.model_dump(mode="json"), [], named)
    weights.move_start(run, settings.model)
    weights.check_base(found.path)
    from .runs import export as exporting

    if adapter:
        exporting.export_adapter(found.path, run, out.resolve(), dtype)
    else:
        exporting.export(found.path, settings, out.resolve(), dtype)
    return found
