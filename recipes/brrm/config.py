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
    """A well-formed trace with the right verdict."""
    wrong: float = -10.0
    """A well-formed trace with the other verdict."""
    malformed: float | None = -100.0
    """A trace that breaks the format or runs out of tokens. Unset: the same as `wrong`."""

    @model_validator(mode="after")
    def _prefer_correct(self) -> Self:
        if self.correct <= self.wrong or (self.malformed is not None and self.correct <= self.malformed):
            raise ValueError("correct must be above wrong and malformed, or training rewards mistakes")
        return self


class CodeSample(Section):
    """The source `builtin:code-sample`: a random part of a larger set."""

    source: Source = "Vezora/Code-Preference-Pairs@train"
    """The set to draw from."""
    rows: PositiveInt = 8000
    """Rows drawn."""
    seed: NonNegativeInt = 42
    """Seed of the shuffle."""


class BrrmSettings(Settings):
    procedure: Procedure = "two_turns"
    """How the judge works: branch and then rethink, or one of the ablations."""
    strict: bool = True
    """Check every block of every turn. Off: only the verdict block is read."""
    both_orders: Annotated[bool, Resume.RL] = True
    """Train on each pair in both orders, as two groups. Off: in one random order."""
    stop_at_verdict: bool = True
    """The verdict's closing marker ends generation."""
    stop_in_thinking: bool = True
    """The marker also ends generation inside a thinking block, where a verdict never counts."""
    max_trace_tokens: PositiveInt | None = None
    """Token budget for the prompt, both turns and the message between. Ignored where eval.max_new_tokens applies."""
    guided: bool = False
    """The message before turn 2 says what to check for each criterion that turn 1 picked."""
    graded: bool = False
    """The verdict is a grade from −3 to 3, and costs its distance from the label's."""
    grade_gap: Annotated[PositiveInt, Resume.RL] = 3
    """The distance between the grades −1 and 1. At 3 or more, any grade for the right response beats any other."""
    eval_history: Literal["tokens", "rendered"] = "tokens"
    """In evaluation, turn 2 sees turn 1's sampled tokens, or its text as the chat template renders it."""
    rewards: Annotated[Rewards, Resume.RL] = Rewards()
    advantage: Literal["standard", "leave_one_out", "centered"] = "leave_one_out"
    """How rewards become advantages."""
    clip_high: NonNegativeFloat = 0.28
    """Ratios are clipped above 1 + this."""

    skip_sources: Strings = ["magpie_ultra"]
    """Leave out labelled rows whose `source` is one of these."""
    code_sample: CodeSample = CodeSample()

    criteria: Annotated[Strings, Field(min_length=1)] = CRITERIA
    """The names that turn 1 chooses from."""
    max_criteria: PositiveInt = 3
    """Most criteria that turn 1 may choose."""
    checks: dict[str, str] = CHECKS
    """Criterion → what `guided` says to check. One without an entry is only named."""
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
