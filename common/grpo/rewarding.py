"""The question task's rewards: those that the settings name, in training and in evaluation."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from statistics import fmean
from typing import TYPE_CHECKING, Any

from ..credit import penalise_truncated
from ..data.questions import Question
from ..grading import rewards
from ..grading.reward_functions import PLACEHOLDER, FunctionReward
from ..grading.rewards import Classifier, Opener, Reply, Reward
from ..metrics import Metrics, fraction, quantity
from ..samples import Group, Sample
from ..settings import usercode
from ..system.errors import UserError, log
from ..system.files import digest
from ..task import Output, Step

if TYPE_CHECKING:
    from .task import QuestionTask

Parts = dict[str, float | None]
"""One completion's reward components, by name."""
KEPT_FOR_REWARDS = ("completion_ids", "rewards", "logged", "rewarded_by")
"""Keys of an output that are needed only for scoring, and are hidden from predictions."""


class _Checked(Reward):
    def __init__(self, task: "QuestionTask") -> None:
        self.task = task

    def score(self, groups: Sequence[Sequence[Reply]], step: Step) -> list[float | None]:
        return [self.task.checker_reward(reply.problem, reply.text) for group in groups for reply in group]


class Rewarder:
    reward_arguments: tuple[str, ...] = ()
    """The names of the extra arguments that `reply` puts in `Reply.extras`."""

    def __init__(self, task: "QuestionTask") -> None:
        self.task, self.settings = task, task.settings
        self.openers: Mapping[str, Opener] = {}
        """Factories for the kinds of reward that need a model. The commands supply them."""

    @property
    def has_rewards(self) -> bool:
        """Whether anything but the checker alone gives the reward."""
        return bool(self.settings.reward)

    def reply(self, problem: Question, sample: Sample) -> Reply:
        """The input of the rewards for one attempt. Episodes add `messages`, `extras` and `earned`."""
        return self._written(problem, sample.text, sample.ids)

    @cached_property
    def judges(self) -> dict[str, Reward]:
        """The rewards that the settings name, by the names that they are logged under."""
        named = zip(rewards.names_of(self.settings.reward), self.settings.reward, strict=True)
        return {name: self._open(name, spec) for name, spec in named}

    def _open(self, name: str, spec: str) -> Reward:
        kind, rest = rewards.kind_of(spec)
        if kind or spec == rewards.CHECKER:
            return self.openers[kind](name, rest, self.settings) if kind else _Checked(self.task)
        given = usercode.load(spec, "--reward")
        if not inspect.isclass(given) and hasattr(given, "config") and hasattr(given, "named_parameters"):
            given = Classifier(given)
        if isinstance(given, Classifier):
            return self.openers[rewards.MODEL](name, given, self.settings)
        if not callable(given) or inspect.isclass(given):
            raise UserError(f"--reward {spec} is not a function. Name fn(prompts, completions, **columns).")
        return FunctionReward(name, given)

    def try_rewards(self, problems: Sequence[Question], call: bool) -> None:
        """Refuse a reward whose arguments the rows do not give, or, with `call`, that fails on a few of them."""
        replies = [self.placeholder(problem) for problem in problems[:: -(-len(problems) // 1024)]]
        for judge in self.judges.values():
            judge.try_on(replies, self.reward_arguments, call)

    def placeholder(self, problem: Question) -> Reply:
        """A dummy reply for testing the rewards in a dry run."""
        return self._written(problem, PLACEHOLDER, list(PLACEHOLDER.encode()))

    def _judged(self, groups: Sequence[Sequence[Reply]], step: Step) -> list[list[Parts]]:
        scores = {name: iter(judge.score(groups, step)) for name, judge in self.judges.items()}
        return [[reply.earned | {name: next(values) for name, values in scores.items()} for reply in g] for g in groups]

    def _total(self, parts: Parts) -> float | None:
        """Σ wᵢ·rᵢ over the rewards that gave a number. None if none did, or if one of them failed."""
        if any(judge.none_is_failure and parts[name] is None for name, judge in self.judges.items()):
            return None
        weights = dict(zip(self.judges, self.settings.reward_weights, strict=False))
        given = [weights.get(name, 1.0) * part for name, part in parts.items() if part is not None]
        return sum(given) if given else None

    def _replies(self, problems: Sequence[Question], drawn: Sequence[Sequence[Sample]]) -> list[list[Reply]]:
        return [[self.reply(problem, s) for s in samples] for problem, samples in zip(problems, drawn, strict=True)]

    # Training

    def reward_groups(self, problems: Sequence[Question], groups: Sequence[Group], step: Step[Question]) -> None:
        task = self.task
        pairs = [(p, sample) for p, group in zip(problems, groups, strict=True) for sample in group.samples]
        for problem, group in zip(problems, groups, strict=True):
            group.answer = problem.answer
            group.info |= {} if problem.answer is None else {"answer": problem.answer}
        for problem, sample in pairs if self.settings.uses_checker else ():
            sample.answer = task.checker_for(problem).extract(task.gradable(problem, sample.text, sample.truncated))
            step.tally.add("parse_rate", sample.answer is not None)
        if self.has_rewards:
            self._reward_by_judges(problems, groups, step)
        else:
            for problem, sample in pairs:
                sample.reward = task.reward(problem, sample)
        for group in groups:
            penalise_truncated(group.samples, self.settings.truncation_penalty)

    def _reward_by_judges(self, problems: Sequence[Question], groups: Sequence[Group], step: Step[Question]) -> None:
        judged = self._judged(self._replies(problems, [group.samples for group in groups]), step)
        for group, row in zip(groups, judged, strict=True):
            for sample, parts in zip(group.samples, row, strict=True):
                sample.reward, sample.info["rewards"] = self._total(parts), parts
                for name, value in parts.items():
                    step.tally.add(f"reward/{name}", value or 0, value is not None)

    # Evaluation

    def rewarded(self, problems: Sequence[Question], drawn: Sequence[Sequence[Sample]]) -> list[Output]:
        """Compute rewards now, for the outputs, because they may need environments that are closed by scoring time."""
        return self._rewarded(self._replies(problems, drawn)) if self.has_rewards else [{} for _ in problems]

    def _rewarded(self, groups: Sequence[Sequence[Reply]]) -> list[Output]:
        judged = self._judged(groups, step := Step[Question]())
        logged = {name: value for name, value in step.tally.result().items() if name.startswith(rewards.LOGGED)}
        return [{"rewards": row, "logged": logged, "rewarded_by": self._rewards_key} for row in judged]

    @cached_property
    def _rewards_key(self) -> str:
        key, models = rewards.key_of(self.settings.reward), [judge.fingerprint() for judge in self.judges.values()]
        return digest(key, models)[:16] if any(models) else key

    def metrics(self, problems: Sequence[Question], outputs: Sequence[Output]) -> Metrics:
        """The reward metrics. Rewards stored in an output are reused, unless the reward code has changed."""
        if not self.has_rewards:
            return {}
        rows = list(outputs)
        if stale := [i for i, output in enumerate(outputs) if output.get("rewarded_by") != self._rewards_key]:
            fresh = self._rewarded([self._saved(problems[i], outputs[i]) for i in stale])
            for i, rescored in zip(stale, fresh, strict=True):
                rows[i] = rescored
        judged = [[{"": self._total(parts), **parts} for parts in row["rewards"]] for row in rows]
        metrics = {}
        for name in dict.fromkeys(name for row in judged for parts in row for name in parts):
            scored = [[value for parts in row if (value := parts.get(name)) is not None] for row in judged]
            if any(scored):
                metrics[f"mean_reward/{name}".rstrip("/")] = quantity(fmean(values) for values in scored if values)
        if "mean_reward" not in metrics:
            log.warning("No evaluation row got a reward, so there is no mean_reward.")
        if any(unscored := [fmean(parts[""] is None for parts in row) for row in judged]):
            metrics["unscored_rate"] = fraction(unscored)
        for name in dict.fromkeys(name for row in rows for name in row["logged"]):
            mean = quantity(row["logged"][name] for row in rows if name in row["logged"])
            metrics[name] = replace(mean, low=mean.value, high=mean.value)  # It is logged by the call, not by the row.
        return metrics

    def _saved(self, problem: Question, output: Output) -> list[Reply]:
        """Rebuild the replies from a saved output."""
        replies = []
        for i, text in enumerate(output["outputs"]):
            saved = {key: output[key][i] for key in ("completion_ids", "messages", "earned") if key in output}
            reply = self._written(problem, text, saved.get("completion_ids"))
            replies.append(replace(reply, messages=saved.get("messages"), earned=saved.get("earned") or {}))
        return replies

    def _written(self, problem: Question, text: str, ids: list[int] | None) -> Reply:
        """Build a `Reply`. As in TRL, its prompt is a list of messages if the row had any, and otherwise text."""
        messages: list[dict[str, Any]] = [*map(dict, problem.history), {"role": "user", "content": problem.question}]
        prompt = messages if problem.chat else problem.question
        return Reply(problem, prompt, text, ids, problem.cells(), self.task.conversation(problem))
