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
    """Forking tokens are the `top_fraction` by entropy, those above the `otsu` threshold, or `random`. `off` takes
    every token and GRPO's sampled KL estimate, as TTRL does."""
    top_fraction: Annotated[Fraction, Resume.RL] = 0.2
    """The share of a response's tokens that is selected, leaving aside those that a grammar forces."""
    otsu_bins: Annotated[int, Field(ge=2, le=10_000)] = 100
    """The number of bins in the entropy histogram that `selection=otsu` splits."""
    policy_tokens: Literal["forking", "all"] = "forking"
    """Whether the `forking` tokens or `all` get the policy gradient. The band and the KL term keep to the former."""

    band: Annotated[Literal["quantile", "mad", "off"], _OFF] = "quantile"
    """The entropy band lies between two quantiles (`quantile`), reaches one scaled median absolute deviation below the
    median (`mad`), or is `off`."""
    band_low_quantile: Annotated[Quantile, Resume.RL] = 0.1
    """The quantile of the forking tokens' entropy that is the lower edge of the `quantile` band."""
    band_high_quantile: Annotated[Quantile, Resume.RL] = 0.5
    """The quantile of the forking tokens' entropy that is the upper edge of the `quantile` band."""
    band_low_weight: Annotated[NonNegativeFloat, Resume.RL] = 0.01
    """The penalty per nat of entropy below the band, β_low."""
    band_high_weight: Annotated[NonNegativeFloat, Resume.RL] = 0.01
    """The penalty per nat of entropy above the band, β_high."""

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
    """Responses that vote on each question, of which the first `group_size` are trained on. Unset: `group_size`."""
    leave_one_out: bool = False
    """Judge each response against the vote of the others."""
    trust_truncated: bool = False
    """Let a response that ran out of tokens vote."""
    eval_votes: NonNegativeInt = 8
    """Responses sampled for the majority vote in `eval` and `predict`."""
    self_training: Annotated[Literal["off", "lmsi", "sealong"], _OFF] = "off"
    """Unless `off`, replace RL with one round of fine-tuning: on the responses that agree with the vote (`lmsi`), or on
    each question's most typical response (`sealong`)."""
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
