"""Which problems a rollout gets: shuffled epochs, each file's or task's share, and fewer of those that keep tying."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import count, islice
from typing import Any

import numpy as np

from ..data.grouping import file_names
from ..samples import Group
from ..settings import Settings
from ..system import world
from ..system.seeds import derive

Pool = tuple[list[Any], float]
"""Problems that are shuffled together, and their share of a rollout."""
TIES = "ties"
"""The key in the recipe's state, which every checkpoint holds."""


def pools_of(problems: list[Any], settings: Settings) -> list[Pool]:
    """One for each file under `data_weights`, and otherwise one for each task."""
    if len(settings.data_weights) > 1:
        named = zip(file_names(settings.data), settings.data_weights, strict=True)
        pools = [([problem for problem in problems if problem.from_file == name], share) for name, share in named]
    else:
        shares = {name: entry["share"] for name, entry in getattr(settings, "tasks", {}).items()}
        pools = [([problem for problem in problems if problem.from_task == name], n) for name, n in shares.items()]
    return [pool for pool in pools if all(pool)] or [(problems, 1)]


def apportioned(total: int, weights: Sequence[float]) -> list[int]:
    """How many of the first `total` draws each pool gets, by Sainte-Laguë's rule. No count falls as `total` grows."""
    counts = [max(0, int(total * weight / sum(weights)) - len(weights)) for weight in weights]
    while sum(counts) < total:
        counts[min(range(len(counts)), key=lambda pool: (counts[pool] + 0.5) / weights[pool])] += 1
    return counts


class ProblemOrder:
    """An endless run of shuffled epochs for each pool. A rollout may span two, so no row is ever dropped."""

    def __init__(self, problems: list[Any], per_rollout: int, seed: int, pools: Sequence[Pool] = ()) -> None:
        self.pools, self.per_rollout, self.seed = pools or [(problems, 1)], per_rollout, seed
        self._shuffle = lru_cache(maxsize=64)(self._shuffled)

    def _shuffled(self, pool: int, attempt: int, epoch: int) -> np.ndarray:
        seed = derive(self.seed, attempt, epoch, *[pool] * (pool > 0))
        return np.random.default_rng(seed).permutation(len(self.pools[pool][0]))

    def _walk(self, pool: int, attempt: int, start: int) -> Iterator[tuple[int, Any]]:
        """A pool's problems from position `start` of its epochs, each with its position."""
        problems = self.pools[pool][0]
        for position in count(start):
            epoch, index = divmod(position, len(problems))
            yield position, problems[self._shuffle(pool, attempt, epoch)[index]]

    def _spans(self, rollout: int) -> Iterable[tuple[int, int]]:
        """For each pool, how many problems it has given before and after this rollout."""
        weights = [weight for _, weight in self.pools]
        return zip(*(apportioned(n * self.per_rollout, weights) for n in (rollout, rollout + 1)), strict=True)

    def draw(self, rollout: int, attempt: int = 0) -> list[Any]:
        """This process's problems. Each attempt of dynamic sampling has an order of its own."""
        chosen = [
            problem
            for pool, (start, end) in enumerate(self._spans(rollout))
            for _, problem in islice(self._walk(pool, attempt, start), end - start)
        ]
        return chosen[world.rank() :: world.size()]

    def upcoming(self, rollout: int, rollouts: int) -> list[Any]:
        return [problem for number in range(rollout, rollout + rollouts) for problem in self.draw(number)]

    def note(self, groups: Sequence[Group]) -> None:
        """Sees what was sampled. With `rollout_lag`, this runs beside the update."""

    def advance(self, rollout: int) -> None:
        """Called by all processes together, once a rollout is complete and before the next is drawn."""


class FewerTies(ProblemOrder):
    """Passes over a problem whose last k draws all tied, with probability 1 − max(2⁻ᵏ, `tied_weight`).

    Every process holds the same streaks and positions, so all agree on each draw.
    """

    def __init__(self, problems: list[Any], settings: Settings, state: dict[str, Any]) -> None:
        super().__init__(problems, settings.problems, settings.seed, pools_of(problems, settings))
        self.settings, self.state = settings, state

    @property
    def _memory(self) -> dict[str, Any]:
        return self.state.setdefault(TIES, {"streaks": {}, "positions": {}, "noted": []})

    def _take(self, rollout: int, attempt: int, positions: dict[str, int]) -> list[Any]:
        """All processes' problems. Moves `positions` past them."""
        chosen, streaks = [], self._memory["streaks"]
        for pool, (start, end) in enumerate(self._spans(rollout)):
            walk, key = self._walk(pool, attempt, positions.get(f"{pool}/{attempt}", start)), f"{pool}/{attempt}"
            for _ in range(start, end):
                for position, problem in walk:
                    streak = streaks.get(f"{problem.from_file}/{problem.id}", 0)
                    chance = max(0.5**streak, self.settings.tied_weight)
                    if derive(self.seed, TIES, key, position) % 2**20 < chance * 2**20:
                        break
                chosen.append(problem)
                positions[key] = position + 1
        return chosen

    def draw(self, rollout: int, attempt: int = 0) -> list[Any]:
        return self._take(rollout, attempt, dict(self._memory["positions"]))[world.rank() :: world.size()]

    def upcoming(self, rollout: int, rollouts: int) -> list[Any]:
        """Exact for this rollout. Later ones are as they will be if no streak changes."""
        positions = dict(self._memory["positions"])
        drawn = (self._take(number, 0, positions) for number in range(rollout, rollout + rollouts))
        return [problem for chosen in drawn for problem in chosen[world.rank() :: world.size()]]

    def note(self, groups: Sequence[Group]) -> None:
        """A problem has tied if none of its groups has differing rewards or a supervised target."""
        tied: dict[str, bool] = {}
        for group in groups:
            key = f"{group.info.get('file', '')}/{group.problem}"
            tied[key] = tied.get(key, True) and group.tied and not any(sample.taught for sample in group.samples)
        self._memory["noted"] += map(list, tied.items())

    def advance(self, rollout: int) -> None:
        memory = self._memory
        for attempt in range(1 + self.settings.dynamic_sampling):
            self._take(rollout, attempt, memory["positions"])
        for key, tied in (pair for noted in world.gather(memory["noted"]) for pair in noted):
            streak = memory["streaks"].pop(key, 0)
            memory["streaks"] |= {key: streak + 1} if tied else {}
        memory["noted"] = []


def order_for(problems: list[Any], settings: Settings, state: dict[str, Any]) -> ProblemOrder:
    if settings.tied_weight < 1:
        return FewerTies(problems, settings, state)
    return ProblemOrder(problems, settings.problems, settings.seed, pools_of(problems, settings))
