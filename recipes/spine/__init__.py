"""SPINE: adapting to unlabelled questions by majority vote, through the tokens where a response forks."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from ...common.data.rows import Row
from ...common.loss import Term
from ...common.metrics import Metrics, Tally
from ...common.recipe import Output, Purpose, Recipe, Step
from ...common.samples import Conversation, Group
from ...common.stages import TinyModel
from ...data import word_problems
from . import collapse, data, evaluate, forking, tiny
from .config import SpineSettings
from .data import Question
from .loss import terms
from .rollout import voted_group

if TYPE_CHECKING:
    from ...common.model.sampler import Sampler

DEMO_QUESTIONS = 32


class SPINE(Recipe[SpineSettings, Question]):
    name = "spine"
    title = "SPINE"
    paper = "arXiv 2511.17938"
    summary = "Adapts to unlabelled questions by majority vote, training only the tokens where a response forks."
    headline = "pass@1"
    settings_type = SpineSettings
    fields = data.FIELDS
    transductive = True

    def read(self, row: Row, purpose: Purpose) -> Iterable[Question]:
        return data.read(row, purpose, self.settings)

    def builtin(self, name: str) -> list[dict[str, Any]] | None:
        if name == "word-problems/demo":
            return (word_problems.rows("word-problems/test") or [])[:DEMO_QUESTIONS]
        return tiny.rows(name) or word_problems.rows(name)

    def tiny_model(self) -> TinyModel:
        return TinyModel(partial(tiny.warm_up_conversation, settings=self.settings), steps=700, vocabulary=300)

    def conversation(self, problem: Question) -> Conversation:
        return data.asking(problem, self.settings)

    def samples_per_problem(self) -> int:
        return self.settings.vote_count

    def rollout(self, problems: Sequence[Question], sampler: Sampler, step: Step[Question]) -> list[Group]:
        prompts = [sampler.chat.prompt(self.conversation(problem)) for problem in problems]
        drawn = sampler.sample(prompts, self.settings.vote_count)
        groups = [voted_group(p, own, self.settings, step.tally) for p, own in zip(problems, drawn, strict=True)]
        collapse.track_answers(problems, groups, self.state, step.tally)
        return groups

    def credit(self, group: Group) -> None:
        super().credit(group)
        if self.settings.reads_entropy:
            for sample in group.samples:
                forking.mark(sample, self.settings)

    def loss(self, step: Step[Question]) -> list[Term]:
        return terms(self.settings)

    def observe(self, groups: list[Group], tally: Tally) -> None:
        for sample in (sample for group in groups for sample in group.samples):
            forking.describe(sample, tally)

    def review(self, metrics: dict[str, float]) -> str | None:
        return collapse.warning(metrics, self.state, self.settings.collapse)

    def solve(self, problems: Sequence[Question], sampler: Sampler) -> list[Output]:
        return evaluate.solve(problems, sampler, self.settings)

    def score(self, problems: Sequence[Question], outputs: Sequence[Output]) -> Metrics:
        return evaluate.score(problems, outputs, self.settings)

    def answer(self, problem: Question, output: Output) -> dict[str, Any]:
        return evaluate.prediction(problem, output, self.settings)


RECIPE = SPINE
