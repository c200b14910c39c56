"""Results as tables for the terminal."""

import shlex
from typing import Any

from rich.table import Table

from ...system.progress import printable, say, stdout
from ..compare.tables import TextTable
from ..folder import RunFolder
from ..weights import best_score


def interval(name: str, evaluation: dict[str, Any]) -> str:
    """One of an evaluation's metrics, and its interval."""
    if (metric := evaluation["metrics"].get(name)) is None:
        return "–"
    if name in evaluation["amounts"]:
        spread = metric["low"] < metric["high"]  # One row, or equal amounts, give no interval.
        return ("{value:.3g}" + " [{low:.3g}, {high:.3g}]" * spread).format(**metric)
    return "{:.1%} [{:.1f}, {:.1f}]".format(metric["value"], 100 * metric["low"], 100 * metric["high"])


def text_table(table: TextTable) -> Table:
    drawn = Table(*map(printable, table.header), caption=table.caption, caption_justify="left")
    for row in table.rows:
        drawn.add_row(*map(printable, row))
    return drawn


def metrics_table(columns: dict[str, dict[str, Any]]) -> Table:
    """Evaluations side by side."""
    name, last = list(columns.items())[-1]
    caption = f"{last['n']:,} problem{'s' * (last['n'] != 1)}; 95% intervals" + (
        f"; {name}: {place(last)}" if "checkpoint" in last else ""
    )
    table = Table("metric", *columns, caption=printable(caption), caption_justify="left")
    for name in last["metrics"]:
        cells = [interval(name, column) for column in columns.values()]
        table.add_row(printable(name), *cells, style="bold" if name == last["headline"] else None)
    return table


def place(evaluation: dict[str, Any]) -> str:
    """The step and name of the checkpoint that was evaluated."""
    return "step {step} ({name})".format(**evaluation["checkpoint"])


def best_line(run: RunFolder) -> str | None:
    if (best := best_score(run)) is None:
        return None
    score = interval(best["headline"], best)
    return f"Best on the {best['n']:,} validation rows: step {best['checkpoint']['step']}, {best['headline']} {score}."


def evaluations(run: RunFolder) -> dict[str, dict[str, Any]]:
    """The run's test evaluations, in order, under their display names."""
    warmed = run.has_evaluation("base")
    titles = {"base": "base model", "before": "warm start", "after": "after RL"} if warmed else {}
    return {titles.get(name, name): found for name in ("base", "before", "after") if (found := run.evaluation(name))}


def unconfined_line(run: RunFolder) -> str | None:
    if (free := run.evaluation("unconfined")) is None:
        return None
    name = free["headline"] if free["headline"] in free["metrics"] else "parse_rate"  # Where rows have no labels.
    return f"These replies were confined to a grammar. Without it, the trained model has {name} {interval(name, free)}."


def drift_line(run: RunFolder) -> str | None:
    drift = run.record().get("drift")
    return None if drift is None else f"Moved from its base on general prompts: {drift:.2f} nats per token."


def unlabelled_lines(run: RunFolder) -> list[str]:
    """What changed in a run whose rows have no labels, and how to score it later."""
    record = run.record()
    if not (lines := record.get("unlabelled_summary")):
        return []
    command = ["grpo-recipes", "eval", record["recipe"], "--data", "LABELLED"]
    return [
        *lines,
        "Once some rows have an answer, score the trained model and then the one that it started from:",
        f"  {shlex.join([*command, '--run', str(run.path)])}",
        f"  {shlex.join([*command, '--config', str(run.config)])}",
    ]


def show_result(run: RunFolder) -> None:
    """Print the run's scores and its warnings."""
    stdout.print(metrics_table(evaluations(run)))
    for line in filter(None, (*unlabelled_lines(run), unconfined_line(run), best_line(run), drift_line(run))):
        stdout.print(printable(line), soft_wrap=True)
    for warning in run.record()["warnings"]:
        say(f"Warning: {warning}", "yellow")
