"""The settings of a run on several tasks: which files make each task, what each keeps, and what they share."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..data.fitting import Profile, profile_of
from ..data.grouping import file_names, group_files
from ..data.sources import BUILTIN
from ..grpo.config import QUESTION_SETTINGS, TASK_SETTINGS, task_values
from ..settings import Settings
from ..system.errors import UserError, log, suggest
from .yamltext import SettingsTree, merge

_OF_THE_MIXTURE = ("tasks", "task", "data_weights")
_NOT_FOR_MATH = ("labels", "json_schema", "json_fields")
_TEACHER_WORDING = {"prompt", "choice_prompt"}
"""All of `distill` that may differ between tasks."""


def listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def entries_in(tree: SettingsTree) -> dict[str, SettingsTree]:
    """The `tasks` section of one layer of settings."""
    entries = tree.get("tasks") or {}
    if not (isinstance(entries, dict) and all(isinstance(entry, dict) for entry in entries.values())):
        raise UserError("Setting tasks: write it as tasks: {FILE_STEM: {SETTING: VALUE}}.")
    for name, entry in entries.items():
        is_wording = isinstance(distill := entry.get("distill"), dict) and distill.keys() <= _TEACHER_WORDING
        for key in entry.keys() - {"files", "share", *TASK_SETTINGS, *["distill"] * is_wording}:
            raise UserError(
                f"Setting tasks.{name}.{key}: a task has no such setting of its own, so set it for the whole run. "
                f"A task can have: files, {', '.join(TASK_SETTINGS)}, distill.prompt, distill.choice_prompt."
            )
    return entries


def _for_task(tree: SettingsTree, entry: SettingsTree, is_math: bool = False) -> SettingsTree:
    """The run's settings under a task's. Labels and fields that are given for the whole run are not meant for math."""
    left_out = (*_OF_THE_MIXTURE, *(_NOT_FOR_MATH if is_math and "checker" not in tree else ()))
    shared = {key: value for key, value in tree.items() if key not in left_out}
    if "distill" in entry:
        shared = merge(shared, {"distill": entry["distill"]})
    return shared | {key: value for key, value in entry.items() if key in TASK_SETTINGS}


def _places(entries: Mapping[str, SettingsTree], names: Sequence[str]) -> dict[str, list[int]]:
    """Where each entry's files stand among the sources. Its `files` may also name test files."""
    places = {}
    for task, entry in entries.items():
        files = [*map(str, listed(entry.get("files", []))), task]
        places[task] = [place for place, name in enumerate(names) if name in files]
        if not places[task]:
            raise UserError(f"Setting tasks.{task}: no --data has that name. {suggest(task, names)}")
    for place, name in enumerate(names):
        if len(owners := [task for task, held in places.items() if place in held]) > 1:
            raise UserError(f"Setting tasks: {name} is in both {owners[0]} and {owners[1]}. Leave it in one.")
    return places


def stored_tasks(config: SettingsTree, flags: SettingsTree) -> dict[str, SettingsTree]:
    """Each task of a stored run as a whole stored configuration, with `flags` for what the user gives on top."""
    stored, given = entries_in(config), entries_in(flags)
    sources = listed(flags.get("data", config["data"]))
    places = _places(stored, names := file_names(sources))
    for task in given.keys() - stored.keys():
        raise UserError(f"Setting tasks.{task}: the run has no such task. {suggest(task, stored)}")
    if strange := [name for place, name in enumerate(names) if all(place not in held for held in places.values())]:
        raise UserError(f"The run's tasks have no file named {strange[0]}. Keep the files' names, or start a new run.")
    return {
        task: {
            "config": _for_task(config, entry),
            "flags": _for_task(flags, given.get(task, {}), entry.get("checker") == "math")
            | {"data": [sources[place] for place in places[task]]},
        }
        for task, entry in stored.items()
    }


