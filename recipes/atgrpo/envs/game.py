"""What the three games share: a tool agent proposes a list of moves, and a planner plays one."""

import random
import re
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, ClassVar

from ....common.grading.answers import after_thinking
from ....common.grammar import Grammar, pattern_grammar
from ....common.rows.row import Row
from ....common.system.errors import UserError
from ..config import AtgrpoSettings
from . import route
from .base import Environment, Reward, Task, kind_of, last_line, numbered, program_in
from .grid import directions

MALFORMED = Reward(team=-1.0, local=-2.0)
MAX_SIDE = 30


@dataclass(frozen=True)
class Board:
    """A position. It never changes, so copies of a state can share it.

    A subclass has `solved`, `over`, and `layout`, which every legal move changes.
    """

    def __deepcopy__(self, memo: dict) -> "Board":
        return self


@dataclass
class Play:
    board: Any
    first: Any
    """The position that the episode began in."""
    notes: dict[str, list[str]] = field(default_factory=dict)
    """What each tool agent did in this turn."""
    proposals: dict[str, Any] = field(default_factory=dict)
    pending: tuple[Any, float] = (None, 0.0)
    """The board that the latest move list leads to, and the team's reward if it is played."""
    team: float = 0.0
    """The score of the latest list that was played."""
    local: float = 0.0


