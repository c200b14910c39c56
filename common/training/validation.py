"""The rows that choose a checkpoint or a swept value. Test rows are never among them."""

from dataclasses import dataclass, field
from typing import Any

from ..data.problems import (
    Splits,
    by_task,
    hold_out,
    limited,
    load,
    load_splits,
    near_any,
    seeks_near_copies,
    without_overlap,
)
from ..recipe import Recipe
from ..system.errors import UserError, log

HELD_OUT = "builtin:holdout"
"""As `validation_data`: a share of the training rows, which are then not trained on."""


@dataclass
class RunRows(Splits):
    validation: list[Any] = field(default_factory=list)

    def hashes(self, recipe: Recipe) -> dict[str, str | None]:
        return {
            "data_hash": self.fingerprint(recipe.all_side_files()),
            "validation_hash": Splits([], self.validation, self.rewarded).fingerprint() if self.validation else None,
        }


def load_rows(recipe: Recipe) -> RunRows:
    settings, rows = recipe.settings, RunRows(**vars(load_splits(recipe)))
    near = seeks_near_copies(settings)
    if settings.validation_data == [HELD_OUT]:
        if recipe.task.transductive:
            raise UserError(
                f"{recipe.name} learns without labels, so those of its own rows must not choose for it. "
                "To let other labelled rows choose, name them with --validation-data."
            )
        tasks = [hold_out(share, settings.eval.holdout, near) for share in by_task(rows.train).values()]
        parts = Splits([row for task in tasks for row in task.train], [row for task in tasks for row in task.held_out])
        log.info(f"Holding out {len(parts.held_out):,} of {len(rows.train):,} training rows for validation.")
        rows.train, rows.validation = parts.train, _without_test_rows(parts.held_out, rows, near)
    elif settings.validation_data:
        rows.validation = _without_test_rows(load(recipe, settings.validation_data, "eval"), rows, near)
    if rows.validation:
        rows.train = without_overlap(
            rows.validation, "validation", rows.train, recipe, near and not recipe.task.transductive
        )
    rows.validation = limited(rows.validation, settings.eval.limit)
    return rows


def _without_test_rows(validation: list[Any], rows: RunRows, near: bool) -> list[Any]:
    tested = {problem.identity() for problem in rows.held_out}
    nearly = near_any(rows.held_out, validation) if near else set()
    kept = [row for place, row in enumerate(validation) if row.identity() not in tested and place not in nearly]
    if not kept:
        raise UserError(
            "Every validation row is also a test row, and test rows never choose anything. Give --validation-data "
            "other rows, or name the split, as SOURCE@validation."
        )
    if len(kept) < len(validation):
        count = len(validation) - len(kept)
        log.warning(f"{count:,} validation rows are also test rows or near copies of them, and are left out of it.")
    return kept
