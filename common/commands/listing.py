"""What `list` shows."""

from typing import Any

from rich.table import Table

from ..resolving.parts import Selection
from ..resolving.precedence import Choice, fields, presets, resolve, variants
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


def method_tables(entry: dict[str, Any]) -> list[Table | str]:
    kinds = Table("variant", "what it is")
    for name, about in entry["variants"].items():
        kinds.add_row(name, about)
    settings = Table("setting", "in the demo preset", "meaning")
    settings.columns[0].no_wrap = True
    for name, setting in entry["settings"].items():
        value = str(setting["value"])
        settings.add_row(name, value if len(value) < 48 else value[:45] + "...", setting["about"])
    return [
        f"{entry['title']} ({entry['paper']}): {entry['summary']}",
        f"Presets: {', '.join(entry['presets'])}",
        f"Data fields: {', '.join(entry['fields'])}",
        kinds,
        settings,
    ]
