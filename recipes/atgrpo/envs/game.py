"""What the three games share: a tool agent proposes a list of moves, and a planner plays one."""

import random
import re
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

from ....common.data.rows import Row
from ....common.errors import UserError
from ....common.grading.answers import after_thinking
from ..config import AtgrpoSettings
from .base import Environment, Reward, Task, last_line, program_in

Cell = tuple[int, int]
STEPS = {"U": (-1, 0), "D": (1, 0), "L": (0, -1), "R": (0, 1)}
WORDS = {"U": "up", "D": "down", "L": "left", "R": "right"}
MALFORMED = Reward(team=-1.0, local=-2.0)
MAX_SIDE = 30
_WORD = re.compile(r"\b(?:up|down|left|right)\b", re.IGNORECASE)


@dataclass(frozen=True)
class Board:
    """A position. It never changes, so copies of a state can share it."""

    def __deepcopy__(self, memo: dict) -> "Board":
        return self


@dataclass
class Play:
    board: Any
    notes: list[str] = field(default_factory=list)
    """What the tool agent did in this turn."""
    proposal: Any = None
    team: float = 0.0
    """The score of the planner's latest list."""
    local: float = 0.0


class Game(Environment):
    roles = ("tool", "planner")
    fields = {"board": ("grid", "puzzle", "level")}
    incremental = True
    default_size: ClassVar[int]
    rules: ClassVar[str]
    example: ClassVar[str]
    """A list of moves, as prompts show it."""

    def __init__(self, settings: AtgrpoSettings) -> None:
        super().__init__(settings)
        self.game = settings.game
        self.size = self.game.size or self.default_size
        self.runs_code = settings.team and self.game.tool == "python"

    @abstractmethod
    def parse_board(self, rows: list[str]) -> Any:
        """Raises ValueError with the fix."""

    @abstractmethod
    def draw_board(self, board: Any) -> list[str]: ...

    @abstractmethod
    def solvable(self, board: Any) -> bool: ...

    @abstractmethod
    def play(self, board: Any, moves: Any) -> tuple[Any, float]:
        """The position after a list of moves, and the list's score."""

    @abstractmethod
    def legal_moves(self, board: Any) -> list[Any]: ...

    def parse_moves(self, text: str) -> Any:
        """None unless the text is a list of moves."""
        return directions(text, self.game.loose_moves)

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
        return Play(self.parse_board(task["board"].split("/")))

    def prompt(self, state: Play, role: str) -> str:
        board = "\n".join(self.draw_board(state.board))
        if role == "planner":
            request = f"Decide what to play. End your reply with a line such as:\n#### {self.example}"
        elif self.game.tool == "moves":
            request = f"Propose what a planner should play. End your reply with a line such as:\n#### {self.example}"
        else:
            request = (
                "Write a Python program, in a ```python block, that works out what to play. It gets the board on "
                f"standard input, and must print one line such as: {self.example}"
            )
        return f"{self.rules}\n\nThe board now:\n{board}\n{self.history(state.notes)}\n{request}"

    def act(self, state: Play, role: str, reply: str) -> bool:
        if role == "tool" and self.game.tool == "python":
            moves = self._run(state, program_in(reply) or "")
        else:
            moves = self.parse_moves(after_thinking(reply).rpartition("####")[2])
        board, score = self.play(state.board, moves) if moves else (state.board, MALFORMED.team)
        state.local = score if moves else MALFORMED.local
        if role == "planner":
            state.board, state.team, state.notes, state.proposal = board, score, [], None
        else:
            state.proposal = moves
            if self.game.tool == "moves":
                state.notes = [f"A helper proposes: {moves or 'nothing usable'}"]
        return bool(moves)

    def _run(self, state: Play, program: str) -> Any:
        run = self.sandbox.run(program, "\n".join(self.draw_board(state.board)) + "\n")
        outcome = f"It printed: {run.stdout.strip()}" if run.ok else f"It failed: {run.failure}"
        state.notes = [f"A helper wrote this program:\n```python\n{program}\n```", outcome]
        return self.parse_moves(last_line(run.stdout).rpartition("####")[2]) if run.ok else None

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


def directions(text: str, loose: bool = False) -> str | None:
    """`DRRU`, `D R R U`, `["down", "right"]` and the like, as letters."""
    if loose and (words := _WORD.findall(text)):
        return "".join(word[0] for word in words).upper()
    line = _WORD.sub(lambda word: word[0][0].upper(), text.strip().partition("\n")[0])
    letters = re.sub(r"""[\s,;.'"`*\[\]()]""", "", line)
    return letters if re.fullmatch("[UDLR]+", letters) else None


def shaping(before: float, after: float, discount: float) -> float:
    """discount·Φ(after) − Φ(before), where Φ is minus a distance."""
    return before - discount * after


def manhattan(a: Cell, b: Cell) -> int:
    return abs(a[0] - b[0]) + abs(a[1] - b[1])


def beside(cell: Cell, move: str, times: int = 1) -> Cell:
    return cell[0] + times * STEPS[move][0], cell[1] + times * STEPS[move][1]


def cells(rows: list[str], symbols: str) -> list[Cell]:
    return [(r, c) for r, row in enumerate(rows) for c, symbol in enumerate(row) if symbol in symbols]


def only_cell(rows: list[str], symbols: str) -> Cell:
    if len(found := cells(rows, symbols)) != 1:
        raise ValueError(f"it needs exactly one {symbols[0]}, and has {len(found)}")
    return found[0]


def check_symbols(rows: list[str], allowed: str) -> None:
    if unknown := set("".join(rows)) - set(allowed):
        raise ValueError(f"replace '{min(unknown)}' by one of {' '.join(allowed)}")


def picture(shape: Cell, floor: frozenset[Cell], marks: dict[Cell, str]) -> list[str]:
    return [
        "".join(marks.get((r, c), "." if (r, c) in floor else "#") for c in range(shape[1])) for r in range(shape[0])
    ]
