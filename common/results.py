"""The result of an evaluation, and scoring saved text without a model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .data.text import Broken, json_records
from .errors import UserError
from .metrics import Metrics
from .recipe import Output, Recipe


@dataclass
class Evaluation:
    recipe: Recipe
    model: str
    metrics: Metrics
    outputs: list[Output]

    @classmethod
    def of(cls, recipe: Recipe, model: str, problems: list[Any], outputs: list[Output]) -> "Evaluation":
        named = [{"id": problem.id, **output} for problem, output in zip(problems, outputs, strict=True)]
        return cls(recipe, model, recipe.score(problems, outputs), named)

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


def read_predictions(path: Path, rows: int) -> list[Output]:
    outputs = []
    for place, record in json_records(path):
        if isinstance(record, Broken):
            raise UserError(f"{path}, {place}: {record}")
        texts = record.get("outputs") if isinstance(record, dict) else None
        if not (isinstance(texts, list) and texts and all(isinstance(text, str) for text in texts)):
            raise UserError(f'{path}, {place}: write each line as {{"outputs": ["text", ...]}}.')
        outputs.append(record)
    if len(outputs) != rows:
        raise UserError(f"{path} has {len(outputs):,} lines for {rows:,} data rows. Give one line per row, in order.")
    return outputs
