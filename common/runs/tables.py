"""A comparison as tables of text, for the terminal, Markdown and the report alike."""

import re
from typing import Any, NamedTuple


class TextTable(NamedTuple):
    caption: str
    header: list[str]
    rows: list[list[str]]


def _over_seeds(name: str, spread: dict[str, Any] | None) -> str:
    if spread is None:
        return "–"
    scale, form = (1, ".3g") if name.startswith("mean_") else (100, ".1f")
    mean = format(scale * spread["mean"], form)
    return mean if spread["std"] is None else f"{mean} ± {scale * spread['std']:{form}}"


def _difference(difference: dict[str, Any]) -> str:
    if difference["low"] is None:
        return f"{100 * difference['mean']:+.1f} (one seed)"
    return "{:+.1f} [{:+.1f}, {:+.1f}]".format(*(100 * difference[part] for part in ("mean", "low", "high")))


def comparison_tables(summary: dict[str, Any]) -> list[TextTable]:
    results, headline = summary["variants"], summary["headline"]
    method = next(iter(results))
    tables = [
        TextTable(
            f"{headline} in percent on {summary['n']:,} problems: mean ± standard deviation over "
            f"{len(summary['seeds'])} seeds. Tokens are those of RL; tokens and seconds are per run.",
            ["variant", "before", "after", "each seed", "tokens sampled", "tokens trained", "seconds"],
            [
                [
                    name,
                    *(_over_seeds(headline, result[when].get(headline)) for when in ("before", "after")),
                    " / ".join(f"{100 * value:.1f}" for value in result["after"][headline]["values"]),
                    *(f"{result[cost]:,.0f}" for cost in ("tokens_sampled", "tokens_trained", "seconds")),
                ]
                for name, result in results.items()
            ],
        ),
        TextTable(
            "Paired differences in points, with 95% intervals.",
            ["comparison", "difference", "verdict"],
            [[f"{method} − {name}", _difference(own), own["verdict"]] for name, own in summary["differences"].items()],
        ),
    ]
    if others := [name for name in results[method]["after"] if name != headline and "/" not in name]:
        tables.append(
            TextTable(
                "Other metrics, in percent unless named mean_.",
                ["metric", f"before {method}", *results],
                [
                    [
                        name,
                        _over_seeds(name, results[method]["before"].get(name)),
                        *(_over_seeds(name, result["after"].get(name)) for result in results.values()),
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
                    [name, metric, _over_seeds(metric, results.get(name, {}).get("after", {}).get(metric)), f"{value}"]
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
