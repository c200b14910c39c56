"""Plain GRPO, on questions with answers or on any prompts with the user's rewards."""

from collections.abc import Iterable
from typing import Any

from ...data import word_problems
from ..data.questions import Question
from ..recipe import Recipe
from ..stages import TinyModel
from . import tiny
from .config import QuestionSettings
from .task import QuestionTask

__all__ = ["GRPO", "QuestionSettings", "QuestionTask"]


class GRPO(QuestionTask[QuestionSettings], Recipe[QuestionSettings, Question]):
    name = "grpo"
    title = "GRPO"
    paper = "arXiv 2402.03300"
    summary = "Raises the samples that beat their group, by a checker's verdict or by any reward."
    headline = "accuracy"
    settings_type = QuestionSettings
    keeps_cells = True
    baselines = ("untrained",)

    def __init__(self, settings: QuestionSettings, preset: str = "", variant: str = "") -> None:
        super().__init__(settings, preset, variant)
        if settings.reward and self.headline == "accuracy":
            self.headline = "mean_reward"

    def builtin(self, name: str) -> Iterable[dict[str, Any]] | None:
        return tiny.rows(name) or word_problems.rows(name) or super().builtin(name)

    def tiny_model(self) -> TinyModel:
        return TinyModel(tiny.warm_up_conversation, steps=150, hidden=64, layers=2, vocabulary=270)
