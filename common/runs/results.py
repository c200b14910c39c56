"""The result of an evaluation."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cache
from statistics import fmean
from typing import Any

from ..data.problems import data_record
from ..grading.checkers import ChoiceChecker, OptionChecker
from ..grpo.mixture import by_file
from ..grpo.task import QuestionTask
from ..metrics import Metric, Metrics, fraction, quantity, with_interval_of
from ..recipe import Recipe
from ..system.errors import UserError, log
from ..task import Output
from ..teacher.distillation import AGREEMENT, agreement_metrics


@dataclass
class Evaluation:
    recipe: Recipe
    model: str
    metrics: Metrics
    outputs: list[Output]
    problems: list[Any] = field(default_factory=list)

    @classmethod
    def of(cls, recipe: Recipe, model: str, problems: list[Any], outputs: list[Output]) -> "Evaluation":
        named = [{"id": problem.id, **output} for problem, output in zip(problems, outputs, strict=True)]
        scored = [place for place, output in enumerate(outputs) if "unanswered" not in output]
        if not scored:
            raise UserError(f"Every row of {model} is marked as unanswered, so there is nothing to score.")
        rows = [problems[place] for place in scored], [outputs[place] for place in scored]
        metrics = _one_interval(_distinct_intervals(recipe, *rows, _scored(recipe, *rows)))
        return cls(recipe, model, metrics | _unanswered(outputs), named, problems)

    @property
    def headline(self) -> str:
        return AGREEMENT if AGREEMENT in self.metrics else self.recipe.task.headline_of(self.metrics)

    def summary(self) -> dict[str, Any]:
        """What `eval --json` prints and `evals/*.json` hold."""
        return {
            "method": self.recipe.name,
            "model": self.model,
            "n": sum(map(_is_scored, self.outputs)),
            **self._settings(),
            "headline": self.headline,
            "metrics": {name: metric.as_dict() for name, metric in self.metrics.items()},
            "amounts": [name for name, metric in self.metrics.items() if not metric.is_fraction],
        } | ({"confusion": found} if (found := self._confusion()) else {})

    def _settings(self) -> dict[str, Any]:
        """The settings that produced the outputs. One that a server ignored is null."""
        settings = self.recipe.settings.model_dump(mode="json")
        ignored = sorted({name for output in self.outputs for name in output.get("ignored_by_server", ())})
        for name in ignored:
            section = settings["eval"] if name in settings["eval"] else settings
            if name in section:
                section[name] = None
        return {"settings": settings} | ({"ignored_by_server": ignored} if ignored else {})

    def _confusion(self) -> dict[str, dict[str, int]]:
        """For classification: each gold label → counts of the predicted labels, with "" for a reply that gives none."""
        found: dict[str, Counter[str]] = {}
        for problem, output in zip(self.problems, self.outputs, strict=False):
            task = self.recipe.task.for_problem(problem)
            checker = isinstance(task, QuestionTask) and task.settings.uses_checker and task.checker_for(problem)
            if not isinstance(checker, ChoiceChecker | OptionChecker):
                if problem.from_task:  # Another task of the run may have labels.
                    continue
                return {}
            golds = [checker.extract(gold) or gold for gold in problem.golds()]
            for text in output["outputs"] if golds and _is_scored(output) else ():
                label = checker.extract(text) or ""
                found.setdefault(label if label in golds else golds[0], Counter())[label] += 1
        return {gold: dict(given) for gold, given in found.items()}

    def records(self) -> list[Output]:
        """One line per problem, in the form that `--predictions` reads, with its headline score."""
        headline = self.metrics.get(self.headline)
        scored = [place for place, output in enumerate(self.outputs) if _is_scored(output)]
        if headline is None or len(headline.items) != len(scored):
            return self.outputs
        scores = dict(zip(scored, headline.items, strict=True))
        return [output | {"score": scores.get(place)} for place, output in enumerate(self.outputs)]


def _scored(recipe: Recipe, problems: list[Any], outputs: list[Output]) -> Metrics:
    metrics = recipe.harness.score(problems, outputs) | agreement_metrics(outputs)
    return metrics | {name: metric for name, metric in by_file(problems, metrics).items() if name not in metrics}


def _is_scored(output: Output) -> bool:
    """False where a server gave no reply, or where every episode failed through no fault of the model."""
    return "unanswered" not in output and output.get("failed_share") != 1


def _unanswered(outputs: list[Output]) -> Metrics:
    """The share of rows that a server failed on, in total and by kind of failure. No other metric counts them."""
    kinds = [output.get("unanswered") for output in outputs]
    split = {
        f"unanswered_rate/{kind}": fraction(failure == kind for failure in kinds)
        for kind in dict.fromkeys(kinds)
        if kind
    }
    return split and {"unanswered_rate": fraction(map(bool, kinds))} | split


def _one_interval(metrics: Metrics) -> Metrics:
    """Give a mean the interval of a fraction that has the same values, as the checker's reward and accuracy do."""
    fractions = {
        metric.items: metric for metric in metrics.values() if metric.is_fraction and len(set(metric.items)) > 1
    }
    twins = {name: fractions.get(metric.items) for name, metric in metrics.items() if not metric.is_fraction}
    return metrics | {name: replace(twin, is_fraction=False) for name, twin in twins.items() if twin}


def _distinct_intervals(recipe: Recipe, problems: list[Any], outputs: list[Output], metrics: Metrics) -> Metrics:
    """Compute intervals over distinct problems, so that duplicates count once. Values stay means over all rows."""
    copies: dict[str, list[int]] = {}
    for number, problem in enumerate(problems):
        content = data_record(problem, recipe.task.gives_columns) | {"id": None}
        copies.setdefault(repr(content), []).append(number)
    if len(copies) == len(problems):
        return metrics
    log.info(f"The {len(problems):,} rows hold {len(copies):,} distinct problems. Intervals are over those.")
    firsts = [rows[0] for rows in copies.values()]
    once = cache(lambda: _scored(recipe, [problems[i] for i in firsts], [outputs[i] for i in firsts]))

    def distinct(name: str, metric: Metric) -> Metric:
        if len(metric.items) != len(problems):
            return once().get(name, metric)
        means = [fmean(metric.items[i] for i in rows) for rows in copies.values()]
        return fraction(means) if metric.is_fraction else quantity(means)

    return {name: with_interval_of(metric, distinct(name, metric)) for name, metric in metrics.items()}
