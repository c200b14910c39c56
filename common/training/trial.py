"""Trying the rewards on the rows before any training, and counting what their judges will be asked."""

import math
from typing import Any

from ..data.problems import by_task
from ..grpo.task import QuestionTask
from ..recipe import Recipe
from .validation import RunRows


def try_rewards(recipe: Recipe, rows: RunRows | None, dry: bool) -> dict[str, Any]:
    """Raises `UserError`, or returns lines for the plan. Only a dry run calls a function: a real one soon will."""
    if not rows:
        return {}
    calls = 0
    for problems in (
        share for split in (rows.train, rows.held_out, rows.validation) for share in by_task(split).values()
    ):
        if isinstance(task := recipe.task.for_problem(problems[0]), QuestionTask) and task.settings.reward:
            task.rewarder.try_rewards(problems, call=dry)
            calls = max(calls, sum(judge.calls_per_group for judge in task.rewarder.judges.values()))
    if not calls:
        return {}
    settings = recipe.settings
    steps, every = settings.step_count(len(rows.train)), settings.eval.every
    groups = math.ceil(steps / settings.steps_per_rollout) * settings.problems * (1 + settings.dynamic_sampling)
    groups += 2 * len(rows.held_out)
    if rows.validation:
        from .reinforce import VALIDATIONS

        groups += len(rows.validation) * (math.ceil(steps / every) if every else min(steps, VALIDATIONS))
    elif every:
        groups += len(rows.held_out) * (steps // every)
    return {"judge_calls_at_most": calls * groups}
