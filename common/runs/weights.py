"""The weights in a run folder: which checkpoint a name stands for, and the base that its adapters need."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..resolving import upgrades
from ..system.errors import UserError, log
from ..system.files import digest, file_digest, link, read_json, replacing_folder, write_json
from ..weights.locating import ADAPTER_CONFIG, base_of, cached_digest, is_adapter, policy_folders, trained_base
from .contents import MARKER as MARKER
from .contents import VALIDATION as VALIDATION
from .contents import numbered
from .folder import RunFolder
from .replacing import set_base

_MODEL_FILES = ("*.safetensors", "*config.json", "tokenizer.*", "chat_template.*")
_POINT_AGAIN = "Give --model the folder that those weights are in now."


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("-")[2])


def whole_checkpoints(folder: Path) -> list[Path]:
    return [path for path in numbered(folder, "checkpoint") if (path / MARKER).exists()]


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    name: str
    """`last`, `best`, `finished` for an earlier end, `good` for the last before a collapse, or `kept` for one that an
    unfinished stage holds."""
    step: int

    def label(self) -> dict[str, Any]:
        """The checkpoint's name and step, as an evaluation records them."""
        return {"name": self.name, "step": self.step}


def last(run: RunFolder) -> Checkpoint:
    model, step = run.trained_model(), run.record()["last_step"]
    if step is None:
        step = next((line["step"] for line in reversed(run.history())), 0)
    return Checkpoint(model, "last", step)


def best_score(run: RunFolder) -> dict[str, Any] | None:
    whole = (run.best / VALIDATION).exists() and run.holds(run.best)
    return upgrades.evaluation(read_json(run.best / VALIDATION)) if whole else None


def _best(run: RunFolder) -> Checkpoint | None:
    if score := best_score(run):
        return Checkpoint(run.best, "best", score["checkpoint"]["step"])
    return last(run) if run.has_evaluation("validation") else None  # Without RL, only the last was scored.


def held(run: RunFolder) -> list[Checkpoint]:
    """Every checkpoint in the run that can be loaded."""

    def models(name: str, folders: list[Path]) -> list[Checkpoint]:
        return [Checkpoint(path, name, step_of(path)) for path in folders if run.holds(path)]

    finished, best = run.finished_stages(), _best(run)
    begun = filter(whole_checkpoints, run.checkpoints.glob("*"))
    stages = sorted(begun, key=lambda folder: (folder.name in finished, folder.name != "rl"))
    found = [last(run)] if run.holds(run.model) else []
    found += models("finished", numbered(run.finished, "step"))
    found += [best] if best else []
    found += [Checkpoint(path, "kept", step_of(path)) for stage in stages[:1] for path in whole_checkpoints(stage)]
    return found + models("good", numbered(run.stages, "*/good"))


def checkpoint(run: RunFolder, wanted: int | str | None = None) -> Checkpoint:
    """The last step's weights, unless `wanted` is a step or `best`."""
    run.recover()
    if run.has_replacement():
        log.info(f"Using the earlier run in {run.path}, because the one that is to replace it has not finished.")
    if wanted in (None, "last"):
        return last(run)
    if wanted == "best":
        if (best := _best(run)) is None:
            raise UserError(f"{run.path} has no best checkpoint. Only a run with --validation-data keeps one.")
        return best
    steps = held(run)
    # A run that finished without RL went by its last supervised step, which is step 0 of the RL that was added.
    supervised = [str(line["step"]) for line in run.history() if line["stage"] != "rl"][-1:]
    for step in [str(wanted), *["0"] * (str(wanted) in supervised)]:
        if found := next((one for one in steps if str(one.step) == step), None):
            return found
    choices = ", ".join(f"{one.step} ({one.name})" for one in steps) or "none yet"
    raise UserError(f"--checkpoint {wanted}: {run.path} does not hold it. Give `best`, or one of its steps: {choices}.")


def keep_finished(run: RunFolder, collapsed: bool) -> None:
    """Before a run is extended, keep its final model and test scores under their step, as hard links."""
    record, after = run.record(), run.evaluation("after")
    step, scored = last(run).step, (after or {}).get("checkpoint", {}).get("step")
    if record["last_step"] is None and (scored is not None or all(line["stage"] != "rl" for line in run.history())):
        step = 0
    elif record["status"] != "finished" and (not after or scored not in (None, step)):
        return  # It stopped while its last step was being scored, and that step still has its checkpoint.
    if not run.holds(target := run.finished / f"step-{step}"):
        if after:
            label = Checkpoint(target, "finished", step).label()
            link(run.evals / "after.jsonl", run.evals / f"after-{step}.jsonl")
            write_json(run.evals / f"after-{step}.json", after | {"model": str(target), "checkpoint": label})
        with replacing_folder(target) as folder:
            for file in run.saved_model(run.model):
                link(file, folder / file.relative_to(run.model))
            anchor_adapters(folder, run, copied_from=run.model)
    ruined = {*record.get("collapsed_steps", ()), *[step] * collapsed}
    run.update(last_step=step, collapsed_steps=sorted(ruined))


# The start


def kept_start(run: RunFolder) -> str | None:
    """The path of the run's snapshot of its starting model, if it made one."""
    return str(run.start) if run.holds(run.start) else None


def resumed_start(run: RunFolder) -> str | None:
    """The starting model that a resumed run is pinned to: its snapshot, or a commit on the Hub."""
    recorded = (run.record()["start"] or {}).get("model")
    return kept_start(run) or (recorded if recorded and not Path(recorded).is_absolute() else None)


