"""PolicyRollout: G samples of (I, Q) and G of (P, I, Q) make one group, and all are trained under (I, Q).

P is the policy, I the images and Q the question. For a sample y of either half, GRPO's ratio is

    ρ = π(y | I, Q) / π_old(y | I, Q)

so the model learns to do without P what it found with it. Advantages and the loss are the wrapped method's.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

from ...common.harness import Harness, HarnessWrapper, Prompts
from ...common.method import Method
from ...common.metrics import Tally
from ...common.model_interface import Sampler
from ...common.samples import DEFAULT_POLICY, Conversation, Group, Sample
from ...common.system.errors import UserError
from ...common.task import P, Step

WITHOUT, WITH = "without policy", "with policy"


class HalfGuided(HarnessWrapper):
    """Draws half of a rollout's attempts with the policy in the prompt."""

    def __init__(self, inner: Harness, guided_prompt: Callable[[Any], Conversation]) -> None:
        super().__init__(inner)
        self.guided_prompt = guided_prompt
        self.rollout_sampler: Sampler | None = None
        """Only its draws are halved. An evaluation, which may run meanwhile, has another."""
        self.has_guided = False

    def draw(
        self, problems: Sequence[Any], sampler: Sampler, n: int, prompts: Prompts = (), policy: str = DEFAULT_POLICY
    ) -> list[list[Sample]]:
        """The halves alternate, for a method that keeps only the first attempts."""
        if prompts or n < 2 or sampler is not self.rollout_sampler:
            return self.inner.draw(problems, sampler, n, prompts, policy)
        guided_prompts, self.has_guided = list(map(self.guided_prompt, problems)), True
        if n % 2:
            drawn = self.inner.draw(problems, sampler, n - n // 2, (), policy)
            drawn += self.inner.draw(problems, sampler, n // 2, guided_prompts, policy)
        else:  # As one batch.
            both: Prompts = [*[None] * len(problems), *guided_prompts]
            drawn = self.inner.draw([*problems, *problems], sampler, n // 2, both, policy)
        attempts = []
        for problem, plain, guided in zip(problems, drawn, drawn[len(problems) :], strict=False):
            moved = [self.under_training_prompt(problem, sample, sampler.chat) for sample in guided]
            attempts.append([sample for pair in zip_longest(plain, moved) for sample in pair if sample])
        return attempts


class PolicyRollout(Method[Any, P]):
    def __init__(self, inner: Method) -> None:
        super().__init__(inner)
        self.task.harness = self.halves = HalfGuided(self.task.harness, self.guided_prompt)

    @abstractmethod
    def guided_prompt(self, problem: P) -> Conversation:
        """(P, I, Q)."""

    @property
    def guides(self) -> bool:
        return True

    def rollout(self, problems: Sequence[P], sampler: Sampler, step: Step[P]) -> list[Group]:
        self.halves.rollout_sampler = sampler if self.guides else None
        try:
            groups = super().rollout(problems, sampler, step)
        finally:
            self.halves.rollout_sampler = None
        if self.guides and problems and not self.halves.has_guided:
            raise UserError(
                f"PolicyRollout guides the attempts that the harness draws, and {self.task.name} goes around it. "
                "Let its rollout call self.draw, and its draw call super().draw."
            )
        return groups

    def observe(self, groups: list[Group], tally: Tally) -> None:
        super().observe(groups, tally)
        for group in groups if self.guides else ():
            halves: dict[str, list[float]] = {WITH: [], WITHOUT: []}
            for attempt in {s if s.episode is None else s.episode: s for s in group.members}.values():
                if attempt.reward is not None:
                    halves[half_of(attempt)].append(attempt.reward)
            for half, rewards in halves.items():
                tally.add(f"reward/{half.replace(' ', '_')}", sum(rewards), len(rewards))
            if all(halves.values()):
                tally.add("rescued_groups", max(halves[WITH]) > max(halves[WITHOUT]))


def half_of(sample: Sample) -> str:
    return WITH if sample.sampled_under else WITHOUT
