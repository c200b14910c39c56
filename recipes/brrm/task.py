"""The task: say which of two responses is better."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from ...common.grammar import Grammar
from ...common.harness import Harness, Prompts
from ...common.metrics import Metrics
from ...common.model_interface import Sampler
from ...common.rows.row import Row
from ...common.samples import DEFAULT_POLICY, Conversation, Sample
from ...common.stages import TinyModel
from ...common.task import Ability, Output, Purpose, Task
from . import builtin, data, evaluate
from .config import BrrmSettings
from .data import Comparison
from .grammars import turn_grammars
from .method import sample_traces
from .protocol import TURNS, Case, dialogue, worst_case_first_turn
from .turns import most_generated


class TraceHarness(Harness):
    def draw(
        self, problems: Sequence[Any], sampler: Sampler, n: int, prompts: Prompts = (), policy: str = DEFAULT_POLICY
    ) -> list[list[Sample]]:
        """Whole traces of each row's first pair. `info["replies"]` has the text of each turn."""
        cases = [problem.case(problem.pairs()[0]) for problem in problems]
        drawn = sample_traces(cases, n, sampler, self.settings, openings=self.conversations(problems, prompts))
        return [[replace(trace.sample, info={"replies": trace.replies}) for trace in traces] for traces in drawn]


class JudgingTask(Task[BrrmSettings, Comparison]):
    headline = "accuracy"
    fields = data.FIELDS
    harness_type = TraceHarness

    def read(self, row: Row, purpose: Purpose) -> Iterable[Comparison]:
        return data.read(row, purpose, self.settings)

    def builtin(self, name: str) -> list[dict[str, Any]] | None:
        return builtin.rows(name, self.settings)

    def tiny_model(self) -> TinyModel:
        return builtin.tiny_model(self.settings)

    def conversation(self, problem: Comparison) -> Conversation:
        return dialogue(problem.case(problem.pairs()[0]), [], self.settings)

    def contexts(self, problem: Comparison, purpose: Purpose) -> list[Conversation]:
        earlier = [worst_case_first_turn(self.settings)] * (len(TURNS[self.settings.procedure]) - 1)
        return [dialogue(problem.case(order), earlier, self.settings) for order in problem.orders()]

    def generated_tokens(self) -> int:
        return most_generated(self.settings)

    def confining(self, problem: Comparison) -> Grammar | None:
        """That of the turn with the verdict."""
        return turn_grammars(self.settings)[-1]

    def lacks(self, ability: Ability) -> str | None:
        return "its answer is a verdict on a pair that is shown in both orders, and not one reply to one prompt"

    def solve(self, problems: Sequence[Comparison], sampler: Sampler) -> list[Output]:
        return evaluate.solve(problems, sampler, self.settings)

    def score(self, problems: Sequence[Comparison], outputs: Sequence[Output]) -> Metrics:
        return evaluate.score(problems, outputs, self.settings)

    def example(self) -> dict[str, Any]:
        case, turns = Case("{request}", "{response_1}", "{response_2}"), len(TURNS[self.settings.procedure])
        messages = dialogue(case, [worst_case_first_turn(self.settings)] * (turns - 1), self.settings)[::2]
        prompts = {f"turn {number}": message.text for number, message in enumerate(messages, 1)}
        return {"row": {"prompt": "2 + 2?", "responses": ["4", "5"]}, "prompts": prompts}

    def answer(self, problem: Comparison, output: Output) -> dict[str, Any]:
        return evaluate.answer(problem, output, self.settings)
