"""`python -m benchmarks.page` writes docs/performance.md from benchmarks/results/cpu.json."""

import textwrap
from pathlib import Path

from grpo_recipes.common.system.files import read_json, write_text
from jinja2 import Environment, FileSystemLoader, StrictUndefined

HERE = Path(__file__).parent
RESULT, PAGE = HERE / "results" / "cpu.json", HERE.parent / "docs" / "performance.md"


def _wrapped(line: str) -> str:
    indent = "  " * line.startswith("- ")
    return line if line.startswith("|") else textwrap.fill(line, 120, subsequent_indent=indent, break_on_hyphens=False)


def render(result: Path = RESULT) -> str:
    templates = Environment(loader=FileSystemLoader(HERE), undefined=StrictUndefined, trim_blocks=True)
    templates.filters["times"] = "{:.1f}×".format
    text = templates.get_template("performance.md.jinja").render(read_json(result))
    return "".join(f"{_wrapped(line)}\n" for line in text.splitlines())


if __name__ == "__main__":
    write_text(PAGE, render())
