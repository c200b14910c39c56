"""`report.html`: one self-contained page, without scripts, for a run or a comparison."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ...resolving import upgrades
from ...system.files import is_comparison, read_json, read_jsonl
from ..compare.summary import TOKENS, total
from ..compare.tables import comparison_tables
from ..folder import RunFolder
from ..outputs import OutputFile, paths_in
from .charts import HEIGHT, WIDTH, Chart, chart
from .display import best_line, drift_line, evaluations, interval, place, unconfined_line
from .rows import changed_rows, confusion

GROUP_BYTES = 6_000_000
"""The page's room for saved groups, shared between its runs."""
ROW_BYTES = 1_500_000
"""And for test rows."""
MAX_ROLLOUTS = 12
MAIN_CURVES = ("reward", "tied_groups", "length", "truncated", "entropy", "loss")
EPISODE_CURVES = ("episode/turns", "episode/calls", "episode/failures")
PHASES = ("rollout", "score", "update", "optimizer")


@dataclass
class Span:
    """Neighbouring tokens that look alike."""

    text: str
    kind: str
    """`up` or `down` by the advantage's sign, `none` without one, `inserted` when not generated."""
    strength: float
    marked: bool
    first: bool
    """Starts a segment."""
    details: str


def marker_of(sample: dict[str, Any]) -> str | None:
    """The first per-token value that is a mask. Its tokens are underlined."""
    return next((name for name, values in sample["values"].items() if set(values) <= {0, 1} and any(values)), None)


def spans(sample: dict[str, Any]) -> Iterator[Span]:
    advantages, segments, values = sample["advantages"], sample["segments"], sample["values"]
    marker = marker_of(sample)
    places = iter(range(len(sample["tokens"])))

    def look(place: int | None) -> tuple | None:
        if place is None:
            return None
        token_values = tuple((name, array[place]) for name, array in values.items())
        return advantages[place] if advantages else 0, segments[place] if segments else None, token_values

    looks = [look(next(places) if generated else None) for generated in sample["generated"]]
    previous = None
    for key, run in groupby(zip(looks, sample["tokens"], strict=True), key=lambda pair: pair[0]):
        text = "".join(token for _, token in run)
        if key is None:
            yield Span(text, "inserted", 0, False, False, "not generated: no loss")
            continue
        advantage, segment, token_values = key
        named = (
            [("advantage", advantage)] * bool(advantages) + [("segment", segment)] * bool(segments) + list(token_values)
        )
        yield Span(
            text,
            "up" if advantage > 0 else "down" if advantage < 0 else "none",
            round(0.12 + 0.5 * math.tanh(abs(advantage)), 2),
            bool(dict(token_values).get(marker)),
            segment != previous,
            ", ".join(f"{name} {value:.3g}" for name, value in named),
        )
        previous = segment


def _short(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name}: {_short(item)}" for name, item in value.items())
    if isinstance(value, list):
        return ", ".join(map(_short, value))
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _arguments(given: Any) -> str:
    return given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)


def _environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(spans=spans, marker_of=marker_of, interval=interval, place=place)
    environment.globals.update(width=WIDTH, height=HEIGHT)
    environment.filters.update(short=_short, arguments=_arguments)
    return environment


def _depths(groups: list[dict[str, Any]]) -> list[int]:
    known: dict[tuple, int] = {}
    depths = []
    for group in groups:
        depths.append(0 if group["parent"] is None else known.get((group["problem"], group["parent"]), 0) + 1)
        known[group["problem"], group["name"]] = depths[-1]
    return depths


