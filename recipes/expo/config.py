"""ExPO's settings."""

from typing import Annotated, Literal, Self

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from ...common.grading.answers import AnswerFormat
from ...common.settings import Section, Settings, template


class DpoSettings(Section):
    beta: PositiveFloat = 0.1
    """DPO's temperature."""
    learning_rate: PositiveFloat = 5e-7
    """Peak rate."""
    online: bool = False
    """Write new pairs with the updated model in each round."""
    rounds: PositiveInt = 4
    """Rounds of online DPO. They share `steps` and keep the first model as their reference."""


class ExpoSettings(Settings):
    algorithm: Literal["grpo", "dpo"] = "grpo"
    """ExP-GRPO or ExP-DPO. DPO takes `steps` steps of `problems` pairs."""
    targets: Literal["explanation", "expert"] = "explanation"
    """The positive example: the model's own explanation, or the data's worked solution."""
    explanation_weight: NonNegativeFloat = 0.04
    """The paper's β. 0 is plain GRPO."""
    anneal: bool = False
    """Decay that weight linearly to zero over the run."""
    refresh_every: NonNegativeInt = 1
    """Rollouts between fresh explanations. 0 writes them once, with the starting model."""
    all_wrong_only: bool = False
    """Add a target only to groups with no correct sample."""
    target_average: Literal["token", "sequence", "sum"] = "token"
    """Mean over all target tokens, mean within each target first, or sum within each."""
    truncated_explanations: Literal["drop", "trim"] = "drop"
    """An explanation that runs out of tokens is left out, or cut to its whole sentences."""
    filter_explanations: bool = False
    """Leave out explanations that mention the hint, or in which no equation ends in the answer."""
    likelihood_every: NonNegativeInt = 10
    """Steps between logs of the explanations' and the worked solutions' likelihood."""
    levels: list[int] = []
    """Train on these difficulty levels only."""

    prompt: Annotated[str, template("question")] = (
        "{question}\n\nWork through it step by step, then give the final answer in \\boxed{}."
    )
    """P(q), under which everything is trained and evaluated."""
    hint_prompt: Annotated[str, template("question", "answer")] = (
        "{question}\n\nThe correct result is {answer}. Derive it step by step as if you had not been told, "
        "without mentioning this note, then give the final answer in \\boxed{}."
    )
    """E(q, a*), under which explanations are sampled."""
    answer_template: Annotated[str, template("answer")] = "\nThe answer is \\boxed{{answer}}."
    """The one formatted answer that ends a target."""
    answer_format: AnswerFormat = "marked"
    """What counts as a final answer: a box; also `####` or "answer is"; or also the last number."""
    dpo: DpoSettings = DpoSettings()

    @model_validator(mode="after")
    def _keep_all_wrong_groups(self) -> Self:
        if self.dynamic_sampling and self.explanation_weight:
            raise ValueError(
                "dynamic_sampling discards the all-wrong groups that ExPO exists for. "
                "Set it to 0, or use --variant grpo"
            )
        return self