class Game(Environment):
    roles = ("tool", "planner")
    fields = {"board": ("grid", "puzzle", "level")}
    incremental = True
    default_size: ClassVar[int]
    rules: ClassVar[str]
    example: ClassVar[str]
    """A list of moves, as prompts show it."""
    views: ClassVar[tuple[str, ...]] = ()
    """The values of `game.view` that it supports besides `grid`."""
    algorithm: ClassVar[str] = "a search, such as breadth-first or A*,"

    def __init__(self, settings: AtgrpoSettings) -> None:
        super().__init__(settings)
        self.game = settings.game
        self.size = self.game.size or self.default_size
        self.runs_code = settings.helped and self.game.tool == "python"
        self.view = self.game.view if self.game.view in self.views else "grid"
        if self.view != "grid" and self.runs_code:
            raise UserError("A program needs the whole board. Set game.view=grid, or game.tool=moves.")

    @abstractmethod
    def parse_board(self, rows: list[str]) -> Any:
        """Raises ValueError with the fix."""

    @abstractmethod
    def draw_board(self, board: Any) -> list[str]: ...

    @abstractmethod
    def distance(self, board: Any) -> route.Distance:
        """The moves in a shortest solution. None if there is none."""

    @abstractmethod
    def play(self, board: Any, moves: Any) -> tuple[Any, float]:
        """The position after a list of moves, and the list's score."""

    @abstractmethod
    def legal_moves(self, board: Any) -> list[Any]: ...

    def panel(self, agents: int) -> tuple[str, ...]:
        return (*numbered("tool", agents - 1), "judge")

    def solvable(self, board: Any) -> bool:
        return self.distance(board) is not None

    def one_by_one(self, moves: Any) -> list[Any]:
        """A list as lists of one move."""
        return list(moves)

    def parse_moves(self, text: str) -> Any:
        """None unless the text is a list of moves."""
        return directions(text, self.game.loose_moves)

    def moves_pattern(self, board: Any) -> str:
        """A regular expression for lists that `parse_moves` reads, and that are played whole."""
        move = "([UDLR]|up|down|left|right)"
        return f"{move}(,? {move}){{0,{self.game.moves_per_turn - 1}}}"

    def grammar(self, state: Play, role: str) -> Grammar | None:
        """A list of moves. A program is free."""
        if proposes(role) and self.game.tool == "python":
            return None
        return pattern_grammar(f"(####)? ?({self.moves_pattern(state.board)})")

    def read(self, row: Row, labelled: bool) -> Task:
        row.need("board")
        lines = [
            "".join(map(str, item)) if isinstance(item, list) else row.as_text(item, "board")
            for item in row.items("board")
        ]
        rows = re.split(r"\s*[/\n]\s*", "/".join(lines))
        try:
            if len(set(map(len, rows))) > 1 or max(len(rows), len(rows[0])) > MAX_SIDE:
                raise ValueError(f"write equally long rows, at most {MAX_SIDE} by {MAX_SIDE}, with / between them")
            board = self.parse_board(rows)
        except ValueError as error:
            raise row.error(f"'board' is unusable: {error}.") from error
        if board.solved or not self.solvable(board):
            raise row.error(f"'board' {'is already solved' if board.solved else 'has no solution'}. Replace it.")
        return self.task_of(board)

    def task_of(self, board: Any) -> Task:
        return {"board": "/".join(self.draw_board(board))}

    def attempts(self) -> Iterator[int]:
        """For generators that draw until a board is usable."""
        yield from range(10_000)
        raise UserError("No solvable board came of these settings. Raise game.size or lower game.walls.")

    def start(self, task: Task) -> Play:
        board = self.parse_board(task["board"].split("/"))
        return Play(board, board)

    def prompt(self, state: Play, role: str) -> str:
        board = "\n".join(self.draw_board(state.board))
        ending = f"End your reply with a line such as:\n#### {self.example}"
        if not proposes(role):
            request = f"Decide what to play. {ending}"
        elif self.game.tool == "moves":
            request = f"Propose what a planner should play. {ending}"
        else:
            way = f"uses {self.algorithm} to work out" if self.game.search else "works out"
            request = (
                f"Write a Python program, in a ```python block, that {way} what to play. It gets the board on "
                f"standard input, and must print one line such as: {self.example}"
            )
        notes = [note for notes in seen_by(role, state.notes) for note in notes]
        return f"{self.rules}\n\nThe board now:\n{board}\n{self.history(notes, max(2, len(notes)))}\n{request}"

    def hints(self, state: Play, role: str) -> list[Any]:
        """The proposals that a role sees, cut to the moves that would be played."""
        return [moves[: self.game.moves_per_turn] for moves in seen_by(role, state.proposals) if moves]

    def in_symbols(self, state: Play, role: str, facts: Sequence[str]) -> str:
        """A prompt for the tiny model."""
        quoted = [word for moves in self.hints(state, role) for word in ("hint", *moves)]
        return " ".join(
            ["tool" if proposes(role) else "planner", *facts, "open", *self.legal_moves(state.board), *quoted]
        )

    def act(self, state: Play, role: str, reply: str) -> bool:
        if proposes(role) and self.game.tool == "python":
            moves, state.notes[role] = self._run(state.board, program_in(reply) or "")
        else:
            moves = self.parse_moves(after_thinking(reply).rpartition("####")[2])
            state.notes[role] = [f"A helper proposes: {moves or 'nothing usable'}"]
        board, (team, state.local) = self._score(state, moves) if moves else (state.board, MALFORMED)
        state.proposals[role], state.pending = moves, (board, team)
        if not proposes(role):
            self.adopt(state, role)
        return bool(moves)

    def adopt(self, state: Play, role: str) -> None:
        (state.board, state.team), state.notes, state.proposals = state.pending, {}, {}

    def _run(self, board: Any, program: str) -> tuple[Any, list[str]]:
        """The moves that a program prints, and the notes on it."""
        run = self.sandbox.run(program, "\n".join(self.draw_board(board)) + "\n")
        outcome = f"It printed: {run.stdout.strip()}" if run.ok else f"It failed: {run.failure}"
        moves = self.parse_moves(last_line(run.stdout).rpartition("####")[2]) if run.ok else None
        return moves, [f"A helper wrote this program:\n```python\n{program}\n```", outcome]

    def _score(self, state: Play, moves: Any) -> tuple[Any, Reward]:
        if self.game.scores == "shaped":
            board, score = self.play(state.board, moves)
            return board, Reward(score, score)
        board, legal, allowed = state.board, [], self.game.moves_per_turn
        for move in self.one_by_one(moves)[:allowed]:
            last, (board, _) = board, self.play(board, move)
            legal.append(board.layout != last.layout)
            if board.over:
                break
        before, after = self.distance(state.board), self.distance(board)
        local = route.local_reward(fmean(legal), route.directness(before, after, len(legal), allowed))
        return board, Reward(route.progress(before, after, self.distance(state.first) or 1), local)

    def total(self, team: Sequence[float], local: Sequence[float]) -> Reward:
        """Local route scores are summed as score − 1, since a plain sum would reward longer episodes."""
        graded = self.game.scores == "route" and self.settings.rewards == "dense"
        return super().total(team, [score - 1 for score in local] if graded else local)

    def reward(self, state: Play, role: str, task: Task) -> Reward:
        return Reward(state.team, state.local)

    def done(self, state: Play) -> bool:
        return state.board.over

    def result(self, state: Play) -> dict[str, Any]:
        return {**self.task_of(state.board), "solved": state.board.solved}

    def success(self, result: dict[str, Any], task: Task) -> bool:
        return result["solved"]

    def baselines(self, task: Task, draw: random.Random) -> dict[str, float]:
        board = self.start(task).board
        for _ in range(self.settings.turns * self.game.moves_per_turn):
            if board.over or not (moves := self.legal_moves(board)):
                break
            board, _ = self.play(board, draw.choice(moves))
        return {"random_legal_success": float(board.solved)}


def proposes(role: str) -> bool:
    return kind_of(role) == "tool"


def seen_by(role: str, by_role: dict[str, Any]) -> list[Any]:
    """Tool agents work independently. The planner or judge sees them all."""
    return [value for name, value in by_role.items() if name == role or not proposes(role)]


def shaping(before: float, after: float, discount: float) -> float:
    """discount·Φ(after) − Φ(before), where Φ is minus a distance."""
    return before - discount * after
