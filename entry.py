"""From a method's name and the user's choices to the work, for the command line and the Python API alike."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from . import recipes
from .common import commands
from .common.errors import UserError, log
from .common.inference import Endpoint, Subject
from .common.layers import Choice, flatten, resolve
from .common.recipe import Recipe
from .common.runs import trust, weights
from .common.runs.folder import Mode, RunFolder
from .common.runs.outputs import check_overwrite, inputs_of, paths_in
from .common.runs.resuming import check_choice
from .common.runs.sweep import Contest
from .common.training.plan import Plan
from .common.training.validation import HELD_OUT


def open_recipe(method: str, choice: Choice, training: bool = False) -> Recipe:
    recipe = resolve(recipes.select(method, choice), choice)
    run = RunFolder.around(choice.config) if choice.config else None
    return commands.vouch(recipe, run, choice, training) if run else recipe


def open_run(method: str | None, run: RunFolder, choice: Choice, training: bool = False) -> Recipe:
    """A recipe from outside the package may go by its own name, or by none, if the user has named its file before."""
    record = run.record()
    if method is None or method == record["method"]:
        method = record.get("recipe", record["method"])
        if ":" in method:
            trust.check_code(method, run, False, f"give {method} as the method")
    return commands.for_run(recipes.select(method, commands.on_run(run, choice)), run, choice, training)


@dataclass
class Training:
    plan: Plan
    out: Path
    run: RunFolder
    mode: Mode

    def start(self) -> None:
        commands.train(self.plan, self.run, self.mode)


def training(
    method: str, choice: Choice, out: Path | None, resume: bool, overwrite: bool, dry: bool = False
) -> Training:
    """Checked and planned. Nothing is trained yet."""
    if resume and overwrite:
        raise UserError("--resume keeps a run and --overwrite replaces it. Give one of them.")
    mode: Mode = "resume" if resume else "overwrite" if overwrite else "new"
    out = out or commands.default_folder(open_recipe(method, choice, True), mode)
    run = RunFolder(out)
    if not dry:
        run.check(mode)
    if resume and run.exists() and run.config.exists():
        check_choice(run, preset=choice.preset, variant=choice.variant)
        recipe = open_run(method, run, choice, True)
    else:
        recipe = open_recipe(method, choice, True)
    if resume and not run.exists():
        log.info(f"{out} holds no run to resume, so a new one starts there.")
    if overwrite:
        check_overwrite(run, [*inputs_of(recipe), choice.config])
    return Training(commands.plan(recipe, dry, run if resume else None), out, run, mode)


def subject(
    method: str | None,
    choice: Choice,
    run: Path | None,
    model: str | None,
    checkpoint: int | str | None = None,
    endpoint: Endpoint | None = None,
) -> Subject:
    """Beside a run, `model` is what an endpoint serves, or else where the run's start has moved to."""
    if endpoint and not model:
        raise UserError("--base-url needs --model: the server's name for the model.")
    if checkpoint is not None and (run is None or endpoint):
        raise UserError("--checkpoint chooses among a run's weights. Give it with --run, and without --base-url.")
    if model and not endpoint:
        choice = replace(choice, flags=choice.flags | {"model": model})
    if run is None:
        assert method is not None
        recipe = open_recipe(method, choice)
        name = model if endpoint and model else recipe.settings.model
        return Subject(recipe, name, endpoint=endpoint, inputs=[choice.config])
    folder = RunFolder(run)
    if model and not endpoint and not (folder.exists() and weights.needs_base(folder)):
        raise UserError("Give only one of --run and --model.")
    if choice.preset or choice.variant or choice.config:
        raise UserError("--run brings its own settings. Drop --preset, --variant and --config; use --set.")
    recipe = open_run(method, folder, choice)
    for change in trust.code_changes(recipe, folder):
        log.warning(f"Changed since the run was trained: {change}.")
    read = list(paths_in(folder.settings()))
    if endpoint and model:
        return Subject(recipe, model, folder, endpoint=endpoint, inputs=read)
    weights.move_start(folder, recipe.settings.model)
    found = weights.checkpoint(folder, checkpoint)
    return Subject(recipe, str(found.path), folder, found, inputs=read)


def row_limit(recipe: Recipe, choice: Choice) -> int | None:
    """A preset's or a run's `eval.limit` does not cut down rows that the user names."""
    own = "eval.limit" in flatten(commands.given(recipe.settings_type, replace(choice, config=None)))
    return recipe.settings.eval.limit if own or not choice.rows else None


def contest(
    method: str,
    choice: Choice,
    variants: Sequence[str] | None,
    seeds: int,
    out: Path | None,
    sweeps: dict[str, list[str]] | None = None,
) -> Contest:
    recipe = open_recipe(method, choice, True)
    if sweeps and not recipe.settings.validation_data:
        choice = replace(choice, flags=choice.flags | {"validation_data": [HELD_OUT]})
    out = out or Path("runs") / f"compare-{recipe.name}-{recipe.preset}"
    return Contest(type(recipe), choice, variants, seeds, out, sweeps)
