"""TriMPI on handwritten digits: sort each into the tray that a rulebook gives it."""

import random
from functools import cache, partial
from pathlib import Path

import numpy as np
from grpo_recipes.common.samples import Conversation, Picture, assistant, user
from grpo_recipes.common.scoring.tiny_model import tiny_folder
from grpo_recipes.common.stages import TinyModel
from grpo_recipes.common.system.files import write_text
from grpo_recipes.recipes.trimpi.builtin import trays
from grpo_recipes.recipes.trimpi.reward import reply
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.neighbors import KNeighborsClassifier

from .study import SMALL, Arm, Json, Rows, Study

DIGITS, TRAYS = "0123456789", "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
RULES = dict(zip(DIGITS, random.Random(0).sample(TRAYS, len(DIGITS)), strict=True))
TEST, VALIDATION, TRACED = 300, 150, 6
STEPS, LONGER = 30, 4
START: Json = {"steps": 1000, "batch_size": 16, "learning_rate": 3e-3, "hidden": 64, "layers": 2, "init_std": 0.1}
_digits = cache(load_digits)


def _image(number: int) -> Image.Image:
    return Image.fromarray((_digits().images[number] * 255 / 16).astype(np.uint8)).convert("RGB")


def rows(folder: Path | None) -> Rows:
    """The digits come with scikit-learn."""
    found = [trays.row(str(n), _image(n), digit, RULES[digit]) for n, digit in enumerate(map(str, _digits().target))]
    random.Random(0).shuffle(found)
    return Rows(found[TEST + VALIDATION :], found[TEST : TEST + VALIDATION], found[:TEST])


def prepare(rows: Rows, folder: Path) -> dict[str, Json]:
    """The start learns to read a digit and look it up, under a new random rulebook each time. A quarter are hidden."""

    def taught(number: int) -> Conversation:
        draw = random.Random(number)
        row, rules = draw.choice(rows.train), dict(zip(DIGITS, draw.sample(TRAYS, len(DIGITS)), strict=True))
        rulebook = [f"{trays.rulebook(rules)}\n\n"] * bool(number % 4)
        digit = row["trace"].split()[0]
        asked = user(*rulebook, Picture(row["id"], partial(_image, int(row["id"]))), row["query"])
        return [asked, assistant(reply(rules[digit], f"{digit} {rules[digit]}"))]

    write_text(policy := folder / "rulebook.md", trays.rulebook(RULES))
    model = tiny_folder(TinyModel(taught, image_size=8, patch_size=8, **START))
    return {"all": {"model": str(model), "policy": str(policy.resolve())}}


def neighbours(rows: Rows) -> list[float]:
    known, asked = (_digits().data[[int(row["id"]) for row in split]] for split in (rows.train, rows.test))
    given = KNeighborsClassifier(1).fit(known, [row["answer"] for row in rows.train]).predict(asked)
    return [float(tray == row["answer"]) for tray, row in zip(given, rows.test, strict=True)]


_STAGE = {"steps": 20, "batch_size": 16, "micro_batch_size": 16, "learning_rate": 1e-3, "lora_rank": 0}
STUDY = Study(
    method="trimpi",
    title="TriMPI on handwritten digits",
    about="A rulebook sends each digit to one of {trays} trays, and the model must sort {test} test images without the "
    "rulebook in its prompt. The starting model can read digits and follow other rulebooks. Every training row has its "
    "tray for the reward, but only {traced} have a reasoning trace for fine-tuning, so the task favours the rulebook. "
    "The first four arms cross the paper's two ideas. We added the second table, which tells those apart, after seeing "
    "the scores. The digits are Alpaydin and Kaynak's (1998).",
    facts={"trays": len(TRAYS), "traced": TRACED, "start": START},
    rows=rows,
    prepare=prepare,
    settings=SMALL
    | {
        "prompt": "{query}",
        "constrain": False,
        "traces": {"rows": TRACED},
        "pretrain": _STAGE,
        "sft": _STAGE,
        "equal_samples": True,
        "max_new_tokens": 16,
        "steps": STEPS,
        "problems": 16,
        "group_size": 4,
        "eval": {"every": 5},
    },
    arms={
        "trimpi": Arm("pretrains on the rulebook, and shows it to half of RL's samples"),
        "no-policy-rollout": Arm("only pretrains on it"),
        "no-pretrain": Arm("only shows it in RL"),
        "grpo": Arm("does neither"),
        "grpo-longer": Arm("the same, with more steps", {"variant": "grpo", "steps": LONGER * STEPS}),
        "distill": Arm("pretrains, and imitates itself reading the rulebook"),
        "long-sft": Arm("no RL, but a trace for every row"),
    },
    first_rate=1e-3,
    baselines={"nearest neighbours": neighbours},
    contrasts={
        "The rulebook in RL (PolicyRollout), without pretraining": ("no-pretrain", "grpo"),
        "The rulebook in RL, after pretraining": ("trimpi", "no-policy-rollout"),
        "Pretraining, without the rulebook in RL": ("no-policy-rollout", "grpo"),
        "Pretraining, with the rulebook in RL": ("trimpi", "no-pretrain"),
    },
)
