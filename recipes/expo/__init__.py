"""ExPO: learning from the model's own explanation of an answer that it could not find."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import cycle, islice
from typing import TYPE_CHECKING, Any

from ...common.data.math import MATH_FIELDS
from ...common.data.rows import Row
from ...common.grading.answers import final_answer
from ...common.loss import Term
from ...common.metrics import Metrics, Tally
from ...common.recipe import Output, Purpose, Recipe, Step
from ...common.samples import Conversation, Group, Sample
from ...common.seeds import rng
from ...common.settings import StageSettings
from ...common.stages import Preference, Stage, TinyModel
from ...data import word_problems
from . import data, evaluate, tiny
from .config import ExpoSettings
from .data import Question
from .loss import explanation_term, weight_at
from .rollout import EXPERT, add_targets, preference_pairs

if TYPE_CHECKING:
    from ...common.model.sampler import Sampler


class ExPO(Recipe[ExpoSettings, Question]):
    name = "expo"
    title = "ExPO"
    paper = "arXiv 2507.02834"
    summary = "Learns problems it never solves by explaining their known answers, with the answer then hidden."
    headline = "pass@1"
    settings_type = ExpoSettings
    fields = MATH_FIELDS

    def read(self, row: Row, purpose: Purpose) -> Iterable[Question]:
        return data.read(row, purpose, self.settings)

    def builtin(self, name: str) -> list[dict[str, Any]] | None:
        return tiny.rows(name) or word_problems.rows(name)

    def tiny_model(self) -> TinyModel:
        return TinyModel(
            partial(tiny.warm_up_conversation, settings=self.settings), steps=500, learning_rate=2e-3, vocabulary=270
        )

    def conversation(self, problem: Question) -> Conversation:
        return data.solving(problem, self.settings)

    def contexts(self, problem: Question, purpose: Purpose) -> list[Conversation]:
        hinted = [data.explaining(problem, self.settings)] if purpose == "train" and self._explains else []
        return [self.conversation(problem), *hinted]

    @property
    def _explains(self) -> bool:
        settings = self.settings
        return settings.targets == "explanation" and (settings.explanation_weight > 0 or settings.algorithm == "dpo")

    def samples_per_problem(self) -> int:
        return self.settings.group_size + self._explains

    def stages(self, problems: list[Question]) -> list[Stage]:
        settings, dpo = self.settings, self.settings.dpo
        if settings.algorithm == "grpo":
            return super().stages(problems)
        total = settings.step_count(len(problems))
        rounds = max(1, min(dpo.rounds, total)) if dpo.online else 1
        order = cycle(rng(settings.seed, "dpo").sample(problems, len(problems)))
        stages: list[Stage] = []
        for number in range(rounds):
            steps = (total + number) // rounds
            stage = StageSettings(
                steps=steps,
                batch_size=settings.problems,
                learning_rate=dpo.learning_rate,
                schedule=settings.trl.lr_scheduler_type,
                lora_rank=settings.lora_rank,
            )
            own = list(islice(order, min(len(problems), steps * settings.problems)))
            pairs = partial(preference_pairs, settings=settings)
            stages.append(
                Preference(f"dpo-{number + 1}" if dpo.online else "dpo", stage, len(own), own, pairs, dpo.beta)
            )
        return stages

    def reward(self, problem: Question, sample: Sample) -> float | None:
        verdict = evaluate.is_correct(problem, sample.text, self.settings)
        return None if verdict is None else float(verdict)

    def rollout(self, problems: Sequence[Question], sampler: Sampler, step: Step[Question]) -> list[Group]:
        groups = super().rollout(problems, sampler, step)
        for problem, group in zip(problems, groups, strict=True):
            group.info["answer"] = problem.answer
            step.tally.add("all_wrong_groups", not any(sample.reward for sample in group.samples))
        if self.settings.explanation_weight:
            add_targets(problems, groups, sampler, step, self.settings, self.state)
        return groups

    def loss(self, step: Step[Question]) -> list[Term]:
        weight = weight_at(self.settings, step.number, step.total)
        step.tally.add("explanation/weight", weight)
        return [*super().loss(step), explanation_term(self.settings, weight)]

    def observe(self, groups: list[Group], tally: Tally) -> None:
        for sample in (sample for group in groups for sample in group.samples if sample.prescore):
            kind = "expert" if sample.label == EXPERT else self.settings.targets
            tally.add(f"{kind}/nll", -sample.values["logprobs"].sum(), sample.length)

    def score(self, problems: Sequence[Question], outputs: Sequence[Output]) -> Metrics:
        return evaluate.score(problems, outputs, self.settings)

    def answer(self, problem: Question, output: Output) -> dict[str, Any]:
        return {"answer": final_answer(output["outputs"][0], self.settings.answer_format), **output}


RECIPE = ExPO
