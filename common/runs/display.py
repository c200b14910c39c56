"""Results as tables for the terminal."""

from typing import Any

from rich.table import Table

from ..progress import printable
from .tables import TextTable


def interval(name: str, metric: dict[str, float] | None) -> str:
    """A metric and its interval. Those named `mean_…` are amounts, and all others are fractions."""
    if metric is None:
        return "–"
    if name.startswith("mean_"):
        return "{value:.3g} [{low:.3g}, {high:.3g}]".format(**metric)
    return "{:.1%} [{:.1f}, {:.1f}]".format(metric["value"], 100 * metric["low"], 100 * metric["high"])


def text_table(table: TextTable) -> Table:
    drawn = Table(*map(printable, table.header), caption=table.caption, caption_justify="left")
    for row in table.rows:
        drawn.add_row(*map(printable, row))
    return drawn


def metrics_table(columns: dict[str, dict[str, Any]]) -> Table:
    """Evaluations side by side."""
    last = list(columns.values())[-1]
    table = Table("metric", *columns, caption=f"{last['n']:,} problems; 95% intervals", caption_justify="left")
    for name in last["metrics"]:
        cells = [interval(name, column["metrics"].get(name)) for column in columns.values()]
        table.add_row(printable(name), *cells, style="bold" if name == last["headline"] else None)
    return table
