"""The `grpo-recipes` command. It parses, dispatches and prints."""

import io
import json
import os
import shlex
import signal
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer

from . import recipes
from .common.commands import comparing, evaluating, exporting, listing, opening, training
from .common.commands import options as o
from .common.commands.catalog import Catalog
from .common.commands.faults import explain
from .common.commands.streams import quiet, resumable
from .common.resolving.precedence import Choice
from .common.runs.compare.sweep import parse_sweeps
from .common.runs.compare.tables import comparison_tables
from .common.runs.folder import RunFolder, as_yaml, config_of
from .common.runs.outputs import OutputFile
from .common.runs.report.display import metrics_table, show_result, text_table
from .common.runs.report.page import write_report
from .common.system.errors import Interrupted, UserError
from .common.system.imports import importing_libraries, run_as_command
from .common.system.progress import is_first_process, say, stdout, take_over_output

NAME = "grpo-recipes"
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace a file that this command did not write.")]
CATALOG = Catalog(recipes.names, recipes.find)
_AGAIN = "To continue, run the same command again."
app = typer.Typer(
    help="GRPO and six of its papers on one training core. Start with: grpo-recipes list",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "obj": CATALOG},
)


def _command(*words: object) -> str:
    return shlex.join([NAME, *map(str, words)])


def _show_version(asked: bool) -> None:
    if asked:
        print(NAME, version(NAME))
        raise typer.Exit


