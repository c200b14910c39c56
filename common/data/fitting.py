"""Choosing a checker for the user's data, by its answers or else by its questions."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain, islice

from ..grading.answers import final_answer, set_apart
from ..grading.fitting import checker_for_questions, fitting_checker, is_json, is_numbering, settle_labels
from ..grading.labels import label_key
from ..grading.objects import json_in, json_value
from ..rows.cells import Named
from ..rows.row import Row, RowError, Schema
from ..system.errors import UserError, log
from .folders import files_of
from .golds import listed, written_gold
from .questions import QUESTION_FIELDS, options_of
from .sources import read_rows
from .turns import turns_of

ROWS_SEEN = 1000
"""Rows per source that are sampled to tell math, JSON and text apart. To detect class labels, all are read."""
_OF_ALTERNATIVES = re.compile("answer|alias|label|choice|response|target|truth|gold")


def _valid_rows(source: str, columns: tuple[tuple[str, str], ...], split: str) -> Iterator[Row]:
    return (row for row in read_rows(source, Schema(QUESTION_FIELDS, dict(columns)), split) if isinstance(row, Row))


def _golds(row: Row) -> list[str]:
    """A row's answers, as far as they can be read without knowing the checker."""
    if options_of(row):
        return []
    if isinstance(cell := row.get("answer"), Named):
        return [cell.name]
    printed = isinstance(cell, str) and row.origin is not None and row.origin.delimiter is None
    several = None if printed else listed(row)
    if several is not None and (_OF_ALTERNATIVES.search(row.column("answer") or "") or isinstance(cell, dict)):
        return several
    if not row.has("answer") and (worked := final_answer(row.text("solution", ""))):
        return [worked]
    if not (gold := written_gold(row)) or is_json(gold):
        return [gold] if gold else []
    if is_json(visible := set_apart(gold) or gold):
        return [visible]
    return [("<tool_call>" in gold and json_in(gold)) or final_answer(gold) or visible]


@lru_cache(maxsize=16)
def _by_questions(sources: tuple[str, ...], columns: tuple[tuple[str, str], ...], split: str, *_: object) -> str | None:
    """The checker, or None where the questions leave it open. No answer is read."""
    questions: list[str] = []
    with_options = False
    for source in sources:
        enough = len(questions) + ROWS_SEEN
        for row in _valid_rows(source, columns, split):
            with suppress(RowError):
                if options_of(row):
                    with_options = True
                else:
                    questions.append(turns_of(row).question)
            if len(questions) >= enough:
                break
    checker = checker_for_questions(questions) if questions else "choice" if with_options else None
    if checker:
        shown = f"questions such as '{questions[0][:40]}'" if questions else "rows with options"
        log.info(f"checker={checker} fits {shown}. --set checker= names another.")
    return checker


def _answers(
    sources: tuple[str, ...], columns: tuple[tuple[str, str], ...], split: str
) -> tuple[str | None, list[list[str]]]:
    """The checker, or None without any answer, and the answers of each row that was read."""
    labelled = True

    def read(source: str) -> Iterator[list[str]]:
        nonlocal labelled
        for row in _valid_rows(source, columns, split):
            labelled = labelled and bool(re.search("label|class|categ|rating|stars", row.column("answer") or ""))
            with suppress(RowError):
                yield _golds(row)

    readers = [read(source) for source in sources]
    rows = [golds for reader in readers for golds in islice(reader, ROWS_SEEN) if golds]
    if not rows:
        return None, []
    checker = fitting_checker([golds[0] for golds in rows])
    if checker in ("choice", "text") or (checker == "math" and labelled):
        rows += filter(None, chain(*readers))
        firsts = [golds[0] for golds in rows]
        checker = "choice" if labelled and is_numbering(firsts) else fitting_checker(firsts)
    return checker, rows


@lru_cache(maxsize=16)
def _by_answers(
    sources: tuple[str, ...], columns: tuple[tuple[str, str], ...], split: str, *_: object
) -> tuple[str | None, list[str]]:
    """The checker, or None without any answer, and the answers if they are labels."""
    checker, rows = _answers(sources, columns, split)
    if checker not in (None, "math"):
        several = " Any one of a row's answers is right." * any(golds[1:] for golds in rows)
        log.info(f"checker={checker} fits answers such as '{rows[0][0][:40]}'.{several} --set checker= names another.")
    return checker, list(chain(*rows)) if checker == "choice" else []


@lru_cache(maxsize=16)
def _labels(answers: tuple[str, ...]) -> list[str]:
    return settle_labels([], answers, training=False)


def checker_settings(
    sources: Sequence[str], columns: Mapping[str, str], training: bool, reads_labels: bool = True
) -> dict[str, object]:
    """The inferred checker settings. Empty if the rows are inconclusive or unreadable, which loading then reports.

    For a method that never `reads_labels`, the answers have no say in training, so that a run is the same without them.
    """
    try:
        stamps = [(file, file.stat().st_mtime_ns, file.stat().st_size) for name in sources for file in files_of(name)]
        key = (tuple(sources), tuple(columns.items()), "train" if training else "test", *stamps)
        checker, answers = _by_answers(*key) if reads_labels else (None, [])
        if checker is None and (checker := _by_questions(*key)) is None and not training:
            checker, answers = _by_answers(*key)
        # `predict` reads no answers, and so could not find the labels.
        labels = {"labels": list(_labels(tuple(answers)))} if answers and not training else {}
    except (UserError, OSError):
        return {}
    return {"checker": checker, **labels} if checker else {}


@dataclass(frozen=True)
class Profile:
    """What one source's rows look like, for telling tasks apart."""

    kind: str
    """A checker's name, `options`, `unknown` or `unreadable`."""
    answers: Counter[str] = field(default_factory=Counter)
    """How often each answer is given. For JSON objects, each field."""
    columns: frozenset[str] = frozenset()


def profile_of(source: str, columns: Mapping[str, str], split: str, reads_labels: bool) -> Profile:
    try:
        stamps = [(file, file.stat().st_mtime_ns, file.stat().st_size) for file in files_of(source)]
        return _profile(source, tuple(columns.items()), split, reads_labels, *stamps)
    except (UserError, OSError):
        return Profile("unreadable")


@lru_cache(maxsize=64)
def _profile(source: str, columns: tuple[tuple[str, str], ...], split: str, reads_labels: bool, *_: object) -> Profile:
    names: set[str] = set()
    questions, with_options = [], 0
    for row in islice(_valid_rows(source, columns, split), ROWS_SEEN):
        names |= row.values.keys()
        with suppress(RowError):
            with_options += bool(options := options_of(row))
            questions += [] if options else [turns_of(row).question]
    if not questions:
        return Profile("options" if with_options else "unknown" if names else "unreadable", columns=frozenset(names))
    checker, rows = _answers((source,), columns, split) if reads_labels else (None, [])
    answers = [golds[0] for golds in rows]
    if checker == "json":
        values = (json_value(answer) for answer in answers if is_json(answer))
        keys = [name for value in values for name in (value if isinstance(value, dict) else ["[]"])]
    else:
        keys = list(map(label_key, answers))
    return Profile(checker or checker_for_questions(questions) or "unknown", Counter(keys), frozenset(names))
