"""ExPO on Banking77: name a message's intent."""

from . import banking
from .study import Study
from .triage import INTENTS

STUDY = Study(
    method="expo",
    task="Banking77",
    about="",
    verdict="",
    rows=banking.rows,
    settings={
        "checker": "choice",
        "labels": INTENTS,
        "prompt": "Reply with one of these labels: {labels}\n\n{question}",
        "problems": 8,
        "group_size": 4,
    },
    arms={"expo": {"steps": 60}, "grpo": {"steps": 60}, "answer-only": {"steps": 78}},
    first_rate=1e-3,
    plain_name="TF-IDF",
    plain=banking.tf_idf,
)
