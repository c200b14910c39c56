"""The arms of a comparison: one method's variants, or several methods on one task."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...grpo import GRPO, QuestionSettings
from ...resolving.parts import Selection
from ...resolving.precedence import Choice, resolve
from ...resolving.presets import LOSS_SETTINGS, variants
from ...resolving.yamltext import flatten, merge
from ...system.errors import UserError

Variants = Sequence[str] | Mapping[str, Choice]
"""Names of a method's variants; or any names, each with settings that go over the shared ones."""


@dataclass
class Arm:
    method: Selection
    choice: Choice
    """Names the variant, and holds the user's settings that apply to this arm."""
    unswept: frozenset[str] = frozenset()
    """Settings that belong to another arm's method. A sweep of them leaves this arm out."""

    @property
    def variant_settings(self) -> dict[str, Any]:
        return flatten(variants(self.method).get(self.choice.variant or "", {}).get("set", {}))


def top_level(key: str) -> str:
    """The setting or section that `KEY`, `SECTION.KEY` or `KEY=VALUE` names."""
    return key.partition("=")[0].partition(".")[0]


def _settings_of(method: Selection) -> frozenset[str]:
    return frozenset(method.settings_type.model_fields)


def variant_arms(method: Selection, choice: Choice, names: Variants | None) -> dict[str, Arm]:
    """The named variants, or else the method and its baselines. Plain GRPO's baseline is the untrained model."""
    known = variants(method)
    baselines = [name for name in ("grpo", *method.kind.baselines) if name in list(known)[1:]] or ["untrained"]
    arms = {name: Arm(method, replace(choice, variant=name)) for name in names or [next(iter(known)), *baselines]}
    for name, further in names.items() if isinstance(names, Mapping) else ():
        if not re.fullmatch(r"\w[\w-]*", name):
            raise UserError(f"variants: '{name}' will name a folder. Use letters, digits and hyphens.")
        variant = further.variant or (name if name in known else next(iter(known)))
        arms[name].choice = replace(choice, variant=variant, flags=merge(choice.flags, further.flags))
    if len(arms) < 2:
        raise UserError(f"--variants needs two names or more. Give --variants two or more of: {', '.join(known)}.")
    added = method.kind.settings_type.model_fields.keys() - method.kind.built_in_base().settings_type.model_fields
    for arm in arms.values():
        if arm.variant_settings.get("method_hooks") is False or arm.choice.variant == "untrained":
            arm.unswept = frozenset(added)
    return arms


def _without(choice: Choice, names: frozenset[str]) -> Choice:
    flags = {name: value for name, value in choice.flags.items() if name not in names}
    return replace(choice, flags=flags, assignments=[a for a in choice.assignments if top_level(a) not in names])


def method_arms(methods: Sequence[Selection], choice: Choice) -> dict[str, Arm]:
    """Each method under the first one's task, model and training budget, with its own loss and further settings.

    Beside a recipe that brings its own task, `grpo` is that recipe's baseline: plain GRPO on that task.
    """
    if len(names := dict.fromkeys(method.name for method in methods)) < len(methods):
        raise UserError("Two of the methods have the same name. Name each once, or give one class another `name`.")
    lead = next(method for method in methods if method.kind is not GRPO)
    brings_task = not (issubclass(lead.kind, GRPO) or lead.kind.transductive) and "grpo" in variants(lead)
    lead = lead if brings_task else methods[0]
    all_settings = frozenset().union(*map(_settings_of, methods))

    def arm_of(method: Selection) -> Arm:
        foreign = all_settings - _settings_of(method)
        config = choice.config if method is lead else None
        return Arm(
            method, replace(_without(choice, foreign), variant=next(iter(variants(method))), config=config), foreign
        )

    first, arms = arm_of(lead), {}
    recipe = resolve(lead, first.choice)
    for name, method in zip(names, methods, strict=True):
        arms[name] = arm = first if method is lead else arm_of(method)
        if method.kind is GRPO and brings_task:
            arms[name] = arm = Arm(lead, replace(first.choice, variant="grpo"), arm.unswept)
            arm.choice = _without(arm.choice, arm.unswept.intersection(arm.variant_settings))
        elif method is not lead:
            ours, theirs = lead.settings_type.model_fields, method.settings_type.model_fields
            kept = {*LOSS_SETTINGS, *map(top_level, first.variant_settings | arm.variant_settings)}
            common = ours.keys() & theirs.keys() & QuestionSettings.model_fields.keys()
            shared = {key for key in common - kept if ours[key].default == theirs[key].default}
            flags = arm.choice.flags | recipe.settings.model_dump(include=shared - {"seed"})
            arm.choice = replace(arm.choice, preset=recipe.preset, flags=flags)
    return arms
