"""Arithmetic word problems, filled in from model-written templates."""

from typing import Any

from ..common.system.seeds import derive, rng

SIZES = {"word-problems/train": 1000, "word-problems/validation": 200, "word-problems/test": 400}
NAMES = ("Ada", "Bilal", "Chen", "Dara", "Emeka", "Farah", "Goran", "Hana", "Ivo", "Jun", "Kofi", "Lena")
THINGS = ("apples", "stamps", "marbles", "books", "pencils", "shells", "cards", "coins", "eggs", "stickers")
TEMPLATES = (
    ("+", "{name} has {a} {things} and gets {b} more. How many {things} does {name} have now?"),
    ("+", "One box holds {a} {things} and another holds {b}. How many {things} are there in all?"),
    ("+", "{name} found {a} {things} on Monday and {b} on Tuesday. How many {things} is that altogether?"),
    ("-", "{name} had {a} {things} and gave away {b}. How many {things} are left?"),
    ("-", "{name} has {a} {things} and {other} has {b}. How many more {things} does {name} have?"),
    ("-", "{name} wants {a} {things} and already has {b}. How many more {things} are needed?"),
    ("*", "{name} has {a} bags with {b} {things} in each. How many {things} is that?"),
    ("*", "{name} buys {b} {things} every day for {a} days. How many {things} does {name} buy?"),
    ("/", "{name} shares {a} {things} equally among {b} friends. How many does each friend get?"),
    ("/", "{name} packs {a} {things} into boxes of {b}. How many boxes are filled?"),
)


def _problem(number: int) -> tuple[str, dict[str, Any]]:
    """A problem's split, which its operator and operands decide, and its row."""
    draw = rng("word-problems", number)
    sign, wording = draw.choice(TEMPLATES)
    x, y = (draw.randint(2, 40 if sign in "+-" else 15) for _ in range(2))
    a, b, answer = {"+": (x, y, x + y), "-": (x + y, y, x), "*": (x, y, x * y), "/": (x * y, y, x)}[sign]
    name, other = draw.sample(NAMES, 2)
    row = {
        "id": f"word-problem-{number}",
        "question": wording.format(name=name, other=other, things=draw.choice(THINGS), a=a, b=b),
        "answer": str(answer),
        "solution": f"We need {a} {sign} {b}, which is {answer}.",
    }
    return ("train", "train", "train", "validation", "test")[derive(sign, sorted((a, b))) % 5], row


def rows(name: str) -> list[dict[str, Any]] | None:
    """The rows of a split. Splits share the templates, but no calculation."""
    if name not in SIZES:
        return None
    found = [row for split, row in map(_problem, range(4000)) if name.endswith(split)]
    return found[: SIZES[name]]
