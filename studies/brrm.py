"""BR-RM on Banking77: judge which of two intents is a message's own."""

import random

from grpo_recipes.recipes.brrm.config import BrrmSettings
from grpo_recipes.recipes.brrm.kinds import shown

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
        float(own[place(row["chosen"])] > own[place(row["rejected"])]) for own, row in zip(margins, scored, strict=True)
    ]


_RL = {"warm_start": {"steps": 0}}
STUDY = Study(
    method="brrm",
    task="Banking77 pairs",
    about="Which of two intents is that of one of ExPO's messages? The start is taught both procedures on two messages "
    "of each intent: to name the intent and then find it among the two, or to give the verdict alone.",
    verdict="Use it where a judge must name something before it can compare. The lead is the procedure's more than "
    "RL's: asked for a verdict alone, the same start is at chance and stays there. The task does not test rethinking.",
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
