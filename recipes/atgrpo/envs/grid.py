"""Cells, moves and pictures of the games that are played by walking."""

import re

Cell = tuple[int, int]
STEPS = {"U": (-1, 0), "D": (1, 0), "L": (0, -1), "R": (0, 1)}
WORDS = {"U": "up", "D": "down", "L": "left", "R": "right"}
_WORD = re.compile(r"\b(?:up|down|left|right)\b", re.IGNORECASE)


def directions(text: str, loose: bool = False) -> str | None:
    """`DRRU`, `D R R U`, `["down", "right"]` and the like, as letters."""
    if loose and (words := _WORD.findall(text)):
        return "".join(word[0] for word in words).upper()
    line = _WORD.sub(lambda word: word[0][0].upper(), text.strip().partition("\n")[0])
    letters = re.sub(r"""[\s,;.'"`*\[\]()]""", "", line)
    return letters if re.fullmatch("[UDLR]+", letters) else None


def manhattan(a: Cell, b: Cell) -> int:
    return abs(a[0] - b[0]) + abs(a[1] - b[1])


def beside(cell: Cell, move: str, times: int = 1) -> Cell:
    return cell[0] + times * STEPS[move][0], cell[1] + times * STEPS[move][1]


def heading(start: Cell, target: Cell) -> list[str]:
    """The directions in which the target lies."""
    return [move for move in STEPS if manhattan(beside(start, move), target) < manhattan(start, target)]


def offsets(start: Cell, target: Cell) -> list[str]:
    """Each direction of `heading`, once for every cell that the target lies that way."""
    return [move * abs(target[move in "LR"] - start[move in "LR"]) for move in heading(start, target)]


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
