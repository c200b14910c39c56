"""What `list` shows."""

import json
import textwrap
from typing import Any

from rich.table import Table

from ..resolving.parts import Selection
from ..resolving.precedence import Choice, resolve
from ..resolving.presets import presets, variants
from ..resolving.schema import fields
from ..resolving.yamltext import flatten


def overview(method: Selection) -> dict[str, Any]:
    return method.description | {
        "headline": method.kind.headline,
        "presets": presets(method.kind),
        "variants": {name: variant["about"] for name, variant in variants(method).items()},
    }


def details(method: Selection, choice: Choice) -> dict[str, Any]:
    """The overview, plus every setting with its value in the default preset."""
    recipe = resolve(method, choice)
    tree = recipe.settings.model_dump(mode="json")
    values = tree | flatten(tree)
    settings = {
        name: {"value": values.get(name, {}), "about": " ".join((info.description or "").split())}
        for name, info in fields(method.settings_type)
    }
    return overview(method) | {"fields": list(recipe.task.fields), "settings": settings}


def methods_table(entries: list[dict[str, Any]]) -> Table:
    table = Table("method", "paper", "what it does")
    for entry in entries:
        table.add_row(entry["name"], f"{entry['title']}\n{entry['paper']}", entry["summary"])
    return table


def _described(name: str, value: Any, about: str) -> str:
    """The description goes under the name, since a table's long names would leave it a few characters a line."""
    text = textwrap.fill(about, 80, initial_indent="    ", subsequent_indent="    ", break_on_hyphens=False)
    return f"{name} = {json.dumps(value, ensure_ascii=False)}\n{text}"


def method_tables(entry: dict[str, Any]) -> list[Table | str]:
    kinds = Table("variant", "what it is")
    for name, about in entry["variants"].items():
        kinds.add_row(name, about)
    return [
        f"{entry['title']} ({entry['paper']}): {entry['summary']}",
        f"Presets: {', '.join(entry['presets'])}",
        f"Data fields: {', '.join(entry['fields'])}",
        kinds,
        "\nSettings, with their values in the demo preset:\n",
        *(_described(name, **setting) for name, setting in entry["settings"].items()),
    ]
