"""Resolving settings: defaults < preset < variant < config file < flags."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import yaml
from pydantic import BaseModel, ValidationError

from .data.text import read_text
from .errors import UserError, suggest
from .recipe import Recipe
from .settings import Settings

Tree = dict[str, Any]
DEFAULT_PRESET = "demo"


@dataclass
class Choice:
    """What the user asked for."""

    preset: str | None = None
    variant: str | None = None
    config: Path | None = None
    flags: Tree = field(default_factory=dict)
    assignments: Sequence[str] = ()
    rows: Sequence[str] = ()
    """The sources that `eval` or `predict` reads, which then decide whether the data is the preset's own."""


def folder_of(method: type[Recipe]) -> Path:
    return Path(inspect.getfile(method)).parent


def presets(method: type[Recipe]) -> list[str]:
    order = ["tiny", "demo", "gpu", "paper"]
    found = sorted(path.stem for path in (folder_of(method) / "presets").glob("*.yaml"))
    return [name for name in order if name in found] + [name for name in found if name not in order]


def variants(method: type[Recipe]) -> dict[str, Tree]:
    """Name → `about` and `set`. The first is the method itself."""
    return read_yaml(folder_of(method) / "variants.yaml")


def read_yaml(path: Path) -> Tree:
    try:
        tree = yaml.safe_load(read_text(path))
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML. Correct it: {' '.join(str(error).split())}") from error
    if not isinstance(tree, dict | None):
        raise UserError(f"{path} must hold `name: value` lines.")
    return tree or {}


def resolve(method: type[Recipe], choice: Choice) -> Recipe:
    """The recipe, with every layer applied and checked."""
    config = read_yaml(choice.config) if choice.config else {}
    if (written_for := config.pop("method", method.name)) != method.name:
        raise UserError(f"{choice.config} is for '{written_for}', not '{method.name}'. Name that method.")
    known = variants(method)
    preset = choice.preset or config.get("preset") or DEFAULT_PRESET
    variant = choice.variant or config.get("variant") or next(iter(known))
    for kind, name, names in (("preset", preset, presets(method)), ("variant", variant, list(known))):
        if name not in names:
            raise UserError(f"{method.name} has no {kind} '{name}'. {suggest(str(name), names)}")
        config.pop(kind, None)

    tree: Tree = {}
    for layer in (
        read_yaml(folder_of(method) / "presets" / f"{preset}.yaml"),
        known[variant].get("set", {}),
        config,
        merge(choice.flags, parse_assignments(method.settings_type, choice.assignments)),
    ):
        if "data" in layer and "eval_data" not in layer and layer["data"] != tree.get("data"):
            tree.pop("eval_data", None)  # A preset's test set says nothing about the user's own data.
        tree = merge(tree, layer)
    return method(validate(method.settings_type, tree), preset, variant)


def merge(base: Tree, layer: Mapping[str, Any]) -> Tree:
    merged = dict(base)
    for key, value in layer.items():
        both = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merge(merged[key], value) if both else value
    return merged


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Tree:
    flat: Tree = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def fields(section: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every setting's dotted name and its pydantic field."""
    for name, info in section.model_fields.items():
        if inspect.isclass(info.annotation) and issubclass(info.annotation, BaseModel):
            yield from fields(info.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name, info


def parse_assignments(section: type[Settings], assignments: Sequence[str]) -> Tree:
    types = {name: info.annotation for name, info in fields(section)}
    tree: Tree = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not key:
            raise UserError(f"--set {assignment}: write it as KEY=VALUE.")
        value = _parse_value(key, text, str if key.startswith("columns.") else types.get(key))
        for part in reversed(key.split(".")):
            value = {part: value}
        tree = merge(tree, value)
    return tree


def _parse_value(key: str, text: str, annotation: Any) -> Any:
    """Text settings stay as typed, so that `off`, `007` and `{question}` survive. The rest is YAML."""
    options = get_args(annotation)
    if text == "null" and type(None) in options:
        return None
    if annotation is str or get_origin(annotation) is Literal or options == (str, type(None)):
        return text
    if annotation == list[str] and not text.startswith("["):
        return text
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise UserError(f"--set {key}: cannot read '{text}'. Write a number, true, false or [a, b].") from error


def validate(section: type[Settings], tree: Tree) -> Settings:
    # Merged over the defaults, so that a recipe's own defaults for a section survive a partial override.
    defaults = {
        name: info.default.model_dump()
        for name, info in section.model_fields.items()
        if isinstance(info.default, BaseModel)
    }
    try:
        return section.model_validate(merge(defaults, tree))
    except ValidationError as error:
        problem = error.errors()[0]
        name = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            message = f"Unknown setting '{name}'. {suggest(name, dict(fields(section)))}"
        elif problem["type"] == "value_error":
            message = f"Setting {name}: " * bool(name) + f"{problem['ctx']['error']}."
        else:
            message = f"Setting {name} = {problem['input']!r}: {problem['msg'].lower()}."
        raise UserError(message) from error
