"""SPINE: adapting to unlabelled questions by majority vote, through the tokens where a response forks."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from ...common.data.questions import Labels, Question
from ...common.grpo.task import QuestionTask
from ...common.method import Method
from ...common.metrics import Metrics
from ...common.model_interface import Sampler
from ...common.recipe import Recipe
from ...common.rows.row import Row
from ...common.samples import Group, Sample
from ...common.stages import Stage, TinyModel
from ...common.task import Output, Purpose, Step
from ...data import word_problems
from . import evaluate, kinds, self_training, spellings, sums, tiny
from .config import SpineSettings
from .part import Forking
from .rollout import track_answers, voted_group

DEMO_QUESTIONS = 32


class Voting(Method[SpineSettings, Question]):
    """TTRL: GRPO with agreement as the reward."""

    needs = ("answers that can be compared",)
    task: QuestionTask

    def samples_per_problem(self) -> int:
        return self.settings.vote_count

    def rollout(self, problems: Sequence[Question], sampler: Sampler, step: Step[Question]) -> list[Group]:
        drawn = zip(problems, self.task.draw(problems, sampler, self.settings.vote_count), strict=True)
        groups = [voted_group(p.id, own, self.task.checker_for(p), self.settings, step.tally) for p, own in drawn]
        track_answers(problems, groups, self.state, step.tally)
        return groups

    def stages(self, problems: list[Question]) -> list[Stage]:
        return (
            super().stages(problems)
            if self.settings.self_training == "off"
            else self_training.stages(self.task, problems)
        )


class UnlabelledTask(QuestionTask[SpineSettings]):
    """Questions whose labels are read only to score."""

    transductive = True

    def labels_for(self, purpose: Purpose) -> Labels:
        shown = purpose in ("eval", "prepare") or (purpose == "predict" and self.settings.self_contained)
        return "optional" if shown else "hidden"

    def read(self, row: Row, purpose: Purpose) -> Iterator[Question]:
        return (replace(problem, solution=None, level=None) for problem in super().read(row, purpose))

    def output(self, samples: Sequence[Sample], sampler: Sampler) -> Output:
        return super().output(samples, sampler) | {"length": fmean(sample.length for sample in samples)}

    def solve(self, problems: Sequence[Question], sampler: Sampler) -> list[Output]:
        return evaluate.with_votes(super().solve(problems, sampler), problems, sampler, self)

    def score(self, problems: Sequence[Question], outputs: Sequence[Output]) -> Metrics:
        """`pass@1` takes the place of the task's `accuracy`. Its other metrics stay."""
        voted = evaluate.score(problems, outputs, self)
        own = super().score(problems, outputs)
        return voted | {name: metric for name, metric in own.items() if name not in (*voted, "accuracy")}

    def lacks_headline(self, problems: Sequence[Question]) -> str | None:
        return None if any(problem.answer is not None for problem in problems) else "none of them has an answer"

    def answer(self, problem: Question, output: Output) -> dict[str, Any]:
        return evaluate.prediction(problem, output, self)


class SPINE(UnlabelledTask, Recipe[SpineSettings, Question]):
    name = "spine"
    title = "SPINE"
    paper = "arXiv 2511.17938"
    summary = "Adapts to unlabelled questions by majority vote, training only the tokens where a response forks."
    headline = "pass@1"
    settings_type = SpineSettings
    baselines = ("grpo", "random-tokens")
    methods = (Voting, Forking)
    part = Forking

    def builtin(self, name: str) -> Iterable[dict[str, Any]] | None:
        if name == "word-problems/demo":
            return (word_problems.rows("word-problems/test") or [])[:DEMO_QUESTIONS]
        found = (source.rows(name) for source in (kinds, sums, spellings, tiny, word_problems))
        return next(filter(None, found), None) or super().builtin(name)

    def tiny_model(self) -> TinyModel:
        if any(source.startswith(f"builtin:{spellings.PREFIX}") for source in self.settings.data):
            return spellings.MODEL
        return TinyModel(tiny.warm_up_conversation, steps=700, vocabulary=300)


RECIPE = SPINE
