"""What a run will do, and the checks that it can, before any weights load."""

import math
from dataclasses import dataclass, field
from typing import Any

from ..data.problems import Splits
from ..grpo.mixture import samples_per_rollout
from ..recipe import Recipe
from ..sampling.memory.budget import Budget, advice, total
from ..sampling.memory.machine import GB
from ..sampling.memory.shapes import known_shape
from ..settings import Settings
from ..stages import Preference, Preparation, Reinforcement, Stage, Supervised
from ..system.errors import UserError, log
from ..teacher import TeacherSettings

FEW_ROWS = 16
"""With fewer decoded at once, most of a GPU idles."""


def active_stages(recipe: Recipe, problems: list[Any]) -> list[Stage]:
    """The recipe's stages without those that the settings switch off."""

    def enabled(stage: Stage) -> bool:
        if isinstance(stage, Reinforcement):
            return recipe.settings.steps != 0
        return isinstance(stage, Preparation) or stage.settings.enabled

    return [stage for stage in recipe.method.stages(problems) if enabled(stage)]


@dataclass
class Plan:
    recipe: Recipe
    splits: Splits | None
    """None in a dry run whose data is out of reach."""
    memory: dict[str, Any] = field(default_factory=dict)
    """What `preflight` returned."""

    def summary(self) -> dict[str, Any]:
        settings, rows = self.recipe.settings, self.splits.train if self.splits else []
        stages: dict[str, Any] = {}
        for stage in active_stages(self.recipe, rows):
            if isinstance(stage, Preparation):
                stages[stage.name] = "data preparation"
            elif isinstance(stage, Reinforcement):
                stages[stage.name] = self._reinforcement(settings, stage.size or len(rows))
            else:
                steps = stage.settings.step_count(stage.size)
                stages[stage.name] = {
                    "steps": steps or "unknown",
                    "examples_per_step": stage.settings.batch_size,
                }
        return {
            "train_rows": len(rows) or "unknown",
            "eval_rows": len(self.splits.held_out) if self.splits else "unknown",
            "stages": stages or "none: the model is only evaluated",
        } | self.memory

    def _reinforcement(self, settings: Settings, rows: int) -> dict[str, Any]:
        steps = settings.step_count(rows)
        rollouts = math.ceil(steps / settings.steps_per_rollout)
        samples = samples_per_rollout(self.recipe)
        return {
            "steps": steps or "unknown",
            "rollouts": rollouts or "unknown",
            "problems_per_rollout": settings.problems,
            "samples_per_rollout": samples,
            "samples": rollouts * samples or "unknown",
            "epochs": round(rollouts * settings.problems / rows, 2) if rows else "unknown",
        }


def memory_summary(budget: Budget, stages: list[Stage], engine: str) -> dict[str, Any]:
    """The peak on one device with its parts, and a notice if it does not fit."""
    settings, shape, machine = budget.workload.settings, budget.shape, budget.machine
    needs = [("evaluation", budget.evaluation(), 0)] if engine in ("local", "graphs") or not stages else []
    for stage in stages:
        if isinstance(stage, Reinforcement):
            needs.append((stage.name, budget.reinforcement(engine), settings.lora_rank))
        elif not isinstance(stage, Preparation):
            parts = budget.supervised(stage.settings, reference=isinstance(stage, Preference))
            needs.append((stage.name, parts, stage.settings.lora_rank))
    for name, role in settings:
        if isinstance(role, TeacherSettings) and not role.base_url and (teacher := known_shape(role.model)):
            needs.append((name, budget.teacher(teacher, role.concurrency, role.max_new_tokens), 0))
    if engine == "colocate" and machine.gpu and budget.vllm() < 2 * shape.parameters:
        raise UserError(
            f"trl.vllm_gpu_memory_utilization gives vLLM {budget.vllm() / GB:.1f} GB, and the model's weights take "
            f"{2 * shape.parameters / GB:.1f}. Set it to null, and the share is derived."
        )
    cache = _vllm_cache(budget) if engine == "colocate" and machine.gpu else {}
    name, parts, rank = max(needs or [("evaluation", budget.evaluation(), 0)], key=lambda need: total(need[1]))
    if total(parts) > machine.memory:
        other = "" if machine.gpu else " For a GPU's estimate, add --set hardware.gpu_gb=80."
        log.warning(
            f"The {name} stage needs about {total(parts) / GB:.1f} GB per device, which does not fit ({machine}). "
            f"To make room: {'; '.join(advice(budget, name, parts, rank))}.{other}"
        )
    return cache | {
        "memory_gb": round(total(parts) / GB, 1),
        "memory_parts": {part: size for part, value in parts.items() if (size := round(value / GB, 2))},
        "memory_for": f"the {name} stage on {'a ' if machine.processes == 1 else ''}{machine}",
    }


def _vllm_cache(budget: Budget) -> dict[str, int]:
    room, given = budget.vllm_rows()
    if room < min(given, FEW_ROWS):
        log.warning(
            f"vLLM's cache holds only {room} of its {given} rows at their longest, and the others wait their turn. "
            "A smaller model, a larger GPU or trl.vllm_mode=server samples faster."
        )
    return {"vllm_rows": room}


def check_processes(recipe: Recipe, stages: list[Stage], processes: int, sharded: bool) -> None:
    settings, policies = recipe.settings, recipe.method.policies()
    for stage in stages:
        if isinstance(stage, Supervised | Preference) and stage.settings.batch_size % processes:
            raise UserError(
                f"The {stage.name} batch of {stage.settings.batch_size} does not divide over {processes} "
                "processes. Make it a multiple of their number."
            )
    if settings.problems < processes:
        raise UserError(f"problems ({settings.problems}) is below the {processes} processes. Raise it.")
    if len(policies) > 1 and sharded:
        raise UserError("Several policies cannot be sharded. Launch with configs/ddp.yaml and set lora_rank.")
    if len(policies) > 1 and not settings.lora_rank and processes > 1:
        raise UserError("A full model per policy runs on one process. Set lora_rank to train an adapter for each.")
