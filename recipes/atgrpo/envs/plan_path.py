"""Plan-Path: walk around walls to a goal."""

import random
from dataclasses import dataclass, replace
from functools import lru_cache

from .base import Task
from .game import Board, Game, Play, proposes, shaping
from .grid import STEPS, WORDS, Cell, beside, cells, check_symbols, heading, manhattan, only_cell, picture


@dataclass(frozen=True)
class Maze(Board):
    shape: Cell
    floor: frozenset[Cell]
    position: Cell
    goal: Cell
    shortest: int | None
    """The length of the shortest route from the starting cell."""
    moves: int = 0

    @property
    def solved(self) -> bool:
        return self.position == self.goal

    over = solved

    @property
    def layout(self) -> Cell:
        return self.position


@lru_cache(maxsize=4096)
def route_length(floor: frozenset[Cell], start: Cell, goal: Cell) -> int | None:
    seen, front, length = {start}, {start}, 0
    while front and goal not in front:
        front = ({beside(cell, move) for cell in front for move in STEPS} & floor) - seen
        seen |= front
        length += 1
    return length if front else None


def walk(maze: Maze, moves: str, discount: float) -> tuple[Maze, float]:
    """A move costs 0.01, or 0.1 if blocked, and is shaped. The goal pays 1, and 0.5 more by a shortest route."""
    position, count, score = maze.position, maze.moves, 0.0
    for move in moves:
        target = beside(position, move)
        after, cost = (target, 0.01) if target in maze.floor else (position, 0.1)
        score += shaping(manhattan(position, maze.goal), manhattan(after, maze.goal), discount) - cost
        position, count = after, count + 1
        if position == maze.goal:
            score += 1.0 + 0.5 * (count == maze.shortest)
            break
    return replace(maze, position=position, moves=count), score


class PlanPath(Game):
    default_size = 10
    rules = (
        "Walk from S to G. A move is U, D, L or R: one cell up, down, left or right. "
        "A dot is free. You cannot enter a wall (#) or leave the board. Fewer moves are better."
    )
    example = "R R D"
    views = ("brief", "symbols")

    def generate(self, draw: random.Random) -> Task:
        everywhere = [(r, c) for r in range(self.size) for c in range(self.size)]
        for _ in self.attempts():
            free = [cell for cell in everywhere if draw.random() >= self.game.walls]
            if len(free) > 1:
                start, goal = draw.sample(free, 2)
                if length := route_length(frozenset(free), start, goal):
                    break
        return self.task_of(Maze((self.size, self.size), frozenset(free), start, goal, length))

    def parse_board(self, rows: list[str]) -> Maze:
        check_symbols(rows, "#.SG")
        floor, start, goal = frozenset(cells(rows, ".SG")), only_cell(rows, "S"), only_cell(rows, "G")
        return Maze((len(rows), len(rows[0])), floor, start, goal, route_length(floor, start, goal))

    def draw_board(self, board: Maze) -> list[str]:
        return picture(board.shape, board.floor, {board.goal: "G", board.position: "S"})

    def distance(self, board: Maze) -> int | None:
        return route_length(board.floor, board.position, board.goal)

    def play(self, board: Maze, moves: str) -> tuple[Maze, float]:
        return walk(board, moves[: self.game.moves_per_turn], self.game.discount)

    def legal_moves(self, board: Maze) -> list[str]:
        return [move for move in STEPS if beside(board.position, move) in board.floor]

    def prompt(self, state: Play, role: str) -> str:
        if self.view == "grid":
            return super().prompt(state, role)
        toward, free = heading(state.board.position, state.board.goal), self.legal_moves(state.board)
        if self.view == "symbols":
            return self.in_symbols(state, role, ["goal", *toward])
        goal, options, *proposals = (
            [WORDS[move] for move in moves] for moves in (toward, free, *self.hints(state, role))
        )
        advice = "".join(f" A helper says {', '.join(words)}." for words in proposals)
        question = "Suggest a move." if proposes(role) else "Which way do you go?"
        return f"You can go {' or '.join(options)}. The goal is {' and '.join(goal)}.{advice} {question}"
