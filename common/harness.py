"""A harness: how the model is run on a problem. The plain one asks for one reply to one prompt."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .component import Component
from .metrics import Metrics
from .model_interface import Chat, Sampler
from .samples import DEFAULT_POLICY, Conversation, Group, Sample

if TYPE_CHECKING:
    from .method import Method
    from .task import Output, Step, Task

Prompts = Sequence[Conversation | None]
"""For each problem, the prompt to sample under. None, or none at all, stands for the task's."""


class Harness(Component):
    confines_calls = False
    """Whether it has tool calls to confine, also where the task has no grammar for an answer."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.settings: Any = task.settings

    def draw(
        self, problems: Sequence[Any], sampler: Sampler, n: int, prompts: Prompts = (), policy: str = DEFAULT_POLICY
    ) -> list[list[Sample]]:
        """`n` attempts at each problem."""
        encoded = list(map(sampler.chat.prompt, self.conversations(problems, prompts)))
        return sampler.sample(encoded, n, policy, grammars=list(map(self.task.confining, problems)))

    def conversations(self, problems: Sequence[Any], prompts: Prompts) -> list[Conversation]:
        given = prompts or [None] * len(problems)
        return [prompt or self.task.conversation(problem) for problem, prompt in zip(problems, given, strict=True)]

    def under_training_prompt(self, problem: Any, sample: Sample, chat: Chat) -> Sample:
        """An attempt that was drawn under another prompt, as it is trained under the task's."""
        return sample.under(chat.prompt(self.task.conversation(problem)))

    # Training and evaluation enter here, so that a harness can prepare for the attempts and account for failed ones.

    def rollout(self, method: Method, problems: Sequence[Any], sampler: Sampler, step: Step) -> list[Group]:
        return method.rollout(problems, sampler, step)

    def review(self, metrics: dict[str, float]) -> str | None:
        """A warning for the user, from one rollout's metrics."""
        return None

    def solve(self, problems: Sequence[Any], sampler: Sampler) -> list[Output]:
        return self.task.solve(problems, sampler)

    def output(self, samples: Sequence[Sample], sampler: Sampler) -> Output:
        return self.task.output(samples, sampler)

    def score(self, problems: Sequence[Any], outputs: Sequence[Output]) -> Metrics:
        return self.task.score(problems, outputs)


class HarnessWrapper(Harness):
    """Changes how another harness draws, and leaves the rest to it."""

    def __init__(self, inner: Harness) -> None:
        super().__init__(inner.task)
        self.inner, self.confines_calls = inner, inner.confines_calls

    def under_training_prompt(self, problem: Any, sample: Sample, chat: Chat) -> Sample:
        return self.inner.under_training_prompt(problem, sample, chat)

    def rollout(self, method: Method, problems: Sequence[Any], sampler: Sampler, step: Step) -> list[Group]:
        return self.inner.rollout(method, problems, sampler, step)

    def review(self, metrics: dict[str, float]) -> str | None:
        return self.inner.review(metrics)

    def solve(self, problems: Sequence[Any], sampler: Sampler) -> list[Output]:
        return self.inner.solve(problems, sampler)

    def output(self, samples: Sequence[Sample], sampler: Sampler) -> Output:
        return self.inner.output(samples, sampler)

    def score(self, problems: Sequence[Any], outputs: Sequence[Output]) -> Metrics:
        return self.inner.score(problems, outputs)
