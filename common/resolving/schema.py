"""Reading `--set` and checking a tree of values, by the settings' schema."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import BaseModel, ValidationError

from ..settings import Settings
from ..system.errors import UserError, suggest
from .yamltext import SettingsTree, merge, nested, parse_value


def fields(section: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every setting's dotted name and its pydantic field."""
    for name, info in section.model_fields.items():
        if inspect.isclass(info.annotation) and issubclass(info.annotation, BaseModel):
            yield from fields(info.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name, info


def parse_assignments(section: type[Settings], assignments: Sequence[str]) -> SettingsTree:
    types = {name: info.annotation for name, info in fields(section)}
    tree: SettingsTree = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not key:
            raise UserError(f"--set {assignment}: write it as KEY=VALUE.")
        tree = merge(tree, nested(key, parse_value(key, text, str if key.startswith("columns.") else types.get(key))))
    return tree


def validate(section: type[Settings], tree: SettingsTree) -> Settings:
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
