"""Atomic file and folder writes, which survive a crash or a full disk and keep the user's other files."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from .errors import UserError

CONFIGS = ("config.json", "adapter_config.json")
"""A folder with one of these is a model."""
FOUR_BITS = "four_bits.tensors"
"""Saved with merged weights: the 4-bit base and its adapters. Not `*.safetensors`, which vLLM would load."""
MODEL_NAMES = (
    *CONFIGS,
    *("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json", "generation_config.json"),
    *("adapter_model.safetensors", "adapter_base.json", FOUR_BITS),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "spiece.model", "tekken.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja", "*processor_config.json"),
)
"""What transformers and PEFT save of a model. Any other file in its folder is the user's."""


@contextmanager
def replacing(path: Path) -> Iterator[IO[str]]:
    """Write to a temporary file that atomically replaces `path`, keeping its permissions."""
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name a file to write.")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        create_like(path, partial)
        with partial.open("w", encoding="utf-8", errors="backslashreplace") as file:
            yield file
        if path.is_file():
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def create_like(path: Path, new: Path) -> None:
    """Create `new` as an empty file with the owner of `path`, readable by no more users than `path` is."""
    if not path.is_file():
        return new.touch()
    like = path.stat()
    new.touch(like.st_mode & 0o666 | 0o600)
    with suppress(OSError):  # Only root may give a file away, or to a group that is not its own.
        os.chown(new, -1, like.st_gid)
        os.chown(new, like.st_uid, -1)
    return None


def named(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern)})


@contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """Yield a temporary folder whose model files replace those in `path` at the end. Other files there are kept."""
    path = path.resolve()
    partial = path.with_name(f".{path.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        _share(partial)
        if not path.exists():
            partial.rename(path)
            return
        targets = {file: path / file.relative_to(partial) for file in partial.rglob("*") if file.is_file()}
        for file, target in targets.items():
            if target.is_file() and file.stat().st_nlink == 1:
                shutil.copymode(target, file)
        folders = {path, *(target.parent for target in targets.values())}
        # The config is deleted first and moved in last, so that a mix of old and new files never loads as a model.
        for old in (old for names in (CONFIGS, MODEL_NAMES) for folder in folders for old in named(folder, names)):
            old.unlink()
        for file, target in sorted(targets.items(), key=lambda pair: pair[0].name in CONFIGS):
            if not (target.name == "README.md" and target.exists()):
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(file, target)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a temporary folder that becomes `path` at the end. `path` must be empty, and is locked meanwhile."""
    # A mount cannot be renamed over, and a shell would be left in a deleted folder. These are filled from inside.
    in_place = path.is_dir() and (path.is_mount() or path == Path.cwd() or not os.access(path.parent, os.W_OK))
    home = path if in_place else path.parent
    partial, lock = home / f".{path.name}.partial", home / f".{path.name}.lock"

    def check_empty() -> None:
        if path.exists() and (path.is_file() or set(path.iterdir()) - {partial, lock}):
            raise UserError(f"{path} is not empty. Give --out a new folder.")

    check_empty()
    home.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(lock, blocking=False).acquire()
    except Timeout:
        raise UserError(f"Another command is writing {path}. Wait, or name another --out.") from None
    with held:
        try:
            shutil.rmtree(partial, ignore_errors=True)  # What a killed command left.
            partial.mkdir()
            yield partial
            _share(partial)
            sync_folder(partial)
            check_empty()
            if in_place:
                _move_up(partial)
            else:
                if path.exists():
                    shutil.copymode(path, partial)
                partial.rename(path)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
            lock.unlink(missing_ok=True)


def _move_up(folder: Path) -> None:
    """Move a folder's entries into its parent. The config goes last, so a partial model is never loaded."""
    entries = sorted(folder.iterdir(), key=lambda entry: entry.name in CONFIGS)
    try:
        for entry in entries:
            entry.rename(folder.parent / entry.name)
    except BaseException:
        for entry in (entry for entry in entries if not entry.exists()):
            (folder.parent / entry.name).rename(entry)
        raise


def _share(folder: Path) -> None:
    """Give new files the default permissions, since safetensors makes them readable by the owner only."""
    for file in folder.rglob("*"):
        if file.is_file() and file.stat().st_nlink == 1:
            file.chmod(folder.stat().st_mode & 0o666)


def link(source: Path, target: Path) -> None:
    """Hard-link a file or a folder's files, or copy where that fails. Safe because no file is changed in place."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        for inner in source.iterdir():
            link(inner, target / inner.name)
        return
    target.unlink(missing_ok=True)
    try:
        target.hardlink_to(source.resolve())
    except OSError:
        shutil.copy(source, target)


def _has_keys(file: Path, *keys: str) -> bool:
    with suppress(OSError, ValueError, RecursionError):
        found = json.loads(file.read_bytes()) if file.is_file() else None
        return isinstance(found, dict) and found.keys() >= set(keys)
    return False


def is_run(folder: Path) -> bool:
    """Checks the keys of `run.json`, since other programs use that file name too."""
    return _has_keys(folder / "run.json", "method", "status", "finished_stages")


def is_comparison(folder: Path) -> bool:
    return _has_keys(folder / "compare.json", "method", "variants", "differences")


def holds_results(folder: Path) -> bool:
    """Whether it is a run, a comparison or a model, and so none of its files is data."""
    return is_run(folder) or is_comparison(folder) or any(folder.glob("*.safetensors"))


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def write_jsonl(path: Path, records: Iterable[Any]) -> None:
    with replacing(path) as file:
        file.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}). Restore it from a copy.") from error


def read_jsonl(path: Path) -> list[Any]:
    """Read a JSONL file that we wrote. A last line that a crash cut short is left out."""
    if not path.exists():
        return []
    with path.open("rb") as file:
        return [json.loads(line) for line in file if line.endswith(b"\n")]


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cache_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("GRPO_RECIPES_CACHE") or home / "grpo-recipes")


def sync_folder(folder: Path) -> None:
    """Flush the folder's files to disk, so that a completion marker written next never precedes them."""
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())
