"""What the user has selected: a recipe, ours or theirs, and the parts of other methods that `--with` adds to it."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pydantic import create_model

from ..episodes.config import CALL_TOKENS, EPISODE_OPTIONS, EPISODE_TOKENS
from ..grading.rewards import Opener
from ..grpo.demonstrations import Demonstrations
from ..grpo.mixed_methods import MixedDemonstrations, PerTask
from ..grpo.mixture import Mixture
from ..grpo.task import QuestionTask
from ..recipe import Recipe, is_built_in
from ..settings import Settings
from ..stages import Reinforcement
from ..system.errors import UserError
from ..teacher.distillation import Distillation
from .yamltext import SettingsTree


@dataclass(frozen=True)
class Selection:
    kind: type[Recipe]
    origin: str = ""
    """`FILE.py:CLASS`, for a recipe from outside the package."""
    donors: tuple[type[Recipe], ...] = ()
    """The recipes whose parts are added."""
    openers: Mapping[str, Opener] = field(default_factory=dict)
    """For each kind of reward that needs a model."""

    def __post_init__(self) -> None:
        for place, donor in enumerate(self.donors):
            if donor.part is None or donor.part.part_settings is None:
                raise UserError(
                    f"--with {donor.name}: it has no part that stands without its own task. Name spine, expo or trimpi."
                )
            if issubclass(self.kind, donor | donor.part) or donor in self.donors[:place]:
                raise UserError(f"--with {donor.name}: {self.name} has that part already. Leave the flag out.")

    @property
    def name(self) -> str:
        return self.description["name"]

    @cached_property
    def description(self) -> dict[str, str]:
        """The name, title, summary and paper. A user's recipe does not inherit them from a built-in one."""
        kind = self.kind
        if not self.origin:
            return {"name": kind.name, "title": kind.title, "summary": kind.summary, "paper": kind.paper}
        summary = (kind.__doc__ or "").strip().partition("\n")[0]
        usual = {"name": kind.__name__.lower(), "title": kind.__name__, "summary": summary, "paper": ""}
        written = [vars(base) for base in kind.__mro__ if not is_built_in(base)]
        return {key: next((found[key] for found in written if key in found), usual[key]) for key in usual}

    @cached_property
    def settings_type(self) -> type[Settings]:
        """One schema for the recipe's settings and those of the parts, which the user sets side by side."""
        sections: list[Any] = [donor.part.part_settings for donor in self.donors if donor.part]
        schema = self.kind.settings_type
        return create_model(schema.__name__, __base__=(schema, *sections)) if sections else schema

    def build(self, settings: Settings, preset: str, variant: str, tasks: Mapping[str, Settings] = {}) -> Recipe:
        """`tasks` has the settings of each task, in a run of several."""
        recipe = self.kind(settings, preset, variant)
        recipe.name, recipe.title, recipe.origin = self.name, self.description["title"], self.origin
        if tasks:
            recipe.compose(Mixture(recipe, {name: self.build(alone, preset, variant) for name, alone in tasks.items()}))
            recipe.headline = recipe.task.headline
        if isinstance(recipe.task, QuestionTask):
            recipe.task.rewarder.openers = self.openers
        for donor in self.donors:
            assert donor.part
            recipe.add(donor.part, f"--with {donor.name}")
        changed = self.donors and variant not in recipe.baselines  # A baseline without RL stays as it is.
        if changed and not any(isinstance(stage, Reinforcement) for stage in recipe.method.stages([])):
            raise UserError(f"--with changes the RL stage, and the variant {variant} has none. Leave the flag out.")
        if settings.distill.enabled:
            recipe.add(Distillation)
        if settings.warm_start.data:
            recipe.add(MixedDemonstrations if tasks else Demonstrations)
        if tasks:
            recipe.add(PerTask)
        return recipe


def outside(found: Any, spec: str) -> type[Recipe]:
    """Return the user's class, after checking that it is a complete recipe."""
    if not (inspect.isclass(found) and issubclass(found, Recipe)):
        raise UserError(f"{spec} is not a recipe. Derive the class from grpo_recipes.Recipe, or from a built-in one.")
    if missing := [*sorted(found.__abstractmethods__), *(n for n in ("fields", "headline") if not hasattr(found, n))]:
        raise UserError(f"{spec} does not define {', '.join(missing)}. Add them, or derive it from GRPO.")
    return found


def implied(method: type[Recipe], tree: SettingsTree, asked: SettingsTree) -> SettingsTree:
    """The defaults for episodes and demonstrations. They override the preset, and what was `asked` overrides them."""
    found: SettingsTree = {}
    if issubclass(method, QuestionTask) and any(asked.get(name) for name in EPISODE_OPTIONS):
        found["max_prompt_tokens"] = max(tree.get("max_prompt_tokens", 0), EPISODE_TOKENS)
        found["max_new_tokens"] = max(tree.get("max_new_tokens", 256), CALL_TOKENS)
        if (asked.get("env") or asked.get("agent")) and not asked.get("data"):
            found |= {"data": "builtin:episodes/train", "eval_data": "builtin:episodes/test"}
        if asked.get("agent") or (asked.get("env") and "checker" not in asked):
            found["prompt"] = "{question}"
    if isinstance(warm := asked.get("warm_start"), dict) and warm.get("data"):
        rank = warm.get("lora_rank", asked.get("lora_rank", tree.get("lora_rank", 0)))
        rate = 5e-4 if rank else max(2e-5, tree.get("learning_rate", 0) * (not tree.get("lora_rank")))
        found["warm_start"] = {"steps": None, "epochs": 2, "least_steps": 48, "lora_rank": rank, "learning_rate": rate}
    return found
