"""Whether a run's last step has collapsed, and which of its earlier steps are good."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..system.errors import UserError
from . import weights
from .folder import RunFolder

Json = dict[str, Any]


@dataclass(frozen=True)
class Fall:
    """An earlier and a later evaluation on the same rows, between which the score may have dropped."""

    rows: str
    earlier: Json
    later: Json

    @property
    def step(self) -> int:
        """The step of the earlier evaluation."""
        return self.earlier.get("checkpoint", {}).get("step", 0)

    @property
    def _headlines(self) -> list[Any]:
        return [evaluation["metrics"].get(self.later["headline"]) for evaluation in (self.earlier, self.later)]

    @property
    def is_clear(self) -> bool:
        """Whether the drop exceeds the two confidence intervals combined. A mean over one row has no interval."""
        old, new = self._headlines
        if not (old and new) or (self.later["n"] < 2 and self.later["headline"] in self.later["amounts"]):
            return False
        return old["value"] - new["value"] > math.hypot(old["value"] - old["low"], new["high"] - new["value"])

    @property
    def is_collapse(self) -> bool:
        """Whether the score clearly dropped by half or more."""
        old, new = self._headlines
        return self.is_clear and old["value"] > 0 and new["value"] <= old["value"] / 2


def _earlier_tests(run: RunFolder) -> list[Json]:
    """The test evaluations of the base model, of a warm start, and of each step at which the run once finished."""
    return list(filter(None, map(run.evaluation, ["base", "before", *run.finished_evaluations()])))


def falls(run: RunFolder) -> Iterator[Fall]:
    """Clear drops from the best earlier score to the last step's: at most one each for validation and test rows."""
    last_step = weights.last(run).step
    best, tests = [weights.best_score(run)], list(_earlier_tests(run))
    for rows, earlier, name in (("validation", best, "validation"), ("test", tests, "after")):
        later = run.evaluation(name)
        found = [Fall(rows, evaluation, later) for evaluation in earlier if evaluation and later]
        if clear := [fall for fall in found if fall.is_clear and fall.step <= last_step]:
            yield max(clear, key=lambda fall: fall.earlier["metrics"][fall.later["headline"]]["value"])


def has_collapsed(run: RunFolder) -> bool:
    """Whether a collapse was detected during training, or shows in the evaluation scores."""
    return bool(run.record().get("collapse")) or any(fall.is_collapse for fall in falls(run))


def is_collapsed(run: RunFolder, found: weights.Checkpoint) -> bool:
    return has_collapsed(run) if found.name == "last" else found.step in run.record().get("collapsed_steps", ())


def good_checkpoints(run: RunFolder) -> list[weights.Checkpoint]:
    """The checkpoints that a collapsed run can go back to, the latest first."""

    def is_good(found: weights.Checkpoint) -> bool:
        if found.name == "best":
            return any(fall.rows == "validation" for fall in falls(run))
        if found.name == "finished":
            tested = run.evaluation(f"after-{found.step}")
            return not (tested and any(Fall("test", other, tested).is_collapse for other in _earlier_tests(run)))
        return found.name == "good"

    ruined = {weights.last(run).step, *run.record().get("collapsed_steps", ())}
    good = {found.step: found for found in weights.held(run) if found.step not in ruined and is_good(found)}
    return [good[step] for step in sorted(good, reverse=True)]


def way_back(run: RunFolder, folders: bool = False) -> str:
    """Advice on which checkpoint to use instead of the last. With `folders` it gives a path, and not a flag."""
    if good := good_checkpoints(run):
        others = f" Earlier good steps: {', '.join(str(found.step) for found in good[1:])}." if good[1:] else ""
        how = good[0].path if folders else f"--checkpoint {good[0].step}"
        return f"Step {good[0].step} was good, and is kept: use {how}.{others}"
    starts = (fall.earlier["model"] for fall in falls(run) if fall.rows == "test" and fall.step == 0)
    start = "".join(f" ({model})" for model in starts)
    return f"No good step after its start{start} is kept. Train again with a lower learning_rate."


def refuse_collapsed(run: RunFolder, folders: bool = False) -> None:
    """Refuse to use a collapsed last step by default. `folders` is for commands that have no --checkpoint."""
    if has_collapsed(run):
        last = weights.last(run)
        naming = last.path if folders else f"--checkpoint {last.step}"
        raise UserError(
            f"{run.path} has collapsed by its last step, {last.step}. {way_back(run, folders)} "
            f"To use the last step all the same, name it: {naming}."
        )
