"""BR-RM: a judge that first picks what to check, then rereads and decides."""

from collections.abc import Callable
from pathlib import Path

from ...common.recipe import Recipe
from .config import BrrmSettings
from .data import Comparison
from .method import BranchAndRethink
from .reward import judge_reward, run_reward
from .task import JudgingTask

__all__ = ["BRRM", "RECIPE", "JudgingTask", "judge_reward"]


class BRRM(JudgingTask, Recipe[BrrmSettings, Comparison]):
    name = "brrm"
    title = "BR-RM"
    paper = "arXiv 2510.23596"
    summary = "Trains a judge of two responses that first picks what to check, then rereads and decides."
    settings_type = BrrmSettings
    baselines = ("grpo", "direct")
    methods = (BranchAndRethink,)

    def as_reward(self, model: str | Path, reference: str | None = None) -> Callable[..., list[float | None]]:
        """The trained judge in the folder `model`, as a reward function for `--reward judge:RUN`."""
        return run_reward(type(self)(self.settings.model_copy(update={"engine": "local"})), str(model), reference)


RECIPE = BRRM
