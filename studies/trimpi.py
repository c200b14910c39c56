"""TriMPI on handwritten digits: sort each into the tray that a rulebook gives it."""

import random

import numpy as np
from grpo_recipes.recipes.trimpi.builtin import trays
from PIL import Image, ImageOps
from sklearn.datasets import load_digits
from sklearn.neighbors import KNeighborsClassifier

from .study import Json, Rows, Study

TRAYS = ("red", "blue", "green", "gold", "pink", "black", "white", "brown", "gray", "orange")
RULES = dict(zip("0123456789", random.Random(0).sample(TRAYS, len(TRAYS)), strict=True))
TEST, VALIDATION = 300, 80


def rows(folder: str | None) -> Rows:
    """The digits come with scikit-learn."""
    digits, found = load_digits(), []
    for number, (ink, digit) in enumerate(zip(digits.images, map(str, digits.target), strict=True)):
        image = ImageOps.expand(Image.fromarray((255 - ink * 255 / 16).astype(np.uint8)), 3, 255)
        found.append(trays.row(str(number), image, digit, RULES[digit]))
    random.Random(0).shuffle(found)
    test, validation, train = found[:TEST], found[TEST : TEST + VALIDATION], found[TEST + VALIDATION :]
    return Rows(train, validation, test, {"policy": ("rulebook.md", trays.rulebook(RULES))})


def start(rows: Rows) -> Json:
    stages = {"pretrain": {"steps": 0}, "sft": {"steps": 0}}
    shown = list(trays.shown(rows.train[-400:], list(RULES), TRAYS))
    return stages | {"demonstrations": shown, "warm_start": _STAGE | {"steps": 100}}


def neighbours(rows: Rows, scored: list[Json]) -> list[float]:
    pixels = load_digits().data
    known, asked = (pixels[[int(row["id"]) for row in split]] for split in (rows.train, scored))
    given = KNeighborsClassifier(1).fit(known, [row["answer"] for row in rows.train]).predict(asked)
    return [float(tray == row["answer"]) for tray, row in zip(given, scored, strict=True)]


_STAGE = {"epochs": 1, "batch_size": 4, "learning_rate": 1e-3, "lora_rank": 16}
STUDY = Study(
    method="trimpi",
    task="handwritten digits",
    about="Give each 8×8 digit its tray under a ten-line rulebook. The digits are Alpaydin and Kaynak's (UCI, 1998, CC "
    "BY 4.0), from scikit-learn. The starting model learns to read digits and follow random rulebooks. Twelve rows "
    "have traces, and the control gets SFT on as many answers as RL has rows.",
    verdict="Use it where the model can follow a rulebook that it sees, and you have rewards but few traces. It is the "
    "clearest win here, and far from converged. `grpo` lacks both the pretraining and PolicyRollout.",
    rows=rows,
    settings={
        "model": "HuggingFaceTB/SmolVLM-256M-Instruct",
        "tile_size": 192,
        "prompt": "{query}",
        "traces": {"rows": 12},
        "pretrain": _STAGE,
        "sft": _STAGE,
        "equal_samples": True,
        "kl_weight": 0,
        "max_new_tokens": 24,
        "problems": 6,
        "group_size": 3,
    },
    start=start,
    arms={arm: {"steps": 32} for arm in ("trimpi", "grpo", "traces-then-answers")},
    first_rate=1e-3,
    plain_name="nearest neighbours",
    plain=neighbours,
)
