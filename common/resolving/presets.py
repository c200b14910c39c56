"""A recipe's presets and variants, as its YAML files give them."""

import sys
from pathlib import Path
from typing import Any

from .. import grpo
from ..data.sources import BUILTIN
from ..episodes.config import EPISODE_OPTIONS
from ..grpo.reply_grammars import confines_labels
from ..recipe import Recipe
from ..settings import Settings
from .parts import Selection
from .tasks import listed
from .yamltext import SettingsTree, merge, read_yaml

PLAIN = Path(grpo.__file__).parent
"""Plain GRPO's folder, whose presets also serve a recipe that has none."""
SCORED = ("eval_data", "validation_data")
LOSS_SETTINGS = (
    *("advantage", "advantage_epsilon", "clip_low", "clip_high", "ratio", "average", "objective"),
    *("cispo_cap", "sapo_temperatures", "kl_weight", "dynamic_sampling"),
)
"""The shared settings that are part of a method, and not of its task or its training budget."""


def _holder(method: type[Recipe], name: str) -> Path | None:
    """The first folder, among those of the recipe's class and its bases, that holds a file matching `name`."""
    modules = (sys.modules.get(kind.__module__) for kind in method.__mro__ if issubclass(kind, Recipe))
    files = (getattr(module, "__file__", None) for module in modules)
    return next((Path(file).parent for file in files if file and list(Path(file).parent.glob(name))), None)


def folder_of(method: type[Recipe]) -> Path:
    return _holder(method, "presets/*.yaml") or PLAIN


def presets(method: type[Recipe]) -> list[str]:
    order = ["tiny", "demo", "gpu", "paper"]
    found = sorted(path.stem for path in (folder_of(method) / "presets").glob("*.yaml"))
    return [name for name in order if name in found] + [name for name in found if name not in order]


def variants(selection: Selection) -> dict[str, SettingsTree]:
    """Name → `about` and `set`. The first is the method itself.

    A user's recipe that changes the method gets a `grpo` baseline. That one, and the baselines that it inherits, run
    without its hooks and without its defaults for the loss.
    """
    kind, name, base = selection.kind, selection.name, selection.kind.built_in_base()
    folder, base_folder = _holder(kind, "variants.yaml"), _holder(base, "variants.yaml")
    known = read_yaml(folder / "variants.yaml") if folder else {}
    if known and not (selection.origin or kind.changes_method()):
        return known
    inherited, extends_paper = read_yaml((base_folder or PLAIN) / "variants.yaml"), base_folder not in (None, PLAIN)
    if name not in known:  # The first entry stood for the recipe that this one extends, unless it sets something.
        others = {key: entry for place, (key, entry) in enumerate(known.items()) if place or entry.get("set")}
        known = {name: {"about": selection.description["summary"]}} | others
    declared, usual = kind.settings_type.model_fields, base.settings_type.model_fields
    off = {key: usual[key].default for key in LOSS_SETTINGS if declared[key].default != usual[key].default}
    if (off or kind.changes_method() or extends_paper) and name != "grpo":
        known["grpo"] = merge(inherited.get("grpo", {"about": "Plain GRPO"}), known.get("grpo", {}))
        off |= {"method_hooks": False} if kind.changes_method() else {}
        for baseline in {"grpo", *base.baselines} & set(known) - {"untrained"}:
            known[baseline] = merge({"set": off}, known[baseline])
    if not extends_paper:
        known.setdefault("untrained", inherited["untrained"])
    return known


def preset_values(method: type[Recipe], name: str, asked: SettingsTree) -> SettingsTree:
    """A preset's values, merged with its sections for built-in or other data, and then for the checker."""
    tree = _read_preset(folder_of(method) / "presets" / f"{name}.yaml")
    built_in, other, by_checker = (tree.pop(section, {}) for section in ("own_data", "other_data", "by_checker"))
    borrowed = _holder(method, "presets/*.yaml") is None
    on_preset_task = not borrowed and all(
        _matches_preset(key, asked[key], tree, method) for key in method.subject if key in asked
    )
    plays = issubclass(method, grpo.QuestionTask) and any(asked.get(way) for way in EPISODE_OPTIONS)
    on_preset_task, episodes = on_preset_task and not plays, tree.pop("with_episodes", {})
    other = merge(other, episodes) if plays else other
    for setting, values in tree.pop("unless_set", {}).items():
        if on_preset_task or asked.get(setting, values[setting]) == values[setting]:
            tree = merge(tree, values)
    source = "".join(map(str, listed(asked.get("data", tree.get("data", [])))[:1]))
    built_in = merge(built_in, tree.pop("by_task", {}).get(source.removeprefix(BUILTIN).partition("/")[0], {}))
    tree = merge(merge(tree, built_in if on_preset_task else other), by_checker.get(str(asked.get("checker")), {}))
    for_labels = tree.pop("confined_labels", {})
    tree = merge(tree, for_labels) if not plays and confines_labels(asked) else tree
    if not all(_matches_preset("data", asked.get(key, []), tree, method) for key in ("data", *SCORED)):
        tree = tree | {"eval": {key: value for key, value in tree.get("eval", {}).items() if key != "limit"}}
    if not borrowed:
        return tree
    usual, declared = Settings.model_fields, method.settings_type.model_fields
    return {
        key: value
        for key, value in tree.items()
        if key in usual and key not in ("data", *SCORED) and declared[key].default == usual[key].default
    }


def _read_preset(file: Path) -> SettingsTree:
    """A preset file, merged over the one that its `extends` names. Empty if the file does not exist."""
    tree = read_yaml(file) if file.exists() else {}
    return merge(_read_preset(file.with_stem(tree.pop("extends"))), tree) if "extends" in tree else tree


def _matches_preset(key: str, value: Any, preset: SettingsTree, method: type[Recipe]) -> bool:
    if key != "data":
        return value == preset.get(key, method.settings_type.model_fields[key].default)
    preset_sources = [source for name in ("data", *SCORED) for source in listed(preset.get(name, []))]
    return all(source in preset_sources or str(source).startswith(BUILTIN) for source in listed(value))


def has_user_data(method: type[Recipe], preset: str, asked: SettingsTree) -> bool:
    """Whether the user names other data than the preset's."""
    tree = _read_preset(folder_of(method) / "presets" / f"{preset}.yaml")
    return not _matches_preset("data", asked.get("data", []), tree, method)


def part_preset(donor: type[Recipe], name: str, asked: SettingsTree) -> SettingsTree:
    """The values that a `--with` method's preset of the same name gives to the settings that it adds."""
    assert donor.part and donor.part.part_settings
    tree = preset_values(donor, name, asked | {"data": ["other"]})
    return {key: value for key, value in tree.items() if key in donor.part.part_settings.model_fields}
