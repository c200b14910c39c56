"""Rewrites the manual's tables of settings from the schemas: python scripts/settings_tables.py

A table follows the line `MARK`. The page chooses its rows, so to add a setting, add a row that holds only its name.
A recipe's page gets that recipe's defaults and descriptions, and any other page gets plain GRPO's.
"""

import json
import re
from pathlib import Path

from grpo_recipes import recipes
from grpo_recipes.common.resolving.schema import fields

ROOT = Path(__file__).parents[1]
MARK = "<!-- scripts/settings_tables.py -->"
TABLE = re.compile(rf"(?m)^{re.escape(MARK)}\n((?:\|.*\n)+)")


def pages() -> list[Path]:
    return sorted([*ROOT.glob("docs/*.md"), *ROOT.glob("recipes/*/README.md")])


def spelled(value: object) -> str:
    """A default, as `--set` takes it."""
    if value in (None, "", [], {}):
        return "unset"
    text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
    return f"`{text}`"


def table(method: str, names: list[str]) -> str:
    schema = recipes.find(method).settings_type
    declared, rows = dict(fields(schema)), ["| Setting | Default | Meaning |", "|---|---|---|"]
    for name in names:
        if name not in declared:
            raise SystemExit(f"{method} has no setting '{name}'. Correct its row.")
        section, *path = name.split(".")
        default = schema.model_fields[section].default
        for key in path:  # A recipe may give a shared section other defaults than its class has.
            default = getattr(default, key)
        meaning = " ".join(declared[name].description.split()).replace("|", r"\|")
        rows.append(f"| `{name}` | {spelled(default)} | {meaning} |")
    return "\n".join([MARK, *rows, ""])


def regenerated(page: Path) -> str:
    method = page.parent.name if page.name == "README.md" else "grpo"
    return TABLE.sub(
        lambda found: table(method, re.findall(r"(?m)^\| `([^`]+)`", found[1])), page.read_text(encoding="utf-8")
    )


if __name__ == "__main__":
    for page in pages():
        page.write_text(regenerated(page), encoding="utf-8")