def _rollouts(run: RunFolder, environment: Environment, room: int) -> list[dict[str, Any]]:
    """Rollouts from all through the run, each with as many of its groups as there is room for."""
    saved = run.saved_rollouts()
    steps, count = list(saved), min(len(saved), MAX_ROLLOUTS)
    chosen = sorted({steps[-1 - i * (len(steps) - 1) // max(1, count - 1)] for i in range(count)})
    render = environment.get_template("group.html.jinja").module.group  # type: ignore[attr-defined]
    shown: list[dict[str, Any]] = []
    for step in reversed(chosen):
        groups = read_jsonl(saved[step])
        share = room // (chosen.index(step) + 1)
        rendered: list[str] = []
        for group, depth in zip(groups, _depths(groups), strict=True):
            html = render(group, depth, not rendered)
            if (size := len(html.encode())) > (share if rendered else room):
                break
            rendered.append(html)
            share, room = share - size, room - size
        opened = not any(other["open"] for other in shown) and any(not group["tied"] for group in groups)
        shown.append({"step": step, "groups": rendered, "left_out": len(groups) - len(rendered), "open": opened})
    return shown


def _charts(histories: list[tuple[int, list[dict[str, Any]]]]) -> dict[str, list[list[Chart]]]:
    """For each stage, its main charts and its other charts."""
    names: dict[str, dict[str, None]] = {}
    for record in (record for _, history in histories for record in history):
        names.setdefault(record["stage"], {}).update(dict.fromkeys(record))
    stages = {}
    for stage, found in names.items():
        main = [name for name in (*MAIN_CURVES, *EPISODE_CURVES) if name in found]
        scores = [name for name in found if name.startswith(("eval/", "validation/"))][:1]
        files = [name.removeprefix("groups/") for name in found if name.startswith("groups/")]
        main += [f"reward/{file}" for file in files if f"reward/{file}" in found] + scores
        main += [name for name in found for score in scores if name.startswith(f"{score}/")]
        rest = sorted(set(found) - {*main, "stage", "step"})
        in_stage = [(colour, [r for r in history if r["stage"] == stage]) for colour, history in histories]
        drawn = (
            [chart(name, [(c, [(r["step"], r[name]) for r in rs if name in r]) for c, rs in in_stage]) for name in part]
            for part in (main, rest)
        )
        stages[stage] = [[one for one in part if one] for part in drawn]
    return stages


def _phases(history: list[dict[str, Any]]) -> dict[str, float]:
    seconds: dict[str, float] = {}
    for stage, lines in groupby(history, key=lambda record: record["stage"]):
        records = list(lines)
        if any("seconds/rollout" in record for record in records):
            seconds |= {f"{stage}: {phase}": total(records, f"seconds/{phase}") for phase in PHASES}
        else:
            seconds[stage] = total(records, "seconds/step")
    return seconds


def _tools(history: list[dict[str, Any]]) -> dict[str, list[float]]:
    """Each tool's calls and failures per episode: in the first tenth of the rollouts, and in the last."""
    lines = [line for line in history if "episode/calls" in line]
    names = {name[5:].rpartition("/")[0] for line in lines for name in line if name.startswith("tool/")}
    ends = lines[: math.ceil(len(lines) / 10)], lines[-math.ceil(len(lines) / 10) :]
    return {
        name: [
            fmean(line.get(f"tool/{name}/{kind}", 0) for line in end) for kind in ("calls", "failures") for end in ends
        ]
        for name in sorted(names)
    }


def _headline(run: RunFolder) -> str:
    return (run.evaluation("after") or {}).get("headline", "")


def _validation_by_tokens(run: RunFolder) -> list[tuple[float, float]]:
    points, spent, step, headline = [], 0.0, 0, _headline(run)
    for line in (line for line in run.history() if any(name in line for name in TOKENS)):
        spent, step = spent + sum(line.get(name, 0) for name in TOKENS) * (line["step"] - step), line["step"]
        if (score := line.get(f"validation/{headline}")) is not None:
            points.append((spent, score))
    return points


def _test_by_tokens(run: RunFolder) -> list[tuple[float, float]]:
    spent = {"before": 0, "after": sum(total(run.history(), name) for name in TOKENS)}
    scores = {name: (run.evaluation(name) or {}).get("metrics", {}).get(_headline(run)) for name in spent}
    return [(spent[name], score["value"]) for name, score in scores.items() if score]


def _token_charts(folder: Path, summary: dict[str, Any]) -> list[tuple[list[str], Chart]]:
    """Each score against the tokens spent on it, with the names of the chart's colours."""
    headline, trials = summary["headline"], (summary.get("sweep") or {}).get("trials", [])
    final = {name: variant["runs"] for name, variant in summary["variants"].items()}
    wanted = [
        (f"test {headline}, before and after", final, _test_by_tokens),
        (f"validation {headline}", final, _validation_by_tokens),
    ]
    for name in dict.fromkeys(trial["variant"] for trial in trials):
        swept = {", ".join(trial["set"]): [trial["run"]] for trial in trials if trial["variant"] == name}
        wanted.append((f"the sweep of {name}: validation {headline}", swept, _validation_by_tokens))
    found = []
    for title, groups, points in wanted:
        runs = [(colour, RunFolder(folder / run)) for colour, paths in enumerate(groups.values()) for run in paths]
        if drawn := chart(title, [(colour, points(run)) for colour, run in runs], "{:,.0f} tokens"):
            found.append((list(groups), drawn))
    return found


def _runs_under(folder: Path) -> list[tuple[str, RunFolder]]:
    """The runs in a comparison's folder, each named by its variant and swept value."""
    found = sorted([*folder.glob("*/seed-*/run.json"), *folder.glob("*/*/seed-*/run.json")])
    return [(" ".join(file.relative_to(folder).parts[:-2]), RunFolder(file.parent)) for file in found]


def write_report(paths: list[Path], out: Path, overwrite: bool = False) -> None:
    """Each path is a run folder or the folder of a comparison, finished or not."""
    environment = _environment()
    comparisons, runs = [], []
    for path in paths:
        if is_comparison(path):
            summary = upgrades.comparison(read_json(path / "compare.json"))
            comparisons.append((summary, comparison_tables(summary), _token_charts(path, summary)))
            runs += [(name, RunFolder(path / run)) for name, v in summary["variants"].items() for run in v["runs"]]
        elif not RunFolder(path).exists() and (begun := _runs_under(path)):
            runs += begun
        else:
            runs.append((path.resolve().name, RunFolder(path)))
    read = [name for _, run in runs for name in paths_in(run.settings())]
    output = OutputFile(out, "report", overwrite)
    output.check([*read, *(path / name for path in paths for name in ("compare.json", "compare.md"))])
    labels = list(dict.fromkeys(label for label, _ in runs))
    browsed = dict(reversed(runs))
    views = [
        {
            "label": label,
            "record": run.record(),
            "config": run.config.read_text(encoding="utf-8") if run.config.exists() else "",
            "unconfined": unconfined_line(run),
            "best": best_line(run),
            "drift": drift_line(run),
            "evaluations": evaluations(run),
            "rows": changed_rows(run, ROW_BYTES // len(labels if comparisons else runs)),
            "confusion": confusion(run.evaluation("after") or {}),
            "tools": _tools(run.history()),
            "phases": _phases(run.history()),
            "rollouts": _rollouts(run, environment, GROUP_BYTES // len(labels if comparisons else runs)),
        }
        for label, run in runs
        if run is browsed[label] or not comparisons
    ]
    page = environment.get_template("report.html.jinja").render(
        comparisons=comparisons,
        warnings=[(label, run.record()) for label, run in runs if run.record()["warnings"]],
        labels=labels,
        stages=_charts([(labels.index(label), run.history()) for label, run in runs]),
        runs=views,
    )
    output.write_text(page)
