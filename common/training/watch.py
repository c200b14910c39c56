"""Noticing that a run learns nothing, or the wrong thing. All memory is JSON in the recipe's state."""

from collections import Counter
from itertools import combinations
from statistics import fmean
from typing import Any

from ..metrics import Tally
from ..samples import Group

WINDOW = 5
"""Rollouts that a symptom must last. A shorter run is judged at its end."""
MOSTLY = 0.9
SIGNALS = ("tied_groups", "same_answer", "truncated", "reward")


def track_answers(groups: list[Group], tally: Tally) -> None:
    """Log `same_answer`: how often replies agree although their problems differ, in their known answers too."""
    given = [(group, Counter(sample.answer or sample.text for sample in group.members)) for group in groups[:64]]
    for (one, first), (other, second) in combinations(given, 2):
        gold = one.info.get("answer")
        if one.problem != other.problem and one.name == other.name and (not gold or gold != other.info.get("answer")):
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


def watch(metrics: dict[str, float], norm: float, supervised: bool, last: bool, state: dict[str, Any]) -> list[str]:
    """Takes in one step. Each symptom is reported once in a run."""
    memory = state.setdefault("watch", {"recent": [], "moved": False, "told": []})
    memory["moved"] = memory["moved"] or norm > 0
    if "tied_groups" in metrics:
        memory["recent"] = [*memory["recent"], {name: metrics[name] for name in SIGNALS if name in metrics}][-WINDOW:]
    if len(memory["recent"]) < WINDOW and not last:
        return []
    series = {name: [rollout[name] for rollout in memory["recent"] if name in rollout] for name in SIGNALS}
    means = {name: fmean(values) for name, values in series.items() if values}
    new = {k: text for k, text in symptoms(means, memory["moved"], supervised).items() if k not in memory["told"]}
    memory["told"] += new
    return list(new.values())
