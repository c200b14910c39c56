"""The runs of a comparison: its variants and seeds, and the values that each variant chooses from."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations, product
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ...recipe import Recipe
from ...resolving.parts import Selection
from ...resolving.precedence import Choice, resolve, variants
from ...resolving.yamltext import flatten
from ...system.errors import UserError
from ...system.files import digest
from ..folder import RunFolder
from .reach import Stages, reaching, reinforces, trained_alike, trains, unread

Point = tuple[str, ...]
"""One `KEY=VALUE` for each swept setting."""
_SHARED = ("seed", "parts", "data", "eval_data", "validation_data", "eval.limit", "eval.holdout")
_VALUE = re.compile(r"(?:\[[^\]]*\]|\{[^}]*\}|[^,])+")
"""Commas part the values, except inside a list or a mapping."""


def parse_sweeps(texts: Sequence[str]) -> dict[str, list[str]]:
    sweeps = {}
    for text in texts:
        key, _, values = text.partition("=")
        if key in sweeps:
            raise UserError(f"--sweep names {key} twice. Give all its values at once, as {key}=A,B,C.")
        sweeps[key] = [value.strip() for value in _VALUE.findall(values) if value.strip()]
    return sweeps


@dataclass
class Trial:
    variant: str
    point: Point
    recipe: Recipe
    run: RunFolder
    steps: int | None = None
    """Where they were set to match the method's tokens."""

    def __str__(self) -> str:
        matched = [f"{self.steps} steps"] if self.steps else []
        return ", ".join([self.variant, *self.point, *matched, f"seed {self.recipe.settings.seed}"])

    def score(self) -> float | None:
        """The last step's headline on the validation rows. None unless the run finished."""
        if not (self.run.exists() and self.run.record()["status"] == "finished"):
            return None
        found = self.run.evaluation("validation") or {"headline": "", "metrics": {}}
        if found["headline"] not in found["metrics"]:
            raise UserError(
                f"{self.run.path} has no validation score to choose by. Give --validation-data with labels."
            )
        return found["metrics"][found["headline"]]["value"]


