"""TriMPI on handwritten digits: sort each into the tray that a rulebook gives it."""

import base64
import io
import random

import numpy as np
from grpo_recipes.recipes.trimpi.reward import reply
from PIL import Image, ImageOps
from sklearn.datasets import load_digits
from sklearn.neighbors import KNeighborsClassifier

from .study import Json, Rows, Study

TRAYS = ("red", "blue", "green", "gold", "pink", "black", "white", "brown", "gray", "orange")
RULES = random.Random(0).sample(TRAYS, len(TRAYS))
"""Each digit's tray."""
QUERY, TEST, VALIDATION = "Tray?", 300, 80


def rulebook(trays: list[str]) -> str:
    return "\n".join(f"{digit} {tray}" for digit, tray in enumerate(trays))


def rows(folder: str | None) -> Rows:
    """The digits come with scikit-learn."""
    digits, found = load_digits(), []
    for number, (ink, digit) in enumerate(zip(digits.images, digits.target.tolist(), strict=True)):
        file = io.BytesIO()
        ImageOps.expand(Image.fromarray(np.uint8(255 - ink * 255 / 16)), 3, 255).save(file, "PNG")
        image = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        found.append(
            {
                "id": str(number),
                "query": QUERY,
                "images": [image],
                "trace": f"{digit} {RULES[digit]}",
                "answer": RULES[digit],
            }
        )
    random.Random(0).shuffle(found)
    test, validation, train = found[:TEST], found[TEST : TEST + VALIDATION], found[TEST + VALIDATION :]
    return Rows(train, validation, test, {"policy": ("rulebook.md", rulebook(RULES))})


def start(rows: Rows) -> Json:
    """Teaches the model to read a digit and look it up. Each rulebook is random, and half are not shown."""
    draw, shown = random.Random(1), []
    for number, row in enumerate(rows.train[-400:]):
        trays, digit = draw.sample(TRAYS, len(TRAYS)), RULES.index(row["answer"])
        asked = [{"type": "text", "text": f"{rulebook(trays)}\n\n"}] * (number % 2)
        asked += [{"type": "image", "image": row["images"][0]}, {"type": "text", "text": QUERY}]
        answer = reply(trays[digit], f"{digit} {trays[digit]}")
        shown.append({"messages": [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]})
    stages = {"pretrain": {"steps": 0}, "sft": {"steps": 0}}
    return stages | {"demonstrations": shown, "warm_start": _STAGE | {"steps": 100}}


def neighbours(rows: Rows, scored: list[Json]) -> list[float]:
    pixels = load_digits().data
    known, asked = (pixels[[int(row["id"]) for row in own]] for own in (rows.train, scored))
    given = KNeighborsClassifier(1).fit(known, [row["answer"] for row in rows.train]).predict(asked)
    return [float(tray == row["answer"]) for tray, row in zip(given, scored, strict=True)]


_STAGE = {"epochs": 1, "batch_size": 4, "learning_rate": 1e-3, "lora_rank": 16}
STUDY = Study(
    method="trimpi",
    task="handwritten digits",
    about="Give each 8×8 digit its tray under a ten-line rulebook. The digits are Alpaydin and Kaynak's (UCI, 1998, CC "
    "BY 4.0), from scikit-learn. The start learns to read digits and follow random rulebooks. Twelve rows have traces, "
    "and the control gets SFT on as many answers as RL has rows.",
    verdict="",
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
