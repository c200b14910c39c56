"""Tree sampling over a single model's episodes: a group for each turn, or for each role of an agent."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from ....common.data.questions import Question
from ....common.episodes.episode import Call, Episode
from ....common.grpo import GRPO
from ....common.method import Method, rewarded_groups
from ....common.model_interface import Sampler
from ....common.samples import Group, Sample
from ....common.task import Step
from ..method import choose
from .config import EpisodeTreeSettings


class TreeOverEpisodes(Method[EpisodeTreeSettings, Question]):
    task: GRPO

    def policies(self) -> dict[str, bool]:
        if self.settings.policies == "shared":
            return super().policies()
        return {name: not role.frozen for name, role in self.settings.roles.items()}

    def samples_per_problem(self) -> int:
        branches = self.settings.sampling == "tree" and not self.settings.agent
        return self.settings.group_size * (self.settings.turns if branches else 1)

    def rollout(self, problems: Sequence[Question], sampler: Sampler, step: Step[Question]) -> list[Group]:
        if self.settings.sampling == "trajectory":
            return super().rollout(problems, sampler, step)
        return (self._by_role if self.settings.agent else self._by_turn)(problems, sampler, step)

    def _played(
        self, problems: Sequence[Question], sampler: Sampler, step: Step, prefixes: Sequence[Sequence[Sample]] = ()
    ) -> list[Group]:
        """K whole episodes of each problem, with their rewards. An episode that could not be scored has none."""
        assert self.task.episodes
        with self.task.episodes.replaying(prefixes):
            return rewarded_groups(self.task, problems, sampler, step, self.settings.group_size)

    def _by_turn(self, problems: Sequence[Question], sampler: Sampler, step: Step) -> list[Group]:
        """Each turn's K episodes replay the chosen earlier turns, and play on to the end.

        The earlier turns earn the same in all K, so the rewards differ only from this turn's reply on.
        """
        trees: list[list[Group]] = [[] for _ in problems]
        prefixes: dict[int, list[Sample]] = {index: [] for index in range(len(problems))}
        for turn in range(self.settings.turns):
            if not prefixes:
                break
            played = self._played([problems[index] for index in prefixes], sampler, step, list(prefixes.values()))
            indices, prefixes = list(prefixes), {}
            for index, group in zip(indices, played, strict=True):
                reached = [s for s in group.samples if s.reward is not None and len(_calls(s)) > turn]
                if not reached:
                    continue
                samples = [_reply(_calls(attempt)[turn], attempt) for attempt in reached]
                chosen, tree = choose(samples, self.settings.continuation), trees[index]
                tree.append(
                    replace(group, samples=samples, name=f"turn {turn + 1}", parent=tree[-1].name if tree else None)
                )
                step.tally.add("episode/replay_differs", len({sample.prompt for sample in samples}) > 1)
                if len(calls := _calls(reached[chosen])) > turn + 1:
                    prefixes[index] = [call.sample for call in calls[: turn + 1]]
        return [group for tree in trees for group in tree]

    def _by_role(self, problems: Sequence[Question], sampler: Sampler, step: Step) -> list[Group]:
        """An agent cannot be branched. Each role's calls carry their episode's reward, which counts once."""
        groups, trained = [], self.policies()
        for group in self._played(problems, sampler, step):
            roles: dict[str, list[Sample]] = {}
            for number, attempt in enumerate(group.samples, 1):
                for call in _calls(attempt):
                    sample = replace(_reply(call, attempt), episode=number, label=f"episode {number}")
                    sample.compared = trained[call.policy]
                    roles.setdefault(call.role, []).append(sample)
            groups += [
                replace(group, samples=samples, name=role, info=group.info | {"role": role})
                for role, samples in sorted(roles.items())
            ]
        return groups


def _calls(attempt: Sample) -> list[Call]:
    return cast(Episode, attempt.source).calls


def _reply(call: Call, attempt: Sample) -> Sample:
    """One model call as a separate sample, with its episode's reward."""
    return replace(call.sample, reward=attempt.reward, answer=attempt.answer, info=dict(attempt.info), values={})
