"""From a method's name and the user's choices, or from a run folder, to a recipe that is safe to use."""

from dataclasses import replace
from functools import reduce
from typing import Any

from ..recipe import Recipe
from ..resolving.parts import Selection
from ..resolving.precedence import Choice, resolve
from ..resolving.schema import parse_assignments
from ..resolving.yamltext import SettingsTree, flatten, merge, nested, read_settings
from ..runs import trust
from ..runs.folder import CHOSEN, RunFolder
from ..settings import Settings
from ..system.errors import UserError
from .catalog import Catalog


def open_recipe(catalog: Catalog, method: str, choice: Choice, training: bool = False) -> Recipe:
    run = RunFolder.around(choice.config) if choice.config else None
    replayed = run is not None and choice.config is not None and choice.config.resolve() == run.config
    updated = replace(choice, flags=merge(_moved_code(run), choice.flags)) if run and replayed else choice
    recipe = resolve(catalog.select(method, updated), updated)
    return vouch(recipe, run, choice, training) if run else recipe


def open_run(catalog: Catalog, method: str | None, run: RunFolder, choice: Choice, training: bool = False) -> Recipe:
    """The recipe of a stored run. A user's recipe needs no FILE.py:CLASS if they have approved its file before."""
    run.recover()
    record = run.record()
    if method is None or method == record["method"]:
        method = run.beside(record["recipe"])
        if ":" in method:
            trust.check_code(method, run, False, f"give {method} as the method")
    return for_run(catalog.select(method, on_run(run, choice)), run, choice, training)


def _file_settings(choice: Choice) -> SettingsTree:
    return {k: v for k, v in read_settings(choice.config).items() if k not in CHOSEN} if choice.config else {}


def given(section: type[Settings], choice: Choice) -> SettingsTree:
    """The settings that the user wrote. A run's own `config.yaml` may be anyone's, and does not count."""
    from_file = {} if choice.config and RunFolder.around(choice.config) else _file_settings(choice)
    return merge(merge(from_file, choice.flags), parse_assignments(section, choice.assignments))


def vouch(recipe: Recipe, run: RunFolder, choice: Choice, training: bool) -> Recipe:
    """Return the recipe, after refusing any code or server that only `run` names."""
    named = given(type(recipe.settings), choice) | {"method": recipe.origin}  # Whoever has the class has run its file.
    trust.check(run, recipe.settings.model_dump(mode="json"), recipe.all_user_code(), named)
    trust.check_addresses(run, recipe.settings, named)
    return recipe


def _moved_code(run: RunFolder) -> SettingsTree:
    """The settings that name code in the project that `run` was copied from, with the copy's files instead."""

    def moved(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(moved, value))
        return run.beside(value) if isinstance(value, str) and ".py:" in value else value

    stored = flatten(run.settings())
    return reduce(
        merge, (nested(name, new) for name, old in stored.items() if (new := moved(old)) != old), SettingsTree()
    )


def on_run(run: RunFolder, choice: Choice) -> Choice:
    """The run's stored settings, with all that the user gave on top."""
    stored, written = run.settings(), _file_settings(choice)
    other_data = "data" in choice.flags or any(text.startswith("data=") for text in choice.assignments)
    # The run's test rows stay wherever `data` now is. A file's do not apply to other data than its own.
    for name in ("eval_data", "validation_data"):
        if other_data or name not in written:
            written[name] = stored.get(name, [])
    flags = reduce(merge, (_moved_code(run), trust.objects_of(run), written, choice.flags))
    return replace(choice, preset=None, variant=None, config=run.config, flags=flags)


def for_run(method: Selection | type[Recipe], run: RunFolder, choice: Choice, training: bool = False) -> Recipe:
    """The recipe as a run had it, with the flags on top."""
    if (trained := run.record()["method"]) != method.name:
        raise UserError(f"{run.path} is a run of {trained}, not of {method.name}. Name that method.")
    return vouch(resolve(method, on_run(run, choice)), run, choice, training)
