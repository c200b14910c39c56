"""Resolving settings: defaults < preset < variant < config file < flags."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from typing import NamedTuple

from .. import grpo
from ..data.fitting import checker_settings
from ..data.sources import BUILTIN
from ..episodes.config import EPISODE_OPTIONS
from ..recipe import Recipe
from ..settings import Settings
from ..system.errors import UserError, suggest
from ..system.files import is_run
from ..teacher.distill_defaults import distill_defaults
from . import tasks, upgrades
from .parts import Selection, implied
from .presets import SCORED, has_user_data, part_preset, preset_values, presets, variants
from .schema import parse_assignments, validate
from .yamltext import SettingsTree, merge, read_settings, read_yaml

DEFAULT_PRESET = "demo"


@dataclass
class Choice:
    """What the user asked for."""

    preset: str | None = None
    variant: str | None = None
    config: Path | None = None
    flags: SettingsTree = field(default_factory=dict)
    assignments: Sequence[str] = ()
    rows: Sequence[str] = ()
    """The sources that `eval` or `predict` reads, which then decide whether the data is the preset's own."""

    @property
    def has_settings(self) -> bool:
        return any(vars(self).values())


def parts_in(choice: Choice) -> list[str]:
    """The methods that `--with` adds. They bring settings, so they are read before the rest is resolved."""
    assigned = parse_assignments(Settings, [text for text in choice.assignments if text.startswith("parts=")])
    given = ((read_settings(choice.config) if choice.config else {}) | choice.flags | assigned).get("parts") or []
    return [str(name) for name in (given if isinstance(given, list | tuple) else [given])]


def stored_and_named(method: type[Recipe], choice: Choice, in_run: bool) -> tuple[SettingsTree, SettingsTree]:
    """What a run stored, and the tools, environment or agent that the user names. They may decide the class.

    A file `in_run` may be anyone's, so nothing in it counts as named.
    """
    config = upgrades.config(read_settings(choice.config), choice.config) if choice.config else {}
    stored = config if in_run or "format_version" in config else {}
    ways = [text for text in choice.assignments if text.partition("=")[0] in EPISODE_OPTIONS]
    return stored, ({} if stored else config) | choice.flags | parse_assignments(method.settings_type, ways)


def resolve(selected: Selection | type[Recipe], choice: Choice) -> Recipe:
    """The recipe, with every layer applied and checked."""
    selection = selected if isinstance(selected, Selection) else Selection(selected)
    method = selection.kind
    config = upgrades.config(read_settings(choice.config), choice.config) if choice.config else {}
    stored = config.pop("format_version", None) is not None
    if (written_for := config.pop("method", selection.name)) != selection.name:
        raise UserError(f"{choice.config} is for '{written_for}', not '{selection.name}'. Name that method.")
    known, named = variants(selection), {kind: config.pop(kind, None) for kind in ("preset", "variant")}
    preset = choice.preset or named["preset"] or DEFAULT_PRESET
    variant = choice.variant or named["variant"] or next(iter(known))
    for kind, name, names in (("preset", preset, presets(method)), ("variant", variant, list(known))):
        if name not in names:
            raise UserError(f"{selection.name} has no {kind} '{name}'. {suggest(str(name), names)}")
    flags = merge(choice.flags, parse_assignments(selection.settings_type, choice.assignments))
    _refuse_misplaced(selection, config | flags)
    layers = Layers(preset, variant, config, flags, choice.rows, stored, stored and variant == named["variant"])
    settings, members = _with_tasks(selection, layers) if issubclass(method, grpo.QuestionTask) else (None, {})
    return selection.build(settings or _settings(selection, layers), preset, variant, members)


class Layers(NamedTuple):
    """A choice whose file and assignments have been read."""

    preset: str
    variant: str
    config: SettingsTree
    flags: SettingsTree
    rows: Sequence[str] = ()
    stored: bool = False
    """Whether a run wrote `config`."""
    holds_variant: bool = False
    """Whether `config` has the variant's values already."""


def _with_tasks(selection: Selection, layers: Layers) -> tuple[Settings | None, dict[str, Settings]]:
    """The run's settings and each task's, where the sources make several tasks or `task` picks one of them."""
    config, flags, method = layers.config, layers.flags, selection.kind
    asked = merge({"data": list(layers.rows)} if layers.rows else {}, merge(config, flags))

    def alone(tree: SettingsTree) -> Settings:
        """Files that are only scored do not become the training data."""
        rows = tree.pop("data") if asked["data"] == list(layers.rows) else ()
        return _settings(selection, layers._replace(config={}, flags=tree, rows=rows))

    if layers.stored and config.get("tasks"):
        found = tasks.stored_tasks(config, flags)
        members = {name: _settings(selection, layers._replace(**given)) for name, given in found.items()}
        tree = tasks.stored_run_settings(config, flags, list(members.values()))
    elif layers.stored or not (asked.get("tasks") or has_user_data(method, layers.preset, asked)):
        members, tree = {}, {}
        if flags.get("tasks"):
            raise UserError("Setting tasks: this run has one task. Give its settings without the prefix tasks.NAME.")
    else:
        members = tasks.new_tasks(asked, not method.transductive, "test" if layers.rows else "train", alone)
        tree = tasks.run_settings(members, asked) if members else {}
    if chosen := asked.get("task"):
        if chosen not in members:
            known = suggest(str(chosen), members) if members else "The data makes one task, so leave it out."
            raise UserError(f"Setting task: there is no task '{chosen}'. {known}")
        return members[chosen].model_copy(update={"task": chosen, "tasks": {}}), {}
    return (validate(selection.settings_type, tree), members) if members else (None, {})


