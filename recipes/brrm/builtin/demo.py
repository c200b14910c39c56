"""`builtin:spoiled-answers`: a word problem's worked answer, paired with a copy that has a planted fault."""

from typing import Any

from ....common.system.seeds import rng
from ....data import word_problems

_PREFIX = "spoiled-answers/"


def _pair(row: dict[str, Any]) -> dict[str, Any]:
    draw, solution, answer = rng("spoiled", row["id"]), row["solution"], int(row["answer"])
    working = solution.rpartition(",")[0]
    spoiled = {
        "calculation": f"{working}, which is {answer + draw.randint(1, 9)}.",
        "completeness": f"{working}, which is {draw.choice(('left to you', 'some number', 'easy'))}.",
        "instruction_following": draw.choice(("I would rather talk about boats.", "Here is a poem about rain.")),
    }
    fault = draw.choice(list(spoiled))
    return {"id": row["id"], "prompt": row["question"], "chosen": solution, "rejected": spoiled[fault], "subset": fault}


def rows(name: str) -> list[dict[str, Any]] | None:
    problems = word_problems.rows(name.replace(_PREFIX, "word-problems/")) if name.startswith(_PREFIX) else None
    return problems and [_pair(row) for row in problems]
