"""BR-RM: a judge that first picks what to check, then rereads and decides."""

from collections.abc import Callable, Sequence
from itertools import cycle, islice
from pathlib import Path

from ...common.method import Method
from ...common.model_interface import Sampler
from ...common.recipe import Recipe
from ...common.samples import Conversation, Group
from ...common.stages import Reinforcement, Stage, Supervised
from ...common.system.seeds import rng
from ...common.task import Step
from .config import BrrmSettings
from .data import Comparison
from .protocol import templated_trace
from .reward import judge_reward, run_reward
from .rollout import roll_out
from .task import JudgingTask

__all__ = ["BRRM", "RECIPE", "JudgingTask", "judge_reward"]


class BranchAndRethink(Method[BrrmSettings, Comparison]):
    """A warm start on templated traces, then GRPO on whole traces by their verdict."""

    _warned = False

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
        return roll_out(self.task, problems, sampler, step)

    def review(self, metrics: dict[str, float]) -> str | None:
        if self._warned or metrics["format_failures"] < 1:
            return None
        self._warned = True
        return (
            "no trace kept the format, so there is nothing to learn from. "
            "Raise max_new_tokens if `truncated` is high; else raise warm_start.steps or set strict=false."
        )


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