def _model_files(folder: Path) -> list[Path]:
    """The model's files, or those in its subfolders if it has several policies."""
    within = "" if any(folder.glob("*config.json")) else "*/"
    return sorted({file for pattern in _MODEL_FILES for file in folder.glob(within + pattern)})


def stamp(model: str) -> str:
    """A cheap fingerprint from file sizes and times, which changes whenever a file of the model is written."""
    files = [(str(file), file.stat()) for file in _model_files(Path(model))]
    return digest(model, [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in files])


def is_model(folder: str) -> bool:
    return any(file.suffix == ".safetensors" for file in _model_files(Path(folder)))


def _content(folder: Path) -> str:
    return digest([(str(file.relative_to(folder)), cached_digest(file)) for file in _model_files(folder)])


def identity(model: str) -> str:
    """A hash of the model's files, wherever they are, or its Hub id. An adapter's hash includes its base model's."""
    if not Path(model).is_dir():
        return model
    if not (found := adapters(Path(model))):
        return _content(Path(model))
    hashes = [file_digest(file) for adapter in found for file in sorted(adapter.glob("*.safetensors"))]
    return digest(hashes, identity(trained_base(found[0])))


def start_identity(run: RunFolder) -> str | None:
    """The `identity` of the run's starting model, if it was recorded."""
    start = run.record()["start"] or {}
    return start.get("identity") or start.get("sha256")


def record_start(run: RunFolder, source: str) -> None:
    """Record the starting model. A local one is hashed, since even a hard-linked snapshot can be overwritten."""
    model = kept_start(run) or source
    hashes = {"sha256": _content(Path(model)), "stamp": stamp(model)} if Path(model).is_dir() else {}
    run.update(start={"model": source, "identity": identity(source), **hashes})


def check_present(run: RunFolder, model: str) -> None:
    if _is_gone(model):
        raise UserError(f"{run.path} started from {model}, which is gone. {_POINT_AGAIN}")


def check_start(run: RunFolder, model: str) -> None:
    """Refuse `model` unless it holds the weights that `run` started from."""
    check_present(run, model)
    start = run.record()["start"] or {}
    if "sha256" in start and stamp(model) != start["stamp"] and _content(Path(model)) != start["sha256"]:
        if model == str(run.start):
            raise UserError(f"{model}, which the run started from, has changed since. Restore it from a copy.")
        problem = "has changed since" if model == start["model"] else f"is not what {model} holds"
        raise UserError(f"{run.path} started from the model in {start['model']}, which {problem}. {_POINT_AGAIN}")


def held_adapters(run: RunFolder) -> list[Path]:
    return [file.parent for file in run.saved() if file.name == ADAPTER_CONFIG]


def adapters_with_outside_base(run: RunFolder) -> list[Path]:
    """The run's adapters whose base model is outside the run. A relative path always points inside it."""
    bases = {adapter: read_json(adapter / ADAPTER_CONFIG)["base_model_name_or_path"] for adapter in held_adapters(run)}
    return [adapter for adapter, base in bases.items() if not base.startswith("..") and not run.owns(Path(base))]


def repoint(run: RunFolder, folder: str) -> None:
    """Make `folder` the base model of the run's adapters whose base is outside the run."""
    for adapter in adapters_with_outside_base(run):
        set_base(adapter, folder, run.path)


def move_start(run: RunFolder, model: str) -> None:
    """Record that the run's starting model has moved to `model`, after checking that the weights are the same."""
    record, stored = run.record(), run.settings().get("model")
    if stored in (None, model):
        return
    other = RunFolder(Path(model))
    folder = str(other.model) if other.exists() else model
    refusal = UserError(f"{run.path} started from {stored}, not from {model}. Drop --model, or start a new run.")
    if kept_start(run):
        known = start_identity(run)
        if identity(folder) != known if known else not _is_gone(stored):
            raise refusal
    elif "sha256" in (record["start"] or {}):
        check_start(run, folder)
        repoint(run, folder)
        run.update(start=record["start"] | {"model": folder, "stamp": stamp(folder)})
    elif not record["start"] and _is_gone(stored) and Path(folder).is_dir():
        log.warning(f"{run.path} holds no hash of its start, so {model} is taken to be the same weights as {stored}.")
        repoint(run, folder)
    else:
        raise refusal
    run.save_config(run.stored_config() | {"model": model})
    log.info(f"{run.path} now finds the model that it started from in {model}.")


def _is_gone(model: str) -> bool:
    return Path(model).is_absolute() and not Path(model).exists()


# Adapters


def adapters(model: Path) -> list[Path]:
    return [folder for folder in policy_folders(str(model)).values() or [model] if is_adapter(folder)]


def anchor_adapters(model: Path, run: RunFolder, copied_from: Path | None = None) -> None:
    """Make the adapters in `model` name a base inside `run` by a relative path, so that the run can move."""
    for adapter in adapters(model):
        set_base(adapter, base_of((copied_from or model) / adapter.relative_to(model)), run.path)


def check_base(model: Path) -> None:
    """Refuse a run's adapter whose base is no longer the one that it was trained on."""
    if (found := adapters(model)) and (run := RunFolder.around(model)):
        base = base_of(found[0])
        if base == str(run.start) or not run.owns(Path(base)):
            check_start(run, base)
