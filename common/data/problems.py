"""From sources to a recipe's problems: loading, holding out, and writing the canonical form."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

from ..recipe import Recipe
from ..rows.row import Row, RowError, Schema
from ..settings import Settings
from ..system.errors import UserError, log, some, suggest
from ..system.files import replacing
from ..system.seeds import derive, rng
from ..task import Problem, Purpose, Task
from .conventions import SETTINGS
from .intake import RowLoader
from .near_copies import near_copies
from .questions import Question
from .sources import BUILTIN, Unreachable, as_rows, embedded, numbered, read_rows


def data_record(problem: Problem, rewarded: bool) -> dict[str, Any]:
    """A problem's record, without the parts that only a reward of the user's looks at."""
    unused = ("columns", "chat") if isinstance(problem, Question) and not rewarded else ()
    return {name: value for name, value in problem.record().items() if name not in unused}


@dataclass
class Splits:
    train: list[Any]
    held_out: list[Any]
    rewarded: bool = False
    """True when a reward of the user's gets the rows' further columns, so that they are part of the data."""

    def fingerprint(self, side_files: Sequence[Path] = ()) -> str:
        digest = hashlib.sha256()
        for path in side_files:
            digest.update(path.read_bytes() if path.is_file() else b"")
        for problems in (self.train, self.held_out):
            for problem in problems:
                digest.update(json.dumps(data_record(problem, self.rewarded), sort_keys=True).encode())
            digest.update(b"|")
        return digest.hexdigest()


class Reader(NamedTuple):
    """Reads rows in place of the task's own `fields` and `read`."""

    fields: dict[str, tuple[str, ...]]
    read: Callable[[Row, Purpose], Iterable[Any]]


def _rows(task: Task, source: str, purpose: Purpose, schema: Schema, passed: list[str]) -> Iterator[Row | RowError]:
    if not source.startswith(BUILTIN):
        return read_rows(source, schema, "test" if purpose in ("eval", "predict") else "train", passed)
    name, schema = source.removeprefix(BUILTIN), replace(schema, columns={}, conventions={})
    if (records := task.builtin(name)) is not None:
        return as_rows(numbered(records), source, schema)
    if not (file := embedded(f"{name}.jsonl")).is_file():
        raise UserError(f"{task.name} has no data named '{source}'. Its README lists the built-in sets.")
    return read_rows(str(file), schema)


def stream(
    task: Task,
    sources: Sequence[str],
    purpose: Purpose,
    columns: dict[str, str] | None = None,
    seen: Callable[[Row, Any], None] = lambda row, problem: None,
    reader: Reader | None = None,
) -> Iterator[Any]:
    """The problems of all sources, in order. Every skipped row is reported.

    `columns` replaces all that the settings say about the user's files: `{}` reads a file of our own.
    """
    fields, read_row = reader or (task.fields, task.read)
    settings, rewarded = task.settings, task.gives_columns
    conventions = {name: getattr(settings, name) for name in SETTINGS} if columns is None else {}
    whole = rewarded or task.keeps_cells
    schema = Schema(fields, settings.columns if columns is None else columns, conventions, rewarded, whole)
    for name in schema.columns:
        if name != "id" and name not in fields:
            raise UserError(f"columns.{name}: {task.name} has no such field. {suggest(name, fields)}")
    if not sources:
        raise Unreachable("No data. Name a file, folder or Hub id with --data.")
    earlier = 0

    def read(row: Row) -> Iterable[Any]:
        row.number = earlier + intake.rows
        for problem in read_row(row, purpose):
            seen(row, problem)
            yield problem

    for source in sources:
        theirs = columns is None and not source.startswith(BUILTIN)
        intake = RowLoader(source, settings.bad_rows == "skip", names_columns=theirs and not rewarded)
        yield from intake.take(_rows(task, source, purpose, schema, intake.passed), read)
        if not intake.kept:
            raise UserError(f"{source} has no usable rows. Check the file and the recipe's filters.")
        earlier += intake.rows


def load(recipe: Recipe, sources: Sequence[str], purpose: Purpose) -> list[Any]:
    problems = list(stream(recipe.task, sources, purpose))
    recipe.survey_all(problems, purpose)
    return problems


def load_to_predict(recipe: Recipe, sources: Sequence[str]) -> tuple[list[Any], Callable[[Any], dict[str, Any]]]:
    """The problems, and what to write of each: its record, with all the user's own `columns`."""
    extra_cells: dict[int, dict[str, Any]] = {}

    def keep(row: Row, problem: Problem) -> None:
        extra_cells[id(problem)] = row.further_cells()

    def record(problem: Problem) -> dict[str, Any]:
        written = problem.record()
        columns = written.get("columns", {}) | extra_cells[id(problem)]
        return written | ({"columns": columns} if columns else {})

    problems = list(stream(recipe.task, sources, "predict", seen=keep))
    recipe.survey_all(problems, "predict")
    return problems, record


def subset(problems: list[Any], limit: int | None) -> list[Any]:
    """At most `limit` problems, the same on every run, drawn evenly because files are often sorted."""
    if limit is None or limit >= len(problems):
        return problems
    return [problems[i] for i in sorted(rng("subset").sample(range(len(problems)), limit))]


def seeks_near_copies(settings: Settings) -> bool:
    """Whether to look for near copies. Built-in sets are templated, and come with their own splits."""
    sources = [*settings.data, *settings.eval_data, *settings.validation_data]
    return settings.near_copies and not all(source.startswith(BUILTIN) for source in sources)


