"""Settings as people type them: YAML files, and the values after `--set`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import yaml

from ..data.text import read_text
from ..system.errors import UserError

SettingsTree = dict[str, Any]
MAX_VALUES = 100_000
"""Anchors can make a short file stand for far more values than it holds, or for itself."""


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        lines: dict[str, int] = {}
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in lines:
                    raise ValueError(f"'{key.value}' is on line {lines[key.value]} and line {key.start_mark.line + 1}")
                lines[key.value] = key.start_mark.line + 1
        return {str(key): value for key, value in super().construct_mapping(node, deep).items()}


def _load(text: str) -> Any:
    """Raises `ValueError` with the reason."""
    try:
        loaded = yaml.load(text, _Loader)
    except (yaml.YAMLError, RecursionError, TypeError, KeyError, AttributeError) as error:
        raise ValueError(error) from error
    values = [loaded]
    for value in values:
        values += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        if len(values) > MAX_VALUES:
            raise ValueError(f"it holds itself, or over {MAX_VALUES:,} values")
    return loaded


def read_yaml(path: Path) -> SettingsTree:
    try:
        tree = _load(read_text(path))
    except ValueError as error:
        raise UserError(f"{path} is not valid YAML. Correct it: {' '.join(str(error).split())}") from error
    if not isinstance(tree, dict | None):
        raise UserError(f"{path} must hold `name: value` lines.")
    return tree or {}


def read_settings(path: Path) -> SettingsTree:
    """A file of settings, in which a dotted key means what it does after `--set`."""
    tree: SettingsTree = {}
    for key, value in read_yaml(path).items():
        layer = nested(key, value)
        if twice := flatten(tree).keys() & flatten(layer).keys():
            raise UserError(f"{path} sets {min(twice)} twice. Remove one.")
        tree = merge(tree, layer)
    return tree


def parse_value(key: str, text: str, annotation: Any) -> Any:
    """Text settings stay as typed, so that `off`, `007` and `{question}` survive. The rest is YAML."""
    options = get_args(annotation)
    if text == "null" and type(None) in options:
        return None
    if _is_text(annotation) or (options[1:] == (type(None),) and _is_text(options[0])):
        return text
    if (annotation == list[str] and not text.startswith("[")) or ("#" in text and text[0] not in "[{'\""):
        return text
    try:
        if annotation == list[str]:  # Every item stays as typed too.
            return yaml.load(text, yaml.BaseLoader)
        value = _load(text)
    except (ValueError, yaml.YAMLError) as error:
        raise UserError(f"--set {key}: cannot read '{text}'. Write a number, true, false or [a, b].") from error
    return text if isinstance(value, dict) and not text.lstrip().startswith("{") and annotation is None else value


def _is_text(annotation: Any) -> bool:
    return str in (annotation, getattr(annotation, "__origin__", None)) or get_origin(annotation) is Literal


def nested(key: str, value: Any) -> SettingsTree:
    for part in reversed(key.split(".")):
        value = {part: value}
    return value


def merge(base: SettingsTree, layer: Mapping[str, Any]) -> SettingsTree:
    merged = dict(base)
    for key, value in layer.items():
        both = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merge(merged[key], value) if both else value
    return merged


def flatten(tree: Mapping[str, Any], prefix: str = "") -> SettingsTree:
    flat: SettingsTree = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat
