"""The `grpo-recipes` command. It parses, dispatches and prints."""

import io
import json
import shlex
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from . import recipes
from .common import commands
from .common.data.problems import subset
from .common.errors import Interrupted, UserError
from .common.layers import Choice, resolve
from .common.progress import is_first_process, say, stdout, take_over_output
from .common.recipe import Recipe
from .common.runs import listing
from .common.runs.compare import planned_runs
from .common.runs.display import metrics_table, text_table
from .common.runs.faults import explain
from .common.runs.folder import Mode, RunFolder, as_yaml, config_of
from .common.runs.report import write_report
from .common.runs.tables import comparison_tables

app = typer.Typer(
    help="Six GRPO papers on one training core. Start with: grpo-recipes list",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Method = Annotated[str, typer.Argument(metavar="METHOD", help="See `list`.")]
Preset = Annotated[str | None, typer.Option(help="tiny, demo (the default), gpu or paper.")]
Variant = Annotated[str | None, typer.Option(help="The method, a baseline or an ablation. See `list METHOD`.")]
Model = Annotated[str | None, typer.Option(help="A Hub id or a folder.")]
Data = Annotated[list[str] | None, typer.Option(metavar="SRC", help="A file, folder or Hub id. Repeatable.")]
Config = Annotated[Path | None, typer.Option(help="A YAML file of settings, such as a run's config.yaml.")]
Set = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Any setting. Repeatable.")]
Steps = Annotated[int | None, typer.Option(min=0, help="Optimiser steps of the RL or DPO stage; 0 skips it.")]
Run = Annotated[Path | None, typer.Option(help="A run folder: its model and its settings.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON value.")]
OutFile = Annotated[Path, typer.Option(help="The JSONL file to write.")]


def _choice(
    preset: str | None, variant: str | None, config: Path | None, assignments: list[str] | None, **flags: Any
) -> Choice:
    given = {name: value for name, value in flags.items() if value not in (None, [])}
    return Choice(preset, variant, config, given, assignments or [])


def _command(*words: object) -> str:
    return shlex.join(["grpo-recipes", *map(str, words)])


@contextmanager
def _resumable(advice: str, begun: Callable[[], bool] = lambda: True) -> Iterator[None]:
    """Around training: keeps standard output for results, and adds `advice` to whatever stops it."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except BaseException as error:
        if begun() and not isinstance(error, UserError):
            error.add_note(advice)
        raise


@app.callback()
def _start(verbose: Annotated[bool, typer.Option(help="Show the libraries' own messages.")] = False) -> None:
    take_over_output(verbose)


@app.command("list")
def list_(method: Annotated[str | None, typer.Argument(metavar="[METHOD]")] = None, as_json: AsJson = False) -> None:
    """Show the methods, or one method's presets, variants and settings."""
    found: Any = (
        listing.details(recipes.find(method))
        if method
        else [listing.overview(recipes.find(name)) for name in recipes.names()]
    )
    if as_json:
        print(json.dumps(found, indent=2))
    else:
        for part in listing.method_tables(found) if method else [listing.methods_table(found)]:
            stdout.print(part)


@app.command()
def prepare(
    method: Method,
    data: Annotated[list[str], typer.Option(metavar="SRC", help="A file, folder or Hub id. Repeatable.")],
    out: OutFile,
    preset: Preset = None,
    config: Config = None,
    assignments: Set = None,
) -> None:
    """Convert any accepted input to the method's canonical JSONL."""
    recipe = resolve(recipes.find(method), _choice(preset, None, config, assignments, data=data))
    say(f"Wrote {commands.prepare(recipe, out):,} rows to {out}.")


@app.command()
def train(
    method: Method,
    preset: Preset = None,
    variant: Variant = None,
    model: Model = None,
    data: Data = None,
    eval_data: Data = None,
    out: Annotated[Path | None, typer.Option(help="The run folder. Default: a new one under runs/.")] = None,
    seed: int | None = None,
    steps: Steps = None,
    config: Config = None,
    assignments: Set = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue from the last checkpoint.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the run in --out.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the settings and the plan only.")] = False,
) -> None:
    """Run a method's stages, with an evaluation before and after."""
    if resume and overwrite:
        raise UserError("--resume keeps a run and --overwrite replaces it. Give one of them.")
    mode: Mode = "resume" if resume else "overwrite" if overwrite else "new"
    flags = {"model": model, "data": data, "eval_data": eval_data, "seed": seed, "steps": steps}
    kind, choice = recipes.find(method), _choice(preset, variant, config, assignments, **flags)
    out = out or commands.default_folder(resolve(kind, choice), mode)
    run = RunFolder(out)
    as_before = resume and run.config.exists() and not (preset or variant or config)
    recipe = commands.for_run(kind, run, choice) if as_before else resolve(kind, choice)
    plan = commands.plan(recipe, dry_run)
    if dry_run:
        print(as_yaml({"settings": config_of(recipe), "plan": plan.summary()}), end="")
        return
    if is_first_process():
        say(as_yaml({"run": str(out), "model": recipe.settings.model} | plan.summary()).rstrip(), "dim")
    with _resumable(f"To continue, run: {_command('train', method, '--out', out, '--resume')}", run.exists):
        commands.train(plan, run, mode)
    if is_first_process():
        _show_result(recipe, run, out)


def _show_result(recipe: Recipe, run: RunFolder, out: Path) -> None:
    stdout.print(metrics_table({name: run.evaluation(name) or {} for name in ("before", "after")}))
    say(f"Report: {out / run.report.name}\nNext:")
    for words in (
        ("eval", recipe.name, "--run", out, "--data", "FILE"),
        ("predict", recipe.name, "--run", out, "--data", "FILE", "--out", "answers.jsonl"),
        ("compare", recipe.name, "--preset", recipe.preset),
        ("export", out, "--out", "exported"),
    ):
        say(f"  {_command(*words)}")


def _open(method: str, run: RunFolder | None, choice: Choice) -> Recipe:
    if run is None:
        return resolve(recipes.find(method), choice)
    if choice.preset or choice.variant or choice.config:
        raise UserError("--run brings its own settings. Drop --preset, --variant and --config; use --set.")
    return commands.for_run(recipes.find(method), run, choice)


@app.command("eval")
def eval_(
    method: Method,
    run: Run = None,
    model: Model = None,
    predictions: Annotated[Path | None, typer.Option(help="Saved outputs to score, a line per row.")] = None,
    preset: Preset = None,
    variant: Variant = None,
    data: Data = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Score a fixed subset of this many rows.")] = None,
    config: Config = None,
    assignments: Set = None,
    as_json: AsJson = False,
) -> None:
    """Score a run, a model or saved text. Without any of them, the preset's model."""
    if sum(source is not None for source in (run, model, predictions)) > 1:
        raise UserError("Give only one of --run, --model and --predictions.")
    folder = RunFolder(run) if run else None
    recipe = _open(method, folder, _choice(preset, variant, config, assignments, model=model, eval_data=data))
    source = str(folder.trained_model()) if folder else recipe.settings.model
    with redirect_stdout(sys.stderr):
        problems = commands.evaluation_rows(recipe, data or [], folder)
        if predictions:
            evaluation = commands.score_predictions(recipe, problems, predictions, limit)
        else:
            own_limit = any(text.startswith("eval.limit=") for text in assignments or [])
            limit = limit or (recipe.settings.eval.limit if own_limit or not data else None)
            evaluation = commands.evaluate(recipe, subset(problems, limit), source)
    if not is_first_process():
        return
    if as_json:
        print(json.dumps(evaluation.summary(), indent=2))
    else:
        stdout.print(metrics_table({"score": evaluation.summary()}))


@app.command()
def predict(
    method: Method,
    data: Annotated[list[str], typer.Option(metavar="SRC", help="Rows to answer; labels are not needed.")],
    out: OutFile,
    run: Run = None,
    model: Model = None,
    preset: Preset = None,
    variant: Variant = None,
    config: Config = None,
    assignments: Set = None,
) -> None:
    """Use a model on unlabelled rows."""
    if (run is None) == (model is None):
        raise UserError("Give exactly one of --run and --model.")
    folder = RunFolder(run) if run else None
    recipe = _open(method, folder, _choice(preset, variant, config, assignments, model=model))
    source = str(folder.trained_model()) if folder else recipe.settings.model
    say(f"Wrote {commands.predict(recipe, source, data, out):,} rows to {out}.")


@app.command()
def compare(
    method: Method,
    preset: Preset = None,
    variants: Annotated[str | None, typer.Option(metavar="A,B", help="The first is set against the others.")] = None,
    seeds: Annotated[int, typer.Option(min=1, help="Runs per variant, seeded from 0.")] = 3,
    out: Annotated[Path | None, typer.Option(help="Default: runs/compare-METHOD-PRESET.")] = None,
    model: Model = None,
    data: Data = None,
    eval_data: Data = None,
    steps: Steps = None,
    config: Config = None,
    assignments: Set = None,
) -> None:
    """Train a method and its baselines over several seeds, and say which is better."""
    kind = recipes.find(method)
    choice = _choice(preset, None, config, assignments, model=model, data=data, eval_data=eval_data, steps=steps)
    out = out or Path("runs") / f"compare-{method}-{resolve(kind, choice).preset}"
    names = [name.strip() for name in variants.split(",")] if variants else None
    runs = planned_runs(kind, choice, names, seeds, out)
    with _resumable("To continue, run the same command again."):
        summary = commands.compare(runs, out)
    if is_first_process():
        for table in comparison_tables(summary):
            stdout.print(text_table(table))
        say(f"Wrote compare.json, compare.md and report.html to {out}.")


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders, or a comparison's folder.")],
    out: Annotated[Path | None, typer.Option(help="Default: report.html, in the folder if there is one.")] = None,
) -> None:
    """Write one self-contained HTML page about runs, finished or not."""
    out = out or (runs[0] if len(runs) == 1 else Path()) / "report.html"
    write_report(runs, out)
    say(f"Wrote {out}.")


@app.command()
def export(
    run: Annotated[Path, typer.Argument(metavar="RUN")],
    out: Annotated[Path, typer.Option(help="A new folder.")],
) -> None:
    """Write merged weights that transformers and vLLM load."""
    folder = RunFolder(run)
    commands.export(commands.for_run(recipes.find(folder.record()["method"]), folder, Choice()), folder, out)
    say(f"Wrote the model to {out}.")


def _terminate(number: int, frame: object) -> None:
    raise Interrupted(number)


def main(arguments: list[str] | None = None) -> None:
    signal.signal(signal.SIGTERM, _terminate)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For terminals without Unicode.
    try:
        command = typer.main.get_command(app)
        with command.make_context("grpo-recipes", sys.argv[1:] if arguments is None else arguments) as context:
            command.invoke(context)
    except typer.Exit as done:
        sys.exit(done.exit_code)
    except BaseException as error:
        if hasattr(error, "show"):  # A usage error, which prints itself.
            error.show()
            sys.exit(2)
        if (known := explain(error)) is None:
            raise
        say("\n".join([known[0], *getattr(error, "__notes__", [])]), "red")
        sys.exit(known[1])


if __name__ == "__main__":
    main()
