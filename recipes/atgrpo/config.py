"""AT-GRPO's settings."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from ...common.grading.answers import AnswerFormat
from ...common.grading.checkers import CheckerName
from ...common.grpo.config import LabelList, TruncationSettings
from ...common.sandbox import SandboxSettings
from ...common.settings import Settings
from ...common.settings.fields import Fraction, Resume, Section, Strings
from ...common.settings.usercode import Code


class RoleSettings(Section):
    frozen: bool = False
    """The role acts, with one sample a turn, and its policy is not trained."""
    skip_turns: list[PositiveInt] = []
    """The turns, counted from 1, in which the role does not act."""
    system: str | None = None
    """The role's system message. Unset: `system`."""
    stop: Strings = []
    """Strings that end the role's reply."""
    max_new_tokens: PositiveInt | None = None
    """The most tokens in the role's reply."""
    temperature: PositiveFloat | None = None
    """The role's sampling temperature in training."""
    top_p: Fraction | None = None
    """The probability mass that the role's nucleus sampling keeps in training."""
    eval_temperature: NonNegativeFloat | None = None
    """The role's sampling temperature in evaluation."""


class GameSettings(Section):
    size: Annotated[int, Field(ge=3, le=30)] | None = None
    """Side of generated boards. Unset: 10 for Plan-Path, 6 for Sokoban, 4 for Sudoku."""
    walls: Annotated[float, Field(ge=0, le=0.5)] = 0.22
    """Chance that a generated cell is a wall."""
    blanks: Annotated[float, Field(ge=0.1, le=0.75)] = 0.5
    """Share of a generated Sudoku that is empty."""
    tool: Literal["python", "moves"] = "python"
    """The tool agent writes a `python` program that prints its moves, or writes the `moves` itself, with no sandbox."""
    view: Literal["grid", "brief", "symbols", "offsets"] = "grid"
    """Prompts show the whole `grid`; for Plan-Path, only the goal's direction in words (`brief`) or letters
    (`symbols`); or for Sokoban, the `offsets` to the box and the goal."""
    moves_per_turn: PositiveInt = 50
    """The most moves of a list that are played in one turn. The random baseline gets as many."""
    loose_moves: bool = False
    """Take direction words from anywhere in a reply, for models too small to keep a format."""
    search: bool = False
    """The tool agent is asked for a program that searches."""
    scores: Literal["shaped", "route"] = "shaped"
    """Game rewards are `shaped` by Manhattan distance, as in the authors' code, which punishes every detour; or by the
    shortest `route` and deadlocks, as in the paper, which is slow to search in large rooms."""
    discount: Fraction = 1.0
    """Discount in the shaping term. Below 1, as in the authors' 0.99, wasted moves earn reward."""


class InstanceSettings(Section):
    train: PositiveInt = 4096
    """The number of rows in `builtin:generated/train`."""
    validation: PositiveInt = 1000
    """The most rows in `builtin:generated/validation`. They never repeat, so there may be fewer."""
    test: PositiveInt = 1000
    """The most rows in `builtin:generated/test`. They never repeat, so there may be fewer."""


