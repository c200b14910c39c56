"""SPINE: adapting to unlabelled questions by majority vote, through the tokens where a response forks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from ...common.data.questions import Labels, Question
from ...common.data.rows import Row
from ...common.grpo.task import QuestionTask
from ...common.metrics import Metrics
from ...common.recipe import Output, Purpose, Recipe, Step
from ...common.samples import Group
from ...common.sampling import Sampler
from ...common.stages import Stage, TinyModel
from ...data import word_problems
from . import collapse, evaluate, self_training, spellings, sums, tiny
from .config import SpineSettings
from .part import Forking
from .rollout import voted_group

DEMO_QUESTIONS = 32


class TTRL(QuestionTask[SpineSettings], Recipe[SpineSettings, Question]):
    """GRPO on questions whose labels are never read, with agreement as the reward."""

    needs = ("answers that can be compared",)
    transductive = True

    def labels_for(self, purpose: Purpose) -> Labels:
        return "optional" if purpose in ("eval", "prepare") else "hidden"

    def read(self, row: Row, purpose: Purpose) -> Iterator[Question]:
        return (replace(problem, solution=None, level=None) for problem in super().read(row, purpose))

    def samples_per_problem(self) -> int:
        return self.settings.vote_count

    def rollout(self, problems: Sequence[Question], sampler: Sampler, step: Step[Question]) -> list[Group]:
        prompts = [sampler.chat.prompt(self.conversation(problem)) for problem in problems]
        drawn = zip(problems, sampler.sample(prompts, self.settings.vote_count), strict=True)
        groups = [voted_group(p.id, own, self.checker_for(p), self.settings, step.tally) for p, own in drawn]
        collapse.track_answers(problems, groups, self.state, step.tally)
        return groups

    def review(self, metrics: dict[str, float]) -> str | None:
        return collapse.warning(metrics, self.state, self.settings.collapse)

    def solve(self, problems: Sequence[Question], sampler: Sampler) -> list[Output]:
        return evaluate.solve([sampler.chat.prompt(self.conversation(p)) for p in problems], sampler, self.settings)

    def score(self, problems: Sequence[Question], outputs: Sequence[Output]) -> Metrics:
        return evaluate.score(problems, outputs, self)

    def answer(self, problem: Question, output: Output) -> dict[str, Any]:
        return evaluate.prediction(problem, output, self)


class SPINE(Forking[Question], TTRL):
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
        return sums.rows(name) or spellings.rows(name) or tiny.rows(name) or word_problems.rows(name)

    def tiny_model(self) -> TinyModel:
        if any(source.startswith(f"builtin:{spellings.PREFIX}") for source in self.settings.data):
            return spellings.MODEL
        return TinyModel(tiny.warm_up_conversation, steps=700, vocabulary=300)

    def stages(self, problems: list[Question]) -> list[Stage]:
        return (
            super().stages(problems) if self.settings.self_training == "off" else self_training.stages(self, problems)
        )


RECIPE = SPINE
