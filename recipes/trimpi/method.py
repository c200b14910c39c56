"""TriMPI: three stages that teach a model a policy (a long rulebook), so that prompts can leave it out.

With P the policy, I the images and Q the query:

1. Masked pretraining on (P, I, Q, trace, answer): the mean of −log π over all tokens that are not visual.
2. SFT on (I, Q, trace, answer): the same loss, over the trace and the answer only.
3. PolicyRollout: G samples from (I, Q) and G from (P, I, Q) form one group. Every sample y is trained with

       ρ = π(y | I, Q) / π_old(y | I, Q)

   so the model learns to do without P what it found with it. Advantages and the loss are otherwise GRPO's.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

from ...common.data.problems import subset
from ...common.harness import Harness, HarnessWrapper, Prompts
from ...common.method import Method, rewarded_groups
from ...common.metrics import Tally
from ...common.model_interface import Sampler
from ...common.samples import DEFAULT_POLICY, Conversation, Group, Sample
from ...common.stages import Preparation, Reinforcement, Stage, Supervised, in_place_of_rl
from ...common.system.errors import UserError
from ...common.task import P, Purpose, Step
from ...common.teacher import check_teacher
from . import traces
from .builtin.trees import Parts
from .config import PolicySettings, TrimpiSettings
from .data import Query
from .prompts import policy_files, read_markdown
from .reward import WITH, WITHOUT, half_of
from .task import PolicyTask


class ThreeStages(Method[TrimpiSettings, Query]):
    """Masked pretraining on the policy, reasoning SFT, then RL on groups of 2G."""

    task: PolicyTask

    def check(self, purpose: Purpose) -> None:
        settings = self.settings
        if purpose == "train" and settings.teacher.model and settings.supervised and settings.reasoning:
            check_teacher(settings.teacher)

    def stages(self, problems: list[Query]) -> list[Stage]:
        settings = self.settings
        if not settings.supervised:
            return [Reinforcement()]
        chosen = subset(traces.traceable(problems, settings), settings.traces.rows)
        examples = partial(traces.examples, chosen, self.task.prompts)
        writing = Preparation(traces.STAGE, partial(traces.write_traces, chosen, self.task.prompts))
        return [
            *([writing] if settings.reasoning else []),
            Supervised("pretrain", settings.pretrain, len(chosen), partial(examples, with_policy=True), True),
            Supervised("sft", settings.sft, len(chosen), partial(examples, with_policy=False)),
            self._last_stage(problems, chosen),
        ]

    def _last_stage(self, problems: list[Query], chosen: list[Query]) -> Stage:
        settings = self.settings
        if settings.last_stage == "rl":
            only = settings.traces.rl_only_on_traced
            return Reinforcement(problems=partial(traces.traced, chosen), size=len(chosen)) if only else Reinforcement()
        if problems and len(chosen) == len(problems) and (settings.traces.show_answer or not settings.teacher.model):
            raise UserError("Every row gets a trace, so none is left for last_stage=answers. Lower traces.rows.")
        examples = partial(traces.answer_examples, problems, chosen, self.task.prompts)
        return Supervised("answers", in_place_of_rl(settings, len(problems), settings.sft), len(problems), examples)

    def samples_per_problem(self) -> int:
        return self.settings.group_size * (2 if self.settings.policy_rollout or self.settings.equal_samples else 1)

    def rollout(self, problems: Sequence[Query], sampler: Sampler, step: Step[Query]) -> list[Group]:
        return rewarded_groups(self.task, problems, sampler, step, self.samples_per_problem())


class HalfGuided(HarnessWrapper):
    """Draws half of a rollout's attempts with the policy in the prompt."""

    def __init__(self, inner: Harness, guided_prompt: Callable[[Any], Conversation]) -> None:
        super().__init__(inner)
        self.guided_prompt = guided_prompt
        self.rollout_sampler: Sampler | None = None
        """Set during a rollout. An evaluation that runs at the same time uses another sampler, and never sees P."""
        self.has_guided = False

    def draw(
        self, problems: Sequence[Any], sampler: Sampler, n: int, prompts: Prompts = (), policy: str = DEFAULT_POLICY
    ) -> list[list[Sample]]:
        """The two halves are interleaved, so that a method which keeps only the first attempts gets both."""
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
    """Wraps the task's harness in `HalfGuided`, and logs each half's reward."""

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


class TaskPolicyRollout(PolicyRollout[Query]):
    """PolicyRollout where the task supplies each query's policy."""

    task: PolicyTask

    @property
    def guides(self) -> bool:
        return self.settings.policy_rollout

    def guided_prompt(self, problem: Query) -> Conversation:
        return self.task.prompts.with_policy(problem)


class FilePolicyRollout(PolicyRollout[P]):
    """`--with trimpi`: PolicyRollout around any method, with a Markdown file as the policy."""

    part_settings = PolicySettings

    @cached_property
    def _policy(self) -> Parts:
        if not self.settings.policy:
            raise UserError("--with trimpi needs the long instruction. Name its Markdown file with --set policy=FILE.")
        return read_markdown(self.settings.policy)[0]

    def guided_prompt(self, problem: P) -> Conversation:
        return self._with_policy(self.task.conversation(problem))

    def _with_policy(self, conversation: Conversation) -> Conversation:
        """The policy goes at the start of the first user message, so that all prompts share it as a prefix."""
        place = next((i for i, message in enumerate(conversation) if message.role == "user"), 0)
        first = replace(conversation[place], parts=(*self._policy, "\n\n", *conversation[place].parts))
        return [*conversation[:place], first, *conversation[place + 1 :]]

    def side_files(self) -> list[Path]:
        return policy_files(self.settings.policy)

    def check(self, purpose: Purpose) -> None:
        if purpose == "train" and self._policy:
            self.task.check_other_prompts("--with trimpi")

    def contexts(self, problem: P, purpose: Purpose) -> list[Conversation]:
        return list(map(self._with_policy, self.task.contexts(problem, purpose))) if purpose == "train" else []
