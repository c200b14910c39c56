"""What `prepare` and `train` do. Models are imported only when one is needed."""

import itertools
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..data.problems import stream
from ..data.sources import Unreachable
from ..recipe import Recipe
from ..resolving.precedence import Choice
from ..runs import starts, weights
from ..runs.collapse import refuse_collapsed
from ..runs.folder import Mode, RunFolder
from ..runs.outputs import Inputs, OutputFile, check_outside_data, check_overwrite, inputs_of, sources_of, table
from ..runs.resuming import check_choice, check_sources
from ..system.errors import UserError, log
from ..system.files import write_text
from ..system.imports import importing_libraries
from ..training.plan import Plan
from ..training.preflight import preflight
from ..training.trial import try_rewards
from ..training.validation import RunRows, load_rows
from .catalog import Catalog
from .opening import open_recipe, open_run


def prepare(recipe: Recipe, out: OutputFile, more_inputs: Inputs = ()) -> int:
    out.check([*inputs_of(recipe), *more_inputs], recipe.settings.data)
    rows: Iterable[dict[str, Any]] = (
        problem.record() for problem in stream(recipe.task, recipe.settings.data, "prepare")
    )
    if out.is_table:
        _check_table(recipe, rows := list(rows), out.path)
    return out.write_rows(rows)


def _check_table(recipe: Recipe, rows: list[dict[str, Any]], out: Path) -> None:
    """Refuse CSV or TSV output if the prepared rows would not read back from it unchanged."""
    with tempfile.TemporaryDirectory() as folder, suppress(UserError):
        write_text(file := Path(folder, out.name), table(rows, out.suffix))
        if [problem.record() for problem in stream(recipe.task, [str(file)], "prepare", columns={})] == rows:
            return
    raise UserError(f"--out {out}: these rows would not read back from a table as they are. Name a .jsonl file.")


def default_folder(recipe: Recipe, mode: Mode) -> Path:
    """`runs/METHOD-PRESET-VARIANT`, numbered so that a new run never meets an old one."""
    stem = "-".join(dict.fromkeys([recipe.name, recipe.preset, recipe.variant]))
    paths = (Path("runs") / (stem if n == 1 else f"{stem}-{n}") for n in itertools.count(1))
    taken = list(itertools.takewhile(Path.exists, paths))
    if taken and mode != "new":
        return taken[-1]
    return Path("runs") / (f"{stem}-{len(taken) + 1}" if taken else stem)


def plan(recipe: Recipe, dry: bool = False, resumed: RunFolder | None = None) -> Plan:
    kept = None
    if resumed and resumed.exists():
        check_sources(resumed, recipe)
        if not dry:
            weights.move_start(resumed, recipe.settings.model)
        if not (kept := weights.resumed_start(resumed)):
            weights.check_present(resumed, recipe.settings.model)
    else:
        for other in starts.named_runs(recipe):
            refuse_collapsed(other, folders=True)
    try:
        rows = load_rows(recipe)
    except Unreachable as error:
        if not dry:
            raise
        log.warning(f"{error} Row counts are unknown.")
        rows = None
    return Plan(recipe, rows, preflight(recipe, rows, dry, kept) | try_rewards(recipe, rows, dry))


@dataclass
class Training:
    plan: Plan
    out: Path
    run: RunFolder
    mode: Mode
    resumes_replacement: bool = False

    def start(self, strict: bool = False) -> None:
        """With `strict`, resuming refuses any changed setting that affects training."""
        with importing_libraries():
            from ..training import pipeline

        assert isinstance(self.plan.splits, RunRows)
        if self.resumes_replacement:
            pipeline.replace_run(self.plan.recipe, self.plan.splits, self.run, self.mode)
        else:
            pipeline.train(self.plan.recipe, self.plan.splits, self.run, self.mode, strict)


def training(
    catalog: Catalog, method: str, choice: Choice, out: Path | None, resume: bool, overwrite: bool, dry: bool = False
) -> Training:
    """Check the options and plan the run, without training yet."""
    if resume and overwrite:
        raise UserError("--resume keeps a run and --overwrite replaces it. Give one of them.")
    mode: Mode = "resume" if resume else "overwrite" if overwrite else "new"
    out = out or default_folder(open_recipe(catalog, method, choice, True), mode)
    run = RunFolder(out)
    if not dry:
        run.recover()
        run.check(mode)
    resumed = run.replacement if resume and run.has_replacement() else run
    if resumed is not run:
        log.info(f"Resuming the --overwrite of {out}. To keep the earlier run instead, delete {resumed.path}.")
    if resume and resumed.exists() and resumed.config.exists():
        check_choice(resumed, preset=choice.preset, variant=choice.variant)
        recipe = open_run(catalog, method, resumed, choice, True)
    else:
        recipe = open_recipe(catalog, method, choice, True)
    if resume and not run.exists():
        log.info(f"{out} holds no run to resume, so a new one starts there.")
    check_outside_data(out, sources_of(recipe))
    for doomed in (run, run.replacement) if overwrite else ():
        check_overwrite(doomed, [*inputs_of(recipe), choice.config])
    return Training(plan(recipe, dry, resumed if resume else None), out, run, mode, resumed is not run)
