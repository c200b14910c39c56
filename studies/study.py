"""What a study is, and how `compare` runs one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import grpo_recipes
from grpo_recipes import recipes
from grpo_recipes.api import Method
from grpo_recipes.common.resolving.parts import Selection
from grpo_recipes.common.resolving.presets import variants
from grpo_recipes.common.resolving.yamltext import merge
from grpo_recipes.common.runs.compare.summary import paired_difference
from grpo_recipes.common.system.files import digest, read_jsonl
from safetensors.numpy import load_file

Json = dict[str, Any]
RESULTS = Path(__file__).with_name("results")
RATES = (1e-6, 3e-6, 1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2)
SEEDS = 3
COMMON: Json = {
    "temperature": 1.0,
    "kl_weight": 0,
    "collapse": {"window": 0},
    "save_rollouts_every": 1000,
    "trl": {"lr_scheduler_type": "linear", "warmup_steps": 2, "save_steps": 1000},
}
SMALL: Json = {"preset": "tiny", "lora_rank": 0, "sample_rows": 1024, "pack_tokens": 4096}
"""For a model that a study trains from scratch."""
PRETRAINED: Json = {"dtype": "bfloat16", "lora_rank": 16, "pack_tokens": 1024, "eval": {"every": 1000}}


class Rows(NamedTuple):
    train: list[Json]
    validation: list[Json]
    test: list[Json]


class Arm(NamedTuple):
    about: str
    settings: Json = {}
    """Its settings, beyond those of the variant that has its name."""


@dataclass(frozen=True)
class Study:
    method: Method
    title: str
    about: str
    """The task, for the results page. Its `{fields}` are filled from `facts` and the number of `test` rows."""
    facts: Json
    rows: Callable[[Path | None], Rows]
    """Reads the public files from a folder, or else downloads them."""
    settings: Json
    arms: dict[str, Arm]
    """The method comes first, and then the control that removes its idea."""
    first_rate: float
    baselines: dict[str, Callable[[Rows], list[float]]]
    """Each scores every test row without a language model."""
    prepare: Callable[[Rows, Path], dict[str, Json]] = lambda rows, folder: {}
    """The settings that are made from the rows, such as a starting model: by arm, and under "all"."""
    match: str = "steps"
    breakdown: Callable[[Rows, list[float], Json], dict[str, float]] = lambda rows, scores, metrics: {}
    """The columns of a second table, from each test row's score and an arm's metrics."""
    breakdown_title: str = ""
    contrasts: dict[str, tuple[str, str]] = field(default_factory=dict)
    """Further pairs of arms that differ in one thing, under its name: the arm that has it, and the one without."""

    def settings_of(self, arm: str) -> Json:
        """All that sets an arm apart. Its variant's values are repeated, or shared settings would override them."""
        kind = recipes.find(self.method) if isinstance(self.method, str) else self.method
        further = self.arms[arm].settings
        return merge(variants(Selection(kind)).get(further.get("variant", arm), {}).get("set", {}), further)

    def definition(self) -> Json:
        """Kept in the result file, so that the page never shows a result under a study that has changed since."""
        arms = {name: self.settings_of(name) for name in self.arms}
        return {"facts": self.facts, "settings": merge(COMMON, self.settings), "arms": arms, "match": self.match}


def neighbours(rate: float) -> list[float]:
    """A rate, and the two next to it."""
    place = RATES.index(rate)
    return [rate, *RATES[max(0, place - 1) : place], *RATES[place + 1 : place + 2]]


def _rates(summary: Json) -> dict[str, float]:
    trials = summary["sweep"]["trials"]
    return {trial["variant"]: float(trial["set"][0].partition("=")[2]) for trial in trials if trial["chosen"]}


def arguments(study: Study, rows: Rows, out: Path) -> Json:
    """The keywords of `compare`, but for the seeds and the rates."""
    made = study.prepare(rows, out)
    return merge(merge(COMMON, study.settings), made.get("all", {})) | {
        "data": rows.train,
        "validation_data": rows.validation,
        "eval_data": rows.test,
        "variants": {name: merge(study.settings_of(name), made.get(name, {})) for name in study.arms},
        "match": study.match,
        "out": out / digest(study.definition(), made, rows)[:8],  # A changed study never reuses old runs.
    }


