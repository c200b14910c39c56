"""The task: say which of two responses is better."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ...common.harness import Harness, Prompts
from ...common.metrics import Metrics
from ...common.model_interface import Sampler
from ...common.rows.row import Row
from ...common.samples import DEFAULT_POLICY, Conversation, Sample
from ...common.stages import TinyModel
from ...common.task import Ability, Output, Purpose, Task
from . import data, demo, evaluate, kinds, rubric, tiny
from .config import BrrmSettings
from .data import Comparison
from .protocol import TURNS, dialogue, wordiest_first_turn
from .rollout import judge
from .turns import most_generated


class TraceHarness(Harness):
    def draw(
        self, problems: Sequence[Any], sampler: Sampler, n: int, prompts: Prompts = (), policy: str = DEFAULT_POLICY
    ) -> list[list[Sample]]:
        """Whole traces of each row's first pair. `info["replies"]` has the text of each turn."""
        cases = [problem.case(problem.pairs()[0]) for problem in problems]
        drawn = judge(cases, n, sampler, self.settings, openings=self.conversations(problems, prompts))
        return [[replace(trace.sample, info={"replies": trace.replies}) for trace in traces] for traces in drawn]


class JudgingTask(Task[BrrmSettings, Comparison]):
    headline = "accuracy"
    fields = data.FIELDS
    harness_type = TraceHarness

    def read(self, row: Row, purpose: Purpose) -> Iterable[Comparison]:
        return data.read(row, purpose, self.settings)

    def builtin(self, name: str) -> list[dict[str, Any]] | None:
        return (
            data.code_sample(self.settings)
            if name == "code-sample"
            else tiny.rows(name) or rubric.rows(name) or demo.rows(name) or kinds.rows(name, self.settings)
        )

    def tiny_model(self) -> TinyModel:
        four = any(source.startswith("builtin:faults/") for source in self.settings.data)
        if self.settings.criteria == list(rubric.FAULTS) and not four:
            return rubric.model(self.settings)
        if not four and "{format}" in self.settings.prompts.branch:
            conversation = partial(tiny.format_conversation, settings=self.settings)
            return TinyModel(conversation, steps=300, batch_size=4, hidden=64, layers=2, vocabulary=800)
        conversation = partial(tiny.warm_up_conversation, settings=self.settings)
        return TinyModel(conversation, steps=750, learning_rate=2e-3, hidden=64, vocabulary=800)

    def conversation(self, problem: Comparison) -> Conversation:
        return dialogue(problem.case(problem.pairs()[0]), [], self.settings)

    def contexts(self, problem: Comparison, purpose: Purpose) -> list[Conversation]:
        earlier = [wordiest_first_turn(self.settings)] * (len(TURNS[self.settings.procedure]) - 1)
        return [dialogue(problem.case(order), earlier, self.settings) for order in problem.orders()]

    def generated_tokens(self) -> int:
        return most_generated(self.settings)

    def lacks(self, ability: Ability) -> str | None:
        return "its answer is a verdict on a pair that is shown in both orders, and not one reply to one prompt"

    def solve(self, problems: Sequence[Comparison], sampler: Sampler) -> list[Output]:
        return evaluate.solve(problems, sampler, self.settings)

    def score(self, problems: Sequence[Comparison], outputs: Sequence[Output]) -> Metrics:
        return evaluate.score(problems, outputs, self.settings)

    def answer(self, problem: Comparison, output: Output) -> dict[str, Any]:
        return evaluate.answer(problem, output, self.settings)
