"""What `eval` and `predict` run on: a run, a model or a server."""

from dataclasses import replace
from pathlib import Path

from ..evaluation.subject import Endpoint, Subject
from ..recipe import Recipe
from ..resolving.precedence import Choice
from ..resolving.yamltext import flatten
from ..runs import starts, weights
from ..runs.folder import RunFolder
from ..runs.outputs import paths_in
from ..system.errors import UserError, log
from .catalog import Catalog
from .opening import given, open_recipe, open_run


def subject(
    catalog: Catalog,
    method: str | None,
    choice: Choice,
    run: Path | None,
    model: str | None,
    checkpoint: int | str | None = None,
    endpoint: Endpoint | None = None,
) -> Subject:
    """Open what is to be evaluated. With `run`, `model` is an endpoint's model name, or the moved base model."""
    if endpoint and not model:
        raise UserError("--base-url needs --model: the server's name for the model.")
    if checkpoint is not None and (run is None or endpoint):
        raise UserError("--checkpoint chooses among a run's weights. Give it with --run, and without --base-url.")
    if model and not endpoint:
        choice = replace(choice, flags=choice.flags | {"model": model})
    if run is None:
        assert method is not None
        recipe = open_recipe(catalog, method, choice)
        if not choice.rows and "eval_data" in given(type(recipe.settings), choice):  # They count as `--data` does.
            recipe = open_recipe(catalog, method, replace(choice, rows=recipe.settings.eval_data))
        name = model if endpoint and model else recipe.settings.model
        return Subject(recipe, name, endpoint=endpoint, inputs=[choice.config])
    folder = RunFolder(run)
    if model and not endpoint and not (folder.exists() and weights.adapters_with_outside_base(folder)):
        raise UserError("Give only one of --run and --model.")
    if choice.preset or choice.variant or choice.config:
        raise UserError("--run brings its own settings. Drop --preset, --variant and --config; use --set.")
    recipe = open_run(catalog, method, folder, choice)
    for change in starts.changes(recipe, folder):
        log.warning(f"Changed since the run was trained: {change}.")
    read = list(paths_in(folder.settings()))
    if endpoint and model:
        return Subject(recipe, model, folder, endpoint=endpoint, inputs=read)
    weights.move_start(folder, recipe.settings.model)
    found = weights.checkpoint(folder, checkpoint)
    return Subject(recipe, str(found.path), folder, found, inputs=read, step_named=checkpoint is not None)


def row_limit(recipe: Recipe, choice: Choice) -> int | None:
    """A preset's or a run's `eval.limit` does not cut down rows that the user names."""
    named = "eval.limit" in flatten(given(type(recipe.settings), replace(choice, config=None)))
    return recipe.settings.eval.limit if named or not choice.rows else None
