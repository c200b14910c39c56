"""ExPO's settings."""

from typing import Annotated, Literal, Self

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from ...common.grading.checkers import MathChecker
from ...common.grpo.config import NeedsAnswers, QuestionSettings, around
from ...common.settings.fields import Resume, Section, template


class DpoSettings(Section):
    beta: PositiveFloat = 0.1
    """DPO's temperature."""
    learning_rate: PositiveFloat = 5e-7
    """Peak learning rate."""
    online: bool = False
    """Write new pairs with the updated model in each round."""
    rounds: PositiveInt = 4
    """Rounds of online DPO. They share `steps` and keep the first model as their reference."""


class ExplanationSettings(NeedsAnswers):
    """The settings that `--with expo` adds to another method."""

    targets: Literal["explanation", "expert", "answer"] = "explanation"
    """The positive example: the model's own explanation, the data's worked solution, or the answer alone."""
    explanation_weight: Annotated[NonNegativeFloat, Resume.RL] = 0.04
    """The paper's β. 0 is plain GRPO."""
    anneal: Annotated[bool, Resume.RL] = False
    """Decay that weight linearly to zero over the run."""
    refresh_every: NonNegativeInt = 1
    """Rollouts between fresh explanations. 0 writes them once, with the starting model."""
    all_wrong_only: Annotated[bool, Resume.RL] = False
    """Add a target only to groups with no correct sample."""
    target_average: Annotated[Literal["token", "sequence", "sum"], Resume.RL] = "token"
    """Mean over all target tokens, mean within each target first, or sum within each."""
    truncated_explanations: Literal["drop", "trim"] = "drop"
    """An explanation that runs out of tokens is left out, or cut to its whole sentences."""
    filter_explanations: bool = False
    """Leave out explanations that mention the hint, or that do not work the answer out."""
    unexplained: Literal["skip", "answer"] = "skip"
    """Where an explanation is left out: no target, or the answer alone."""
    likelihood_every: Annotated[NonNegativeInt, Resume.ALWAYS] = 10
    """Steps between logs of the explanations' and the worked solutions' likelihood."""
    hint_prompt: Annotated[str, template("question", "answer")] | None = None
    """E(q, a*), under which explanations are sampled. Unset: the checker's default prompt."""
    answer_template: Annotated[str, template("answer")] | None = None
    """The format of the answer that ends a target. Unset: the checker's default."""

    @model_validator(mode="after")
    def _keep_all_wrong_groups(self) -> Self:
        if getattr(self, "dynamic_sampling", 0) and self.explanation_weight:
            raise ValueError(
                "dynamic_sampling discards the all-wrong groups that ExPO exists for. "
                "Set it to 0, or use --variant grpo"
            )
        return self


class ExpoSettings(ExplanationSettings, QuestionSettings):
    algorithm: Literal["grpo", "dpo"] = "grpo"
    """ExP-GRPO or ExP-DPO. DPO takes `steps` steps of `problems` pairs."""
    levels: list[int] = []
    """Train on these difficulty levels only."""
    dpo: DpoSettings = DpoSettings()

    @model_validator(mode="after")
    def _fill_math_defaults(self) -> Self:
        if self.checker == "math":
            self.hint_prompt = self.hint_prompt or around("math", MathChecker.hint)
            self.answer_template = self.answer_template or MathChecker.template
        if self.reward and self.algorithm == "dpo":
            raise ValueError("DPO pairs are made by the checker, so --reward would play no part. Use --variant expo")
        return self
