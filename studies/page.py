"""Writes docs/results.md: the studies from their result files, then the tiny tasks."""

import re
import sys
import textwrap
from pathlib import Path

from grpo_recipes import recipes
from grpo_recipes.common.runs.compare.tables import paired
from grpo_recipes.common.system.files import read_json, write_text

from . import atgrpo, brrm, convrec, expo, spine, tiny, trimpi
from .study import Json

STUDIES = {module.STUDY.method: module.STUDY for module in (brrm, trimpi, convrec, expo, spine, atgrpo)}
RESULTS = Path(__file__).with_name("results")
PAGE = Path(__file__).parents[1] / "docs" / "results.md"
TINY = "## Tiny tasks\n"
INTRODUCTION = """\
# Results

[`make reproduce`](comparing.md#reproducing) writes this page.

## On real data

Test scores in percent, with 95% intervals over the rows, on an AVX-512 core. Each arm tries rates with seed 0 until its
best on the validation rows has a worse one on each side. Its score is the mean of {seeds} seeds at that rate. A lead's
interval also covers the seed. "Start" is a supervised model that all arms begin from. The models have 135–256M
parameters and train LoRA adapters for minutes, so none of this tests a paper at its own scale.

| Method | Data | Untrained | Start | Method | Plain GRPO | Control | No language model |
|---|---|---|---|---|---|---|---|
"""


def _score(metric: Json) -> str:
    return "{} [{}, {}]".format(*(f"{100 * metric[part]:.1f}" for part in ("value", "low", "high")))


def _row(result: Json) -> str:
    study = STUDIES[result["method"]]
    metrics = (result["untrained"], result["start"], *result["arms"].values(), result["plain"])
    scores = (_score(metric) if metric else "" for metric in metrics)
    return f"| {recipes.find(study.method).title} | {study.task} | {' | '.join(scores)}, {study.plain_name} |\n"


def _details(result: Json) -> str:
    study, rows = STUDIES[result["method"]], result["rows"]
    about = f"{study.about} {result['model'].rpartition('/')[2]}; {result['metric']} on {rows['test']} rows."
    lines = ["| Arm | Each seed | Rate | RL tokens | The method's lead |", "|---" * 5 + "|"]
    for name, arm in result["arms"].items():
        seeds, lead = " / ".join(f"{100 * score:.1f}" for score in arm["seeds"]), result["differences"].get(name)
        lead = paired(False, lead) if lead else ""
        lines.append(f"| `{name}` | {seeds} | {arm['rate']:g} | {arm['tokens']:,} | {lead} |")
    heading = f"### {recipes.find(study.method).title} on {study.task}"
    blocks = [heading, textwrap.fill(about, 120), "\n".join(lines), textwrap.fill(study.verdict, 120)]
    return "\n" + "\n\n".join(blocks) + "\n"


def studies() -> str:
    results = [read_json(file) for name in STUDIES if (file := RESULTS / f"{name}.json").exists()]
    seeds = sorted({len(arm["seeds"]) for result in results for arm in result["arms"].values()})
    text = INTRODUCTION.format(seeds=" or ".join(map(str, seeds))) + "".join(map(_row, results))
    done = {result["method"] for result in results}
    if lacking := [recipes.find(name).title for name in recipes.names() if name not in {"grpo", *done}]:
        text += f"\nNo study yet: {', '.join(lacking)}.\n"
    return text + "".join(map(_details, results))


def write(comparisons: Path | None = None) -> None:
    """A tiny task keeps its section unless `comparisons` has a new result for it."""
    _, *kept = re.split(r"(?m)^(?=### )", PAGE.read_text(encoding="utf-8").partition(TINY)[2])
    new = [tiny.section(read_json(file)) for file in comparisons.glob("*/compare.json")] if comparisons else []
    sections = {section.partition("\n")[0]: section.strip() for section in (*kept, *new)}
    body = "\n\n".join([tiny.INTRODUCTION, *(sections[heading] for heading in sorted(sections))])
    write_text(PAGE, f"{studies()}\n{TINY}\n{body}\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
