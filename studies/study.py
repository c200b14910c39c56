"""What a study is, and how one is run: tune every arm alike on validation rows, and only then score the test rows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import grpo_recipes
from grpo_recipes.common.metrics import fraction
from grpo_recipes.common.runs.compare.summary import paired_difference, tokens_of
from grpo_recipes.common.runs.folder import RunFolder
from grpo_recipes.common.system.errors import RunError
from grpo_recipes.common.system.files import digest, read_jsonl, write_text

Json = dict[str, Any]
RATES = (1e-6, 3e-6, 1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2)
COMMON: Json = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "dtype": "bfloat16",
    "lora_rank": 16,
    "temperature": 1.0,
    "pack_tokens": 1024,
    "trl": {"lr_scheduler_type": "linear", "warmup_steps": 2, "save_steps": 1000},
}


class Rows(NamedTuple):
    train: list[Json]
    validation: list[Json]
    test: list[Json]
    files: dict[str, tuple[str, str]]
    """For each setting that names a file, such as a catalog, its name and its text."""


@dataclass(frozen=True)
class Study:
    method: str
    task: str
    """A few words for the table."""
    about: str
    """The rows, their makers and the budget."""
    verdict: str
    """When to use the method, in the light of the result."""
    rows: Callable[[str | None], Rows]
    """Loads the rows from the given folder, or else downloads them."""
    settings: Json
    arms: dict[str, Json]
    """Settings by variant, for the method, plain GRPO and the control. They give each about the same token budget."""
    first_rate: float
    plain_name: str
    plain: Callable[[Rows, list[Json]], list[float]]
    """The baseline without a language model: its score on each given row."""
    start: Callable[[Rows], Json] | None = None
    """The settings of supervised stages that all arms and seeds begin from."""


def climb(score: Callable[[float], float], first: float) -> dict[float, float]:
    """Try rates outwards from `first`, until the best has a tried one on each side, or `RATES` ends."""
    tried = {first: score(first)}
    while True:
        place = RATES.index(max(tried, key=tried.__getitem__))
        untried = [rate for rate in RATES[max(0, place - 1) : place + 2] if rate not in tried]
        if not untried:
            return tried
        tried[untried[-1]] = score(untried[-1])


class Work:
    """A study's runs. Folder names hash the settings and rows, so that an edited study never reuses old results."""

    def __init__(self, study: Study, source: str | None, out: Path) -> None:
        self.study, self.rows = study, study.rows(source)
        self.settings, self.out = COMMON | study.settings, out / study.method
        for setting, (name, text) in self.rows.files.items():
            self.settings[setting] = str(file := self.out.resolve() / name)
            write_text(file, text)

    def _train(self, name: str, **overrides: Any) -> grpo_recipes.Run:
        settings = self.settings | overrides
        folder = self.out / f"{name}-{digest(settings, self.rows)[:8]}"
        rows: Json = {"data": self.rows.train, "eval_data": self.rows.validation[:1]}  # `scores` does the scoring.
        return grpo_recipes.train(self.study.method, out=folder, resume=True, **rows, **settings)

    @cached_property
    def start(self) -> str:
        """The model that every arm begins from."""
        if not self.study.start:
            return self.settings["model"]
        run = self._train("start", **self.study.start(self.rows), steps=0)
        model = self.out / f"{run.path.name}-model"
        return str(model if model.exists() else run.export(model, dtype="float32"))

    def run(self, arm: str, rate: float, seed: int) -> grpo_recipes.Run:
        overrides = self.study.arms[arm] | {"model": self.start}
        return self._train(f"{arm}-{rate:g}-seed-{seed}", variant=arm, learning_rate=rate, seed=seed, **overrides)

    def scores(self, of: grpo_recipes.Run | str, split: str) -> list[float]:
        """Each row's value of the main metric, for a run or a model."""
        model = self.settings | {"model": of} if isinstance(of, str) else {"run": of}
        name = f"model-{digest(model, self.rows)[:8]}" if isinstance(of, str) else of.path.name
        rows, file = getattr(self.rows, split), self.out / "scores" / f"{name}-{split}.jsonl"
        if not file.exists():
            grpo_recipes.evaluate(self.study.method, data=rows, limit=len(rows), out=file, **model)
        return [line["score"] for line in read_jsonl(file)]

    def tune(self, arm: str) -> dict[float, float]:
        """Validation scores by rate, with seed 0. A run that diverges scores nothing."""

        def score(rate: float) -> float:
            try:
                value = fmean(self.scores(self.run(arm, rate, 0), "validation"))
            except RunError:
                value = 0.0
            print(f"{arm} at {rate:g}: {value:.1%} on the validation rows", flush=True)
            return value

        return climb(score, self.study.first_rate)

    def arm(self, name: str, seeds: int) -> tuple[Json, list[float]]:
        """Its entry in the result, and each test row's mean over the seeds."""
        tried = self.tune(name)
        rate = max(tried, key=tried.__getitem__)
        runs = [self.run(name, rate, seed) for seed in range(seeds)]
        scores = [self.scores(run, "test") for run in runs]
        by_row = [fmean(row) for row in zip(*scores, strict=True)]
        return fraction(by_row).as_dict() | {
            "seeds": [fmean(rows) for rows in scores],
            "rate": rate,
            "validation": {f"{rate:g}": tried[rate] for rate in sorted(tried)},
            "tokens": round(fmean(tokens_of(RunFolder(run.path)) for run in runs)),
        }, by_row

    def result(self, seeds: int) -> Json:
        study, rows = self.study, self.rows
        arms = {name: self.arm(name, seeds) for name in study.arms}
        (method, (first, its_rows)), *others = arms.items()
        run = self.run(method, first["rate"], 0)
        return {
            "method": study.method,
            "model": self.settings["model"],
            "metric": run.evaluation()["headline"],
            "rows": {split: len(getattr(rows, split)) for split in ("train", "validation", "test")},
            "hardware": run.record["hardware"],
            "versions": run.record["versions"],
            "untrained": fraction(self.scores(self.settings["model"], "test")).as_dict(),
            "start": study.start and fraction(self.scores(self.start, "test")).as_dict(),
            "plain": fraction(study.plain(rows, rows.test)).as_dict(),
            "arms": {name: entry for name, (entry, _) in arms.items()},
            "differences": {
                name: paired_difference(
                    first["seeds"], entry["seeds"], [a - b for a, b in zip(its_rows, by_row, strict=True)]
                )
                for name, (entry, by_row) in others
            },
        }