def _with_near_copies(problems: list[Any], families: list[str]) -> list[str]:
    """Families that near copies connect become one."""
    from scipy.cluster.hierarchy import DisjointSet

    joined = DisjointSet(families)
    for first, *others in near_copies(problems):
        for other in others:
            joined.merge(families[first], families[other])
    names = {family: name for members in joined.subsets() for name in [min(members)] for family in members}
    return [names[family] for family in families]


def hold_out(problems: list[Any], share: float, near: bool = True) -> Splits:
    """Split by family, so that copies of a problem, and `near` ones, stay together. The run's seed plays no part."""
    families = [problem.family() for problem in problems]
    keys = list(map(derive, _with_near_copies(problems, families) if near else families))
    if len(set(keys)) < 2:  # One family, such as one prompt with many comparisons, can still be split.
        keys = [derive(problem.identity()) for problem in problems]
    distinct = sorted(set(keys))
    if len(distinct) < 2:
        raise UserError("One distinct problem cannot be split. Add rows, or give --eval-data.")
    held = set(distinct[: min(len(distinct) - 1, max(1, round(share * len(distinct))))])
    return Splits(
        [problem for problem, key in zip(problems, keys, strict=True) if key not in held],
        [problem for problem, key in zip(problems, keys, strict=True) if key in held],
    )


def load_splits(recipe: Recipe) -> Splits:
    settings = recipe.settings
    train, near = load(recipe, settings.data, "train"), seeks_near_copies(settings)
    if settings.eval_data or recipe.task.transductive:
        splits = Splits(train, load(recipe, settings.eval_data or settings.data, "eval"))
    else:
        splits = hold_out(train, settings.eval.holdout, near)
        log.info(f"Holding out {len(splits.held_out):,} of {len(train):,} rows for evaluation.")
    if not recipe.task.transductive:
        splits.train = without_overlap(splits.held_out, "test", splits.train, recipe, near and bool(settings.eval_data))
    splits.held_out, splits.rewarded = subset(splits.held_out, settings.eval.limit), recipe.task.gives_columns
    return splits


def near_any(scored: list[Any], others: list[Any]) -> set[int]:
    """The indices of those `others` that are near copies of a scored row."""
    sets = (places for places in near_copies([*others, *scored]) if max(places) >= len(others))
    return {place for places in sets for place in places if place < len(others)}


def without_overlap(scored: list[Any], kind: str, train: list[Any], recipe: Recipe, near: bool) -> list[Any]:
    """The training rows that are not also among the rows that are scored, nor `near` copies of them."""
    parts = {derive(part) for problem in scored for part in problem.parts()}
    shared = [not parts.isdisjoint(map(derive, problem.parts())) for problem in train]
    nearly = {place for place in near_any(scored, train) if not shared[place]} if near else set()
    shared = [exact or place in nearly for place, exact in enumerate(shared)]
    if not (ids := [problem.id for problem in compress(train, shared)]):
        return train
    what = f"also {kind} rows" + " or near copies of them" * bool(nearly)
    found = f"{len(ids):,} of {len(train):,} training rows are {what} (ids {some(ids)})"
    if recipe.settings.overlap == "keep":
        log.warning(f"{found}. With overlap=keep they are trained on, so the scores flatter.")
        return train
    if all(shared):
        raise UserError(
            f"{found}, so none is left to train on. Give other {kind} rows, or leave them out to have some held out. "
            "To score the model on what it was trained on, add --set overlap=keep."
        )
    log.warning(f"{found}, and are left out of training.")
    return [problem for problem, overlaps in zip(train, shared, strict=True) if not overlaps]


def with_room_for_answers(
    recipe: Recipe, problems: list[Any], purpose: Purpose, count_tokens: Callable[[list[str]], list[int]]
) -> list[Any]:
    """The problems whose shortest right reply, with its end token, is within the limit on generated tokens."""
    settings, name = recipe.settings, "max_new_tokens"
    if getattr(settings, "long_answers", "keep") == "keep" or purpose == "predict":
        return problems
    limit = settings.max_new_tokens
    if purpose == "eval" and settings.eval.max_new_tokens:
        name, limit = "eval.max_new_tokens", settings.eval.max_new_tokens
    replies = [recipe.task.shortest_reply(problem) or "" for problem in problems]
    distinct = list(set(replies))
    lengths = {reply: count + 1 for reply, count in zip(distinct, count_tokens(distinct), strict=True)}
    needed = [lengths[reply] for reply in replies]
    if over := [f"id {problem.id} ({n:,})" for problem, n in zip(problems, needed, strict=True) if n > limit]:
        found = f"{len(over):,} {purpose} rows have answers that cannot fit in {name}={limit}: {some(over)}."
        if settings.bad_rows == "error" or len(over) == len(problems):
            raise UserError(f"{found} Set {name} to {max(needed)} or more, or leave them out with --set bad_rows=skip.")
        log.warning(f"{found} They are skipped.")
    return [problem for problem, n in zip(problems, needed, strict=True) if n <= limit]


def write_problems(path: Path, problems: Iterable[Problem]) -> int:
    count = 0
    with replacing(path) as file:
        for problem in problems:
            file.write(json.dumps(problem.record(), ensure_ascii=False) + "\n")
            count += 1
    return count
