"""Arithmetic word problems from MAWPS, SVAMP and ASDiv, split so that no problem has a near copy in another split."""

import operator
import random
import re
from collections.abc import Iterator
from itertools import permutations
from math import isclose
from pathlib import Path

import numpy as np
import pandas
from grpo_recipes.common.system.errors import UserError
from grpo_recipes.common.system.files import read_json
from scipy.sparse.csgraph import connected_components
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

from .study import Json, Rows

UPSTREAM = {
    "mawps": "https://raw.githubusercontent.com/QwenLM/Qwen2.5-Math/main/evaluation/data/mawps/test.jsonl",
    "asdiv": "https://raw.githubusercontent.com/QwenLM/Qwen2.5-Math/main/evaluation/data/asdiv/test.jsonl",
    "svamp": "https://raw.githubusercontent.com/arkilpatel/SVAMP/main/SVAMP.json",
}
IDS = Path(__file__).with_name("word_problem_ids.json")
"""The part of each public file that the studies use."""
SHARED_WORDS = 0.6
"""Two problems are near copies if they share this much of their words, whatever their numbers."""
TEST, VALIDATION = 300, 80
ABOUT = (
    "The {test} test problems are from MAWPS, SVAMP and ASDiv, and none shares {shared_words:.0%} of its words with a "
    "training problem."
)
SETTINGS: Json = {
    "prompt": "{question}\nShow the calculation in two short lines, then give the answer.",
    "checker": "math",
    "answer_format": "any",
    "max_new_tokens": 96,
}
PROMPT_ROWS = {f"mawps-{number}" for number in (1465, 1470, 1530, 1605, 1660, 1705, 1715, 1770, 1830, 1895)}
"""That prompt was chosen on these problems, so the studies that use it never test on them."""
_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
_NUMBER = r"\d+(?:\.\d+)?"


def read(source: str, folder: Path | None) -> list[Json]:
    """The problems whose answer is a number. In `folder`, a source's subfolders start with its name."""
    files: list[Path] | list[str] = sorted(folder.glob(f"{source}*/*.json*")) if folder else [UPSTREAM[source]]
    if not files:
        raise UserError(f"{folder}/{source} has no JSON file. Put {UPSTREAM[source]} there, or leave out --data.")
    tables = (pandas.read_json(file, lines=source != "svamp", dtype=False) for file in files)
    table = pandas.concat(tables).rename(columns=str.lower)
    if source == "svamp":
        table["idx"] = table["id"].str.removeprefix("chal-").astype(int)
    if source == "mawps":
        table["question"], table["answer"] = table["input"], table["target"]
    else:
        table["question"] = table["body"] + " " + table["question"]
    found = []
    for row in table[table.idx.isin(read_json(IDS)[source])].sort_values("idx").to_dict("records"):
        if number := re.fullmatch(rf"({_NUMBER})(?: \(.*\))?", str(row["answer"])):
            equation = {"equation": row["equation"]} if source == "svamp" else {}
            answer = f"{float(number[1]):.10g}"
            origin = {"id": f"{source}-{row['idx']}", "source": source}
            found.append({"question": row["question"].strip(), "answer": answer} | origin | equation)
    return found


def families(rows: list[Json]) -> list[list[Json]]:
    """The sets of rows that near copies connect, in a fixed random order. Names are not counted as words."""
    counter = CountVectorizer(token_pattern=r"\b[a-z]+\b", lowercase=False, binary=True)
    words = counter.fit_transform([row["question"] for row in rows])
    both = (words @ words.T).toarray()
    either = np.add.outer(both.diagonal(), both.diagonal()) - both
    count, family = connected_components(both >= SHARED_WORDS * either)
    distinct = {row["question"]: (row, number) for row, number in zip(rows, family, strict=True)}
    found: list[list[Json]] = [[] for _ in range(count)]
    for row, number in distinct.values():
        found[number].append(row)
    return random.Random(0).sample(found, count)


def take(pool: list[list[Json]], count: int, each: int) -> list[Json]:
    """Remove whole families from `pool` until they give `count` rows, at most `each` from one."""
    taken: list[Json] = []
    while pool and len(taken) < count:
        taken += pool.pop()[:each]
    return taken[:count]


def _sums(question: str) -> Iterator[tuple[str, float]]:
    """What one operation on two of a question's numbers gives, and then two on three, each under a name."""
    numbers = list(enumerate(map(float, re.findall(_NUMBER, question.replace(",", "")))))[:4]
    for size in (2, 3):
        for (i, a), (j, b), *rest in permutations(numbers, size):
            for sign, apply in _OPERATORS.items() if b else ():
                if not rest:
                    yield f"{i}{sign}{j}", apply(a, b)
                for k, c in (pair for pair in rest if pair[1]):
                    yield from ((f"({i}{sign}{j}){s}{k}", then(apply(a, b), c)) for s, then in _OPERATORS.items())


def _formula(row: Json) -> str | None:
    """The first of those that gives the answer."""
    return next((name for name, x in _sums(row["question"]) if isclose(x, float(row["answer"]), rel_tol=1e-4)), None)


def two_steps(folder: Path | None) -> Rows:
    """The problems of all three sources that two operations solve, and one does not."""
    every = [row for source in UPSTREAM for row in read(source, folder) if "(" in (_formula(row) or "")]
    tried = {row["question"] for row in every if row["id"] in PROMPT_ROWS}
    pool = families([{key: row[key] for key in ("question", "answer")} for row in every])
    test, validation = take(pool, TEST, 6), take(pool, VALIDATION, 6)
    while (missing := TEST - len(test := [row for row in test if row["question"] not in tried])) and pool:
        test += take(pool, missing, 6)
    return Rows([row for family in pool for row in family], validation, test)


def cut_off(rows: Rows, scores: list[float], metrics: Json) -> dict[str, float]:
    """An arm can also gain by fitting its working into the token limit."""
    return {"Cut off at the token limit": metrics["truncation_rate"]} if metrics else {}


def tf_idf(rows: Rows) -> list[float]:
    """A linear classifier picks the formula, such as the first number less the second, from a question's words."""
    known = {row["question"]: name for row in rows.train if (name := _formula(row))}
    words = TfidfVectorizer(token_pattern=r"[a-z]+", ngram_range=(1, 2))
    model = make_pipeline(words, LinearSVC(random_state=0)).fit(list(known), list(known.values()))
    scores = []
    for row in rows.test:
        values, margins = dict(_sums(row["question"])), model.decision_function([row["question"]])[0]
        possible = [name for name in model.classes_[np.argsort(-margins)] if name in values]
        scores.append(float(bool(possible) and isclose(values[possible[0]], float(row["answer"]), rel_tol=1e-4)))
    return scores
