"""SPINE's settings."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from ...common.grpo.config import QuestionSettings
from ...common.settings import StageSettings
from ...common.settings.fields import Fraction, Resume, Section

Quantile = Annotated[float, Field(ge=0, le=1)]
_OFF = BeforeValidator(lambda value: "off" if value is False else value)  # YAML reads a bare `off` as false.


class ForkingSettings(Section):
    """The settings that `--with spine` adds to another method."""

    selection: Annotated[Literal["top_fraction", "otsu", "random", "off"], _OFF] = "top_fraction"
    """How each response's forking tokens are found. `random` is the control, and `off` takes every token."""
    top_fraction: Annotated[Fraction, Resume.RL] = 0.2
    """Share of a response's tokens that `top_fraction` or `random` keeps, rounded up."""
    otsu_bins: Annotated[int, Field(ge=2, le=10_000)] = 100
    """Bins of the entropy histogram that `otsu` splits."""
    policy_tokens: Literal["forking", "all"] = "forking"
    """The tokens that get the policy gradient. The band and the KL term always apply to the forking ones only."""

    band: Annotated[Literal["quantile", "mad", "off"], _OFF] = "quantile"
    """How the entropy band is set from a response's forking tokens."""
    band_low_quantile: Annotated[Quantile, Resume.RL] = 0.1
    """H_low of the `quantile` band."""
    band_high_quantile: Annotated[Quantile, Resume.RL] = 0.5
    """H_high of the `quantile` band."""
    band_low_weight: Annotated[NonNegativeFloat, Resume.RL] = 0.01
    """β_low, the penalty per nat below the band."""
    band_high_weight: Annotated[NonNegativeFloat, Resume.RL] = 0.01
    """β_high, the penalty per nat above the band."""

    @model_validator(mode="after")
    def _check_band(self) -> Self:
        if self.band_low_quantile > self.band_high_quantile:
            raise ValueError("band_low_quantile must not exceed band_high_quantile")
        return self

    @property
    def reads_entropy(self) -> bool:
        """False for TTRL, which needs no entropies."""
        return self.selection != "off" or self.band != "off"


class SpineSettings(ForkingSettings, QuestionSettings):
    math_prompt = "{question}\n\nReason step by step, and end with the final answer in \\boxed{}."

    votes: PositiveInt | None = None
    """Responses that vote on each question. The first `group_size` are trained on. Unset: `group_size`."""
    leave_one_out: bool = False
    """Judge each response against the vote of the others."""
    trust_truncated: bool = False
    """Let a response that ran out of tokens vote, and be read like any other."""
    eval_votes: NonNegativeInt = 8
    """Responses drawn as in training for the majority vote of `eval` and `predict`. 0 draws none."""
    self_training: Annotated[Literal["off", "lmsi", "sealong"], _OFF] = "off"
    """In place of RL, fine-tune on the responses that agree with the vote, or on each question's most typical one."""
    sft: StageSettings = StageSettings()

    @model_validator(mode="after")
    def _check_votes(self) -> Self:
        if self.vote_count < self.group_size:
            raise ValueError(
                f"votes ({self.votes}) is below group_size ({self.group_size}), and every trained response votes. "
                "Raise votes or lower group_size"
            )
        if self.reward:
            raise ValueError(
                "SPINE's reward is its vote, so --reward does not apply. "
                "To use its token selection and band with your reward, run: train grpo --with spine --reward ..."
            )
        return self

    @property
    def vote_count(self) -> int:
        return self.votes or self.group_size