@app.callback()
def _start(
    verbose: Annotated[bool, typer.Option(help="Show the libraries' own messages.")] = False,
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    take_over_output(verbose)


@app.command("list")
@o.settings_flags("parts")
def list_(choice: Choice, method: o.AnyMethod = None, as_json: o.AsJson = False) -> None:
    """Show the methods, or one method's presets, variants and settings."""
    with quiet():
        found: Any = (
            listing.details(CATALOG.select(method, choice), choice)
            if method
            else [listing.overview(CATALOG.find(name)) for name in recipes.names()]
        )
    if as_json:
        print(json.dumps(found, indent=2))
    else:
        for part in listing.method_tables(found) if method else [listing.methods_table(found)]:
            stdout.print(part)


@app.command()
@o.settings_flags(*o.TASK)
def prepare(
    choice: Choice,
    method: o.Method,
    data: Annotated[list[str], typer.Option(metavar="SRC", help="A file, folder or Hub id. Repeatable.")],
    out: o.OutFile,
    overwrite: Overwrite = False,
) -> None:
    """Convert any accepted input to the method's canonical JSONL."""
    choice = replace(choice, flags=choice.flags | {"data": data})
    with quiet(out) as file:
        count = training.prepare(
            opening.open_recipe(CATALOG, method, choice), OutputFile(file, "prepare", overwrite), [choice.config]
        )
    say(f"Wrote {count:,} rows to {out}.")


@app.command()
@o.settings_flags(*o.TRAINING, "variant", "seed")
def train(
    choice: Choice,
    method: o.Method,
    out: Annotated[Path | None, typer.Option(help="The run folder. Default: a new one under runs/.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue a run. A larger --steps extends it.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the run in --out.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the settings and the plan only.")] = False,
) -> None:
    """Run a method's stages, with an evaluation before and after."""
    with quiet():
        work = training.training(CATALOG, method, choice, out, resume, overwrite, dry_run)
    recipe, out = work.plan.recipe, work.out
    if dry_run:
        print(as_yaml({"settings": config_of(recipe), "plan": work.plan.summary()}), end="")
        return
    if is_first_process():
        say(as_yaml({"run": str(out), "model": recipe.settings.model} | work.plan.summary()).rstrip(), "dim")
    advice = f"To continue, run: {_command('train', method, '--out', out, '--resume')}"
    with quiet(), resumable(advice, lambda: work.run.exists() and not work.run.restored):
        work.start()
    if is_first_process():
        show_result(work.run)
        say(f"Report: {out / work.run.report.name}\nNext:")
        for words in _next_commands(method, choice, work):
            say(f"  {_command(*words)}")


def _next_commands(method: str, choice: Choice, work: training.Training) -> Iterator[tuple[object, ...]]:
    yield "eval", method, "--run", work.out, "--data", "FILE"
    if work.run.holds(work.run.best):
        yield "eval", method, "--run", work.out, "--checkpoint", "best"
    collapse = work.run.record().get("collapse")
    good = ("--checkpoint", collapse["good"]) if collapse else ()
    if usable := None not in good:
        yield "predict", method, "--run", work.out, *good, "--data", "FILE", "--out", "answers.jsonl"
    after = work.run.evaluation("after")
    scored = after is None or after["headline"] in after["metrics"]
    if scored and work.mode != "resume":  # Then the options are all that the run was made from.
        with suppress(UserError):
            shared = replace(choice, variant=None, flags={k: v for k, v in choice.flags.items() if k != "seed"})
            comparing.contest(CATALOG, method, shared, None, 1, None)
            yield "compare", method, *o.words(shared)
    if usable:
        yield "export", work.out, *good, "--out", "exported"


@app.command("eval")
@o.settings_flags(*o.TASK, "variant")
def eval_(
    choice: Choice,
    method: o.Method,
    run: o.Run = None,
    checkpoint: o.Checkpoint = None,
    model: o.Model = None,
    base_url: o.BaseUrl = None,
    api_key_env: o.ApiKeyEnv = None,
    predictions: Annotated[Path | None, typer.Option(help="Saved outputs to score, a line per row.")] = None,
    data: o.Data = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Score a fixed subset of this many rows.")] = None,
    out: Annotated[Path | None, typer.Option(help="A JSONL or CSV file for each row's outputs and score.")] = None,
    as_json: o.AsJson = False,
    overwrite: Overwrite = False,
) -> None:
    """Score a run, a model or saved text. Without any of them, the preset's model."""
    if predictions and (run or model):
        raise UserError("Give only one of --run, --model and --predictions.")
    choice = replace(choice, rows=data, flags=choice.flags | {"eval_data": data}) if data else choice
    with quiet(out) as file, resumable(_AGAIN, lambda: bool(out or base_url)):
        subject = evaluating.subject(CATALOG, method, choice, run, model, checkpoint, o.endpoint(base_url, api_key_env))
        limit = limit or (None if predictions else evaluating.row_limit(subject.recipe, choice))
        summary = subject.evaluate(data or [], limit, file, predictions, overwrite)
    if is_first_process():
        print(json.dumps(summary, indent=2)) if as_json else stdout.print(metrics_table({"score": summary}))


@app.command()
@o.settings_flags(*o.TASK, "variant")
def predict(
    choice: Choice,
    method: o.Method,
    data: Annotated[list[str], typer.Option(metavar="SRC", help="Rows to answer; labels are not needed.")],
    out: o.OutFile,
    run: o.Run = None,
    checkpoint: o.Checkpoint = None,
    model: o.Model = None,
    base_url: o.BaseUrl = None,
    api_key_env: o.ApiKeyEnv = None,
    overwrite: Overwrite = False,
) -> None:
    """Use a model on unlabelled rows."""
    if run is None and model is None:
        raise UserError("Give exactly one of --run and --model.")
    choice = replace(choice, rows=data)
    with quiet(out) as file, resumable(_AGAIN):
        rows = evaluating.subject(
            CATALOG, method, choice, run, model, checkpoint, o.endpoint(base_url, api_key_env)
        ).predict(data, file, overwrite)
    say(f"Wrote {len(rows):,} rows to {out}.")


@app.command()
@o.settings_flags(*o.TRAINING)
def compare(
    choice: Choice,
    methods: o.MethodsOrRuns,
    variants: Annotated[str | None, typer.Option(metavar="A,B", help="The first is compared with the rest.")] = None,
    seeds: Annotated[int, typer.Option(min=1, help="Runs per variant, seeded from 0.")] = 3,
    sweep: o.Sweep = None,
    match: Annotated[str, typer.Option(metavar="steps|tokens", help="The budget that is held equal.")] = "steps",
    out: Annotated[Path | None, typer.Option(help="Default: runs/compare-METHOD-PRESET; none for runs.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Compare a method with its baselines, several methods on one task, or finished runs."""
    names = [name.strip() for name in variants.split(",")] if variants else None
    with quiet(), resumable(_AGAIN):
        if comparing.names_runs(CATALOG, methods):
            training_options = choice.has_settings or bool(names or sweep) or (seeds, match) != (3, "steps")
            summary = comparing.compare_runs(methods, training_options, out, overwrite)
        else:
            contest = comparing.contest(CATALOG, methods, choice, names, seeds, out, parse_sweeps(sweep or []), match)
            summary, out = comparing.compare(contest, overwrite), contest.out
    if is_first_process():
        for table in comparison_tables(summary):
            stdout.print(text_table(table))
        if out:
            say(f"Wrote compare.json, compare.md and report.html to {out}.")


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders, or a comparison's folder.")],
    out: Annotated[Path | None, typer.Option(help="Default: report.html, in the folder if there is one.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Write one self-contained HTML page about runs, finished or not."""
    out = out or (runs[0] if len(runs) == 1 else Path()) / "report.html"
    write_report(runs, out, overwrite)
    say(f"Wrote {out}.")


@app.command()
@o.settings_flags("assignments")
def export(
    choice: Choice,
    run: Annotated[Path, typer.Argument(metavar="RUN")],
    out: Annotated[Path, typer.Option(help="A new folder.")],
    checkpoint: o.Checkpoint = None,
    dtype: Annotated[
        str, typer.Option(help="float32, bfloat16 or float16.", autocompletion=lambda: exporting.DTYPES)
    ] = "float32",
    adapter: Annotated[bool, typer.Option("--adapter", help="Write the LoRA adapter, unmerged.")] = False,
    model: o.MovedModel = None,
) -> None:
    """Write merged weights that transformers and vLLM load, or the adapter alone."""
    choice = replace(choice, flags={"model": model} if model else {})
    found = exporting.export(RunFolder(run), out, choice, checkpoint, dtype, adapter)
    say(f"Wrote the {'adapter' if adapter else 'model'} of step {found.step} to {out}.")


@app.command()
@o.settings_flags("tools", "env", "agent", "assignments")
def serve(
    choice: Choice,
    run: Annotated[Path, typer.Argument(metavar="RUN")],
    host: Annotated[str, typer.Option(help="Any but loopback needs a key in GRPO_RECIPES_API_KEY.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    checkpoint: o.Checkpoint = None,
    model: o.MovedModel = None,
) -> None:
    """Answer OpenAI clients as `predict` does. The first line of standard output is the base URL."""
    with importing_libraries():
        from .common.evaluation import serving, solving  # noqa: F401

    serving.guard(host)
    output = sys.stdout
    with redirect_stdout(sys.stderr):
        service = evaluating.subject(CATALOG, None, choice, run, model, checkpoint).service()
        service.run(run.resolve().name, host, port, lambda url: print(url, file=output, flush=True))


def _terminate(number: int, frame: object) -> None:
    raise Interrupted(number)


def main(arguments: list[str] | None = None) -> None:
    signal.signal(signal.SIGTERM, _terminate)
    if arguments is None:
        run_as_command()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For terminals without Unicode.
    try:
        command = typer.main.get_command(app)
        if os.environ.get("_GRPO_RECIPES_COMPLETE"):  # The shell asks what may follow.
            command.main(prog_name=NAME)
        with command.make_context(NAME, sys.argv[1:] if arguments is None else arguments) as context:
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