class Contest:
    """The first variant is the method. Every run's settings are checked here, before any is trained."""

    def __init__(
        self,
        method: Selection,
        choice: Choice,
        names: Sequence[str] | None,
        seeds: int,
        out: Path,
        stages: Stages,
        sweeps: dict[str, list[str]] | None = None,
        match: str = "steps",
    ) -> None:
        self.method, self.choice, self.seeds, self.out = method, choice, seeds, out
        self.stages, self.match = stages, match
        self.steps: dict[str, int] = {}
        """Of the variants that take another number than the settings say, to match the method's tokens."""
        self.names = _names(method, names)
        if seeds < 1:
            raise UserError("--seeds must be 1 or more.")
        if "seed" in choice.flags or any(text.startswith("seed=") for text in choice.assignments):
            raise UserError("compare sets the seed of each run itself. Use --seeds N.")
        sweeps = {key: list(dict.fromkeys(values)) for key, values in (sweeps or {}).items()}
        for key, values in sweeps.items():
            scope, _, name = key.rpartition(":")
            if scope and scope not in self.names:
                raise UserError(f"--sweep {key}: {scope} is not among the variants, {', '.join(self.names)}.")
            if match == "tokens" and name in ("steps", "epochs"):
                raise UserError(f"--sweep {key}: --match tokens decides the steps. Give one of the two.")
            if name in _SHARED:
                raise UserError(f"--sweep {key}: all runs of a comparison share it. Sweep another setting.")
            if len(values) < 2:
                raise UserError(f"--sweep {key}: give two values or more, as {key}=A,B,C.")
        self.points = {name: self._points(name, sweeps) for name in self.names}
        for first, second in combinations(self.names, 2):
            if self._alike(first, self.points[first], second, self.points[second]):
                raise UserError(
                    f"{first} and {second} come to the same settings, because --config, --set or --sweep overrides "
                    "what tells them apart. Remove that setting, or one of them from --variants."
                )
        self.first = self._recipe(self.names[0], self.points[self.names[0]][0])
        self.matched = self._matched()

    def _matched(self) -> list[str]:
        """The baselines whose steps are to follow from the method's tokens."""
        if self.match not in ("steps", "tokens"):
            raise UserError(f"--match {self.match}: give steps or tokens.")
        if self.match == "steps":
            return []
        planned = {name: self.stages(self._recipe(name, points[0])) for name, points in self.points.items()}
        for name, own in planned.items():
            if not reinforces(own) and (trains(own) or name == self.names[0]):
                raise UserError(
                    f"--match tokens counts the tokens of RL, and {name} has no RL stage. Leave it out of --variants."
                )
        return [name for name in self.names[1:] if reinforces(planned[name])]

    def _own(self, variant: str) -> dict[str, Any]:
        return flatten(variants(self.method).get(variant, {}).get("set", {}))

    def _recipe(self, variant: str, point: Point, seed: int = 0) -> Recipe:
        flags, assignments = self.choice.flags | {"seed": seed}, [*self.choice.assignments, *point]
        if self._own(variant).get("steps") == 0:  # `--steps` is for the variants that have RL.
            assignments.append("steps=0")
        return resolve(self.method, replace(self.choice, variant=variant, flags=flags, assignments=assignments))

    def _alike(self, first: str, its_points: list[Point], second: str, other_points: list[Point]) -> bool:
        """Whether neither has a run that the other lacks."""
        sides = ((first, its_points), (second, other_points))
        own, other = ({self._recipe(name, p).settings.model_dump_json() for p in points} for name, points in sides)
        return own == other

    def _points(self, variant: str, sweeps: dict[str, list[str]]) -> list[Point]:
        """A baseline keeps its own value of a setting that is all that tells it from the method."""

        def recipe_with(*point: str) -> Recipe:
            return self._recipe(variant, point)

        def grid(lists: dict[str, list[str]]) -> list[Point]:
            return list(product(*([f"{key}={value}" for value in values] for key, values in lists.items())))

        lists = {key: values for key, values in sweeps.items() if ":" not in key}
        if variant != self.names[0] and self._alike(variant, grid(lists), self.names[0], grid(lists)):
            lists = {key: values for key, values in lists.items() if key not in self._own(variant)}
        lists |= {key.partition(":")[2]: values for key, values in sweeps.items() if key.startswith(f"{variant}:")}
        read = {}
        for key, values in lists.items():
            if name := reaching(key, values, recipe_with, self.stages):
                read[name] = lists.get(name, values)
            elif trains(self.stages(recipe_with())):  # An untrained baseline has nothing to tune.
                raise unread(key, variant)
        return grid(read)

    def _trial(self, variant: str, point: Point, seed: int) -> Trial:
        steps = self.steps.get(variant)
        whole = (*point, f"steps={steps}") if steps else point
        name = quote(",".join(whole), safe="=,+")
        folder = self.out / variant / (name if len(name) < 100 else f"{name[:80]}-{digest(whole)[:8]}")
        return Trial(variant, point, self._recipe(variant, whole, seed), RunFolder(folder / f"seed-{seed}"), steps)

    def pilot(self, variant: str) -> Trial:
        """The run whose tokens stand for a variant's."""
        return self._trial(variant, self.points[variant][0], 0)

    def recipes(self) -> list[Recipe]:
        """One of each kind that may be trained."""
        return [self._recipe(name, point) for name, points in self.points.items() for point in points]

    def sweep_trials(self) -> list[Trial]:
        """With the first seed only, so that more seeds later cannot change a choice."""
        return [self._trial(name, point, 0) for name, own in self.points.items() if own[1:] for point in own]

    def final_trials(self, tried: list[Trial]) -> list[Trial]:
        """Seed by seed, so that an interrupted comparison has whole pairs. Of equal values, the first is chosen."""
        chosen = {}
        for name, points in self.points.items():
            scores = {t.point: score for t in tried if t.variant == name and (score := t.score()) is not None}
            chosen[name] = max(scores, key=scores.__getitem__, default=points[0])
        return [self._trial(name, chosen[name], seed) for seed in range(self.seeds) for name in self.names]


def check_read(trials: list[Trial]) -> None:
    """Refuse one variant's sweep if a setting made no difference, whatever the others were."""
    finished = [trial for trial in trials if trial.score() is not None]
    for place, assignment in enumerate(trials[0].point):
        lines: dict[Point, list[RunFolder]] = {}
        for trial in finished:
            lines.setdefault(trial.point[:place] + trial.point[place + 1 :], []).append(trial.run)
        if len(finished) == len(trials) and all(map(trained_alike, lines.values())):
            raise unread(assignment.partition("=")[0], trials[0].variant, " (every value trained alike)")


def _names(method: Selection, names: Sequence[str] | None) -> list[str]:
    known, baselines = list(variants(method)), method.kind.baselines
    if method.kind.changes_method():
        baselines = ("grpo", *baselines)
    elif not set(baselines) & set(known):
        baselines = ("untrained",)
    found = list(dict.fromkeys(names or [known[0], *(name for name in baselines if name in known)]))
    if len(found) > 1:
        return found
    if len(known) < 2:
        raise UserError(
            f"{method.name} has no variants to set against it. Describe them in a variants.yaml beside its file, "
            "or train the runs one by one and see them together with `report RUN RUN`."
        )
    lead = "--variants needs two names or more." if names else f"{method.name} has no baseline of its own."
    raise UserError(f"{lead} Give --variants two or more of: {', '.join(known)}.")
