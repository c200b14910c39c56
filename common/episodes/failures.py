"""Failed episodes: the reward of those that the model broke, and detecting faults in the user's code."""

from collections.abc import Iterable, Sequence

from ..samples import Group
from ..system.errors import RunError, log
from .episode import Episode

MAX_FAILURES_IN_A_ROW = 64
"""Stop the run after this many consecutive episodes raise, once the code has been seen to work."""


def is_broken(source: object) -> bool:
    return isinstance(source, Episode) and source.broken


def rank_last(groups: Sequence[Group], failure_reward: float | None) -> None:
    """Give broken episodes `failure_reward`, or else the group's worst reward minus its range (1 if tied)."""
    below: dict[Group, float] = {}
    for group in groups:
        if finished := [s.reward for s in group.members if s.reward is not None and not is_broken(s.source)]:
            below[group] = min(finished) - (max(finished) - min(finished) or 1.0)
    broken = [(group, sample) for group in groups for sample in group.members if is_broken(sample.source)]
    tied = floor(below.get(group) for group, _ in broken)  # For all-broken groups; only logged.
    for group, sample in broken:
        sample.reward = below.get(group, tied) if failure_reward is None else failure_reward


def floor(rewards: Iterable[float | None]) -> float:
    """Zero, or the lowest reward where that is less."""
    return min([0.0, *(reward for reward in rewards if reward is not None)])


class FailureCheck:
    """Stops a run whose episodes fail because of the user's code rather than the model."""

    def __init__(self) -> None:
        self.has_worked = False
        self._in_a_row = 0
        self._told = False

    def __call__(self, episodes: Sequence[Episode], may_all_fail: bool = False) -> None:
        """With `may_all_fail`, the model is not yet expected to give any usable reply."""
        if unscored := [episode.error for episode in episodes if episode.unscored]:
            told = f"{len(unscored):,} of {len(episodes):,} episodes failed"
            if 2 * len(unscored) > len(episodes):
                raise RunError(f"{told}. Correct the cause. The first:\n{unscored[0]}")
            log.warning(f"{told}, and are not scored. The first: {_last_line(unscored[0])}")
        if not episodes or not all(episode.error for episode in episodes):
            self.has_worked, self._in_a_row = True, 0
        elif self.has_worked or not may_all_fail:
            self._in_a_row += len(episodes)
            if not self.has_worked or self._in_a_row >= MAX_FAILURES_IN_A_ROW:
                raise RunError(
                    f"{self._in_a_row:,} of {self._in_a_row:,} episodes failed. Correct the cause. If it is that the "
                    "model never gives a usable reply, teach it one with --demonstrations, or catch the error and "
                    f"give a reward. The first:\n{episodes[0].error}"
                )
        if not self._told and (crashed := [episode.error for episode in episodes if episode.broken and episode.error]):
            self._told = True
            log.warning(
                f"{len(crashed):,} of {len(episodes):,} episodes failed after a reply, and such episodes count against "
                f"the model. Raise grpo_recipes.Unscorable where it is not at fault. "
                f"The first: {_last_line(crashed[0])}"
            )


def _last_line(error: str) -> str:
    return error.splitlines()[-1][:300]
