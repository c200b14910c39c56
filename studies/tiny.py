"""A tiny task's section of the results page, from the comparison that `make reproduce` left."""

from typing import Any

from grpo_recipes.common.resolving import upgrades
from grpo_recipes.common.runs.compare.tables import at_edge, comparison_tables, markdown

INTRODUCTION = """\
**These tables illustrate the methods, and are no evidence for them.** Each task was shaped until its method's
mechanism showed, on models of under a million parameters. Only the learning rate is tuned for each variant, on
validation rows; the other settings were chosen for the method. A rate "at the edge" of its list may not be its best.

The tiny models are trained on first use and depend on rounding, so your scores may differ by ten points or more. The
[intervals](comparing.md#intervals) leave that out."""
WITHOUT_A_MODEL = {"atgrpo": "random_legal_success", "convrec": "popularity_recall@5", "trimpi": "blind_guess"}
GUESSES = {
    "brrm": "50.0 (a coin)",
    "expo": f"{100 / 3**4:.1f} (a random answer)",
    "spine": f"{100 / 6**3:.1f} (a random answer)",
}


def section(summary: dict[str, Any]) -> str:
    heading = f"### [{summary['title']}](../recipes/{summary['method']}/README.md)\n\n"
    return heading + _scores(upgrades.comparison(summary))


def _scores(summary: dict[str, Any]) -> str:
    """The scores and their differences, without seconds, since runs may share a machine."""
    text = markdown(comparison_tables(summary, seconds=False)[:2])
    metric = WITHOUT_A_MODEL.get(summary["method"])
    if score := next(iter(summary["variants"].values()))["after"].get(metric):
        text += f"\nWithout a model: {100 * score['mean']:.1f} (`{metric}`).\n"
    elif guess := GUESSES.get(summary["method"]):
        text += f"\nWithout a model: {guess}.\n"
    if sweep := summary.get("sweep"):
        tried = dict.fromkeys(" ".join(trial["set"]) for trial in sweep["trials"])
        chosen = (
            f"{trial['variant']} {' '.join(trial['set'])}" + " (at the edge)" * bool(at_edge(trial, sweep["trials"]))
            for trial in sweep["trials"]
            if trial["chosen"]
        )
        line = f"Rates tried on {sweep['n']:,} validation rows: {', '.join(tried)}. Chosen: {', '.join(chosen)}."
        text += f"\n{line.replace('learning_rate=', '')}\n"
    return text
