"""What the commands do, apart from parsing and printing. Models are imported only when one is needed."""

import itertools
from dataclasses import replace
from pathlib import Path
from typing import Any

from .data.problems import load, load_splits, stream, subset, write_problems
from .data.sources import Unreachable
from .errors import UserError, log
from .files import write_json, write_jsonl, write_text
from .layers import Choice, resolve
from .progress import is_first_process
from .recipe import Purpose, Recipe
from .results import Evaluation, read_predictions
from .runs.compare import summarise
from .runs.folder import Mode, RunFolder
from .runs.report import write_report
from .runs.tables import comparison_tables, markdown
from .training.plan import Plan


def prepare(recipe: Recipe, out: Path) -> int:
    _refuse_to_replace(out, recipe.settings.data)
    return write_problems(out, stream(recipe, recipe.settings.data, "prepare"))


def _refuse_to_replace(out: Path, sources: list[str]) -> None:
    if any(Path(source).resolve() == out.resolve() for source in sources):
        raise UserError(f"--out {out} is the input, which would be lost. Name another file.")


def default_folder(recipe: Recipe, mode: Mode) -> Path:
    """`runs/METHOD-PRESET-VARIANT`, numbered so that a new run never meets an old one."""
    stem = "-".join(dict.fromkeys([recipe.name, recipe.preset, recipe.variant]))
    paths = (Path("runs") / (stem if n == 1 else f"{stem}-{n}") for n in itertools.count(1))
    taken = list(itertools.takewhile(Path.exists, paths))
    if taken and mode != "new":
        return taken[-1]
    return Path("runs") / (f"{stem}-{len(taken) + 1}" if taken else stem)


def for_run(method: type[Recipe], run: RunFolder, choice: Choice) -> Recipe:
    """The recipe as a run had it, with the flags on top."""
    if (trained := run.record()["method"]) != method.name:
        raise UserError(f"{run.path} is a run of {trained}, not of {method.name}. Name that method.")
    return resolve(method, replace(choice, config=run.config))


def plan(recipe: Recipe, dry: bool = False) -> Plan:
    try:
        splits = load_splits(recipe)
    except Unreachable as error:
        if not dry:
            raise
        log.warning(f"{error} Row counts are unknown.")
        return Plan(recipe, None)
    if not dry:
        recipe.check("train")
    return Plan(recipe, splits)


def train(planned: Plan, run: RunFolder, mode: Mode) -> None:
    from .training import pipeline

    assert planned.splits is not None
    pipeline.train(planned.recipe, planned.splits, run, mode)


def compare(runs: list[tuple[Recipe, RunFolder]], out: Path) -> dict[str, Any]:
    """Train what is not finished yet, then write the comparison into `out`."""
    for number, (recipe, run) in enumerate(runs, 1):
        finished = run.exists() and run.record()["status"] == "finished"
        state = "already finished" if finished else "training"
        log.info(f"[{number}/{len(runs)}] {recipe.variant}, seed {recipe.settings.seed}: {state}")
        if finished:
            run.check(recipe, {"data_hash": load_splits(recipe).fingerprint(recipe.side_files())}, "resume")
        else:
            train(plan(recipe), run, "resume")
    summary = summarise(runs, out)
    if is_first_process():
        write_json(out / "compare.json", summary)
        write_text(out / "compare.md", markdown(comparison_tables(summary)))
        write_report([out], out / "report.html")
    return summary


def evaluation_rows(recipe: Recipe, data: list[str], run: RunFolder | None) -> list[Any]:
    """The rows named, or else those that the run or the preset holds out."""
    if data:
        return load(recipe, data, "eval")
    if run is not None:
        return list(stream(recipe, [str(run.held_out)], "eval", columns={}))
    settings = recipe.settings
    return load(recipe, settings.eval_data, "eval") if settings.eval_data else load_splits(recipe).held_out


def score_predictions(recipe: Recipe, problems: list[Any], file: Path, limit: int | None) -> Evaluation:
    pairs = subset(list(zip(problems, read_predictions(file, len(problems)), strict=True)), limit)
    return Evaluation.of(recipe, str(file), [pair[0] for pair in pairs], [pair[1] for pair in pairs])


def _run_model(recipe: Recipe, problems: list[Any], model: str, purpose: Purpose) -> tuple[list[Any], list[Any]]:
    recipe.check(purpose)
    from . import evaluation, world
    from .model.loading import load_chat

    world.start()
    source = evaluation.locate_model(recipe, model)
    chat = load_chat(source, recipe.settings)
    problems = evaluation.fitting(recipe, chat, problems, purpose)
    return problems, evaluation.solve(recipe, problems, evaluation.load_engine(recipe, source, chat), chat)


def evaluate(recipe: Recipe, problems: list[Any], model: str) -> Evaluation:
    return Evaluation.of(recipe, model, *_run_model(recipe, problems, model, "eval"))


def predict(recipe: Recipe, model: str, data: list[str], out: Path) -> int:
    _refuse_to_replace(out, data)
    if out.is_dir():
        raise UserError(f"{out} is a folder. Name a file to write.")
    problems, outputs = _run_model(recipe, load(recipe, data, "predict"), model, "predict")
    from . import world

    rows = (p.record() | recipe.answer(p, output) for p, output in zip(problems, outputs, strict=True))
    world.on_main(lambda: write_jsonl(out, rows))
    return len(problems)


def export(recipe: Recipe, run: RunFolder, out: Path) -> None:
    model = run.trained_model()
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"{out} is not empty. Give --out a new folder.")
    from .runs.export import export as write

    write(model, recipe.settings, out.resolve())
