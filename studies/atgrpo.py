"""AT-GRPO on Sokoban: two agents push a box to its goal, one move a turn."""

import random
from pathlib import Path

from grpo_recipes.recipes.atgrpo.builtin import generated
from grpo_recipes.recipes.atgrpo.config import AtgrpoSettings
from grpo_recipes.recipes.atgrpo.envs.sokoban import Sokoban

from .study import SMALL, Arm, Json, Rows, Study

GAME: Json = {
    "env": "sokoban",
    "turns": 10,
    "game": {"size": 6, "view": "offsets", "moves_per_turn": 1, "tool": "moves", "scores": "route"},
}
BOARDS = {"train": 2000, "validation": 200, "test": 500}


def _sokoban() -> Sokoban:
    return Sokoban(AtgrpoSettings.model_validate(GAME | {"instances": BOARDS}))


def rows(folder: Path | None) -> Rows:
    """No two splits have boards that open with the same prompt."""
    return Rows(*(list(generated.rows(_sokoban(), split, "fresh")) for split in Rows._fields))


def random_moves(rows: Rows) -> list[float]:
    env, draw = _sokoban(), random.Random(0)
    return [env.baselines(row, draw)["random_legal_success"] for row in rows.test]


def search(rows: Rows) -> list[float]:
    env = _sokoban()
    return [float((env.distance(env.start(row).board) or float("inf")) <= GAME["turns"]) for row in rows.test]


STUDY = Study(
    method="atgrpo",
    title="AT-GRPO on Sokoban",
    about="In each of up to {turns} turns, one agent proposes a move and another plays one. The score is the share of "
    "{test} test boards solved. The starting model was taught random moves, and is scored on its likeliest ones. The "
    "boards are generated, and the prompts are simplified so that a tiny model can learn: this is not real data.",
    facts={"turns": GAME["turns"], "boards": BOARDS},
    rows=rows,
    settings=SMALL
    | GAME
    | {
        "preset": "tiny-sokoban",
        "answer_format": "marked",
        "truncation_penalty": 0,
        "max_new_tokens": 2,
        "steps": 240,
        "problems": 16,
        "group_size": 4,
        "eval": {"every": 60},
    },
    arms={
        "atgrpo": Arm("compares moves in one position, and plays the best"),
        "parallel": Arm("compares each turn's moves across separate games"),
        "grpo": Arm("compares whole games"),
    },
    first_rate=1e-3,
    match="tokens",
    baselines={"random moves": random_moves, "breadth-first search": search},
)
