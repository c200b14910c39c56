"""ExPO as a part of any method: a supervised target beside each problem's group."""

from collections.abc import Sequence
from typing import Any

from ...common.loss import Term
from ...common.method import Method
from ...common.metrics import Tally
from ...common.model_interface import Sampler
from ...common.samples import Conversation, Group
from ...common.system.errors import UserError
from ...common.task import P, Purpose, Step
from .config import ExplanationSettings
from .loss import explanation_term, weight_at
from .rollout import add_targets, lesson_of


class Explaining(Method[Any, P]):
    needs = ("known answers",)
    part_settings = ExplanationSettings

    @property
    def explains(self) -> bool:
        return self.settings.targets == "explanation" and self.settings.explanation_weight > 0

    def survey(self, problems: list[P], purpose: Purpose) -> None:
        for problem in problems if purpose == "train" and self.settings.targets == "expert" else ():
            if self.task.known(problem).solution is None:
                raise UserError(f"targets=expert needs a worked 'solution', and id {problem.id} has none. Add one.")

    def contexts(self, problem: P, purpose: Purpose) -> list[Conversation]:
        return [lesson_of(problem, self.task).explaining] if purpose == "train" and self.explains else []

    def check(self, purpose: Purpose) -> None:
        if purpose == "train" and self.explains:
            self.task.check_other_prompts("ExPO")

    def samples_per_problem(self) -> int:
        return super().samples_per_problem() + self.explains

    def rollout(self, problems: Sequence[P], sampler: Sampler, step: Step[P]) -> list[Group]:
        groups = super().rollout(problems, sampler, step)
        first = {group.problem: group for group in reversed(groups)}
        own = groups if len(groups) == len(problems) else [first[problem.id] for problem in problems]
        chosen = []
        for problem, group in zip(problems, own, strict=True):
            right = self.task.known(problem).right
            all_wrong = not any(right(sample.text) for sample in group.members)
            step.tally.add("all_wrong_groups", all_wrong)
            if all_wrong or not self.settings.all_wrong_only:
                chosen.append((problem, group))
        if self.settings.explanation_weight:
            add_targets(self.task, chosen, sampler, step, self.state)
        return groups

    def loss(self, step: Step[P]) -> list[Term]:
        weight = weight_at(self.settings, step.number, step.total)
        step.tally.add("explanation/weight", weight)
        return [*super().loss(step), explanation_term(self.settings, weight)]

    def observe(self, groups: list[Group], tally: Tally) -> None:
        super().observe(groups, tally)
        for sample in (s for group in groups for s in group.samples if s.prescore and not s.compared):
            kind = self.settings.targets if sample.taught else "expert"
            tally.add(f"{kind}/nll", -sample.values["logprobs"].sum(), sample.length)
