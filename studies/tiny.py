"""A tiny task's section of the results page, from the comparison that `make reproduce` left."""

import textwrap

from grpo_recipes.common.resolving import upgrades
from grpo_recipes.common.runs.compare.tables import at_edge, over_seeds, paired

from .study import Json

INTRODUCTION = """\
**These tables illustrate the methods, and are no evidence for them.** Each task was shaped until its method's
mechanism showed, on models of under a million parameters. Only the learning rate is tuned for each variant, on
validation rows; the other settings were chosen for the method.

Scores are the last step's, in percent: mean ± standard deviation over seeds 0–4, on one AMD EPYC core.
Variants get equal steps, and tokens are sampled plus trained. The tiny models are trained on first use and depend on
rounding, so scores may differ by ten points or more. The [95% intervals](comparing.md#intervals) leave that out."""
WITHOUT_A_MODEL = {"atgrpo": "random_legal_success", "convrec": "popularity_recall@5", "trimpi": "blind_guess"}
GUESSES = {
    "brrm": "50.0 (a coin)",
    "expo": f"{100 / 3**4:.1f} (a random answer)",
    "spine": f"{100 / 6**3:.1f} (a random answer)",
}


def _rate(trial: Json) -> str:
    return str(trial["set"][0].partition("=")[2])


def _row(name: str, summary: Json) -> str:
    result, headline, trials = summary["variants"][name], summary["headline"], summary["sweep"]["trials"]
    scores = zip(summary["seeds"], result["after"][headline]["values"], strict=True)
    collapsed = result.get("collapsed", ())
    chosen = (trial for trial in trials if trial["chosen"] and trial["variant"] == name)
    cells = [
        f"`{name}`",
        *(over_seeds(False, result[when].get(headline)) for when in ("before", "after")),
        " / ".join(f"{100 * score:.1f}" + " (collapsed)" * (seed in collapsed) for seed, score in scores),
        next((_rate(trial) + " (at the edge)" * bool(at_edge(trial, trials)) for trial in chosen), "not swept"),
        f"{(result['tokens_sampled'] or 0) + (result['tokens_trained'] or 0):,.0f}",
        paired(False, summary["differences"][name]) if name in summary["differences"] else "",
    ]
    return f"| {' | '.join(cells)} |"


def section(stored: Json) -> str:
    summary = upgrades.comparison(stored)
    method, sweep = summary["method"], summary["sweep"]
    if metric := WITHOUT_A_MODEL.get(method):
        plain = f"{100 * summary['variants'][method]['after'][metric]['mean']:.1f} (`{metric}`)"
    else:
        plain = GUESSES[method]
    about = (
        f"{summary['headline']} on {summary['n']:,} problems. Without a model: {plain}. "
        f"Rates tried on {sweep['n']:,} rows: {', '.join(dict.fromkeys(map(_rate, sweep['trials'])))}."
    )
    table = [
        "| Variant | Before | After | Each seed | Rate | RL tokens | The method's lead |",
        "|---" * 7 + "|",
        *(_row(name, summary) for name in summary["variants"]),
    ]
    heading = f"### [{summary['title']}](../recipes/{method}/README.md)"
    return "\n\n".join([heading, textwrap.fill(about, 120), "\n".join(table)])
