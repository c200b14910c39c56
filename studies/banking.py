"""Ten intents of Banking77's support messages (PolyAI; Casanueva et al. 2020, CC BY 4.0)."""

from pathlib import Path

import pandas
from grpo_recipes.common.data.problems import near_any
from grpo_recipes.common.data.questions import Question
from grpo_recipes.common.system.errors import UserError
from grpo_recipes.common.system.files import digest, read_json
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.svm import LinearSVC

from .study import Rows

UPSTREAM = "https://raw.githubusercontent.com/PolyAI-LDN/task-specific-datasets/master/banking_data"
INTENTS = [
    *("card_arrival", "pin_blocked", "card_swallowed", "exchange_rate", "cancel_transfer", "request_refund"),
    *("age_limit", "terminate_account", "edit_personal_details", "country_support"),
]
TRAINING, VALIDATION = 64, 10
"""Messages of each intent."""
TEST_IDS = Path(__file__).with_name("banking_test_ids.json")
"""The test messages in their order, thirty of each intent, by `message_id`."""


def message_id(text: str) -> str:
    return digest(text)[:8]


def _without_copies(table: pandas.DataFrame, scored: pandas.DataFrame) -> pandas.DataFrame:
    held_out, others = ([Question(id="", **row) for row in part.to_dict("records")] for part in (scored, table))
    kept = table.drop(table.index[sorted(near_any(held_out, others))])
    return kept[~kept.question.isin(scored.question)]


def rows(folder: Path | None) -> Rows:
    """Validation rows come from the training file."""
    source = folder / "banking77" if folder else UPSTREAM
    train, test = (
        pandas.DataFrame({"question": table.text.str.strip(), "answer": table.category})[table.category.isin(INTENTS)]
        .drop_duplicates("question")
        .sample(frac=1, random_state=0)
        for table in (pandas.read_csv(f"{source}/{split}.csv") for split in ("train", "test"))
    )
    test, wanted = test.set_index(test.question.map(message_id)), read_json(TEST_IDS)
    if missing := set(wanted) - set(test.index):
        raise UserError(f"{source}/test.csv lacks {len(missing)} of the test messages. Use {UPSTREAM}/test.csv.")
    train = _without_copies(train, test := test.loc[wanted])
    train = _without_copies(train, validation := train.groupby("answer").head(VALIDATION))
    return Rows(*(part.to_dict("records") for part in (train.groupby("answer").head(TRAINING), validation, test)))


def classifier(texts: list[str], intents: list[str]) -> Pipeline:
    return make_pipeline(TfidfVectorizer(), LinearSVC(random_state=0)).fit(texts, intents)


def tf_idf(rows: Rows) -> list[float]:
    trained = classifier([row["question"] for row in rows.train], [row["answer"] for row in rows.train])
    given = trained.predict([row["question"] for row in rows.test])
    return [float(intent == row["answer"]) for intent, row in zip(given, rows.test, strict=True)]
