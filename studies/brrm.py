"""BR-RM on Banking77: the judge reads a support message and two intents, and picks the right one."""

import random
import re
from pathlib import Path

from grpo_recipes.common.samples import Conversation
from grpo_recipes.common.scoring.tiny_model import tiny_folder
from grpo_recipes.common.stages import TinyModel
from grpo_recipes.recipes.brrm.config import BrrmSettings
from grpo_recipes.recipes.brrm.protocol import Case, dialogue

from . import banking
from .study import SMALL, Arm, Json, Rows, Study

SHOWN = 3
"""Messages of each intent that the starting model is taught on."""
PAIRS = (3, 2, 1)
"""For each training, validation and test message."""
START: Json = {"steps": 800, "learning_rate": 2e-3, "hidden": 64, "layers": 2, "vocabulary": 1200, "init_std": 0.1}
_CASE = "{response_1} {response_2} {request}"
WORDING: Json = {
    "strict": False,
    "prompts": {
        "branch": f"{_CASE} branch",
        "rethink": "rethink",
        "one_turn": f"{_CASE} both",
        "direct": f"{_CASE} judge",
    },
    "markers": {"request": ["<q>", "</q>"], "response_1": ["<a>", "</a>"], "response_2": ["<b>", "</b>"]},
}


def rows(folder: Path | None) -> Rows:
    """Messages lose their letter case and punctuation, which a model this small would spend its vocabulary on."""
    draw = random.Random(0)

    def pairs(row: Json, count: int) -> list[Json]:
        others = draw.sample([intent for intent in banking.INTENTS if intent != row["answer"]], count)
        message = " ".join(re.findall(r"[\w']+", row["question"].lower()))
        return [{"prompt": message, "chosen": row["answer"], "rejected": other} for other in others]

    splits = zip(banking.rows(folder), PAIRS, strict=True)
    return Rows(*([pair for row in split for pair in pairs(row, count)] for split, count in splits))


def demonstration(procedure: str, message: str, intent: str, other: str, side: int) -> Conversation:
    """In every procedure the judge quotes the right intent before its verdict, so that all are told the same."""
    settings = BrrmSettings.model_validate(WORDING | {"procedure": procedure})
    markers = settings.markers
    named, verdict = f"{intent}\n".join(markers.criteria), f"\\boxed{{{side}}}".join(markers.verdict)
    decided = f"{intent}\n{getattr(markers, f'response_{side}')[1]} {verdict}"
    replies = {"two_turns": [named, decided], "one_turn": [f"{named}\n{decided}"], "direct": [decided]}
    return dialogue(Case(message, *(intent, other)[:: 1 if side == 1 else -1]), replies[procedure], settings)


def prepare(rows: Rows, folder: Path) -> dict[str, Json]:
    by_intent: dict[str, list[str]] = {}
    for row in rows.train[:: PAIRS[0]]:
        by_intent.setdefault(row["chosen"], []).append(row["prompt"])

    def taught(number: int) -> Conversation:
        draw = random.Random(number)
        intent, other = draw.sample(sorted(by_intent), 2)
        words = draw.choice(by_intent[intent][:SHOWN]).split()
        words += draw.choice(rows.train)["prompt"].split()[-2:]  # Unlabelled words, so that the tokenizer has them.
        message = " ".join(draw.sample(words, len(words)))
        return demonstration(
            ("two_turns", "one_turn", "direct")[number % 3], message, intent, other, draw.randint(1, 2)
        )

    return {"all": {"model": str(tiny_folder(TinyModel(taught, **START)))}}


def tf_idf(rows: Rows) -> list[float]:
    trained = banking.classifier([row["prompt"] for row in rows.train], [row["chosen"] for row in rows.train])
    margins, place = trained.decision_function([row["prompt"] for row in rows.test]), list(trained.classes_).index
    pairs = zip(margins, rows.test, strict=True)
    return [float(margin[place(row["chosen"])] > margin[place(row["rejected"])]) for margin, row in pairs]


STUDY = Study(
    method="brrm",
    title="BR-RM on Banking77",
    about="The judge reads a support message and two intents, and picks the right one, on {test} test pairs in both "
    "orders. The starting model learns each arm's format from the same {shown} messages per intent, and in every "
    "format it quotes the intent that it picks before its verdict. The messages are PolyAI's (Casanueva et al. 2020).",
    facts={"shown": SHOWN, "start": START},
    rows=rows,
    prepare=prepare,
    settings=SMALL
    | WORDING
    | {
        "rewards": {"wrong": -1, "malformed": -2},
        "warm_start": {"steps": 0},
        "both_orders": False,
        "constrain": False,
        "max_new_tokens": 16,
        "steps": 300,
        "problems": 32,
        "group_size": 6,
        "eval": {"every": 75},
    },
    arms={
        "brrm": Arm("names the message's intent, then gives its verdict in a second turn"),
        "one-turn": Arm("writes the same in one turn"),
        "grpo": Arm("skips the first step, and gives only the second"),
    },
    first_rate=1e-3,
    match="tokens",
    baselines={"TF-IDF": tf_idf},
)
