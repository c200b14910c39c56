"""Episode rewards for training and evaluation, from the environment, the agent, reward functions or the checker."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from ..credit import penalise_truncated
from ..data.questions import Question
from ..episodes.environments import checked_reward
from ..episodes.episode import Episode
from ..episodes.failures import floor, rank_last
from ..episodes.returns import NumberReader
from ..grading.rewards import Reply
from ..metrics import Metrics
from ..samples import Group, Sample
from ..settings.fields import fill
from ..system.errors import UserError
from ..task import Output, Step
from .rewarding import Parts, Rewarder

_BROKEN = "(broken)"
"""The key under which a broken episode's total reward is stored."""


def finished(samples: Sequence[Sample]) -> list[Sample]:
    return [sample for sample in samples if not (sample.source.broken or sample.source.unscored)]


class EpisodeRewarder(Rewarder):
    _earns = False
    """Whether the last evaluation had rewards, so that one in which every episode broke has them too."""

    @property
    def has_rewards(self) -> bool:
        return self.settings.self_contained or super().has_rewards

    @property
    def reward_arguments(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("environments",) if self.settings.env else ()

    def reply(self, problem: Question, sample: Sample) -> Reply:
        episode: Episode = sample.source
        messages = [{name: value for name, value in turn.items() if name != "reward"} for turn in episode.transcript]
        extras = dict.fromkeys(self.reward_arguments, episode.environment)
        reply = replace(super().reply(problem, sample), messages=messages, extras=extras, earned=self.earned(episode))
        if not (self.settings.env and episode.calls):
            return reply
        shown = episode.calls[0].conversation  # With the environment's opening.
        return replace(reply, shown=shown, prompt=[message.as_dict() for message in shown])

    def placeholder(self, problem: Question) -> Reply:
        reply = super().placeholder(problem)
        return replace(reply, messages=[{"role": "assistant", "content": reply.text}])

    def earned(self, episode: Episode) -> dict[str, float | None]:
        return {} if episode.reward is None else {"agent" if self.settings.agent else "environment": episode.reward}

    # What an agent returns

    @cached_property
    def numbers(self) -> NumberReader:
        return NumberReader(self.settings.agent_returns)

    def read_numbers(self, played: Sequence[tuple[Question, Episode]], predicting: bool) -> None:
        """Each number that an agent returned becomes its episode's answer, or its reward."""
        reader = self.numbers
        are_answers = reader.are_answers([(episode, p.answer) for p, episode in played], predicting)
        for problem, episode in played:
            if not isinstance(number := episode.returned, float | bool):
                continue
            if are_answers:
                written = str(number) if isinstance(number, bool) else f"{number:.15g}"
                episode.answer = fill(self.task.checker_for(problem).template, answer=written).strip()
            else:
                episode.reward = checked_reward(number, "The agent")
                episode.answer = "" if reader.gave_text else episode.answer  # It returned no answer this time.

    # Training

    def reward_groups(self, problems: Sequence[Question], groups: Sequence[Group], step: Step[Question]) -> None:
        """Rewards see only the episodes that finished."""
        whole = [replace(group, samples=finished(group.samples)) for group in groups]
        pairs = [(problem, group) for problem, group in zip(problems, whole, strict=True) if group.samples]
        if pairs:
            super().reward_groups([problem for problem, _ in pairs], [group for _, group in pairs], step)
        for problem, group in zip(problems, groups, strict=True):
            group.answer = problem.answer
        if pairs and self.settings.self_contained and not self.settings.reward:
            self._reward_by_checker([(problem, sample) for problem, group in pairs for sample in group.samples])
        rank_last(groups, self.settings.failure_reward)

    def _reward_by_checker(self, attempts: Sequence[tuple[Question, Sample]]) -> None:
        """Use the checker for an agent's text answer, and for all episodes if nothing else rewards them."""
        unrewarded = all(sample.source.reward is None for _, sample in attempts)
        if unrewarded and self.settings.distill.enabled and all(problem.answer is None for problem, _ in attempts):
            return  # The teacher is the only signal.
        if unrewarded and all(problem.answer is None and not sample.source.ran_out_of for problem, sample in attempts):
            raise UserError(
                "Nothing rewards these episodes. Give the rows answers, add a --reward, or let the environment "
                "have a get_reward() or the agent return a number."
            )
        for problem, sample in attempts:
            if unrewarded or isinstance(sample.source.returned, str):
                sample.reward = self.task.reward(problem, sample)
                penalise_truncated([sample], self.settings.truncation_penalty)

    # Evaluation

    def metrics(self, problems: Sequence[Question], outputs: Sequence[Output]) -> Metrics:
        """The reward metrics. Empty where only the checker scores, since `accuracy` already covers that."""
        pairs = list(zip(problems, outputs, strict=True))
        checked = any(output.get("agent_answered") and problem.answer is not None for problem, output in pairs)
        broken = any("broken" in output for output in outputs)
        expected = self._earns or self.task.headline == "mean_reward" or all(p.answer is None for p in problems)
        earned = any("earned" in output for output in outputs) or (broken and expected)
        self._earns = earned and not checked
        if not (self.settings.reward or self._earns):
            return {}
        metrics = super().metrics(problems, self._with_broken(pairs) if broken else outputs)
        metrics.pop(f"mean_reward/{_BROKEN}", None)
        return metrics

    def _with_broken(self, pairs: Sequence[tuple[Question, Output]]) -> list[Output]:
        """Each row's rewards. A broken episode gets `failure_reward`, or else 0 or the lowest of any finished one."""
        empty: Output = {"rewards": [], "logged": {}, "rewarded_by": self._rewards_key}
        rows = [output if output.get("rewarded_by") == self._rewards_key else empty for _, output in pairs]
        stale = {
            place: [reply for reply, broken in zip(self._saved(p, o), broken_in(o), strict=True) if not broken]
            for place, (p, o) in enumerate(pairs)
            if rows[place] is empty and not all(broken_in(o))
        }
        for place, row in zip(stale, self._rewarded(list(stale.values())) if stale else (), strict=True):
            rows[place] = row
        given = [parts for row in rows for parts in row["rewards"]]
        names, total = dict.fromkeys(name for parts in given for name in parts), self.settings.failure_reward
        worst: Parts = {name: floor(parts.get(name) for parts in given) for name in names}
        worst[_BROKEN] = floor(map(self._total, given)) if total is None else total
        return [
            row | {"rewards": [*row["rewards"], *[worst] * sum(broken_in(output))]}
            for row, (_, output) in zip(rows, pairs, strict=True)
        ]

    def _total(self, parts: Parts) -> float | None:
        return parts[_BROKEN] if _BROKEN in parts else super()._total(parts)


def broken_in(output: Output) -> list[bool]:
    return output.get("broken") or [False] * len(output["outputs"])
