"""The runs of a comparison: its variants and seeds, and the values that each variant chooses from."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations, product
from pathlib import Path
from urllib.parse import quote

from ...recipe import Recipe
from ...resolving.precedence import Choice, resolve
from ...system.errors import UserError
from ...system.files import digest
from ..folder import RunFolder
from .arms import Arm, top_level
from .reach import Stages, reaching, reinforces, trained_alike, trains, unread

Point = tuple[str, ...]
"""One `KEY=VALUE` for each swept setting."""
_SHARED = ("seed", "parts", "data", "eval_data", "validation_data", "eval.limit", "eval.holdout")
_VALUE = re.compile(r"(?:\[[^\]]*\]|\{[^}]*\}|[^,])+")
"""Commas separate the values, except inside a list or a mapping."""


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
    """The step count, if it was changed to match the method's token budget."""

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
    """The first arm is compared with the others. Every run's settings are checked here, before any is trained."""

    def __init__(
        self,
        arms: dict[str, Arm],
        choice: Choice,
        seeds: int,
        out: Path,
        stages: Stages,
        sweeps: dict[str, list[str]] | None = None,
        match: str = "steps",
    ) -> None:
        self.arms, self.choice, self.seeds, self.out = arms, choice, seeds, out
        self.stages, self.match = stages, match
        self.steps: dict[str, int] = {}
        """Step counts by variant, for those that were changed to match the method's token budget."""
        self.names = list(arms)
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
        for name, stages in planned.items():
            if not reinforces(stages) and (trains(stages) or name == self.names[0]):
                raise UserError(
                    f"--match tokens counts the tokens of RL, and {name} has no RL stage. Leave it out of --variants."
                )
        return [name for name in self.names[1:] if reinforces(planned[name])]

    def _recipe(self, variant: str, point: Point, seed: int = 0) -> Recipe:
        arm = self.arms[variant]
        flags, assignments = arm.choice.flags | {"seed": seed}, [*arm.choice.assignments, *point]
        if arm.variant_settings.get("steps") == 0:  # `--steps` is for the variants that have RL.
            assignments.append("steps=0")
        return resolve(arm.method, replace(arm.choice, flags=flags, assignments=assignments))

    def _alike(self, first: str, its_points: list[Point], second: str, other_points: list[Point]) -> bool:
        """Whether both arms would train exactly the same runs."""
        sides = ((first, its_points), (second, other_points))
        ours, theirs = ({self._recipe(name, p).settings.model_dump_json() for p in points} for name, points in sides)
        return self.arms[first].method is self.arms[second].method and ours == theirs

    def _points(self, variant: str, sweeps: dict[str, list[str]]) -> list[Point]:
        """The grid that a variant tries. A baseline is not swept over the one setting that makes it a baseline."""

        def recipe_with(*point: str) -> Recipe:
            return self._recipe(variant, point)

        def grid(lists: dict[str, list[str]]) -> list[Point]:
            return list(product(*([f"{key}={value}" for value in values] for key, values in lists.items())))

        arm, first = self.arms[variant], self.names[0]
        lists = {key: values for key, values in sweeps.items() if ":" not in key and top_level(key) not in arm.unswept}
        baseline = variant != first and arm.method is self.arms[first].method
        if baseline and self._alike(variant, grid(lists), first, grid(lists)):
            lists = {key: values for key, values in lists.items() if key not in arm.variant_settings}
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
        """The run whose token count is used to match a variant's budget."""
        return self._trial(variant, self.points[variant][0], 0)

    def recipes(self) -> list[Recipe]:
        """A recipe for every variant and swept value that may be trained."""
        return [self._recipe(name, point) for name, points in self.points.items() for point in points]

    def sweep_trials(self) -> list[Trial]:
        """The sweep's runs. They use seed 0 only, so that adding seeds later cannot change the chosen values."""
        return [self._trial(name, point, 0) for name, grid in self.points.items() if grid[1:] for point in grid]

    def final_trials(self, tried: list[Trial]) -> list[Trial]:
        """The compared runs, ordered by seed so that an interruption leaves whole pairs. Ties go to the first value."""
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
