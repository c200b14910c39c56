"""The task: questions with known answers, scored by pass@k overall and per difficulty level."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean
from typing import Any

from ...common.data.questions import Question
from ...common.grading.checkers import MathChecker, OptionChecker
from ...common.grpo.task import QuestionTask
from ...common.metrics import Metrics, by_key, fraction, pass_at_k
from ...common.rows.row import Row
from ...common.stages import TinyModel
from ...common.task import Output, Purpose
from ...data import word_problems
from .builtin import lookup, totals
from .config import ExpoSettings


class LevelledTask(QuestionTask[ExpoSettings]):
    headline = "pass@1"
    fields = {name: others for name, others in QuestionTask.fields.items() if name != "id"}

    def read(self, row: Row, purpose: Purpose) -> Iterator[Question]:
        for problem in super().read(row, purpose):
            if purpose == "train" and self.settings.targets == "expert" and problem.solution is None:
                raise row.error("targets=expert needs a worked 'solution'. Add one, or use --variant expo.")
            if purpose != "train" or not self.settings.levels or problem.level in self.settings.levels:
                yield problem

    def builtin(self, name: str) -> Iterable[dict[str, Any]] | None:
        return totals.rows(name) or lookup.rows(name) or word_problems.rows(name) or super().builtin(name)

    def tiny_model(self) -> TinyModel:
        if any(source.startswith("builtin:totals/") for source in self.settings.data):
            return totals.MODEL
        return TinyModel(lookup.warm_up_conversation, steps=500, learning_rate=2e-3, vocabulary=270)

    def score(self, problems: Sequence[Question], outputs: Sequence[Output]) -> Metrics:
        verdicts = self.verdicts(problems, outputs)
        fewest = min(map(len, verdicts))
        sizes = sorted({fewest, *(2**i for i in range(fewest.bit_length()))})
        scores = {k: [pass_at_k(len(row), row.count(True), k) for row in verdicts] for k in sizes}
        metrics = {f"pass@{k}": fraction(scores[k]) for k in sizes}
        if any(None in row for row in verdicts):
            metrics["grader_timeout_rate"] = fraction(row.count(None) / len(row) for row in verdicts)
        metrics |= {name: metric for name, metric in super().score(problems, outputs).items() if name != "accuracy"}
        if self.settings.checker == "math":
            metrics["pass@1_any_format"] = fraction(map(_right_in_any_format, problems, outputs))
        levels = [None if problem.level is None else f"level_{problem.level}" for problem in problems]
        return metrics | {f"pass@{k}/{level}": m for k in sizes for level, m in by_key(levels, scores[k]).items()}


def _right_in_any_format(problem: Question, output: Output) -> float:
    """pass@1 where the last number counts as an answer. If only pass@1 rises, the model learned the format."""
    checker = OptionChecker(problem.choices) if problem.choices else MathChecker("any")
    return fmean(bool(checker.right(problem.answer or "", text)) for text in output["outputs"])
