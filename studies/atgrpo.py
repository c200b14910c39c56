"""AT-GRPO on Banking77: two agents route a message to its intent."""

from . import banking, triage
from .study import Json, Rows, Study

SHOWN = 3
"""Messages per intent that the starting model is fine-tuned on."""


def start(rows: Rows) -> Json:
    """The same few messages, as the dispatcher, its specialist and the single agent should answer them."""
    shown = [
        {
            "messages": [
                {"role": "system", "content": triage.instruction(options)},
                {"role": "user", "content": row["question"]},
                {"role": "assistant", "content": reply},
            ]
        }
        for desk, intents in triage.DESKS.items()
        for intent in intents
        for row in [row for row in rows.train if row["answer"] == intent][:SHOWN]
        for options, reply in ((list(triage.DESKS), desk), (intents, intent), (triage.INTENTS, intent))
    ]
    return {"demonstrations": shown, "warm_start": {"steps": 20, "learning_rate": 1e-3, "lora_rank": 16}}


STUDY = Study(
    method="atgrpo",
    task="Banking77 triage",
    about="A dispatcher sends a support message to one of three desks, whose specialist names the intent. The starting "
    "model is fine-tuned on three messages per intent. The control is one agent that chooses among all ten intents.",
    verdict="Use a team only where one agent cannot do the work. Here each decision is a word, so credit per turn has "
    "nothing to untangle, and a wrong desk is final: 23 of the 33 validation errors of seed 0 are the dispatcher's.",
    rows=banking.rows,
    settings={
        "env": f"{triage.__file__}:Triage",
        "lookahead": False,
        "max_new_tokens": 8,
        "problems": 8,
        "group_size": 8,
    },
    start=start,
    arms={"atgrpo": {"steps": 30}, "grpo": {"steps": 26}, "single-grpo": {"steps": 50}},
    first_rate=3e-4,
    plain_name="TF-IDF",
    plain=banking.tf_idf,
)