def _settings(selection: Selection, layers: Layers) -> Settings:
    """The settings of one task."""
    method, (preset, variant, config, flags, rows, stored, holds_variant) = selection.kind, layers
    # A stored configuration is whole. A setting added since then takes its default, and never today's preset's value.
    upper = [{} if holds_variant else variants(selection)[variant].get("set", {}), config, flags]
    asked = reduce(merge, upper, {"data": list(rows)} if rows else {})
    if stored and "checker" in flags and flags["checker"] != config.get("checker", flags["checker"]):
        _forget_wording(config, method)
    as_published = not stored and (preset.startswith("paper") or not has_user_data(method, preset, asked))
    # Learning the format is part of the papers, and of the built-in tasks.
    unconfined = {"constrain": False} if as_published and not asked.get("reply_pattern") else {}
    tree = {} if stored else preset_values(method, preset, unconfined | asked)
    for donor in selection.donors if not stored or "parts" in flags else ():
        tree = merge(part_preset(donor, preset, asked), tree)
    tree = tree if stored else unconfined | merge(tree, implied(method, tree, asked))
    for layer in upper:
        if "data" in layer and layer["data"] != tree.get("data"):
            # A preset's test set says nothing about the user's own data.
            tree = {key: value for key, value in tree.items() if key not in SCORED}
        tree = merge(tree, layer)
    settings = validate(selection.settings_type, tree)
    distils = not stored and settings.distill.enabled and isinstance(settings, grpo.QuestionSettings)
    if distils and (found := distill_defaults(settings, asked, _teacher_run(settings.distill.model))):  # type: ignore[arg-type]
        return _settings(selection, layers._replace(flags=merge(found, flags)))
    unnamed = not stored and "checker" not in tree
    if unnamed and (found := _fitting(method, settings, asked, has_user_data(method, preset, asked), rows)):
        # A preset's `by_checker` is for replies of one turn. A team's `env` is no episode of that kind.
        if not (issubclass(method, grpo.QuestionTask) and any(asked.get(name) for name in EPISODE_OPTIONS)):
            return _settings(selection, layers._replace(flags=flags | found))
        settings = validate(selection.settings_type, tree | found)
    return settings


def _teacher_run(teacher: str) -> SettingsTree:
    """The stored settings of the run that a teacher is, or is a checkpoint of."""
    folders = [Path(teacher), *Path(teacher).parents] if Path(teacher).is_absolute() else []
    file = next((folder / "config.yaml" for folder in folders if is_run(folder)), None)
    return upgrades.config(read_yaml(file), file) if file and file.exists() else {}


def _fitting(
    method: type[Recipe], settings: Settings, given: SettingsTree, user_data: bool, rows: Sequence[str]
) -> SettingsTree:
    """Infer the checker, where none is named, from the other settings or else from the user's rows."""
    if getattr(settings, "checker", None) != "math" or not getattr(settings, "uses_checker", False):
        return {}
    if given.get("labels") or given.get("json_schema") or given.get("json_fields"):
        return {"checker": "choice" if given.get("labels") else "json"}
    if "answer_format" in given:
        return {"checker": "math"}
    if not user_data:
        return {}
    sources = [source for source in rows or settings.data if not source.startswith(BUILTIN)]
    return checker_settings(sources, settings.columns, not rows, reads_labels=not method.transductive)


def _forget_wording(config: SettingsTree, method: type[Recipe]) -> None:
    """Drop a stored run's default prompts when the checker changes. Prompts that the user wrote stay."""
    worded_by: SettingsTree = {name: config[name] for name in ("checker", "json_fields") if name in config}
    usual = validate(method.settings_type, worded_by).model_dump()
    for name in ("prompt", "choice_prompt", "hint_prompt", "answer_template"):
        if name in config and config[name] == usual.get(name):
            del config[name]


def _refuse_misplaced(method: Selection, given: SettingsTree) -> None:
    if isinstance(given.get("reward"), list) and not issubclass(method.settings_type, grpo.QuestionSettings):
        raise UserError(
            f"--reward does not apply to {method.name}, whose reward is part of the method. "
            "Train grpo or expo with it; --with spine adds SPINE's part to either."
        )
    if unknown := [way for way in EPISODE_OPTIONS if given.get(way) and way not in method.settings_type.model_fields]:
        raise UserError(
            f"--{unknown[0]} does not apply to {method.name}, whose task is its own. Train grpo, expo, spine or atgrpo "
            "with it; --with trimpi adds PolicyRollout to those."
        )
    if given.get("parts") and not method.donors:
        raise UserError(f"Setting parts: {method.name} was chosen without them. Use --with.")
