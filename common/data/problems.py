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
from .grouping import file_names
from .intake import RowLoader
from .near_copies import near_copies
from .questions import Question
from .sources import BUILTIN, Unreachable, as_rows, embedded, numbered, read_rows

_MARKS = ("from_file", "from_task")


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
    if not sources:
        raise Unreachable("No data. Name a file, folder or Hub id with --data.")
    earlier, chosen = 0, getattr(task.settings, "task", "")

    def read(row: Row) -> Iterable[Any]:
        row.number = earlier + intake.rows
        marks = {"from_file": name * bool(from_task or sources[1:]), "from_task": from_task} | _take_marks(row)
        if chosen and marks["from_task"] not in ("", chosen):
            return
        owner = reading
        if marks["from_task"] != from_task:
            marks["from_task"], owner = task.for_source(source, marks["from_task"])
        for problem in (reader or owner).read(row, purpose):
            vars(problem).update(marks)
            seen(row, problem)
            yield problem

    for source, name in zip(sources, file_names(sources), strict=True):
        from_task, reading = task.for_source(source, name)
        schema = _schema(reading, (reader or reading).fields, columns)
        theirs = columns is None and not source.startswith(BUILTIN)
        skips = task.settings.bad_rows == "skip"
        intake = RowLoader(source, skips, names_columns=theirs and not reading.gives_columns)
        yield from intake.take(_rows(reading, source, purpose, schema, intake.passed), read)
        if not intake.kept:
            raise UserError(f"{source} has no usable rows. Check the file and the recipe's filters.")
        earlier += intake.rows


def _schema(task: Task, fields: dict[str, tuple[str, ...]], columns: dict[str, str] | None) -> Schema:
    settings, rewarded = task.settings, task.gives_columns
    conventions = {name: getattr(settings, name) for name in SETTINGS} if columns is None else {}
    conventions["full_chats"] = settings.full_chats
    whole = rewarded or task.keeps_cells
    schema = Schema(fields, settings.columns if columns is None else columns, conventions, rewarded, whole)
    for name in schema.columns:
        if name != "id" and name not in fields:
            raise UserError(f"columns.{name}: {task.name} has no such field. {suggest(name, fields)}")
    return schema


def _take_marks(row: Row) -> dict[str, str]:
    """Remove the cells in which a run's saved rows name their file and task, and return them."""
    if "from_task" not in row.original:
        return {}
    marks = {name: str(row.values.pop(name) or "") for name in _MARKS if name in row.original}
    row.original = {name: cell for name, cell in row.original.items() if name not in marks}
    return marks


def by_task(problems: list[Any]) -> dict[str, list[Any]]:
    tasks: dict[str, list[Any]] = {}
    for problem in problems:
        tasks.setdefault(problem.from_task, []).append(problem)
    return tasks


def limited(problems: list[Any], limit: int | None) -> list[Any]:
    """A `subset` of each task's problems."""
    return [problem for share in by_task(problems).values() for problem in subset(share, limit)]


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
    """Each task is split as it would be alone. One without test rows has some of its own held out."""
    settings, transductive = recipe.settings, recipe.task.transductive
    if getattr(settings, "task", ""):
        raise UserError("Setting task picks one task for eval, predict or serve. To train on one, give only its data.")
    rows, near = load(recipe, settings.data, "train"), seeks_near_copies(settings)
    tests = by_task(load(recipe, settings.eval_data, "eval")) if settings.eval_data else {}
    if transductive and not tests.keys() >= by_task(rows).keys():
        tests = by_task(load(recipe, settings.data, "eval")) | tests
    splits = Splits([], [], recipe.task.gives_columns)
    for task, train in by_task(rows).items():
        part = Splits(train, tests[task]) if task in tests else hold_out(train, settings.eval.holdout, near)
        if task not in tests:
            of_task = f" of {task}" * bool(task)
            log.info(f"Holding out {len(part.held_out):,} of {len(train):,} rows{of_task} for evaluation.")
        if not transductive:
            part.train = without_overlap(part.held_out, "test", part.train, recipe, near and task in tests)
        splits.train += part.train
        splits.held_out += subset(part.held_out, settings.eval.limit)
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
    tasks = by_task(problems).values()
    kept = {id(problem) for share in tasks for problem in _with_room(recipe, share, purpose, count_tokens)}
    return [problem for problem in problems if id(problem) in kept]


def _with_room(
    recipe: Recipe, problems: list[Any], purpose: Purpose, count_tokens: Callable[[list[str]], list[int]]
) -> list[Any]:
    settings, name = recipe.task.for_problem(problems[0]).settings, "max_new_tokens"
    if getattr(settings, "long_answers", "keep") == "keep" or purpose == "predict":
        return problems
    limit = settings.max_new_tokens
    if purpose == "eval" and settings.eval.max_new_tokens:
        name, limit = "eval.max_new_tokens", settings.eval.max_new_tokens
    replies = [recipe.task.shortest_reply(problem) or "" for problem in problems]
    distinct = list(set(replies))
    lengths = {reply: count + 1 for reply, count in zip(distinct, count_tokens(distinct), strict=True)}
    needed = [lengths[reply] for reply in replies]
    fault = f"{purpose} rows have answers that cannot fit in {name}={limit}"
    return within_limit(
        problems, needed, limit, settings.bad_rows, fault, f"Set {name} to {max(needed, default=0)} or more"
    )


def within_limit(problems: list[Any], lengths: list[int], limit: int, bad_rows: str, fault: str, fix: str) -> list[Any]:
    """The problems that are short enough. The others are refused, or skipped with a warning."""
    if over := [f"id {problem.id} ({n:,})" for problem, n in zip(problems, lengths, strict=True) if n > limit]:
        found = f"{len(over):,} {fault}: {some(over)}."
        if bad_rows == "error" or len(over) == len(problems):
            raise UserError(f"{found} {fix}, or leave them out with --set bad_rows=skip.")
        log.warning(f"{found} They are skipped.")
    return [problem for problem, n in zip(problems, lengths, strict=True) if n <= limit]


def write_problems(path: Path, problems: Iterable[Problem]) -> int:
    count = 0
    with replacing(path) as file:
        for problem in problems:
            marks = {name: getattr(problem, name) for name in _MARKS if problem.from_file}
            file.write(json.dumps(problem.record() | marks, ensure_ascii=False) + "\n")
            count += 1
    return count
