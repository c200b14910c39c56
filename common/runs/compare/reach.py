"""Whether a swept setting affects a variant's training, judged by its stages beforehand and by its runs afterwards."""

from collections.abc import Callable, Sequence
from typing import Any

from ...recipe import Recipe
from ...resolving.schema import fields
from ...settings import StageSettings
from ...settings.fields import Resume, marked
from ...stages import Preparation, Reinforcement, Stage
from ...system.errors import UserError
from ..folder import RunFolder

Stages = Callable[[Recipe], list[Stage]]
"""Gives the stages that a recipe will run."""
_SAMPLING = ("temperature", "top_p", "top_k", "group_size")
"""RL's settings that other stages read too, when they sample their own examples."""


def reinforces(stages: list[Stage]) -> bool:
    return any(isinstance(stage, Reinforcement) for stage in stages)


def trains(stages: list[Stage]) -> bool:
    return not all(isinstance(stage, Preparation) for stage in stages)


def reaching(key: str, values: Sequence[str], recipe_with: Callable[..., Recipe], stages: Stages) -> str | None:
    """The name under which a variant reads `key`, or None. `recipe_with` makes the variant, with assignments.

    Without RL, its last stage stands in for that: `learning_rate` may come back as `sft.learning_rate`.
    """
    recipe = recipe_with()
    schema, planned = type(recipe.settings), stages(recipe)

    def changes(name: str, part: slice) -> bool:
        seen = [
            [getattr(stage, "settings", None) for stage in stages(recipe_with(f"{name}={value}"))[part]]
            for value in values
        ]
        return any(other != seen[0] for other in seen)

    if isinstance(getattr(recipe.settings, key.partition(".")[0], None), StageSettings):
        return key if changes(key, slice(None)) else None
    if reinforces(planned):
        return key
    if key in StageSettings.model_fields and trains(planned):
        names = (name for name, _ in fields(schema) if name.rpartition(".")[2] == key)
        return next((name for name in names if changes(name, slice(-1, None))), None)
    only_rl = key in marked(schema, Resume.RL) and not (key in _SAMPLING and trains(planned))
    return None if only_rl and not changes(key, slice(None)) else key


def unread(key: str, variant: str, evidence: str = "") -> UserError:
    return UserError(
        f"--sweep {key}: {variant} does not read it{evidence}, so there is nothing to choose. Sweep it for the "
        f"variants that do, as --sweep VARIANT:{key}=A,B,C, or leave {variant} out of --variants."
    )


def trained_alike(runs: Sequence[RunFolder]) -> bool:
    """Whether the runs had gradients, and yet agree in every logged metric and every validation reply."""

    def course(run: RunFolder) -> list[dict[str, Any]]:
        return [{name: x for name, x in line.items() if not name.startswith("seconds/")} for line in run.history()]

    def replies(run: RunFolder) -> bytes:
        return (run.evals / "validation.jsonl").read_bytes()

    first, *others = runs
    log = course(first)
    moved = any(line.get("grad_norm") for line in log)
    return moved and all(course(run) == log and replies(run) == replies(first) for run in others)
