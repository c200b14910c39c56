"""On-policy distillation, around any method: the student samples, and a frozen teacher scores the same tokens.

L = L_method + weight · KL(π(· | context) ‖ teacher(· | its context)), averaged over the generated tokens
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from ..data.text import read_text
from ..grpo.task import QuestionTask
from ..loss import Term, averaged, distill_term
from ..method import Method
from ..metrics import Metrics, fraction, quantity
from ..model_interface import Sampler
from ..recipe import Recipe
from ..samples import Conversation, Group, Sample
from ..settings.distill import TASK_POLICY
from ..stages import Reinforcement
from ..system.errors import UserError, log
from ..task import Output, Purpose, Step

AGREEMENT = "teacher_agreement"
"""The headline of an evaluation in which nothing else can score the replies."""


@runtime_checkable
class HasPolicy(Protocol):
    """A task that supplies its own long instruction."""

    def with_policy(self, problem: Any) -> Conversation: ...


class Distillation(Method[Any, Any]):
    def __init__(self, inner: Method) -> None:
        super().__init__(inner)
        self.alone = False
        """Whether nothing rewards any training row, so that there are no groups to compare."""

    def survey(self, problems: list[Any], purpose: Purpose) -> None:
        if purpose == "train" and _only_checks_answers(self.task):
            self.alone = all(problem.answer is None for problem in problems)

    def check(self, purpose: Purpose) -> None:
        if purpose != "train":
            return
        settings, task = self.settings, self.task
        is_baseline = isinstance(task, Recipe) and task.variant in task.baselines
        if not (is_baseline or any(isinstance(stage, Reinforcement) for stage in self.stages([]))):
            raise UserError("Distillation is part of the RL stage, and this variant has none. Choose one that has.")
        if self.alone and settings.dynamic_sampling:
            raise UserError("No row has a reward, so dynamic_sampling would discard every sample. Set it to 0.")
        if settings.distill.context == TASK_POLICY and not isinstance(task, HasPolicy):
            raise UserError(f"{task.name} has no policy of its own. Name a text file with --set distill.context=FILE.")
        self._instruction  # noqa: B018
        if self.alone:
            log.info("No training row has an answer, so the model learns from the teacher alone.")

    def side_files(self) -> list[Path]:
        context = self.settings.distill.context
        return [] if context in ("", TASK_POLICY) else [Path(context)]

    def contexts(self, problem: Any, purpose: Purpose) -> list[Conversation]:
        if purpose != "train" or self.task.for_problem(problem) is not self.task:
            return []
        plain = self.task.conversation(problem)
        return [prompt] if (prompt := self.teacher_prompt(problem, plain)) != plain else []

    # What the teacher reads

    @cached_property
    def _instruction(self) -> str:
        for file in self.side_files():
            if not (file.is_file() and (text := read_text(file).strip())):
                raise UserError(f"Setting distill.context: {file} is not a file with text in it. Name one that is.")
            return text
        return ""

    def teacher_prompt(self, problem: Any, conversation: Conversation) -> Conversation:
        """The student's prompt in the teacher's wording. The instruction comes first, so that all prompts share it."""
        distill, task = self.settings.distill, self.task
        if distill.context == TASK_POLICY and isinstance(task, HasPolicy):
            return task.with_policy(problem)
        if wording := distill.choice_prompt if getattr(problem, "choices", None) else distill.prompt:
            pairs = zip(task.conversation(problem), task.reworded(problem, wording), strict=True)
            for ours, theirs in ((ours.text, theirs.text) for ours, theirs in pairs if ours != theirs):
                conversation = [
                    message.with_text(message.text.replace(ours, theirs, 1))
                    if message.role == "user" and ours in message.text
                    else message
                    for message in conversation
                ]
        if not self._instruction:
            return conversation
        place = next((i for i, message in enumerate(conversation) if message.role == "user"), 0)
        first = replace(conversation[place], parts=(f"{self._instruction}\n\n", *conversation[place].parts))
        return [*conversation[:place], first, *conversation[place + 1 :]]

    def set_teacher_prompts(self, problem: Any, attempts: Sequence[Sample]) -> None:
        for sample in (sequence for attempt in attempts for sequence in (*attempt.earlier, attempt) if sequence.length):
            if sample.prompt.rendered:
                sample.teacher_prompt = self.teacher_prompt(problem, list(sample.prompt.rendered[0].messages))
            elif self.settings.distill.context:
                raise UserError(
                    f"distill.context goes into a prompt's messages, and {self.task.name} builds its prompts from "
                    "token ids. Build them with sampler.chat.prompt(conversation)."
                )

    # The method

    def samples_per_problem(self) -> int:
        return self.settings.distill.samples if self.alone else super().samples_per_problem()

    def rollout(self, problems: Sequence[Any], sampler: Sampler, step: Step) -> list[Group]:
        if self.alone:
            drawn = self.task.draw(problems, sampler, self.samples_per_problem())
            groups = [Group(problem.id, samples) for problem, samples in zip(problems, drawn, strict=True)]
        else:
            groups = super().rollout(problems, sampler, step)
        by_id = {problem.id: problem for problem in problems}
        for group in groups:
            self.set_teacher_prompts(by_id.get(group.problem), group.members)
        return groups

    def loss(self, step: Step) -> list[Term]:
        return [*super().loss(step), distill_term(self.settings.distill.weight, averaged(self.settings))]


def _only_checks_answers(task: Any) -> bool:
    """Whether the task's recipe is plain GRPO, and has no reward but its checker's."""
    if not (isinstance(task, QuestionTask) and isinstance(task, Recipe)):
        return False
    settings, kind = task.settings, type(task)
    plain = kind.rollout is Method.rollout and not (kind.methods or settings.parts)
    checks = kind.reward is QuestionTask.reward and kind.reward_groups is QuestionTask.reward_groups
    return plain and checks and not (settings.reward or settings.self_contained)


def distillation_of(recipe: Recipe, problem: Any) -> Distillation:
    """That of the problem's own task, in a run of several."""
    task = recipe.task.for_problem(problem)
    components = (task if isinstance(task, Recipe) else recipe).components
    return next(component for component in components if isinstance(component, Distillation))


def agreement_metrics(outputs: Sequence[Output]) -> Metrics:
    """How close the replies are to the teacher's. Empty unless the teacher has read them."""
    if not (outputs and all(AGREEMENT in output for output in outputs)):
        return {}
    shares = {name: fraction(output[name] for output in outputs) for name in (AGREEMENT, "teacher_same_reply")}
    return shares | {"teacher_logprob": quantity(output["teacher_logprob"] for output in outputs)}
