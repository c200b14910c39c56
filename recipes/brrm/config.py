"""BR-RM's settings."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from ...common.settings import Settings
from ...common.settings.fields import Resume, Section, Source, Strings
from .wording import CHECKS, CRITERIA, Markers, Prompts

Procedure = Literal["two_turns", "direct", "branch_only", "no_branching", "one_turn"]


class Rewards(Section):
    correct: float = 0.0
    """The reward of a well-formed trace with the right verdict."""
    wrong: float = -10.0
    """The reward of a well-formed trace with the wrong verdict."""
    malformed: float | None = -100.0
    """The reward of a trace that breaks the format or runs out of tokens. Unset: the same as `rewards.wrong`."""

    @model_validator(mode="after")
    def _prefer_correct(self) -> Self:
        if self.correct <= self.wrong or (self.malformed is not None and self.correct <= self.malformed):
            raise ValueError("correct must be above wrong and malformed, or training rewards mistakes")
        return self


class CodeSample(Section):
    """The source `builtin:code-sample`: a random part of a larger set."""

    source: Source = "Vezora/Code-Preference-Pairs@train"
    """The dataset that `builtin:code-sample` is drawn from."""
    rows: PositiveInt = 8000
    """The number of rows in `builtin:code-sample`."""
    seed: NonNegativeInt = 42
    """The seed of the shuffle that picks the rows of `builtin:code-sample`."""


class BrrmSettings(Settings):
    procedure: Procedure = "two_turns"
    """The judge branches and rethinks in `two_turns` or in `one_turn`; decides as it branches (`branch_only`); has two
    turns over all criteria (`no_branching`); or has one turn and no criteria (`direct`)."""
    strict: bool = True
    """Check every block of both turns. Off: only the verdict is read."""
    both_orders: Annotated[bool, Resume.RL] = True
    """Train on each pair in both orders, as two groups. Off: in one random order."""
    stop_at_verdict: bool = True
    """The verdict's closing marker ends generation."""
    stop_in_thinking: bool = True
    """The verdict's closing marker also ends generation inside a thinking block, where a verdict never counts."""
    max_trace_tokens: PositiveInt | None = None
    """One token budget for the prompt, both turns and the message between them, so that a long turn 1 leaves less for
    turn 2. It also applies in evaluation, unless `eval.max_new_tokens` is set."""
    guided: bool = False
    """Start the message before turn 2 with what to check for each criterion picked."""
    graded: bool = False
    """The verdict is a grade from −3 (response 1 is much better) to 3, and costs its distance from the row's `strength`
    or `overall_preference`. Without either, any grade on the right side is correct. Evaluation reads only the sign."""
    grade_gap: Annotated[PositiveInt, Resume.RL] = 3
    """The distance between the grades −1 and 1. At 3 or more, any grade for the right response beats any other."""
    eval_history: Literal["tokens", "rendered"] = "tokens"
    """In evaluation, turn 2 sees turn 1's sampled `tokens`, or its text as `rendered` by the chat template, which for
    Qwen3 drops the thinking. The authors' model card does the latter."""
    rewards: Annotated[Rewards, Resume.RL] = Rewards()
    advantage: Literal["standard", "leave_one_out", "centered"] = "leave_one_out"
    """Rewards are standardised by the group's other traces (`leave_one_out`) or by all (`standard`), or `centered`."""
    clip_high: NonNegativeFloat = 0.28
    """The importance ratio is clipped above 1 plus this."""

    skip_sources: Strings = ["magpie_ultra"]
    """Leave out labelled rows whose `source` is one of these."""
    code_sample: CodeSample = CodeSample()

    criteria: Annotated[Strings, Field(min_length=1)] = CRITERIA
    """The criteria that turn 1 chooses from."""
    max_criteria: PositiveInt = 3
    """The most criteria that turn 1 may choose."""
    checks: dict[str, str] = CHECKS
    """Maps a criterion to what `guided` tells the judge to check. A criterion without an entry is only named."""
    prompts: Prompts = Prompts()
    markers: Markers = Markers()

    @model_validator(mode="after")
    def _check_judging(self) -> Self:
        for name in self.criteria:
            if not re.fullmatch(r"[^\W\d][^,;:\n]*", name):
                raise ValueError(f"criteria: '{name}' must start with a letter and hold no comma, colon or semicolon")
        if self.max_trace_tokens and self.max_trace_tokens <= self.max_prompt_tokens:
            raise ValueError(
                f"max_trace_tokens ({self.max_trace_tokens}) counts the prompt, so it must be above "
                f"max_prompt_tokens ({self.max_prompt_tokens}). Raise it, or set it to null"
            )
        if self.reply_pattern and self.procedure in ("two_turns", "no_branching"):
            raise ValueError(
                f"reply_pattern describes one reply, and procedure={self.procedure} has two that differ. "
                "Unset it, and set constrain=true to hold each turn to its blocks"
            )
        if self.eval.samples != 1:
            raise ValueError("eval.samples must be 1: each pair is judged once in each order")
        return self
