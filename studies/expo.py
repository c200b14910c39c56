"""ExPO on Banking77: name a message's intent."""

from . import banking
from .study import Study
from .triage import INTENTS

STUDY = Study(
    method="expo",
    task="Banking77",
    about="Name a support message's intent, out of ten. The data is PolyAI's (Casanueva et al. 2020, CC BY 4.0). We "
    "read a copy with 30 test messages of each intent, and have not run the download. A 20-step study scored the "
    "same rows before this budget was set.",
    verdict="Use it where you have answers and sampling seldom finds them; if they need no working, use `answer-only`. "
    "Under 1% of this model's explanations pass the filter, so the label is the target in both arms: the study tests "
    "training on the answer, and not on explanations.",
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