class AtgrpoSettings(TruncationSettings, Settings):
    env: Code = "plan-path"
    """The environment: plan-path, sokoban, sudoku, code, question (also called math), or your own as FILE.py:CLASS."""
    checker: CheckerName = "math"
    """Questions: how answers are found and compared. math, choice, text, json, or your own as FILE.py:NAME."""
    labels: LabelList = []
    """The labels of `checker=choice`. Empty: the training rows' distinct answers, which the run then keeps."""
    reply_schema: Annotated[dict[str, Any] | str | None, Resume.BEFORE_RL] = None
    """Questions: a JSON Schema, or its file, that confines replies. Unset: that of the training answers."""
    answer_format: AnswerFormat = "plain"
    """Where a math answer may stand: only in a box (`boxed`); also after a marker such as `####` (`marked`); also in a
    plain statement (`plain`); or else as the last number (`any`)."""
    programs: bool | None = None
    """On questions, the tool agent prints its answer from Python instead of replying in words. Unset: only under
    `checker=math`, where it may print SymPy's forms, such as 3*sqrt(2)/2."""
    turns: PositiveInt = 4
    """The most turns of an episode. In each, every role acts once."""
    team: bool = True
    """All roles play. Off: the role that gives the answer works alone."""
    solo_role: str | None = None
    """With `team` off, this role works alone instead, and what it proposes is the answer."""
    solo_revises: bool = False
    """Code and math: a role that works alone gets all `turns`, and stops once it repeats itself."""
    apart: bool = False
    """Train each role alone, on separate episodes. The roles play together only in evaluation."""
    agents: Annotated[int, Field(ge=3, le=15)] | None = None
    """For games and questions, a team of this size, whose last member judges what the others propose. Under greedy
    evaluation, all but the first agent of a kind sample. Unset: two roles."""
    policies: Literal["shared", "per-role"] = "shared"
    """One `shared` policy, or one `per-role`: an adapter if `lora_rank` is set, or else a full model, on one
    process."""
    swap: bool = False
    """In evaluation, each role uses the next role's policy."""
    roles: dict[str, RoleSettings] = {}
    """Each role's own `frozen`, `skip_turns`, `system`, `stop`, `max_new_tokens`, `temperature`, `top_p` and
    `eval_temperature`, as in `roles.tool.frozen=true`."""
    system: str = ""
    """Every role's system message. Empty: the chat template's own."""

    sampling: Literal["tree", "parallel", "trajectory"] = "tree"
    """Branch at every action (`tree`), or play K whole episodes and compare them turn by turn (`parallel`) or by their
    returns (`trajectory`)."""
    continuation: Literal["best", "first"] = "best"
    """The episode continues from the `best` candidate, or from the `first`."""
    lookahead: Annotated[bool | None, Resume.RL] = None
    """If candidates' team rewards tie, play each to the end and use its return. Unset: on for your own environments."""
    team_weight: Annotated[NonNegativeFloat, Resume.RL] = 1.0
    """The weight α of the team's reward."""
    rewards: Literal["dense", "outcome"] = "dense"
    """Use the environment's `dense` scores, or only the `outcome`: success for the team, and −1 locally for an invalid
    action."""
    shared_outcome: bool = False
    """Under `rewards=outcome`, a role that proposes an answer gets the success that its proposal would bring the team.
    A tester proposes none, and so learns only to be valid."""
    advantage_epsilon: PositiveFloat = 1e-6
    """Added to a group's standard deviation."""
    format_credit: bool = False
    """Code and math: a fifth of the local reward is for a program that runs, or a well-formed reply."""
    training_tests: PositiveInt = 4
    """Code: gold tests run for a training reward. Evaluation runs all."""
    history_bytes: Annotated[int, Field(ge=16)] = 3000
    """Most bytes of earlier actions quoted in a prompt. The latest actions are kept."""

    game: GameSettings = GameSettings()
    instances: InstanceSettings = InstanceSettings()
    sandbox: SandboxSettings = SandboxSettings()

    @model_validator(mode="after")
    def _need_answers(self) -> Self:
        if self.checker != "math" and not self.asks_questions and ":" not in self.env:
            raise ValueError(f"env={self.env} has no answers for a checker to compare. Add --set env=question")
        return self

    @model_validator(mode="after")
    def _check_role_policies(self) -> Self:
        if self.policies == "shared" and (self.swap or any(role.frozen for role in self.roles.values())):
            raise ValueError("Freezing or swapping roles needs a policy for each. Use --variant adapters or models")
        if self.apart and not (self.team and self.policies == "per-role"):
            raise ValueError("Training roles apart needs a team with a policy for each. Use --variant apart")
        if self.solo_role and self.team:
            raise ValueError("solo_role names the role that works alone. Use --variant single-grpo, or set team=false")
        return self

    @property
    def asks_questions(self) -> bool:
        return self.env in ("question", "math")

    @property
    def uses_checker(self) -> bool:
        return self.asks_questions

    @property
    def looks_ahead(self) -> bool:
        """Off by default in the built-in environments, which score every action, as the paper's do."""
        return self.sampling == "tree" and (":" in self.env if self.lookahead is None else self.lookahead)

    @property
    def helped(self) -> bool:
        """Whether a role other than the answering one may act."""
        return self.team or self.solo_role is not None

    def role(self, name: str) -> RoleSettings:
        return self.roles.get(name, _DEFAULT_ROLE)


_DEFAULT_ROLE = RoleSettings()