def new_tasks(
    asked: SettingsTree, reads_labels: bool, split: str, alone: Callable[[SettingsTree], Settings]
) -> dict[str, Settings]:
    """Each task's settings, as `alone` resolves them for its files. Empty if the sources make one task."""
    sources, entries = list(map(str, listed(asked.get("data") or []))), entries_in(asked)
    if not entries and (len(sources) < 2 or all(source.startswith(BUILTIN) for source in sources)):
        return {}
    places = _places(entries, names := file_names(sources))
    rest = [place for place in range(len(sources)) if all(place not in held for held in places.values())]
    columns = asked["columns"] if isinstance(asked.get("columns"), dict) else {}
    profiles = {
        place: Profile(names[place]) if source.startswith(BUILTIN) else profile_of(source, columns, split, reads_labels)
        for place, source in enumerate(sources)
    }
    groups = group_files([sources[place] for place in rest], [profiles[place] for place in rest])
    if not entries and (len(groups) < 2 or any(profile.kind == "unreadable" for profile in profiles.values())):
        return {}
    places |= {names[rest[group[0]]]: [rest[member] for member in group] for group in groups}

    def resolved(task: str) -> Settings:
        is_math = all(profiles[place].kind == "math" for place in places[task])
        files = [sources[place] for place in sorted(places[task])]
        return alone(_for_task(asked, entries.get(task, {}), is_math) | {"data": files})

    found: dict[str, Settings] = {}
    for task in sorted(places, key=places.__getitem__):
        settings = resolved(task)
        twin = next((name for name in found if name not in entries and _read_alike(found[name], settings)), None)
        if twin and task not in entries:
            places[twin] += places.pop(task)
            task, settings = twin, resolved(twin)
        found[task] = settings
    if len(found) < 2 and not entries:
        return {}
    for task, settings in found.items():
        files = [names[place] for place in sorted(places[task])]
        files = list(dict.fromkeys([*files, *map(str, listed(entries.get(task, {}).get("files", [])))]))
        entry: SettingsTree = {"files": files, "share": settings.problems}
        if settings.distill.enabled:
            entry["distill"] = settings.distill.model_dump(include=_TEACHER_WORDING)
        settings.tasks = {task: entry}  # type: ignore[attr-defined]
        log.info(f"Task {task}: {', '.join(files)}.")
    return found


def _read_alike(one: Any, other: Any) -> bool:
    """Whether two tasks have the same settings, and their rows will not settle different labels or fields."""
    settled = one.labels or one.json_fields or one.checker not in ("choice", "json")
    return bool(settled) and task_values(one) == task_values(other)


def run_settings(tasks: Mapping[str, Any], asked: SettingsTree) -> SettingsTree:
    """The settings of the whole run. Unless they are `asked` for, each task gets at least what it would alone.

    So a rollout holds every task's problems, and the schedule and whatever else must be shared are the longest task's.
    The rate is the lowest, and there are enough steps for each task to reach its own product of rate and steps.
    A rate that decays counts by its mean.
    """
    every = list(tasks.values())
    longest = max(every, key=lambda settings: (settings.steps or 0, -_decay(settings), -settings.learning_rate))
    tree = longest.model_dump(exclude={*QUESTION_SETTINGS, "data", "eval_data", "validation_data"})
    tree["tasks"] = {name: settings.tasks[name] for name, settings in tasks.items()}
    tree["problems"] = sum(settings.problems for settings in every)
    tree["learning_rate"] = min(one.learning_rate * max(1, _decay(one) / _decay(longest)) for one in every)
    if all(settings.steps for settings in every) and tree["learning_rate"]:
        needed = max(settings.steps * settings.learning_rate * _decay(settings) for settings in every)
        tree["steps"] = math.ceil(round(needed / (tree["learning_rate"] * _decay(longest)), 6))
    given = ("data", "eval_data", "validation_data", "data_weights", "task", "problems", "steps")
    return tree | {key: asked[key] for key in given if key in asked} | largest(every)


def _decay(settings: Settings) -> float:
    """About what fraction of `learning_rate` the schedule's mean rate is."""
    return 1.0 if settings.trl.lr_scheduler_type.startswith("constant") else 0.5


def stored_run_settings(config: SettingsTree, flags: SettingsTree, tasks: Sequence[Settings]) -> SettingsTree:
    shared = {key: value for key, value in flags.items() if key not in (*QUESTION_SETTINGS, "tasks")}
    return merge(config, shared) | largest(tasks)


def largest(tasks: Sequence[Settings]) -> SettingsTree:
    """The memory estimate and the samplers are sized for the most demanding task."""
    return {key: max(getattr(settings, key) for settings in tasks) for key in ("max_new_tokens", "group_size")}
