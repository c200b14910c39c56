"""Sokoban with one box."""

import random
from dataclasses import dataclass, replace
from functools import lru_cache

from ....common.system.errors import UserError
from .base import Task
from .game import Board, Game, Play, shaping
from .grid import STEPS, Cell, beside, cells, check_symbols, manhattan, offsets, only_cell, picture

MOVE_LIMIT = 200


@dataclass(frozen=True)
class Room(Board):
    shape: Cell
    floor: frozenset[Cell]
    player: Cell
    box: Cell
    goal: Cell
    moves: int = 0

    @property
    def solved(self) -> bool:
        return self.box == self.goal

    @property
    def over(self) -> bool:
        """Running out of moves ends the game, and is no success."""
        return self.solved or self.moves >= MOVE_LIMIT

    @property
    def layout(self) -> tuple[Cell, Cell]:
        return self.player, self.box


def step(floor: frozenset[Cell], player: Cell, box: Cell, move: str) -> tuple[Cell, Cell] | None:
    """Where the player and the box end up. None if the move is blocked."""
    player = beside(player, move)
    box = beside(box, move) if player == box else box
    return (player, box) if player in floor and box in floor else None


@lru_cache(maxsize=4096)
def solution_length(floor: frozenset[Cell], player: Cell, box: Cell, goal: Cell) -> int | None:
    """None in a deadlock, from which no moves bring the box to the goal."""
    front, seen = {(player, box)}, set[tuple[Cell, Cell]]()
    for length in range(MOVE_LIMIT + 1):
        if any(box == goal for _, box in front):
            return length
        seen |= front
        if not (front := {after for pair in front for move in STEPS if (after := step(floor, *pair, move))} - seen):
            break
    return None


def push(room: Room, moves: str, discount: float) -> tuple[Room, float]:
    """A move costs 0.01, or 0.05 if blocked, and is shaped by a tenth. Placing the box pays 1, and winning 10."""
    score = 0.0
    for move in moves:
        moved = step(room.floor, room.player, room.box, move)
        player, box = moved or (room.player, room.box)
        score += 0.1 * shaping(manhattan(room.box, room.goal), manhattan(box, room.goal), discount)
        score -= 0.01 if moved else 0.05
        room = replace(room, player=player, box=box, moves=room.moves + 1)
        if room.over:
            return room, score + (1.0 + 10.0 if room.solved else -5.0)
    return room, score


class Sokoban(Game):
    default_size = 6
    rules = (
        "You are P, or + while you stand on the goal. Push the box B onto the goal G. A move is U, D, L or R: "
        "one cell up, down, left or right. Walking into the box pushes it one cell; you cannot pull it. "
        "A dot is free, and nothing can enter a wall (#)."
    )
    example = "R R D"
    views = ("offsets",)

    def generate(self, draw: random.Random) -> Task:
        """Plays backwards from the solved position, pulling the box, so that a solution exists."""
        if self.size < 5:
            raise UserError("A Sokoban room needs space to push in. Set game.size to 5 or more.")
        inside = [(r, c) for r in range(1, self.size - 1) for c in range(1, self.size - 1)]
        for _ in self.attempts():
            free = [cell for cell in inside if draw.random() >= self.game.walls]
            if len(free) < 3:
                continue
            goal, player = draw.sample(free, 2)
            floor, box = frozenset(free), goal
            for move in draw.choices(list(STEPS), k=min(10 * self.size, MOVE_LIMIT)):
                if (target := beside(player, move)) in floor and target != box:
                    box = player if beside(player, move, -1) == box and draw.random() < 0.8 else box
                    player = target
            if box != goal:
                break
        return self.task_of(Room((self.size, self.size), floor, player, box, goal))

    def parse_board(self, rows: list[str]) -> Room:
        check_symbols(rows, "#.PBG+")
        player, box, goal = (only_cell(rows, symbols) for symbols in ("P+", "B", "G+"))
        return Room((len(rows), len(rows[0])), frozenset(cells(rows, ".PBG+")), player, box, goal)

    def draw_board(self, board: Room) -> list[str]:
        marks = {board.goal: "G", board.box: "B", board.player: "+" if board.player == board.goal else "P"}
        return picture(board.shape, board.floor, marks)

    def is_hard(self, task: Task) -> bool:
        """As in the authors' rooms, the box never starts beside its goal."""
        room = self.start(task).board
        return manhattan(room.box, room.goal) > 1

    def distance(self, board: Room) -> int | None:
        return solution_length(board.floor, board.player, board.box, board.goal)

    def play(self, board: Room, moves: str) -> tuple[Room, float]:
        return push(board, moves[: self.game.moves_per_turn], self.game.discount)

    def legal_moves(self, board: Room) -> list[str]:
        return [move for move in STEPS if step(board.floor, board.player, board.box, move)]

    def prompt(self, state: Play, role: str) -> str:
        """`offsets` is like `box:UU box:R goal:L wall:D`: from the player to the box, from there on, and beside it."""
        if self.view == "grid":
            return super().prompt(state, role)
        room = state.board
        walls = [move for move in STEPS if beside(room.box, move) not in room.floor]
        facts = {"box": offsets(room.player, room.box), "goal": offsets(room.box, room.goal), "wall": walls}
        return self.in_symbols(state, role, [f"{name}:{way}" for name, ways in facts.items() for way in ways])
