"""SPINE: adapting to unlabelled questions by majority vote, through the tokens where a response forks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from ...common.data.questions import Labels, Question
from ...common.grading.checkers import Checker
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
    """TTRL: GRPO on problems whose labels are never read, with agreement as the reward."""

    needs = ("answers that can be compared",)
    transductive = True
    checker_for: Callable[..., Checker]

    def labels_for(self, purpose: Purpose) -> Labels:
        return "optional" if purpose in ("eval", "prepare") else "hidden"

    def read(self, row: Row, purpose: Purpose) -> Iterator[Question]:
        return (replace(problem, solution=None, level=None) for problem in super().read(row, purpose))  # type: ignore[safe-super]

    def samples_per_problem(self) -> int:
        return self.settings.vote_count

    def rollout(self, problems: Sequence[Question], sampler: Sampler, step: Step[Question]) -> list[Group]:
        drawn = zip(problems, self.draw(problems, sampler, self.settings.vote_count), strict=True)
        groups = [voted_group(p.id, own, self.checker_for(p), self.settings, step.tally) for p, own in drawn]
        track_answers(problems, groups, self.state, step.tally)
        return groups

    def output(self, samples: Sequence[Sample], sampler: Sampler) -> Output:
        return super().output(samples, sampler) | {"length": fmean(sample.length for sample in samples)}

    def solve(self, problems: Sequence[Question], sampler: Sampler) -> list[Output]:
        return evaluate.with_votes(super().solve(problems, sampler), problems, sampler, self)

    def score(self, problems: Sequence[Question], outputs: Sequence[Output]) -> Metrics:
        """`pass@1` takes the place of the task's `accuracy`. Its other metrics stay."""
        voted = evaluate.score(problems, outputs, self)
        own = super().score(problems, outputs)  # type: ignore[safe-super]
        return voted | {name: metric for name, metric in own.items() if name not in (*voted, "accuracy")}

    def lacks_headline(self, problems: Sequence[Question]) -> str | None:
        return None if any(problem.answer is not None for problem in problems) else "none of them has an answer"

    def answer(self, problem: Question, output: Output) -> dict[str, Any]:
        return evaluate.prediction(problem, output, self)


class SPINE(Forking[Question], Voting, QuestionTask[SpineSettings], Recipe[SpineSettings, Question]):
    name = "spine"
    title = "SPINE"
    paper = "arXiv 2511.17938"
    summary = "Adapts to unlabelled questions by majority vote, training only the tokens where a response forks."
    headline = "pass@1"
    settings_type = SpineSettings
    baselines = ("grpo", "random-tokens")
    part = Forking

    def builtin(self, name: str) -> list[dict[str, Any]] | None:
        if name == "word-problems/demo":
            return (word_problems.rows("word-problems/test") or [])[:DEMO_QUESTIONS]
        return next(filter(None, (own.rows(name) for own in (kinds, sums, spellings, tiny, word_problems))), None)

    def tiny_model(self) -> TinyModel:
        if any(source.startswith(f"builtin:{spellings.PREFIX}") for source in self.settings.data):
            return spellings.MODEL
        return TinyModel(tiny.warm_up_conversation, steps=700, vocabulary=300)

    def stages(self, problems: list[Question]) -> list[Stage]:
        return (
            super().stages(problems) if self.settings.self_training == "off" else self_training.stages(self, problems)
        )


RECIPE = SPINE
