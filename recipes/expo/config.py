"""ExPO's settings."""

from typing import Annotated, Literal, Self

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from ...common.grading.checkers import MathChecker
from ...common.grpo.config import NeedsAnswers, QuestionSettings, around
from ...common.settings.fields import Resume, Section, template


class DpoSettings(Section):
    beta: PositiveFloat = 0.1
    """DPO's β, which scales the log-ratios against the reference model."""
    learning_rate: PositiveFloat = 5e-7
    """The peak learning rate of DPO."""
    online: bool = False
    """Write new pairs with the updated model in each round."""
    rounds: PositiveInt = 4
    """Rounds of online DPO. They share `steps` and keep the first model as their reference."""


class ExplanationSettings(NeedsAnswers):
    """The settings that `--with expo` adds to another method."""

    targets: Literal["explanation", "expert", "answer"] = "explanation"
    """What is imitated: the model's own `explanation`, the data's `expert` solution, or the bare `answer`."""
    explanation_weight: Annotated[NonNegativeFloat, Resume.RL] = 0.04
    """Weight of the target's loss, the paper's β; 0 is plain GRPO."""
    anneal: Annotated[bool, Resume.RL] = False
    """Decay `explanation_weight` linearly to zero over the run."""
    refresh_every: NonNegativeInt = 1
    """Rollouts between fresh explanations; 0 writes them once, with the starting model."""
    all_wrong_only: Annotated[bool, Resume.RL] = False
    """Add a target only to groups with no correct sample."""
    target_average: Annotated[Literal["token", "sequence", "sum"], Resume.RL] = "token"
    """The targets' loss is a mean over every `token`, a mean within each `sequence` first, or a `sum` within each."""
    truncated_explanations: Literal["drop", "trim"] = "drop"
    """Whether to `drop` an explanation that runs out of tokens, or to `trim` it to its whole sentences."""
    filter_explanations: bool = False
    """Leave out explanations that mention the hint or do not work the answer out."""
    unexplained: Literal["skip", "answer"] = "skip"
    """Where an explanation is left out, `skip` the target or train on the bare `answer`."""
    likelihood_every: Annotated[NonNegativeInt, Resume.ALWAYS] = 10
    """Steps between logs of the explanations' and the worked solutions' likelihood."""
    hint_prompt: Annotated[str, template("question", "answer")] | None = None
    """The prompt that gives the answer and asks for an explanation. Unset: the checker's wording."""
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
    """Train with ExP-GRPO (`grpo`) or with ExP-DPO (`dpo`), which takes `steps` steps of `problems` pairs each."""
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
