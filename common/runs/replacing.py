"""`--overwrite`: the new run trains in a folder inside the old one, and takes its place only once it has finished.

Each function can be run again after it was cut short.
"""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ..system.files import CONFIGS, link, read_json, write_json
from ..weights.locating import ADAPTER_CONFIG, base_of
from .contents import MARKER, REPLACEMENT, VALIDATION, remove

LEDGER = ".replaced.json"
"""Left by a killed `--overwrite` of format 2, which trained in place and hid the old run's files."""


def make(root: Path) -> None:
    """Create the replacement's folder. If the run's checkpoints are linked to another disk, so are the new run's."""
    (root / REPLACEMENT).mkdir(exist_ok=True)
    if (root / "checkpoints").is_symlink() and not (inner := root / REPLACEMENT / "checkpoints").is_symlink():
        (far := (root / "checkpoints").resolve() / REPLACEMENT).mkdir(exist_ok=True)
        inner.symlink_to(far)


def drop(root: Path) -> None:
    (root / REPLACEMENT / "run.json").unlink(missing_ok=True)
    for folder in (root / "checkpoints" / REPLACEMENT, root / REPLACEMENT):
        shutil.rmtree(folder, ignore_errors=True)


def promote(root: Path, old: list[Path]) -> None:
    """Move the finished replacement into place, after deleting `old`, the files that the earlier run wrote."""
    inner = root / REPLACEMENT
    record = read_json(inner / "run.json")
    if read_json(root / "run.json").get("id") != record["id"]:
        remove(sorted(old, key=lambda file: file.name not in CONFIGS), root)
        write_json(root / "run.json", record | {"folder": str(root)})
    files = {Path(folder, name) for folder, _, names in os.walk(inner, followlinks=True) for name in names}
    _move(files - {inner / "run.json", inner / ".lock"}, inner, root)
    drop(root)


def _move(files: Iterable[Path], source: Path, target: Path) -> None:
    """Move files between run folders and update the paths inside them. Completion markers move last."""

    def moved(path: str) -> str:
        return str(target / Path(path).relative_to(source)) if Path(path).is_relative_to(source) else path

    for file in sorted(files, key=lambda file: (file.name in (*CONFIGS, MARKER), file)):
        link(file, new := target / file.relative_to(source))
        if file.name == ADAPTER_CONFIG:
            set_base(new.parent, moved(base_of(file.parent)), target)
        elif file.name == VALIDATION or (file.parent == source / "evals" and file.suffix == ".json"):
            write_json(new, (evaluation := read_json(file)) | {"model": moved(evaluation["model"])})
        remove([file], source)


def set_base(adapter: Path, base: str, root: Path) -> None:
    """Set an adapter's base model. One inside the run folder `root` gets a relative path, so that the run can move."""
    real = adapter.resolve()  # A link to another disk does not move with the run.
    inside = Path(base).is_relative_to(root) and real.is_relative_to(root)
    named = {"base_model_name_or_path": os.path.relpath(base, real) if inside else base}
    write_json(adapter / ADAPTER_CONFIG, read_json(adapter / ADAPTER_CONFIG) | named)


def undo_in_place(root: Path, newer: list[Path]) -> None:
    """Recover from a `LEDGER`: restore the old run, and turn the `newer` files into its pending replacement."""
    ledger, record = read_json(root / LEDGER), read_json(root / "run.json")
    if record != ledger["record"]:
        make(root)
        write_json(root / REPLACEMENT / "run.json", record)
        _move(newer, root, root / REPLACEMENT)
        write_json(root / "run.json", ledger["record"])
    for file in (root / name for name in ledger["files"]):
        with suppress(FileNotFoundError):
            file.with_name(f".{file.name}.replaced").replace(file)
    (root / LEDGER).unlink()
