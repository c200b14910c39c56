"""Sudoku, 4×4 or 9×9."""

import math
import random
import re
from dataclasses import dataclass, replace
from functools import cache

from ....common.system.errors import UserError
from .base import Task
from .game import Board, Game
from .grid import check_symbols

Grid = tuple[int, ...]
"""Row after row, with 0 for an empty cell."""
Moves = list[list[int]]
"""The rows of a grid, or (row, column, value) fills."""


@cache
def units(area: int) -> list[tuple[int, ...]]:
    """The cells of each row, column and box."""
    side = math.isqrt(area)
    box = math.isqrt(side)
    keys = (lambda i: i // side, lambda i: i % side, lambda i: i // side // box * box + i % side // box)
    return [tuple(i for i in range(area) if key(i) == number) for key in keys for number in range(side)]


@cache
def peers(area: int, cell: int) -> set[int]:
    return {other for unit in units(area) if cell in unit for other in unit} - {cell}


def options(grid: Grid, cell: int) -> list[int]:
    taken = {grid[other] for other in peers(len(grid), cell)}
    return [value for value in range(1, math.isqrt(len(grid)) + 1) if value not in taken]


def consistent(grid: Grid) -> bool:
    return all(value in options(grid, cell) for cell, value in enumerate(grid) if value)


def filled(grid: Grid, cell: int, value: int) -> Grid:
    return (*grid[:cell], value, *grid[cell + 1 :])


def complete(grid: Grid, draw: random.Random) -> Grid | None:
    """A random solution of a consistent grid, by backtracking on the most constrained cell."""
    choices = {cell: options(grid, cell) for cell, value in enumerate(grid) if not value}
    if not choices:
        return grid
    cell = min(choices, key=lambda cell: len(choices[cell]))
    attempts = (complete(filled(grid, cell, value), draw) for value in draw.sample(choices[cell], len(choices[cell])))
    return next(filter(None, attempts), None)


def progress(grid: Grid) -> float:
    """0.5 × the filled share + 0.02 × the finished rows, columns and boxes."""
    finished = sum(all(grid[cell] for cell in unit) for unit in units(len(grid)))
    return 0.5 * (1 - grid.count(0) / len(grid)) + 0.02 * finished


@dataclass(frozen=True)
class Puzzle(Board):
    clues: Grid
    grid: Grid
    """Always consistent, and always keeps the clues."""

    @property
    def side(self) -> int:
        return math.isqrt(len(self.grid))

    @property
    def solved(self) -> bool:
        return 0 not in self.grid

    over = solved

    @property
    def layout(self) -> Grid:
        return self.grid


def write(puzzle: Puzzle, moves: Moves) -> tuple[Puzzle, float]:
    """An action costs 0.01, a conflicting grid 0.5 and an illegal fill 0.3. Solving pays 2.5, else progress does.

    This is simpler than the authors' code, which scores each fill, with bonuses for constrained cells.
    """
    grid, side, score = puzzle.grid, puzzle.side, -0.01
    if len(moves[0]) > 3:
        grid = tuple(value for row in moves for value in row)
        fits = len(grid) == len(puzzle.clues) and consistent(grid)
        if not fits or any(clue and clue != value for clue, value in zip(puzzle.clues, grid, strict=True)):
            return puzzle, score - 0.5
    else:
        for row, column, value in moves:
            cell = row * side + column
            if max(row, column) < side and not puzzle.clues[cell] and value in options(grid, cell):
                grid = filled(grid, cell, value)
            else:
                score -= 0.3
    after = replace(puzzle, grid=grid)
    return after, score + (2.5 if after.solved else progress(grid) - progress(puzzle.grid))


class Sudoku(Game):
    default_size = 4
    rules = (
        "Solve the Sudoku: put a digit on every dot so that no row, column or box repeats one. The given digits "
        "must stay. Play either the whole grid as a list of rows, or a list of [row, column, digit] entries, "
        "with rows and columns counted from 0."
    )
    example = "[[0, 1, 4], [2, 3, 1]]"
    algorithm = "a backtracking search"

    def generate(self, draw: random.Random) -> Task:
        """Empties cells of a solved grid, so that a solution exists."""
        if self.size not in (4, 9):
            raise UserError(f"There is no Sudoku of side {self.size}. Set game.size to 4 or 9.")
        area = self.size**2
        blanks = draw.sample(range(area), round(self.game.blanks * area))
        grid = tuple(0 if cell in blanks else value for cell, value in enumerate(complete((0,) * area, draw) or ()))
        return self.task_of(Puzzle(grid, grid))

    def parse_board(self, rows: list[str]) -> Puzzle:
        if len(rows) not in (4, 9) or len(rows[0]) != len(rows):
            raise ValueError("write 4 rows of 4, or 9 rows of 9")
        check_symbols(rows, ".0123456789"[: len(rows) + 2])
        grid = tuple(map(int, "".join(rows).replace(".", "0")))
        return Puzzle(grid, grid)

    def draw_board(self, board: Puzzle) -> list[str]:
        text = "".join(map(str, board.grid)).replace("0", ".")
        return [text[start : start + board.side] for start in range(0, len(text), board.side)]

    def solvable(self, board: Puzzle) -> bool:
        return consistent(board.grid) and complete(board.grid, random.Random(0)) is not None

    def distance(self, board: Puzzle) -> int:
        """A wrong digit can be written over, so there are no deadlocks."""
        return board.grid.count(0)

    def one_by_one(self, moves: Moves) -> list[Moves]:
        return [moves] if len(moves[0]) > 3 else [[fill] for fill in moves]

    def parse_moves(self, text: str) -> Moves | None:
        if not re.fullmatch(r"""[0-9\s,;/.'"`*\[\]()]+""", text):
            return None
        parts = (re.findall(r"\d", part) for part in re.split(r"[\])\n;/]", text))
        moves = [list(map(int, digits)) for digits in parts if digits]
        lengths = set(map(len, moves))
        return moves if lengths == {3} or (len(moves) in (4, 9) and lengths == {len(moves)}) else None

    def moves_pattern(self, board: Puzzle) -> str:
        place, digit, more = f"[0-{board.side - 1}]", f"[1-{board.side}]", board.side - 1
        fill, row = rf"\[{place}, {place}, {digit}\]", rf"\[{digit}(, {digit}){{{more}}}\]"
        return rf"\[({fill}(, {fill}){{0,{self.game.moves_per_turn - 1}}}|{row}(, {row}){{{more}}})\]"

    def play(self, board: Puzzle, moves: Moves) -> tuple[Puzzle, float]:
        return write(board, moves if len(moves[0]) > 3 else moves[: self.game.moves_per_turn])

    def legal_moves(self, board: Puzzle) -> list[Moves]:
        empty = (cell for cell, value in enumerate(board.grid) if not value)
        return [[[*divmod(cell, board.side), value]] for cell in empty for value in options(board.grid, cell)]
