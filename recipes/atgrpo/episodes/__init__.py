"""AT-GRPO on what plain GRPO trains on: tools, an environment, or the user's own agent."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from ....common.data.questions import Question
from ....common.episodes.episode import Call, Episode
from ....common.grpo import GRPO
from ....common.method import Method, rewarded_groups
from ....common.model_interface import Sampler
from ....common.samples import Group, Sample
from ....common.system.errors import UserError
from ....common.task import Ability, Step
from ..rollout import CHOSEN, best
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
        self, problems: Sequence[Question], sampler: Sampler, step: Step, scripts: Sequence[Sequence[Sample]] = ()
    ) -> list[Group]:
        """K whole episodes of each problem, with their rewards. One that is unscored has none."""
        assert self.task.episodes
        with self.task.episodes.replaying(scripts):
            return rewarded_groups(self.task, problems, sampler, step, self.settings.group_size)

    def _by_turn(self, problems: Sequence[Question], sampler: Sampler, step: Step) -> list[Group]:
        """Each turn's K episodes replay the chosen earlier turns, and play on to the end.

        They share what those turns earned, so their rewards differ by what this turn's reply led to.
        """
        trees: list[list[Group]] = [[] for _ in problems]
        scripts: dict[int, list[Sample]] = {place: [] for place in range(len(problems))}
        for turn in range(self.settings.turns):
            if not scripts:
                break
            played = self._played([problems[place] for place in scripts], sampler, step, list(scripts.values()))
            places, scripts = list(scripts), {}
            for place, whole in zip(places, played, strict=True):
                reached = [own for own in whole.samples if own.reward is not None and len(_calls(own)) > turn]
                if not reached:
                    continue
                samples = [_reply(_calls(own)[turn], own) for own in reached]
                chosen = best([own.reward or 0.0 for own in reached]) if self.settings.continuation == "best" else 0
                samples[chosen].label, tree = CHOSEN, trees[place]
                tree.append(
                    replace(whole, samples=samples, name=f"turn {turn + 1}", parent=tree[-1].name if tree else None)
                )
                step.tally.add("episode/replay_differs", len({sample.prompt for sample in samples}) > 1)
                if len(calls := _calls(reached[chosen])) > turn + 1:
                    scripts[place] = [call.sample for call in calls[: turn + 1]]
        return [group for tree in trees for group in tree]

    def _by_role(self, problems: Sequence[Question], sampler: Sampler, step: Step) -> list[Group]:
        """An agent cannot be branched. Each role's calls carry their episode's reward, which counts once."""
        groups, trained = [], self.policies()
        for whole in self._played(problems, sampler, step):
            roles: dict[str, list[Sample]] = {}
            for number, own in enumerate(whole.samples, 1):
                for call in _calls(own):
                    sample = replace(_reply(call, own), episode=number, label=f"episode {number}")
                    sample.compared = trained[call.policy]
                    roles.setdefault(call.role, []).append(sample)
            groups += [
                replace(whole, samples=samples, name=role, info=whole.info | {"role": role})
                for role, samples in sorted(roles.items())
            ]
        return groups


class EpisodeTree(GRPO):
    name = "atgrpo"
    title = "AT-GRPO"
    paper = "arXiv 2510.11062"
    summary = "Branches an episode at every turn, and compares an agent's episodes role by role."
    settings_type = EpisodeTreeSettings
    settings: EpisodeTreeSettings
    baselines = ("grpo",)
    methods = (TreeOverEpisodes,)

    def lacks(self, ability: Ability) -> str | None:
        return "its groups are single turns or roles, which do not end in an answer"

    def check_other_prompts(self, method: str) -> None:
        if self.settings.sampling == "tree":
            raise UserError(f"{self.name} compares turns, which all need one prompt. Use grpo, or drop --with.")
        super().check_other_prompts(method)


def _calls(attempt: Sample) -> list[Call]:
    return cast(Episode, attempt.source).calls


def _reply(call: Call, attempt: Sample) -> Sample:
    """One call as a sample of its own, with what its episode earned."""
    return replace(call.sample, reward=attempt.reward, answer=attempt.answer, info=dict(attempt.info), values={})
