"""BR-RM: a judge that first picks what to check, then rereads and decides."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...common.data.rows import Row
from ...common.metrics import Metrics
from ...common.recipe import Output, Purpose, Recipe, Step
from ...common.samples import Conversation, Group
from ...common.seeds import rng
from ...common.stages import Reinforcement, Stage, Supervised, TinyModel
from . import data, demo, evaluate, tiny
from .config import BrrmSettings
from .data import Comparison
from .protocol import TURNS, dialogue, templated_trace
from .reward import judge_reward
from .rollout import roll_out

if TYPE_CHECKING:
    from ...common.model.sampler import Sampler

__all__ = ["BRRM", "RECIPE", "judge_reward"]


class BRRM(Recipe[BrrmSettings, Comparison]):
    name = "brrm"
    title = "BR-RM"
    paper = "arXiv 2510.23596"
    summary = "Trains a judge of two responses that first picks what to check, then rereads and decides."
    headline = "accuracy"
    settings_type = BrrmSettings
    fields = data.FIELDS
    _warned = False

    def read(self, row: Row, purpose: Purpose) -> Iterable[Comparison]:
        return data.read(row, purpose, self.settings)

    def builtin(self, name: str) -> list[dict[str, Any]] | None:
        return data.code_sample(self.settings) if name == "code-sample" else tiny.rows(name) or demo.rows(name)

    def tiny_model(self) -> TinyModel:
        conversation = partial(tiny.warm_up_conversation, settings=self.settings)
        return TinyModel(conversation, steps=750, learning_rate=2e-3, hidden=64, vocabulary=800)

    def conversation(self, problem: Comparison) -> Conversation:
        return dialogue(problem.case(problem.pairs()[0]), [], self.settings)

    def contexts(self, problem: Comparison, purpose: Purpose) -> list[Conversation]:
        earlier = [""] * (len(TURNS[self.settings.procedure]) - 1)
        return [dialogue(problem.case(order), earlier, self.settings) for order in problem.orders()]

    def generated_tokens(self) -> int:
        return len(TURNS[self.settings.procedure]) * super().generated_tokens()

    def samples_per_problem(self) -> int:
        return self.settings.group_size * (1 + self.settings.both_orders)

    def stages(self, problems: list[Comparison]) -> list[Stage]:
        settings, warm = self.settings, self.settings.warm_start
        size = len(problems) if warm.steps is None else warm.steps * warm.batch_size

        def examples(folder: Path) -> list[Conversation]:
            draw = rng(settings.seed, "warm start")
            chosen = islice(cycle(draw.sample(problems, len(problems))), size)
            return [templated_trace(p.case(draw.choice(p.orders())), draw, settings) for p in chosen]

        return [Supervised("warm_start", warm, size, examples), Reinforcement()]

    def rollout(self, problems: Sequence[Comparison], sampler: Sampler, step: Step[Comparison]) -> list[Group]:
        return roll_out(problems, sampler, step, self.settings)

    def review(self, metrics: dict[str, float]) -> str | None:
        if self._warned or metrics["format_failures"] < 1:
            return None
        self._warned = True
        return (
            "no trace kept the format, so there is nothing to learn from. "
            "Raise max_new_tokens if `truncated` is high; else raise warm_start.steps or set strict=false."
        )

    def solve(self, problems: Sequence[Comparison], sampler: Sampler) -> list[Output]:
        return evaluate.solve(problems, sampler, self.settings)

    def score(self, problems: Sequence[Comparison], outputs: Sequence[Output]) -> Metrics:
        return evaluate.score(problems, outputs, self.settings)

    def answer(self, problem: Comparison, output: Output) -> dict[str, Any]:
        return evaluate.answer(problem, output, self.settings)


RECIPE = BRRM
