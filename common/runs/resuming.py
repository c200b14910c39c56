"""What may differ when a run is resumed or extended."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..data.folders import files_of, place_and_part
from ..data.problems import Splits
from ..recipe import Recipe
from ..resolving.schema import validate
from ..resolving.yamltext import flatten
from ..settings import usercode
from ..settings.fields import Resume, marked
from ..stages import Preference, Preparation, Reinforcement, Stage, Supervised
from ..system.errors import UserError, log, some
from ..system.files import read_jsonl
from .code import name_in
from .folder import RunFolder
from .weights import step_of, whole_checkpoints

_SOURCES = ("data", "eval_data", "validation_data")


@dataclass(frozen=True)
class Change:
    name: str
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"{self.name} ({self.old!r} → {self.new!r})"

    def among(self, names: tuple[str, ...] | list[str]) -> bool:
        """Whether the changed setting is one of `names`, or is in a section that is."""
        return any(self.name == name or self.name.startswith(f"{name}.") for name in names)


def _changes(run: RunFolder, recipe: Recipe) -> list[Change]:
    """The settings that differ from the run's, except harmless ones and moved files, which are checked by hash."""
    if not run.config.exists():
        return []
    # Through validation, so that a setting added since the run began takes its default.
    old = flatten(validate(type(recipe.settings), run.settings()).model_dump(mode="json"))
    new = flatten(recipe.settings.model_dump(mode="json"))
    side_files, code = [file.resolve() for file in recipe.all_side_files()], usercode.stored(recipe.all_user_code())

    def moved(before: Any, now: Any) -> bool:
        if isinstance(before, list) and isinstance(now, list):
            return len(before) == len(now) and all(a == b or moved(a, b) for a, b in zip(before, now, strict=True))
        if not (isinstance(before, str) and isinstance(now, str) and before):
            return False
        if now in code:
            return name_in(before) == name_in(now)
        return Path(now).is_absolute() and any(file.is_relative_to(now) for file in side_files)

    found = [Change(name, old.get(name), new.get(name)) for name in old | new if old.get(name) != new.get(name)]
    harmless = (*marked(type(recipe.settings), Resume.ALWAYS), *_SOURCES)
    return [change for change in found if not change.among(harmless) and not moved(change.old, change.new)]


def steps_taken(run: RunFolder, stage: str) -> int:
    """The steps of a stage that are saved in a checkpoint."""
    if stage in run.finished_stages():
        return max((line["step"] for line in run.history() if line["stage"] == stage), default=0)
    kept = whole_checkpoints(run.checkpoints / stage)
    return step_of(kept[-1]) if kept else 0


def _open_settings(run: RunFolder, recipe: Recipe, stages: list[Stage], finished: list[str]) -> list[str]:
    """The settings that only unfinished stages use."""
    begun = {*finished, *(folder.name for folder in run.checkpoints.glob("*") if whole_checkpoints(folder))}
    begun |= set(run.finished_stages())
    if not begun:
        return [name for name, _ in recipe.settings if name not in ("model", "seed")]
    if not begun <= {stage.name for stage in stages}:
        return []
    names: list[str] = []
    schema = type(recipe.settings)
    if all(isinstance(stage, Preparation) for stage in stages if stage.name in begun):
        names += marked(schema, Resume.BEFORE_TRAINING)
    current = max(number for number, stage in enumerate(stages) if stage.name in begun)
    for stage in (stage for stage in stages[current:] if stage.name not in finished):
        if isinstance(stage, Reinforcement):
            names += [*marked(schema, Resume.RL), *(() if stage.name in begun else marked(schema, Resume.BEFORE_RL))]
        elif isinstance(stage, Supervised | Preference):
            for section in (name for name, value in recipe.settings if value is stage.settings):
                names += marked(type(stage.settings), Resume.STAGE, f"{section}.") if stage.name in begun else [section]
    return names


@dataclass
class Resumption:
    changes: list[Change]
    finished_stages: list[str]
    """The finished stages, except an RL stage that is being extended."""
    done: bool
    """Nothing is left to do."""


