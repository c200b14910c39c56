"""The base class of a team's environments, and helpers for reading replies."""

import random
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

from ....common.grading.answers import after_thinking
from ....common.grammar import Grammar
from ....common.rows.row import Row
from ....common.samples import Conversation
from ....common.sandbox import Sandbox
from ....common.system.errors import UserError
from ..config import AtgrpoSettings

Task = dict[str, Any]
"""One problem, as JSON."""
REVISE = "These are your earlier attempts. Look for a mistake, and answer again."
"""Introduces the history of a role that works alone."""


class Reward(NamedTuple):
    team: float
    local: float


class Environment(ABC):
    """The rules of a task. All that changes lives in a state, which is deep-copied for every candidate.

    `start` never gets the `secret` fields, so no gold answer can reach a prompt or end an episode.
    """

    roles: tuple[str, ...]
    """In the order in which they act."""
    answerer: ClassVar[int] = -1
    """The position of the role that gives the answer. It is the single agent."""
    fields: ClassVar[dict[str, tuple[str, ...]]]
    """A task's fields, each with the other names that its column may have."""
    secret: ClassVar[tuple[str, ...]] = ()
    """The fields that only `reward` and `success` see."""
    incremental: ClassVar[bool] = False
    """Rewards measure progress, so that a return is their sum. Otherwise it is the last one."""
    solo_turns: ClassVar[int | None] = None
    """Turn limit for a single agent, which gets no feedback from a partner."""
    runs_code: bool = False
    """It uses `self.sandbox`. Candidates are then played on several threads."""

    def __init__(self, settings: AtgrpoSettings) -> None:
        self.settings = settings
        self.sandbox = Sandbox(settings.sandbox)
        if settings.agents:
            self.roles = self.panel(settings.agents)

    def panel(self, agents: int) -> tuple[str, ...]:
        """The roles of a team of this size, with a judge as the last."""
        raise UserError(f"env={self.settings.env} has no team with a judge. Unset `agents`, or use a game or math.")

    def read(self, row: Row, labelled: bool) -> Task:
        """A row as a task. By default every field is text. Raises `row.error(...)`."""
        return {name: row.text(name) for name in self.fields if labelled or name not in self.secret}

    def generate(self, draw: random.Random) -> Task | None:
        """A random row for `builtin:generated/SPLIT`, if the environment can make its own."""
        return None

    def is_hard(self, task: Task) -> bool:
        """Whether a generated row also belongs in `builtin:hard/SPLIT`."""
        return True

    def survey(self, tasks: Sequence[Task], training: bool) -> None:  # noqa: B027
        """Called with all tasks of a source, to settle what depends on all of them, such as the set of labels."""

    def review(self, tasks: Sequence[Task]) -> str | None:
        """A warning about the training tasks."""
        return None

    @abstractmethod
    def start(self, task: Task) -> Any:
        """The first state."""

    def opening(self, state: Any) -> Conversation:
        """Messages that come before every prompt, such as a row's system message and earlier turns."""
        return []

    @abstractmethod
    def prompt(self, state: Any, role: str) -> str | None:
        """What the role is asked. None skips its turn."""

    def grammar(self, state: Any, role: str) -> Grammar | None:
        """The replies that `act` can read, if a grammar can say so. `constrain=true` holds the role to them."""
        return None

    @abstractmethod
    def act(self, state: Any, role: str, reply: str) -> bool:
        """Change the state by the reply. Returns whether that was a valid action."""

    def adopt(self, state: Any, role: str) -> None:  # noqa: B027
        """Make what `role` just proposed the team's answer, as if the answering role had given it."""

    @abstractmethod
    def done(self, state: Any) -> bool:
        """Called after a turn's last role. May leave feedback in the state for the next turn."""

    @abstractmethod
    def result(self, state: Any) -> Any:
        """The team's answer so far, as JSON."""

    @abstractmethod
    def success(self, result: Any, task: Task) -> bool: ...

    def reward(self, state: Any, role: str, task: Task) -> Reward:
        """For the action that `role` just took. Called in training only."""
        return Reward(float(self.success(self.result(state), task)), 0.0)

    def total(self, team: Sequence[float], local: Sequence[float]) -> Reward:
        """A role's reward for a whole episode, from the team's reward in each turn and its local reward per action."""
        return Reward(sum(team), sum(local)) if self.incremental else Reward(team[-1], local[-1])

    def baselines(self, task: Task, draw: random.Random) -> dict[str, float]:
        """Scores in [0, 1] of players that need no model."""
        return {}

    def history(self, notes: Iterable[str], least: int = 2) -> str:
        """The latest notes that fit into `history_bytes`, one per line, each shortened so that `least` of them fit."""
        budget = self.settings.history_bytes
        kept: list[str] = []
        for note in reversed(list(notes)):
            text = "\n" + shortened(note, max(5, self.settings.history_bytes // least - 1))
            if (budget := budget - len(text.encode())) < 0:
                break
            kept.insert(0, text)
        return "".join(kept)


def numbered(kind: str, count: int) -> tuple[str, ...]:
    """The names of several agents of one kind."""
    return tuple(f"{kind}{number}" for number in range(1, count + 1))


def kind_of(role: str) -> str:
    return role.rstrip("0123456789")


def shortened(text: str, most: int) -> str:
    """At most `most` bytes, and so at most as many tokens. The middle is cut, because answers come last."""
    data, half = text.encode(errors="replace"), (most - 3) // 2
    return (data if len(data) <= most else data[:half] + b"..." + data[-half:]).decode(errors="ignore")


def fenced(reply: str, *languages: str) -> str | None:
    """The last code block in one of these languages. An unclosed block at the end of the reply counts."""
    blocks = re.findall(r"```[ \t]*(\w*)[ \t]*\n(.*?)(?:```|\Z)", after_thinking(reply), re.DOTALL)
    return next((body for language, body in reversed(blocks) if language.lower() in languages), None)


def program_in(reply: str) -> str | None:
    """The reply's last Python block, or the whole of a reply that has no block."""
    program = fenced(reply, "python", "python3", "py") or fenced(reply, "")
    program = after_thinking(reply) if program is None else program
    return program.rstrip() or None


def last_line(text: str) -> str:
    return (text.strip().splitlines() or [""])[-1].strip()