def compare(study: Study, given: Json, seeds: int) -> Json:
    """An arm gets further rates until its best on the validation rows has one on each side that does no better."""
    tried = dict.fromkeys(study.arms, neighbours(study.first_rate))

    def trained(seeds: int) -> Json:
        sweep = {f"{name}:learning_rate": rates for name, rates in tried.items()}
        return grpo_recipes.compare(study.method, seeds=seeds, sweep=sweep, **given)

    while True:
        best = _rates(trained(1))
        wider = {name: list(dict.fromkeys([*rates, *neighbours(best[name])])) for name, rates in tried.items()}
        if wider == tried:
            return trained(seeds)
        tried = wider


def _lead(first: Sequence[list[float]], second: Sequence[list[float]]) -> Json:
    """Each side has the test rows' scores, seed by seed."""
    by_row = [fmean(a) - fmean(b) for a, b in zip(zip(*first, strict=True), zip(*second, strict=True), strict=True)]
    return paired_difference(list(map(fmean, first)), list(map(fmean, second)), by_row)


def _parameters(model: Path) -> int:
    """How many were trained."""
    return sum(tensor.size for file in model.glob("*.safetensors") for tensor in load_file(file).values())


def run(study: Study, rows: Rows, out: Path) -> Json:
    """What a result file holds."""
    given = arguments(study, rows, out)
    summary, folder = compare(study, given, SEEDS), given["out"]
    headline, method = summary["headline"], next(iter(study.arms))

    def scores(arm: str, when: str) -> list[list[float]]:
        files = (folder / run / "evals" / f"{when}.jsonl" for run in summary["variants"][arm]["runs"])
        return [[line["score"] for line in read_jsonl(file)] for file in files]

    def unmatched(arm: str) -> float:
        """The validation score of its first run, which has the method's steps whatever `match` is."""
        first = grpo_recipes.load(folder / arm / f"learning_rate={study.first_rate}" / "seed-0")
        return first.evaluation("validation")["metrics"][headline]["value"]

    def entry(name: str, found: Json) -> Json:
        by_row = list(map(fmean, zip(*scores(name, "after"), strict=True)))
        history, key = grpo_recipes.load(folder / found["runs"][0]).history(), f"validation/{headline}"
        trials = (trial for trial in summary["sweep"]["trials"] if trial["variant"] == name)
        return {
            "start": found["before"][headline]["mean"],
            "score": found["after"][headline]["mean"],
            "seeds": found["after"][headline]["values"],
            "collapsed": found["collapsed"],
            "gain": _lead(scores(name, "after"), scores(name, "before")),
            "lead": summary["differences"].get(name),
            "breakdown": study.breakdown(rows, by_row, {metric: x["mean"] for metric, x in found["after"].items()}),
            "tokens": round(found["tokens_sampled"] + found["tokens_trained"]),
            "steps": found["steps"],
            "rate": _rates(summary)[name],
            "validation_by_rate": {trial["set"][0].partition("=")[2]: trial["validation"] for trial in trials},
            "validation_by_step": {line["step"]: line[key] for line in history if key in line},
        } | ({"validation_at_equal_steps": unmatched(name)} if study.match == "tokens" else {})

    def baseline(by_row: list[float]) -> Json:
        lead = _lead(scores(method, "after"), [by_row] * SEEDS)
        return {"score": fmean(by_row), "lead": lead, "breakdown": study.breakdown(rows, by_row, {})}

    return {
        "definition": study.definition(),
        "metric": headline,
        "parameters": _parameters(folder / summary["variants"][method]["runs"][0] / "model"),
        "rows": {split: len(part) for split, part in rows._asdict().items()},
        "arms": {name: entry(name, found) for name, found in summary["variants"].items()},
        "baselines": {name: baseline(score(rows)) for name, score in study.baselines.items()},
        "contrasts": {name: _lead(*(scores(arm, "after") for arm in pair)) for name, pair in study.contrasts.items()},
        "hardware": summary["hardware"],
        "versions": summary["versions"],
    }
