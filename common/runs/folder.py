"""A run folder: its layout, who may write to it, and what a resumed run must match."""

import json
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import yaml
from filelock import FileLock, Timeout

from ..errors import UserError, some
from ..files import read_json, read_jsonl, write_json, write_jsonl, write_text
from ..layers import flatten, read_yaml, validate
from ..recipe import Recipe
from ..results import Evaluation

FORMAT_VERSION = 1
Mode = Literal["new", "resume", "overwrite"]
MAY_CHANGE_ON_RESUME = (
    "pack_tokens",
    "sample_rows",
    "report_to",
    "save_rollouts_",
    "eval.every",
    "trl.save_",
    "trl.gradient_checkpointing",
    "trl.vllm_gpu_memory_utilization",
    "trl.vllm_enable_sleep_mode",
)
"""Starts of the names of settings that change memory or logging, and not what is learned."""
_CONTENTS = (
    "config.yaml",
    "metrics.jsonl",
    "report.html",
    "rollouts",
    "checkpoints",
    "stages",
    "model",
    "evals",
)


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
        self.held_out = self.evals / "rows.jsonl"
        self._record = self.path / "run.json"
        self._lock = FileLock(self.path / ".lock", blocking=False)
        self._opened = 0.0

    # Reading

    def exists(self) -> bool:
        return self._record.is_file()

    def record(self) -> dict[str, Any]:
        if not self.exists():
            raise UserError(f"{self.path} is not a run folder: it has no run.json. Name one that `train` wrote.")
        record = read_json(self._record)
        if record.get("format_version", 0) > FORMAT_VERSION:
            raise UserError(f"{self.path} was written by a newer grpo-recipes. Upgrade to open it.")
        return record

    def trained_model(self) -> Path:
        status = self.record()["status"]
        if not self.model.exists():
            raise UserError(f"{self.path} has no model yet ({status}). Finish it with train --out ... --resume.")
        return self.model

    def finished_stages(self) -> list[str]:
        return self.record()["finished_stages"]

    def has_evaluation(self, name: str) -> bool:
        return (self.evals / f"{name}.json").exists()

    def evaluation(self, name: str) -> dict[str, Any] | None:
        return read_json(self.evals / f"{name}.json") if self.has_evaluation(name) else None

    def history(self) -> list[dict[str, Any]]:
        return read_jsonl(self.metrics)

    # Opening and closing

    def check(self, recipe: Recipe, provenance: dict[str, Any], mode: Mode) -> None:
        """Refuse what would lose or mix up earlier work."""
        if self.path.is_file():
            raise UserError(f"{self.path} is a file. Give --out a folder.")
        if not self.exists():
            if self.path.exists() and any(not entry.name.startswith(".") for entry in self.path.iterdir()):
                raise UserError(f"{self.path} holds files that are not a run. Give --out a new or empty folder.")
        elif mode == "new":
            raise UserError(f"{self.path} holds a run. Continue it with --resume, or replace it with --overwrite.")
        elif mode == "resume" and (changes := self._changes(recipe, provenance)):
            raise UserError(
                f"Cannot resume {self.path}, because these changed: {some(changes)}. "
                "Undo the change, or start a new run with another --out."
            )
        elif mode == "overwrite":
            for source in (recipe.settings.model, *recipe.settings.data, *recipe.settings.eval_data):
                if Path(source).exists() and Path(source).resolve().is_relative_to(self.path):
                    raise UserError(f"--overwrite would delete {source}, which this run reads. Use another --out.")

    def _changes(self, recipe: Recipe, provenance: dict[str, Any]) -> list[str]:
        record = self.record()
        if record["method"] != recipe.name:
            return [f"the method ({record['method']} → {recipe.name})"]
        if not self.config.exists():  # Killed between its first two files.
            return []
        stored = {k: v for k, v in read_yaml(self.config).items() if k not in ("method", "preset", "variant")}
        # Through validation, so that a setting added since the run began takes its default.
        old = flatten(validate(type(recipe.settings), stored).model_dump(mode="json"))
        new = flatten(recipe.settings.model_dump(mode="json"))
        changes = [
            f"{name} ({old.get(name)!r} → {new.get(name)!r})"
            for name in old | new
            if old.get(name) != new.get(name) and not name.startswith(MAY_CHANGE_ON_RESUME)
        ]
        if record["processes"] != provenance.get("processes", record["processes"]):
            changes.append(f"the number of processes ({record['processes']} → {provenance['processes']})")
        if not changes and record["data_hash"] != provenance["data_hash"]:
            sources = [*recipe.settings.data, *recipe.settings.eval_data, *map(str, recipe.side_files())]
            changes.append(f"the data in {' or '.join(sources)}")
        return changes

    def open(self, recipe: Recipe, provenance: dict[str, Any], mode: Mode) -> str:
        """Take the folder for this process. Returns the status that it had."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise UserError(f"Another process is training in {self.path}. Wait, or use another --out.") from None
        self._opened = time.monotonic()
        self.check(recipe, provenance, mode)
        if mode == "resume" and self.exists():
            status = self.record()["status"]
            self._update(status="running")
        else:
            status = "new"
            for path in (self.path / name for name in _CONTENTS):
                shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
            fresh = {
                "format_version": FORMAT_VERSION,
                "status": "running",
                "finished_stages": [],
                "seconds": 0,
            }
            write_json(self._record, fresh | provenance)
        write_text(self.config, as_yaml(config_of(recipe)))
        return status

    def close(self, status: str) -> None:
        if self._lock.is_locked:
            with suppress(OSError):  # On a full disk the cause matters more than the status.
                seconds = self.record()["seconds"] + time.monotonic() - self._opened
                self._update(status=status, seconds=round(seconds, 1))
            self._lock.release()

    # Writing

    def _update(self, **changes: Any) -> None:
        write_json(self._record, self.record() | changes)

    def finish_stage(self, name: str) -> None:
        self._update(finished_stages=[*self.finished_stages(), name])

    def log(self, record: dict[str, Any]) -> None:
        with self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")

    def save_rollout(self, step: int, groups: list[dict[str, Any]]) -> None:
        write_jsonl(self.rollouts / f"step-{step:06d}.jsonl", groups)

    def saved_rollouts(self) -> dict[int, Path]:
        return {int(path.stem.removeprefix("step-")): path for path in sorted(self.rollouts.glob("step-*.jsonl"))}

    def save_evaluation(self, name: str, evaluation: Evaluation) -> None:
        write_jsonl(self.evals / f"{name}.jsonl", evaluation.records())
        write_json(self.evals / f"{name}.json", evaluation.summary())

    def forget_after(self, stage: str, step: int) -> None:
        """Discard what was recorded after the checkpoint that `stage` resumes from."""
        write_jsonl(self.metrics, [r for r in self.history() if r["stage"] != stage or r["step"] <= step])
        for saved, path in self.saved_rollouts().items():
            if saved > step:
                path.unlink()
