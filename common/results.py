"""The result of an evaluation, and scoring saved text without a model."""

import re
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

from .data.problems import essence, is_rewarded
from .data.text import Broken, json_records
from .errors import UserError, log, some
from .metrics import Metric, Metrics, fraction, quantity, with_interval_of
from .recipe import Output, Problem, Recipe


@dataclass
class Evaluation:
    recipe: Recipe
    model: str
    metrics: Metrics
    outputs: list[Output]

    @classmethod
    def of(cls, recipe: Recipe, model: str, problems: list[Any], outputs: list[Output]) -> "Evaluation":
        named = [{"id": problem.id, **output} for problem, output in zip(problems, outputs, strict=True)]
        return cls(
            recipe, model, _distinct_intervals(recipe, problems, outputs, recipe.score(problems, outputs)), named
        )

    def summary(self) -> dict[str, Any]:
        """What `eval --json` prints and `evals/*.json` hold."""
        return {
            "method": self.recipe.name,
            "model": self.model,
            "n": len(self.outputs),
            "settings": self.recipe.settings.model_dump(mode="json"),
            "headline": self.recipe.headline,
            "metrics": {name: metric.as_dict() for name, metric in self.metrics.items()},
        }

    def records(self) -> list[Output]:
        """One line per problem, in the form that `--predictions` reads, with its headline score."""
        headline = self.metrics.get(self.recipe.headline)
        if headline is None or len(headline.items) != len(self.outputs):
            return self.outputs
        return [output | {"score": score} for output, score in zip(self.outputs, headline.items, strict=True)]


def _distinct_intervals(recipe: Recipe, problems: list[Any], outputs: list[Output], metrics: Metrics) -> Metrics:
    """Copies of a problem are one observation, as its samples are. The values stay means over the rows."""
    copies: dict[str, list[int]] = {}
    for number, problem in enumerate(problems):
        own = essence(problem, is_rewarded(recipe)) | {"id": None}
        copies.setdefault(repr(own), []).append(number)
    if len(copies) == len(problems):
        return metrics
    log.info(f"The {len(problems):,} rows hold {len(copies):,} distinct problems. Intervals are over those.")
    firsts = [rows[0] for rows in copies.values()]
    once = cache(lambda: recipe.score([problems[i] for i in firsts], [outputs[i] for i in firsts]))

    def distinct(name: str, metric: Metric) -> Metric:
        if len(metric.items) != len(problems):
            return once().get(name, metric)
        means = [fmean(metric.items[i] for i in rows) for rows in copies.values()]
        return fraction(means) if metric.is_fraction else quantity(means)

    return {name: with_interval_of(metric, distinct(name, metric)) for name, metric in metrics.items()}


def read_predictions(path: Path, rows: int | Sequence[Problem]) -> list[Output]:
    """One output for each problem: by id where the lines have ids, and otherwise in order."""
    outputs = []
    for place, record in json_records(path):
        if isinstance(record, Broken):
            raise UserError(f"{path}, {place}: {record}")
        texts = record.get("outputs") if isinstance(record, dict) else None
        if not (isinstance(texts, list) and texts and all(isinstance(text, str) for text in texts)):
            raise UserError(f'{path}, {place}: write each line as {{"outputs": ["text", ...]}}.')
        outputs.append(record)
    count = rows if isinstance(rows, int) else len(rows)
    if len(outputs) != count:
        raise UserError(f"{path} has {len(outputs):,} lines for {count:,} data rows. Give one line per row, in order.")
    return outputs if isinstance(rows, int) else _by_id(path, outputs, rows)


def _by_id(path: Path, outputs: list[Output], problems: Sequence[Problem]) -> list[Output]:
    def plain(name: object) -> str:
        return re.sub(r"^(\d+)\.0$", r"\1", str(name).strip())

    wanted, given = [plain(p.id) for p in problems], [None if o.get("id") is None else plain(o["id"]) for o in outputs]
    if all(name in (None, own) for name, own in zip(given, wanted, strict=True)):
        return outputs
    if Counter(given) == Counter(wanted):
        if len({(name, p.identity()) for name, p in zip(wanted, problems, strict=True)}) > len(set(wanted)):
            raise UserError(f"{path} is not in the data's order, and different rows share an id. Put it in order.")
        queues: dict[str | None, deque[Output]] = {}
        for name, output in zip(given, outputs, strict=True):
            queues.setdefault(name, deque()).append(output)
        log.info(f"{path} is not in the data's order. Its lines are matched by id.")
        return [queues[name].popleft() for name in wanted]
    positions = [str(number) for number in range(len(wanted) + 1)]
    if wanted == positions[1:] and (given == positions[:-1] or set(given).isdisjoint(wanted)):
        log.warning(f"The data's ids are only its row numbers, so the lines of {path} are taken in order.")
        return outputs
    missing = list(Counter(wanted) - Counter(filter(None, given)))
    raise UserError(
        f"{path} has no line with the id {some(missing)}. Give every line the id of its row, "
        "or leave all ids out to match the lines in order."
    )
