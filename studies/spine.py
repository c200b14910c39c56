"""SPINE on Banking77: learn a message's topic from unlabelled messages."""

from . import banking
from .study import Json, Rows, Study

TOPICS = ["card", "transfer", "top up", "exchange"]


def topic(text: str) -> str | None:
    """The topic that a text mentions, if it mentions exactly one."""
    named = [name for name in TOPICS if name in text.casefold().replace("-", " ")]
    return named[0] if len(named) == 1 else None


def rows(folder: str | None) -> Rows:
    """A message's topic is the one that its intent's name contains."""
    found = banking.labelled(folder, topic)
    return found._replace(train=[{"question": row["question"]} for row in found.train])


def keywords(rows: Rows, scored: list[Json]) -> list[float]:
    """Like SPINE, it reads no label. Where a message names no topic or several, it guesses the first."""
    return [float((topic(row["question"]) or TOPICS[0]) == row["answer"]) for row in scored]


STUDY = Study(
    method="spine",
    task="Banking77 topics",
    about="Banking77's messages whose intent's name contains one of four topics. Training reads no label, and 100 "
    "validation labels choose the rate. Replies are greedy, and cut at eight tokens.",
    verdict="Use it without labels where the vote beats greedy decoding. Training its selected tokens beats "
    "training random ones, but ties training all. Most of the gain is format: 29% of replies named a topic before, "
    "and 75% after.",
    rows=rows,
    settings={
        "checker": "choice",
        "labels": TOPICS,
        "prompt": 'Topics: {labels}\n\nName the topic of "{question}"',
        "max_new_tokens": 8,
        "temperature": 0.7,
        "trust_truncated": True,
        "problems": 6,
        "votes": 16,
        "group_size": 8,
        "eval_votes": 0,
    },
    arms={arm: {"steps": 16} for arm in ("spine", "grpo", "random-tokens")},
    first_rate=3e-4,
    plain_name="keywords",
    plain=keywords,
)
