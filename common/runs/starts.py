"""Snapshot a run's starting model, and detect changes to it and to the other models and code that the run uses."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from shutil import copytree

from ..recipe import Recipe
from ..system.errors import UserError, first_line, log, some
from ..system.files import link, replacing_folder
from ..weights.locating import base_of, is_adapter, pinned, policy_folders
from . import weights
from .code import code_changes
from .contents import VALIDATION
from .folder import RunFolder
from .models import other_models
from .outputs import paths_in


def _link_model(source: Path, target: Path) -> None:
    """Hard-link a model's files into `target`, including any custom modelling code."""
    for file in source.iterdir():
        ours = file.suffix in (".safetensors", ".json", ".jinja", ".txt", ".model", ".tiktoken", ".py", ".tensors")
        if file.name == "additional_chat_templates" or (ours and file.is_file() and file.name != VALIDATION):
            link(file, target / file.name)


def keep_start(run: RunFolder, source: str, tiny: bool, merge: Callable[[Path, Path], None]) -> str:
    """The path to train from. A tiny model, an adapter or another run's model is first snapshotted into `run`."""
    parts = policy_folders(source) or {"": Path(source)}
    in_a_run = Path(source).is_dir() and RunFolder.around(Path(source))
    if not weights.kept_start(run) and (tiny or in_a_run or any(map(is_adapter, parts.values()))):
        with run.writing_stage(), replacing_folder(run.start) as folder:
            for name, part in parts.items():
                (folder / name).mkdir(exist_ok=True)
                if tiny:
                    copytree(part, folder / name, dirs_exist_ok=True)
                else:
                    (merge if is_adapter(part) else _link_model)(part, folder / name)
        weights.repoint(run, str(run.start))
        weights.record_start(run, source)
    if not run.record()["start"]:
        weights.record_start(run, source)
    return weights.kept_start(run) or source


def parent_model(run: RunFolder) -> tuple[RunFolder, Path] | None:
    """The other run and its model that `run` started from, if they still hold those weights."""
    source = Path(run.record()["start"]["model"])
    parent = RunFolder.around(source) if source.is_dir() else None
    return (parent, source) if parent and weights.identity(str(source)) == weights.start_identity(run) else None


def shelter_children(parent: RunFolder) -> None:
    """Before a run's models change, give a snapshot to each neighbouring run that started from them without one."""
    beside = parent.path.parent
    compared = (file for summary in beside.glob("*/compare.json") for file in summary.parent.rglob("run.json"))
    for child in (RunFolder(file.parent) for file in (*beside.glob("*/run.json"), *compared)):
        source = None
        try:
            if child.path == parent.path or not child.exists() or weights.kept_start(child):
                continue
            recorded = (child.record()["start"] or {}).get("model")
            base = recorded or next(map(base_of, weights.held_adapters(child)), "")
            if Path(base).is_absolute() and parent.owns(Path(base)) and not weights.adapters(Path(base)):
                source = base
                child.take()
                weights.check_start(child, source)
                keep_start(child, source, False, _link_model)
        except (UserError, OSError) as error:
            if source:
                log.warning(f"{child.path} started from this run, and could not keep its start: {first_line(error)}")
        finally:
            child.close(None)


def named_runs(recipe: Recipe) -> list[RunFolder]:
    """The runs whose last step the settings name as the start, a teacher or a judge."""
    runs = (RunFolder(Path(path)) for path in paths_in(recipe.settings.model_dump(mode="json")))
    return [run for run in runs if run.exists() and run.holds(run.model)]


def changes(recipe: Recipe, run: RunFolder) -> list[str]:
    """The user's code and the auxiliary models whose content has changed since `run` last trained."""
    now, before = other_models(recipe), run.record()["models"]
    models = [f"the model that {name} names" for name in now if before.get(name, now[name]) != now[name]]
    return [*code_changes(recipe, run), *models]


def _not_comparable(run: RunFolder, what: str) -> UserError:
    return UserError(
        f"{run.path} cannot be compared with the other runs, because {what}. All runs of a comparison stand on the "
        "same weights and code. Undo the change, or start again with another --out."
    )


def _start_now(model: str) -> str | None:
    """The `identity` that the starting model has now, or None if that is unknown before training."""
    if model == "tiny":
        return None
    if not Path(model).is_absolute():
        return commit if "@" in (commit := pinned(model)) else None
    run = RunFolder(Path(model))
    return weights.identity(str(run.trained_model()) if run.exists() else model) if run.path.is_dir() else None


def check_comparable(recipe: Recipe, run: RunFolder) -> None:
    """Refuse to reuse a comparison's run whose code or starting weights differ from those that a new run would get."""
    run.check("resume")
    if not run.exists():
        return
    if (method := run.record()["method"]) != recipe.name:
        raise _not_comparable(run, f"it is a run of {method}")
    midway = [change for change in run.record()["changes"] if not re.search(r" step 1: |: (steps|epochs) \(", change)]
    if run.has_learned() and (changed := [*changes(recipe, run), *midway]):
        raise _not_comparable(run, f"these changed: {some(changed)}")
    model = recipe.settings.model
    if (then := weights.start_identity(run)) and _start_now(model) not in (None, then):
        raise _not_comparable(run, f"the starting weights in {model} have changed since it began")


def check_same_start(runs: Sequence[RunFolder]) -> None:
    """Refuse finished runs that name the same starting model but began from different weights."""
    first: dict[str, tuple[str, RunFolder]] = {}
    for run in runs:
        kept = weights.kept_start(run)
        if identity := weights.identity(kept) if kept else weights.start_identity(run):
            start, other = first.setdefault(run.settings()["model"], (identity, run))
            if identity != start:
                raise _not_comparable(run, f"it started from other weights than {other.path}")