def check_resume(
    run: RunFolder, recipe: Recipe, splits: Splits, provenance: dict[str, Any], strict: bool = False
) -> Resumption:
    """Refuse what would mix two experiments in one folder. With `strict`, no setting that is learned from changes."""
    record = run.record()
    if record["method"] != recipe.name:
        raise _refusal(run, [f"the method ({record['method']} → {recipe.name})"])
    changes = _changes(run, recipe)
    stages, finished = recipe.method.stages(splits.train), run.finished_stages()
    planned = {stage.name: _planned_steps(stage, recipe, splits) for stage in stages}
    rl = next((stage.name for stage in stages if isinstance(stage, Reinforcement)), None)
    if rl in finished and any(change.among(("steps", "epochs")) for change in changes):
        finished = [name for name in finished if name != rl or planned[name] <= steps_taken(run, name)]
    done = record["status"] == "finished" and not (rl and rl not in finished and planned[rl])
    allowed = [] if strict or done else _open_settings(run, recipe, stages, finished)
    refused = [str(change) for change in changes if not change.among(allowed)]

    if record["processes"] != provenance.get("processes", record["processes"]):
        refused.append(f"the number of processes ({record['processes']} → {provenance['processes']})")
    settings = recipe.settings
    if not refused and record["data_hash"] != provenance["data_hash"]:
        sources = [
            *settings.data,
            *settings.eval_data,
            *(str(file) for file in recipe.all_side_files() if file.is_file()),
        ]
        if _only_read_differently(run, recipe, splits, sources):
            log.warning(
                f"{' and '.join(sources)}: the files look untouched, but this version reads some rows differently."
            )
        else:
            refused.append(f"the data in {' or '.join(sources)}")
    if (chosen_on := record["validation_hash"]) != provenance["validation_hash"] and (chosen_on or done):
        refused.append(f"the validation rows ({', '.join(settings.validation_data) or 'now none'})")
    if refused:
        raise _refusal(run, refused)
    for name, steps in planned.items():
        if changes and name not in finished and steps < (taken := steps_taken(run, name)):
            raise UserError(f"{run.path} has already taken {taken} steps of {name}. Give it that many or more.")
    return Resumption(changes, finished, done)


def _only_read_differently(run: RunFolder, recipe: Recipe, splits: Splits, sources: list[str]) -> bool:
    """Whether the data files are unchanged, and the hash differs only because an early release misread rows."""
    record, stored, settings = run.record(), run.settings(), recipe.settings
    if not record["rows_misread"] or not run.held_out.exists():
        return False
    verified = run.held_out.stat().st_mtime_ns
    return (
        (stored["data"], stored["eval_data"]) == (settings.data, settings.eval_data)
        and all(file.stat().st_mtime_ns <= verified for source in sources for file in files_of(source))
        and (len(splits.train) == record["train_rows"] or settings.bad_rows == "skip")
        and [problem.id for problem in splits.held_out] == [line["id"] for line in read_jsonl(run.held_out)]
    )


def _refusal(run: RunFolder, changes: list[str]) -> UserError:
    return UserError(
        f"Cannot resume {run.path}, because these changed: {some(changes)}. What it has done so far depends on them. "
        "Undo the change, or start a new run with another --out."
    )


def check_choice(run: RunFolder, **chosen: str | None) -> None:
    """A preset or variant that is named again must be the run's."""
    record = run.record()
    if other := [
        f"the {kind} ({record[kind]} → {name})" for kind, name in chosen.items() if name not in (None, record[kind])
    ]:
        raise _refusal(run, other)


def check_sources(run: RunFolder, recipe: Recipe) -> None:
    stored = run.settings()
    for name in _SOURCES:
        for source in getattr(recipe.settings, name):
            if source in stored.get(name, ()) and Path(source).is_absolute() and not place_and_part(source)[0]:
                flag = name.replace("_", "-")
                raise UserError(
                    f"{run.path} read {source}, which is gone. If it has moved, give --{flag} its new place."
                )


def _planned_steps(stage: Stage, recipe: Recipe, splits: Splits) -> int:
    if isinstance(stage, Reinforcement):
        return recipe.settings.step_count(len(splits.train))
    return 0 if isinstance(stage, Preparation) else stage.settings.step_count(stage.size)
