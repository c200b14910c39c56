"""BR-RM on Banking77: the judge reads a support message and two intents, and picks the right one."""

import random

from grpo_recipes.recipes.brrm.builtin.kinds import shown
from grpo_recipes.recipes.brrm.config import BrrmSettings

from . import banking
from .study import Json, Rows, Study
from .triage import INTENTS

_CASE = "{response_1}{response_2}{request}"
WORDING: Json = {
    "strict": False,
    "prompts": {"branch": f"{_CASE}Topic?", "rethink": "Decide", "direct": f"{_CASE}Which topic?"},
    "markers": {
        "request": ["<<", ">>"],
        "response_1": ["[[", "1)"],
        "response_2": ["((", "2)"],
        "criteria": ["**", "::"],
        "verdict": ["$$", "%%"],
    },
}


def rows(folder: str | None) -> Rows:
    draw = random.Random(0)

    def pair(row: Json) -> Json:
        other = draw.choice([intent for intent in INTENTS if intent != row["answer"]])
        return {"prompt": row["question"], "chosen": row["answer"], "rejected": other}

    train, validation, test = ([pair(row) for row in split] for split in banking.rows(folder)[:3])
    return Rows(train, validation, test, {})


def start(rows: Rows) -> Json:
    stage = {"steps": 60, "batch_size": 4, "learning_rate": 1.5e-3, "lora_rank": 16}
    return {"demonstrations": shown(rows.train, 2, BrrmSettings(**WORDING)), "warm_start": stage}


def tf_idf(rows: Rows, scored: list[Json]) -> list[float]:
    trained = banking.classifier([row["prompt"] for row in rows.train], [row["chosen"] for row in rows.train])
    margins = trained.decision_function([row["prompt"] for row in scored])
    place = list(trained.classes_).index
    return [
        float(margin[place(row["chosen"])] > margin[place(row["rejected"])])
        for margin, row in zip(margins, scored, strict=True)
    ]


_RL = {"warm_start": {"steps": 0}}
STUDY = Study(
    method="brrm",
    task="Banking77 pairs",
    about="The judge reads a support message and two intents, and picks the right one. The starting model is "
    "fine-tuned on two messages per intent, in both formats: naming the intent first, or giving the verdict alone.",
    verdict="Use it where a judge must name something before it can compare. The gain comes more from the two-turn "
    "format than from RL: asked for a verdict alone, the same model stays at chance. Rethinking is not tested.",
    rows=rows,
    settings=WORDING
    | {
        "rewards": {"wrong": -1, "malformed": -2},
        "both_orders": False,
        "max_new_tokens": 16,
        "problems": 8,
        "group_size": 4,
    },
    start=start,
    arms={"brrm": _RL | {"steps": 24}, "grpo": _RL | {"steps": 52}, "direct": _RL | {"steps": 52}},
    first_rate=3e-4,
    plain_name="TF-IDF",
    plain=tf_idf,
)
