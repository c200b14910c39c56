"""A run folder: its layout, and who may write to it."""

import json
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import yaml
from filelock import FileLock, Timeout

from ..recipe import Recipe
from ..resolving import upgrades
from ..resolving.upgrades import FORMAT_VERSION
from ..resolving.yamltext import read_yaml
from ..settings.usercode import anchored, file_of
from ..system.errors import UserError, log
from ..system.files import CONFIGS, is_run, read_json, read_jsonl, write_json, write_jsonl, write_text
from . import contents, replacing
from .results import Evaluation

Mode = Literal["new", "resume", "overwrite"]
CHOSEN = ("method", "preset", "variant", "format_version")
"""The lines of `config.yaml` that are not settings."""


def config_of(recipe: Recipe) -> dict[str, Any]:
    chosen = {"method": recipe.name, "preset": recipe.preset, "variant": recipe.variant}
    return chosen | recipe.settings.model_dump(mode="json")


def as_yaml(tree: dict[str, Any]) -> str:
    return yaml.safe_dump(tree, sort_keys=False, allow_unicode=True, width=110)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().resolve()
        self.config, self.metrics = self.path / "config.yaml", self.path / "metrics.jsonl"
        self.checkpoints, self.stages = self.path / "checkpoints", self.path / "stages"
        self.model, self.report = self.path / "model", self.path / "report.html"
        self.evals, self.rollouts = self.path / "evals", self.path / "rollouts"
        self.best, self.code = self.path / "best", self.path / "code"
        self.held_out, self.start = self.evals / "rows.jsonl", self.stages / "start" / "model"
        self.finished = self.stages / "finished"
        """Holds `step-N` for each step at which the run finished before it was extended."""
        self.restored = False
        """Whether a replacement has failed, and the run before it is back."""
        self._record = self.path / "run.json"
        self._lock = FileLock(self.path / ".lock", blocking=False)
        self._began = 0.0
        """When the run would have begun, had it never stopped."""

    @classmethod
    def around(cls, path: Path) -> "RunFolder | None":
        """The run whose folder is `path`, or holds `path` among its training files."""
        written, path = path.expanduser().absolute(), path.expanduser().resolve()
        runs = map(cls, (path, *path.parents, *written.parents))
        return next((run for run in runs if run.exists() and run.owns(path)), None)

    def owns(self, path: Path) -> bool:
        """Whether `path` is the folder, or in a place where training writes, which may be a link to another disk."""
        names = ("run.json", "config.yaml", "metrics.jsonl", "report.html", *contents.PARTS)
        places = [self.path / name for name in names]
        return path == self.path or any(map(path.is_relative_to, (*places, *map(Path.resolve, places))))

    # Reading

    def exists(self) -> bool:
        return is_run(self.path)

    def record(self) -> dict[str, Any]:
        if not self.exists():
            fault = "its run.json is another program's, or damaged" if self._record.exists() else "it has no run.json"
            raise UserError(f"{self.path} is not a run folder: {fault}. Name one that `train` wrote.")
        return upgrades.record(read_json(self._record), self.path)

    def settings(self) -> dict[str, Any]:
        """The stored settings. They are not validated, so no code that they name is run."""
        return {name: value for name, value in self.stored_config().items() if name not in CHOSEN}

    def stored_config(self) -> dict[str, Any]:
        """The whole `config.yaml`. Empty for a run that was killed before writing it."""
        return upgrades.config(read_yaml(self.config), self.config) if self.config.exists() else {}

    def trained_model(self) -> Path:
        self.recover()
        status = self.record()["status"]
        if not self.holds(self.model):
            raise UserError(f"{self.path} has no model yet ({status}). Finish it with train --out ... --resume.")
        return self.model

    def beside(self, spec: str) -> str:
        """`spec` with its path updated, if the run and the user's code were moved or copied together."""
        earlier = (self.evaluation("after") or {}).get("model", "")
        home = self.record()["folder"] or (Path(earlier).is_absolute() and str(Path(earlier).parent))
        if not (home and (file := file_of(spec)) and file.is_absolute()):
            return spec
        here = Path(os.path.normpath(self.path / os.path.relpath(file, home)))
        return anchored(f"{here}:{spec.rpartition(':')[2]}") if here != file and here.is_file() else spec

    def saved(self) -> list[Path]:
        """Every file that training wrote, but `run.json`."""
        record = self.record()
        return contents.all_saved(self.path, record["policies"], record["written"])

    def saved_model(self, folder: Path) -> list[Path]:
        return contents.saved_model(folder, self.record()["policies"])

    def holds(self, folder: Path) -> bool:
        """Whether one of the run's folders holds a model. It may also exist only because the user put files there."""
        return any(file.name in CONFIGS for file in self.saved_model(folder))

    def has_learned(self) -> bool:
        """Whether any result of training is on disk."""
        models = [self.model, *(folder for folder in self.stages.glob("*/model") if folder != self.start)]
        return any(self.checkpoints.glob(f"*/*/{contents.MARKER}")) or any(map(self.holds, models))

    def finished_stages(self) -> list[str]:
        return self.record()["finished_stages"]

    def has_evaluation(self, name: str) -> bool:
        return (self.evals / f"{name}.json").exists()

    def evaluation(self, name: str) -> dict[str, Any] | None:
        return upgrades.evaluation(read_json(self.evals / f"{name}.json")) if self.has_evaluation(name) else None

    def finished_evaluations(self) -> list[str]:
        """The names of the final evaluations from before each extension of the run."""
        return [file.stem for file in contents.numbered(self.evals, "after", ".json")]

    def history(self) -> list[dict[str, Any]]:
        return read_jsonl(self.metrics)

    # Opening and closing

    def check(self, mode: Mode) -> None:
        """Refuse a folder that holds something else, or a run that `mode` does not expect."""
        if self.path.is_file():
            raise UserError(f"{self.path} is a file. Give --out a folder.")
        if not self.exists():
            if (outer := RunFolder.around(self.path)) and self.path != outer.replacement.path:
                raise UserError(f"{self.path} is inside the run {outer.path}, which writes there. Use another --out.")
            shown = (entry for entry in self.path.glob("*") if not entry.name.startswith("."))
            if any(entry.name not in contents.PARTS or entry.is_file() or any(entry.glob("*")) for entry in shown):
                raise UserError(f"{self.path} holds files that are not a run. Give --out a new or empty folder.")
        elif mode == "new":
            raise UserError(f"{self.path} holds a run. Continue it with --resume, or replace it with --overwrite.")

    def take(self) -> None:
        """Lock the folder for this process, until `close`."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise UserError(f"Another process is training in {self.path}. Wait, or use another --out.") from None
        self._settle()
        self._began = time.monotonic() - (self.record()["seconds"] if self.exists() else 0)

    def begin(self, provenance: dict[str, Any]) -> None:
        """Start a new run."""
        fresh = {"id": secrets.token_hex(8), "status": "running", "finished_stages": [], "seconds": 0}
        fresh |= {"code": [], "warnings": [], "changes": [], "start": None, "last_step": None, "rows_misread": False}
        fresh |= {"folder": str(self.path), "written": [], "policies": [], "models": {}}
        write_json(self._record, {"format_version": FORMAT_VERSION} | fresh | provenance)
        self._began = time.monotonic()

    def reopen(self, **changes: Any) -> None:
        self.update(status="running", **changes)

    def close(self, status: str | None) -> None:
        """Record the status, if one is given, and release the lock."""
        if self._lock.is_locked:
            with suppress(OSError):  # On a full disk the cause matters more than the status.
                if status:
                    self.update(status=status)
            try:
                self._settle()
            finally:
                self._lock.release()

    def recover(self) -> None:
        """Finish or undo an `--overwrite` whose process was killed."""
        unsettled = any((self.path / name).exists() for name in (replacing.LEDGER, contents.REPLACEMENT))
        if unsettled and self.exists() and not self._lock.is_locked:
            with suppress(Timeout, OSError), self._lock:
                self._settle()

    # Being replaced

    @property
    def replacement(self) -> "RunFolder":
        return RunFolder(self.path / contents.REPLACEMENT)

    def has_replacement(self) -> bool:
        """Whether an `--overwrite` has begun that `--resume` can finish."""
        return self.replacement.exists() and self.replacement.has_learned()

    def begin_replacement(self) -> None:
        """Start an `--overwrite`, dropping any unfinished one. This run stays intact until the new one finishes."""
        replacing.drop(self.path)
        replacing.make(self.path)
        self.restored = False

    def _settle(self) -> None:
        """Move a finished replacement into this run's place, or delete one that has no checkpoint yet."""
        if (self.path / replacing.LEDGER).exists():
            replacing.undo_in_place(self.path, self.saved())
        if not (new := self.replacement).path.exists():
            return
        with suppress(Timeout), new._lock:
            if new.exists() and new.record()["status"] == "finished":
                replacing.promote(self.path, self.saved())
            elif not self.has_replacement():
                replacing.drop(self.path)
                self.restored = True
                log.info(f"The new run stopped before it had a checkpoint. {self.path} holds the earlier run again.")

    # Writing

    def update(self, **changes: Any) -> None:
        """Every write also brings the seconds up to date, so that `kill -9` loses few of them."""
        seconds = {"seconds": round(time.monotonic() - self._began, 2)} if self._lock.is_locked else {}
        write_json(self._record, self.record() | changes | seconds)

    def save_config(self, config: dict[str, Any]) -> None:
        write_text(self.config, as_yaml(config | {"format_version": FORMAT_VERSION}))

    @contextmanager
    def writing_stage(self) -> Iterator[None]:
        """Record the files that the enclosed work adds to `stages/`, so that they count as the run's."""
        before = set(self.stages.rglob("*"))
        try:
            yield
        finally:
            new = [str(path.relative_to(self.path)) for path in set(self.stages.rglob("*")) - before if path.is_file()]
            self.update(written=sorted({*self.record()["written"], *new}))

    def remove(self, folder: Path) -> None:
        """Delete the files that training wrote in one of the run's folders."""
        contents.remove([file for file in self.saved() if file.is_relative_to(folder)], self.path)

    def finish_stage(self, name: str) -> None:
        self.update(finished_stages=[*self.finished_stages(), name])

    def log(self, record: dict[str, Any]) -> None:
        with self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")
        if self._lock.is_locked:
            self.update()

    def save_rollout(self, step: int, groups: list[dict[str, Any]]) -> None:
        write_jsonl(self.rollouts / f"step-{step:06d}.jsonl", groups)

    def saved_rollouts(self) -> dict[int, Path]:
        saved = contents.numbered(self.rollouts, "step", ".jsonl")
        return {int(path.stem.removeprefix("step-")): path for path in saved}

    def save_evaluation(self, name: str, evaluation: Evaluation, **more: Any) -> None:
        write_jsonl(self.evals / f"{name}.jsonl", evaluation.records())
        write_json(self.evals / f"{name}.json", evaluation.summary() | more)

    def forget_evaluation(self, name: str) -> None:
        for suffix in ("json", "jsonl"):
            (self.evals / f"{name}.{suffix}").unlink(missing_ok=True)

    def forget_after(self, stage: str, step: int) -> None:
        """Discard what was recorded after the checkpoint that `stage` resumes from."""
        write_jsonl(self.metrics, [r for r in self.history() if r["stage"] != stage or r["step"] <= step])
        for saved, path in self.saved_rollouts().items():
            if saved > step:
                path.unlink()
