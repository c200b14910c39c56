"""A comparison as tables of text, for the terminal, Markdown and the report alike."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple


class TextTable(NamedTuple):
    caption: str
    header: list[str]
    rows: list[list[str]]


def _figure(amount: bool, value: float, sign: str = "") -> str:
    """A number as text. Unless it is an `amount`, it is a fraction and is shown in percent."""
    return f"{value:{sign}.3g}" if amount else f"{100 * value:{sign}.1f}"


def over_seeds(amount: bool, spread: dict[str, Any] | None) -> str:
    if spread is None:
        return "–"
    return " ± ".join(_figure(amount, spread[part]) for part in ("mean", "std") if spread[part] is not None)


def paired(amount: bool, difference: dict[str, Any]) -> str:
    if difference["low"] is None:
        return f"{_figure(amount, difference['mean'], '+')} (one seed)"
    return "{} [{}, {}]".format(*(_figure(amount, difference[part], "+") for part in ("mean", "low", "high")))


def at_edge(trial: dict[str, Any], trials: list[dict[str, Any]]) -> list[str]:
    """The chosen values that are the smallest or largest of their sweep. Zero never counts as an edge."""
    rivals, found = [other["set"] for other in trials if other["variant"] == trial["variant"]], []
    for place, assignment in enumerate(trial["set"] if trial["chosen"] else ()):
        with suppress(ValueError):  # Names have no order.
            chosen, *tried = (float(point[place].partition("=")[2]) for point in (trial["set"], *rivals))
            found += [assignment] * (chosen != 0 and chosen in (min(tried), max(tried)))
    return found


def doubts(summary: dict[str, Any]) -> Iterator[str]:
    """Warnings that weaken the comparison's verdicts."""
    trials = (summary.get("sweep") or {}).get("trials", [])
    for trial in trials:
        for assignment in at_edge(trial, trials):
            yield f"{trial['variant']} chose {assignment}, at the edge of its list. Add a value beyond it to --sweep."
    for name, result in summary["variants"].items():
        for seed in result.get("collapsed", ()):
            yield f"{name} collapsed with seed {seed}, and that run counts. Its report says how."


def _sweep_table(headline: str, amount: bool, unit: str, sweep: dict[str, Any], variants: list[str]) -> TextTable:
    unswept = [name for name in variants if all(trial["variant"] != name for trial in sweep["trials"])]
    return TextTable(
        f"The sweep: the last step's {headline}{unit} on {sweep['n']:,} validation rows, with seed 0. "
        "Tokens are sampled plus trained." + f" Not swept: {', '.join(unswept)}." * bool(unswept),
        ["variant", "setting", "validation", "tokens", ""],
        [
            [
                trial["variant"],
                ", ".join(trial["set"]),
                "failed" if trial["validation"] is None else _figure(amount, trial["validation"]),
                f"{trial['tokens']:,.0f}",
                "chosen" * trial["chosen"] + ", at the edge" * bool(at_edge(trial, sweep["trials"])),
            ]
            for trial in sweep["trials"]
        ],
    )


def comparison_tables(summary: dict[str, Any]) -> list[TextTable]:
    results, headline = summary["variants"], summary["headline"]
    amounts = summary["amounts"]
    amount = headline in amounts
    method, unit = next(iter(results)), "" if amount else " in percent"
    matched = summary.get("match") == "tokens"
    costs = [*["steps"] * matched, "tokens_sampled", "tokens_trained", "seconds"]
    differences = summary["differences"]
    by_problems_only = len(summary["seeds"]) == 1 and any(found["low"] is not None for found in differences.values())
    tables = [
        TextTable(
            f"{headline}{unit} at the last step, on {summary['n']:,} problems: mean ± standard deviation over "
            f"{len(summary['seeds'])} seeds. Costs are per run, and tokens are those of RL."
            + " Steps are matched by tokens, sampled plus trained."
            * matched,
            ["variant", "before", "after", "each seed", *(cost.replace("_", " ") for cost in costs)],
            [
                [
                    name,
                    *(over_seeds(amount, result[when].get(headline)) for when in ("before", "after")),
                    " / ".join(_figure(amount, value) for value in result["after"][headline]["values"]),
                    *(f"{result[cost] or 0:,.0f}" for cost in costs),
                ]
                for name, result in results.items()
            ],
        ),
        TextTable(
            f"Paired differences{' in points' * bool(unit)}, with 95% intervals."
            + " With one run each, they cover the choice of problems, and not the seed." * by_problems_only,
            ["comparison", "difference", "verdict"],
            [[f"{method} − {name}", paired(amount, found), found["verdict"]] for name, found in differences.items()],
        ),
    ]
    if summary.get("sweep"):
        tables.append(_sweep_table(headline, amount, unit, summary["sweep"], list(results)))
    if others := [name for name in results[method]["after"] if name != headline and "/" not in name]:
        tables.append(
            TextTable(
                "Other metrics, with fractions in percent.",
                ["metric", f"before {method}", *results],
                [
                    [
                        name,
                        over_seeds(name in amounts, results[method]["before"].get(name)),
                        *(over_seeds(name in amounts, result["after"].get(name)) for result in results.values()),
                    ]
                    for name in others
                ],
            )
        )
    if published := summary["published"]:
        tables.append(
            TextTable(
                f"Beside the paper's figures, which we did not measure: {published['about']}",
                ["variant", "metric", "ours", "paper"],
                [
                    [
                        name,
                        metric,
                        over_seeds(metric in amounts, results.get(name, {}).get("after", {}).get(metric)),
                        f"{value}",
                    ]
                    for name, figures in published["variants"].items()
                    for metric, value in figures.items()
                ],
            )
        )
    return tables


def markdown(tables: list[TextTable]) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"([\\`*<>|&]|\](?=\())", r"\\\1", " ".join(text.split()))

    def line(cells: list[str]) -> str:
        return f"| {' | '.join(map(escaped, cells))} |"

    blocks = [
        [escaped(table.caption), "", line(table.header), "|---" * len(table.header) + "|", *map(line, table.rows)]
        for table in tables
    ]
    return "\n\n".join("\n".join(block) for block in blocks) + "\n"
