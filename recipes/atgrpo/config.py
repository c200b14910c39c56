"""AT-GRPO's settings."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from ...common.sandbox import SandboxSettings
from ...common.settings import Fraction, Section, Settings, Strings


class RoleSettings(Section):
    frozen: bool = False
    """The role acts, with one sample a turn, and its policy is not trained."""
    skip_turns: list[PositiveInt] = []
    """Turns, counted from 1, in which it does not act."""
    system: str | None = None
    """Its system message. Unset: `system`."""
    stop: Strings = []
    """Text that ends its reply."""
    max_new_tokens: PositiveInt | None = None
    """Its longest reply."""
    temperature: PositiveFloat | None = None
    """Its temperature in training."""
    top_p: Fraction | None = None
    """Its nucleus mass in training."""
    eval_temperature: NonNegativeFloat | None = None
    """Its temperature in evaluation."""


class GameSettings(Section):
    size: Annotated[int, Field(ge=3, le=30)] | None = None
    """Side of generated boards. Unset: 10 for Plan-Path, 6 for Sokoban, 4 for Sudoku."""
    walls: Annotated[float, Field(ge=0, le=0.5)] = 0.22
    """Chance that a generated cell is a wall."""
    blanks: Annotated[float, Field(ge=0.1, le=0.75)] = 0.5
    """Share of a generated Sudoku that is empty."""
    tool: Literal["python", "moves"] = "python"
    """The tool agent writes a program that prints its moves, or writes the moves itself."""
    view: Literal["grid", "brief", "symbols"] = "grid"
    """Plan-Path's prompt: the whole board, or only where the goal lies and what is open, in words or letters."""
    moves_per_turn: PositiveInt = 50
    """Moves of a list that are played. The random baseline gets as many."""
    loose_moves: bool = False
    """Take direction words from anywhere in a reply, for models too small to keep a format."""
    discount: Fraction = 1.0
    """Discount in the shaping term. Below 1, as in the authors' 0.99, wasted moves earn reward."""


class InstanceSettings(Section):
    train: PositiveInt = 4096
    """Rows of `builtin:generated/train`."""
    validation: PositiveInt = 1000
    """Rows of `builtin:generated/validation`."""
    test: PositiveInt = 1000
    """Rows of `builtin:generated/test`."""


class AtgrpoSettings(Settings):
    env: str = "plan-path"
    """plan-path, sokoban, sudoku, code, math, or your own as FILE:CLASS."""
    turns: PositiveInt = 4
    """Most turns of an episode. In each, every role acts once, in order."""
    team: bool = True
    """Off: the role that gives the answer works alone."""
    policies: Literal["shared", "per-role"] = "shared"
    """One policy for all roles, or one each: an adapter when `lora_rank` is set, else a full model."""
    swap: bool = False
    """In evaluation, each role uses the next role's policy."""
    roles: dict[str, RoleSettings] = {}
    """By role: frozen, skip_turns, system, stop, max_new_tokens, temperature, top_p, eval_temperature."""
    system: str = ""
    """Every role's system message. Empty: the chat template's own."""

    sampling: Literal["tree", "parallel", "trajectory"] = "tree"
    """Branch at every action; or play K whole episodes and compare them turn by turn, or by their returns."""
    continuation: Literal["best", "first"] = "best"
    """The candidate that the tree goes on from."""
    team_weight: NonNegativeFloat = 1.0
    """The paper's α."""
    rewards: Literal["dense", "outcome"] = "dense"
    """The environment's scores; or success as the team's reward, and −1 locally for an invalid action."""
    advantage_epsilon: PositiveFloat = 1e-6
    """Added to a group's standard deviation."""
    format_credit: bool = False
    """Code and math: a fifth of the local reward is for a program that runs, or a well-formed reply."""
    training_tests: PositiveInt = 4
    """Code: gold tests behind a training reward. Evaluation runs all."""
    history_bytes: Annotated[int, Field(ge=16)] = 3000
    """Most text from earlier actions in a prompt. The latest is kept."""

    game: GameSettings = GameSettings()
    instances: InstanceSettings = InstanceSettings()
    sandbox: SandboxSettings = SandboxSettings()

    @field_validator("env")
    @classmethod
    def _anchor_file(cls, env: str) -> str:
        """So that a run can be used from any folder."""
        file, _, name = env.rpartition(":")
        return f"{Path(file).expanduser().resolve()}:{name}" if file else env

    @model_validator(mode="after")
    def _need_own_policies(self) -> Self:
        if self.policies == "shared" and (self.swap or any(role.frozen for role in self.roles.values())):
            raise ValueError("Freezing or swapping roles needs a policy for each. Use --variant adapters or models")
        return self

    def role(self, name: str) -> RoleSettings:
        return self.roles.get(name, _PLAIN)


_PLAIN = RoleSettings()
