"""Banking77's messages, which four of the studies share."""

from collections.abc import Callable

import pandas
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.svm import LinearSVC

from .study import Json, Rows
from .triage import INTENTS

UPSTREAM = "https://raw.githubusercontent.com/PolyAI-LDN/task-specific-datasets/master/banking_data"
TRAINING, VALIDATION, TEST = 640, 100, 300
"""Messages, which the labels share equally."""


def labelled(folder: str | None, label: Callable[[str], str | None]) -> Rows:
    """The messages whose intent has a label. Validation rows come from the training file."""
    tables = (pandas.read_csv(f"{folder or UPSTREAM}/{split}.csv") for split in ("train", "test"))
    train, test = (
        pandas.DataFrame(
            {"question": table.text.str.strip(), "answer": table.category.str.replace("_", " ").map(label)}
        )
        .dropna()
        .drop_duplicates("question")
        .sample(frac=1, random_state=0)
        for table in tables
    )
    train, labels = train[~train.question.isin(test.question)], train.answer.nunique()
    validation = train.groupby("answer").head(VALIDATION // labels)
    train = train.drop(validation.index).groupby("answer").head(TRAINING // labels)
    test = test.groupby("answer").head(TEST // labels)
    return Rows(train.to_dict("records"), validation.to_dict("records"), test.to_dict("records"), {})


def rows(folder: str | None) -> Rows:
    return labelled(folder, lambda intent: intent if intent in INTENTS else None)


def classifier(texts: list[str], intents: list[str]) -> Pipeline:
    return make_pipeline(TfidfVectorizer(), LinearSVC(random_state=0)).fit(texts, intents)


def tf_idf(rows: Rows, scored: list[Json]) -> list[float]:
    trained = classifier([row["question"] for row in rows.train], [row["answer"] for row in rows.train])
    given = trained.predict([row["question"] for row in scored])
    return [float(intent == row["answer"]) for intent, row in zip(given, scored, strict=True)]
