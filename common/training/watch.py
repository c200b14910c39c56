"""Warnings that a run learns nothing or is collapsing. What they remember is JSON in the recipe's state."""

import math
from collections import Counter
from itertools import combinations
from statistics import fmean
from typing import Any

from ..metrics import Tally
from ..samples import Group
from ..settings import CollapseSettings

WINDOW = 5
"""Rollouts that a symptom must last. A shorter run is judged at its end."""
MOSTLY = 0.9
SURE, SUSPECT = 5, 2.5
"""Standard errors by which the reward must fall to be called a collapse, and to cast doubt on a checkpoint."""
SIGNALS = (
    "tied_groups",
    "same_answer",
    "truncated",
    "reward",
    "majority_share",
    "length",
    "parse_rate",
    "repeated_answer",
)


def track_answers(groups: list[Group], tally: Tally) -> None:
    """Log `same_answer`: how often replies agree although their problems differ, in their known answers too."""
    given = [(group, Counter(sample.answer or sample.text for sample in group.members)) for group in groups[:64]]
    for (one, first), (other, second) in combinations(given, 2):
        if one.problem != other.problem and one.name == other.name and (not one.answer or one.answer != other.answer):
            same = sum(count * second[answer] for answer, count in first.items())
            tally.add("same_answer", same, first.total() * second.total())


def symptoms(means: dict[str, float], moved: bool, supervised: bool) -> dict[str, str]:
    """`moved`: some step so far had a gradient. `supervised`: a term other than the rewards' is teaching."""
    found = {}
    if means.get("same_answer", 0) >= MOSTLY:
        found["collapse"] = (
            f"answers have collapsed onto one: replies to different problems agree {means['same_answer']:.0%} of the "
            "time. Lower learning_rate, or raise problems or kl_weight."
        )
    if means.get("tied_groups", 0) >= MOSTLY and not supervised:
        found["tied"] = (
            f"{means['tied_groups']:.0%} of the groups stay tied (mean reward {means.get('reward', 0):.2f}), so they "
            "teach nothing. If the task is not simply solved, raise group_size or temperature, or start from a model "
            "that sometimes succeeds. Where answers are known, expo learns without any success."
        )
    if not moved:
        found["still"] = (
            "the gradient has been zero throughout, so the model has not changed. Read rollouts/ to see why rewards "
            "do not differ: the checker may not fit the answers, or the task may be out of this model's reach."
        )
    if means.get("truncated", 0) > 0.5:
        found["truncated"] = (
            f"{means['truncated']:.0%} of the replies are cut off. Raise max_new_tokens, or ask for shorter replies."
        )
    return found


def drifts(first: dict[str, float], now: dict[str, float], change: float) -> dict[str, str]:
    """How the replies have gone wrong between two averages. Rising agreement alone is also what success does."""

    def fell(name: str) -> bool:
        """A share that was small to begin with falls by chance."""
        return name in first and name in now and first[name] - now[name] > change * max(first[name], 0.5)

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


def _reward_fall(state: dict[str, Any], window: int) -> tuple[float, float, float]:
    """The best mean of a window, the latest, and the standard error of such a difference."""
    course, now = state.get("rewards"), _means(state["watch"]["recent"][-window:]).get("reward")
    if not course or now is None or course["peak"] is None:
        return 0, 0, 0
    variance = course["squared_steps"] / (2 * max(course["count"] - 1, 1))  # A trend barely adds to it.
    return course["peak"], now, math.sqrt(2 * variance / window) + 1e-9


def _follow_reward(state: dict[str, Any], reward: float, window: int) -> None:
    course = state.setdefault("rewards", {"count": 0, "squared_steps": 0.0, "last": reward, "peak": None})
    course["squared_steps"] += (reward - course["last"]) ** 2
    course.update(count=course["count"] + 1, last=reward)
    if course["count"] >= window:
        now = _means(state["watch"]["recent"][-window:])["reward"]
        course["peak"] = now if course["peak"] is None else max(now, course["peak"])


def _collapses(state: dict[str, Any], settings: CollapseSettings) -> dict[str, str]:
    first, now = _means(state["first_signals"]), _means(state["watch"]["recent"][-settings.window :])
    found = drifts(first, now, settings.change)
    peak, reward, error = _reward_fall(state, settings.window)
    below_start = error and first.get("reward", reward) - reward > SURE * error
    if below_start or peak - reward > max(SURE * error, settings.change * abs(peak)):
        found["falling"] = f"the reward has fallen from {peak:.3g} to {reward:.3g}"
    return found


def looks_well(state: dict[str, Any], settings: CollapseSettings) -> bool:
    """Whether the latest rollouts are not even halfway to a collapse."""
    now = _means(state["watch"]["recent"][-settings.window :])
    peak, reward, error = _reward_fall(state, settings.window)
    drifting = drifts(_means(state["first_signals"]), now, settings.change / 2)
    return not drifting and peak - reward <= SUSPECT * error and now.get("same_answer", 0) < MOSTLY


def _means(rollouts: list[dict[str, float]]) -> dict[str, float]:
    series = {name: [rollout[name] for rollout in rollouts if name in rollout] for name in SIGNALS}
    return {name: fmean(values) for name, values in series.items() if values}


def watch(
    metrics: dict[str, float],
    norm: float,
    supervised: bool,
    last: bool,
    state: dict[str, Any],
    collapse: CollapseSettings,
) -> list[str]:
    """The warnings after one more step, each given once in a run. `state["collapsed"]` holds until a recovery."""
    memory = state.setdefault("watch", {"recent": [], "moved": False, "told": []})
    first, recent, window = state.setdefault("first_signals", []), memory["recent"], collapse.window
    memory["moved"] = memory["moved"] or norm > 0
    if "tied_groups" in metrics:
        recent.append({name: metrics[name] for name in SIGNALS if name in metrics})
        first += recent[-1:] if len(first) < window else []
        del recent[: -max(WINDOW, 2 * window)]
        if window and "reward" in metrics:
            _follow_reward(state, metrics["reward"], window)
    means = _means(recent[-WINDOW:])
    if recent and recent[-1].get("truncated", 1) <= 0.5:  # Training often shortens the replies by itself.
        means.pop("truncated")
    found = symptoms(means, memory["moved"], supervised) if len(recent) >= WINDOW or last else {}
    falls = _collapses(state, collapse) if window and len(recent) >= 2 * window else {}
    for name, text in falls.items():
        found[name] = (
            f"the run may be collapsing: {text}. Read the latest file in rollouts/. To steady a run, lower "
            f"learning_rate, or raise {'votes' if 'majority_share' in metrics else 'problems'} or kl_weight."
        )
    began_alike = _means((first or recent)[:1]).get("same_answer", 0) >= MOSTLY  # Then training is not the cause.
    if falls or ("collapse" in found and not began_alike):
        state["collapsed"] = True
    elif state.get("collapsed") and looks_well(state, collapse):
        state["collapsed"] = False
    new = {name: text for name, text in found.items() if name not in memory["told"]}
    memory["told"] += new
    return list(new.values())
