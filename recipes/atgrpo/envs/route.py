"""Rewards for moves along a shortest solution and against deadlocks. The checks are the paper's, the formulas ours.

A distance is the number of moves in a position's shortest solution, and None in a deadlock.
"""

Distance = int | None
FARTHEST = 2.0
"""Cap on the remaining distance, as a multiple of the starting one. A deadlock counts as this."""


def progress(before: Distance, after: Distance, first: int) -> float:
    """The team's reward: the share of the first distance that a list removed, and 1 more for solving.

    Over an episode it adds up to where the team ended, so no detour earns anything.
    """
    start, end = (FARTHEST if moves is None else min(moves / first, FARTHEST) for moves in (before, after))
    return start - end + (after == 0)


def directness(before: Distance, after: Distance, played: int, allowed: int) -> float:
    """1 for a list that follows a shortest solution as far as a turn allows, and −1 for one that makes a deadlock."""
    if before is None:
        return 0.0
    if after is None:
        return -1.0
    return max(-1.0, min(1.0, (before - after) / max(played, min(before, allowed))))


def local_reward(legal: float, direct: float) -> float:
    """0.1 for being well-formed + 0.1 × the share of legal moves + 0.8 × directness."""
    return 0.1 + 0.1 * legal + 0.8 * direct
