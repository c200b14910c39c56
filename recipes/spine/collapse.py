"""Noticing, without labels, that a run is collapsing. All memory is JSON in the recipe's state."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from ...common.data.questions import Question
from ...common.metrics import Tally
from ...common.samples import Group
from ...common.seeds import derive
from .config import CollapseSettings
from .voting import spelling

REMEMBERED = 32
"""Questions whose majority answers a new one is compared with."""
SIGNALS = ("majority_share", "length", "parse_rate", "repeated_answer")


def track_answers(problems: Sequence[Question], groups: Sequence[Group], state: dict[str, Any], tally: Tally) -> None:
    """Log `repeated_answer`: how often two different questions get the same majority answer."""
    recent = state.setdefault("recent_answers", [])
    for problem, group in zip(problems, groups, strict=True):
        if (winner := group.info["majority"]) is not None:
            key, answer = derive(problem.identity()), spelling(winner)
            recent[:] = [entry for entry in recent if entry[0] != key][-REMEMBERED:]
            tally.add("repeated_answer", sum(other == answer for _, other in recent), len(recent))
            recent.append([key, answer])


def symptoms(first: dict[str, float], now: dict[str, float], change: float) -> dict[str, str]:
    """What has gone wrong between two averages of the signals. Rising agreement alone is also what success does."""

    def fell(name: str) -> bool:
        return now[name] < (1 - change) * first[name]

    def rose(name: str) -> bool:
        return name in first and name in now and now[name] > first[name] + change * (1 - first[name])

    def moved(name: str) -> str:
        return f"{name} {first[name]:.2f} → {now[name]:.2f}"

    found = {}
    if fell("length") and rose("majority_share"):
        found["shrinking"] = f"responses shrink as they agree more ({moved('length')}, {moved('majority_share')})"
    if rose("repeated_answer"):
        found["repeating"] = f"different questions get the same answer ({moved('repeated_answer')})"
    if fell("parse_rate"):
        found["unparsed"] = f"fewer responses hold an answer ({moved('parse_rate')})"
    elif fell("majority_share"):
        found["scattering"] = f"the votes scatter ({moved('majority_share')})"
    return found


def _means(rollouts: list[dict[str, float]]) -> dict[str, float]:
    series = {name: [rollout[name] for rollout in rollouts if name in rollout] for name in SIGNALS}
    return {name: fmean(values) for name, values in series.items() if values}


def warning(metrics: dict[str, float], state: dict[str, Any], settings: CollapseSettings) -> str | None:
    """Takes in one rollout's metrics. Each symptom is reported once in a run."""
    if not settings.window:
        return None
    first, latest, told = (state.setdefault(name, []) for name in ("first_signals", "latest_signals", "warned"))
    (first if len(first) < settings.window else latest).append({n: metrics[n] for n in SIGNALS if n in metrics})
    del latest[: -settings.window]
    if len(latest) < settings.window:
        return None
    new = {k: text for k, text in symptoms(_means(first), _means(latest), settings.change).items() if k not in told}
    if not new:
        return None
    told += new
    return (
        f"the run may be collapsing: {'; '.join(new.values())}. Read the latest file in rollouts/. "
        "To steady a run, lower learning_rate, or raise votes or kl_weight."
    )
