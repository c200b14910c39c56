"""The file that a command writes: what it may replace, and how rows are written to it."""

import csv
import glob
import io
import json
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import IO, Any, Literal

from filelock import FileLock, Timeout

from ..data.folders import SUFFIXES, WORKBOOKS, is_pattern, place_and_part
from ..recipe import Recipe
from ..resolving.yamltext import flatten
from ..settings.usercode import file_of
from ..system.errors import UserError
from ..system.files import cache_folder, digest, file_digest, is_comparison, read_json, replacing, write_json
from ..weights.locating import base_of, is_adapter, policy_folders
from . import contents
from .code import source_files
from .folder import RunFolder

Inputs = Iterable[str | Path | None]
Json = dict[str, Any]
COMPARISON_FILES = ("compare.json", "compare.md", "report.html")
_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_NOT_TEXT = (".parquet", ".gz", *WORKBOOKS)


def paths_in(settings: Json) -> Iterator[str]:
    """The absolute paths among the settings' values, also those after a prefix such as `judge:`."""
    for value in flatten(settings).values():
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, str) and re.fullmatch(r"([a-z]+:(?!//))?/[^\0\n]{0,254}(/[^\0\n/]{0,254})*", item):
                yield item[item.index("/") :]


def sources_of(recipe: Recipe) -> list[str]:
    settings = recipe.settings
    return [*settings.data, *settings.eval_data, *settings.validation_data]


def inputs_of(recipe: Recipe) -> list[str | Path | None]:
    named = paths_in(recipe.settings.model_dump(mode="json"))
    code = (file for spec in recipe.all_user_code() for file in source_files(spec))
    return [*sources_of(recipe), *named, *recipe.all_side_files(), *code]


def _existing(inputs: Inputs) -> Iterator[Path]:
    for name in map(str, filter(None, inputs)):
        with suppress(OSError, ValueError):  # A prompt may look like a path that no system could hold.
            yield from (place.resolve() for place in place_and_part(str(file_of(name) or name))[0])


def _fits(parts: tuple[str, ...], pattern: tuple[str, ...]) -> bool:
    """Whether a path, which need not exist, is or lies in something that the pattern matches."""
    if not pattern or not parts:
        return not pattern
    if pattern[0] == "**":
        return _fits(parts, pattern[1:]) or _fits(parts[1:], pattern)
    return fnmatchcase(parts[0], pattern[0]) and _fits(parts[1:], pattern[1:])


def _named(source: str) -> Path | None:
    """The path of a local data source without its `@split`, or None if it is not local."""
    places, part = place_and_part(source)
    return Path(source.rpartition("@")[0] if part else source).expanduser() if places else None


def _reads(source: str, path: Path) -> bool:
    if (name := _named(source)) is None or name.exists():
        return name is not None and name.is_dir() and path.is_relative_to(name.resolve())
    fixed = next(number for number, part in enumerate(name.parts) if is_pattern(part))
    root = Path(glob.escape(str(Path(*name.parts[:fixed]).resolve())))
    return _fits(path.parts, (*root.parts, *name.parts[fixed:]))


def _read_back(out: Path, source: str) -> UserError:
    return UserError(f"--out {out} is inside the data {source}, and would be read back as rows. Name one outside it.")


def check_outside_data(out: Path, sources: Iterable[str]) -> None:
    """Refuse an output folder that would be read back as data. Folder sources skip runs, but glob patterns do not."""
    root = out.expanduser().resolve()
    for source in sources:
        passed_over = (name := _named(source)) and name.exists() and name.resolve() != root
        if not passed_over and any(_reads(source, root / file) for file in ("run.json", "evals/rows.jsonl")):
            raise _read_back(out, source)


def check_overwrite(run: RunFolder, inputs: Inputs) -> None:
    """Refuse to replace a run that the new one reads, or that holds the base of an adapter that it reads."""
    if not run.exists():
        return
    paths = list(_existing(inputs))
    models = (str(other.model if (other := RunFolder(path)).exists() else path) for path in paths if path.is_dir())
    adapters = (part for model in models for part in policy_folders(model).values() or [model] if is_adapter(part))
    doomed = [file.resolve() for file in run.saved()]
    for path in [*paths, *_existing(map(base_of, adapters))]:
        if run.owns(path) and any(file.is_relative_to(path) for file in doomed):
            raise UserError(f"--overwrite would delete {path}, which this run reads. Use another --out.")


def is_stream(path: Path) -> bool:
    """Whether the path is a pipe, a device or an inherited file descriptor."""
    handed = str(path).startswith(("/dev/std", "/dev/fd/", "/proc/self/fd/"))
    return handed or (path.exists() and not path.is_file() and not path.is_dir())


@dataclass(frozen=True)
class OutputFile:
    """A command's output. It replaces only the same command's unedited output, unless `overwrite` is set."""

    path: Path
    command: Literal["prepare", "eval", "predict", "report", "compare"]
    overwrite: bool = False

    @property
    def target(self) -> Path:
        """The file that is written, after following symlinks."""
        return self.path.resolve()

    @property
    def _receipt(self) -> Path:
        return cache_folder() / "outputs" / digest(str(self.target))

    def check(self, inputs: Inputs = (), sources: Iterable[str] = ()) -> None:
        """Check the path up front. Even `overwrite` never replaces an input, a run's file or the data `sources`."""
        out, target = self.path, self.target
        if out.is_dir():
            raise UserError(f"{out} is a folder. Name a file to write.")
        if is_stream(out):
            return
        if (run := RunFolder.around(target)) and not (self.command == "report" and target == run.report):
            run_files = [*(run.path / name for name in ("run.json", *contents.FILES)), *run.saved()]
            if target in (file.parent.resolve() / file.name for file in run_files):
                raise UserError(f"--out {out} is part of the run {run.path}, and would be lost. Name another file.")
        for path in _existing(inputs) if out.exists() else ():
            if path.samefile(target):
                raise UserError(f"--out {out} is the input, which would be lost. Name another file.")
            if target.is_relative_to(path) and not RunFolder(path).exists() and not self._is_unedited_output():
                raise UserError(f"--out {out} is a file of the input {path}, and would be lost. Name one outside it.")
        rows = self.command not in ("report", "compare")
        for source in sources if rows else ():
            places = (target, out.parent.resolve() / out.name)
            if any(place.suffix.lower() in (*SUFFIXES, ".txt") and _reads(source, place) for place in places):
                raise _read_back(out, source)
        if rows and out.suffix.lower() in _NOT_TEXT:
            raise UserError(f"--out {out}: rows are written as JSONL, CSV or TSV. Name a .jsonl, .csv or .tsv file.")
        self._check_replaceable()
        try:
            if self.command != "compare":
                target.parent.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=target.parent).close()
        except OSError as error:
            raise UserError(f"Cannot write --out {out} ({error.strerror}). Name another file.") from error

    def _is_unedited_output(self) -> bool:
        target = self.target
        if self.command == "report" and target.name == "report.html" and RunFolder(target.parent).exists():
            return True
        if self._receipt.exists():
            receipt = read_json(self._receipt)
            same = self.command == receipt["command"] or {self.command, receipt["command"]} == {"report", "compare"}
            return same and receipt["sha256"] == file_digest(target)
        allowed = {"compare": COMPARISON_FILES, "report": ("report.html",)}.get(self.command, ())
        return target.name in allowed and is_comparison(target.parent)  # One that has moved.

    def _check_replaceable(self) -> None:
        if (
            not self.overwrite
            and self.target.is_file()
            and self.target.stat().st_size
            and not self._is_unedited_output()
        ):
            raise UserError(
                f"{self.path} exists, and is not as `{self.command}` left it, so it would be lost. "
                "Name another --out, or replace it with --overwrite."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the file, so that only one command at a time writes it."""
        if is_stream(self.path):
            yield
            return
        file = self.target.with_name(f".{self.target.name}.lock")
        try:
            held = FileLock(file, blocking=False).acquire()
        except Timeout:
            raise UserError(f"Another command is writing {self.path}. Wait, or name another --out.") from None
        with held:
            try:
                yield
            finally:
                file.unlink(missing_ok=True)

    @contextmanager
    def writing(self) -> Iterator[IO[str]]:
        if is_stream(self.path):
            with self.path.open("a", encoding="utf-8", errors="backslashreplace") as file:
                yield file
            return
        with replacing(self.target) as file:
            yield file
            self._check_replaceable()  # The work may have taken hours.
        with suppress(OSError):  # Without a cache, repeating the command takes --overwrite.
            write_json(self._receipt, {"command": self.command, "sha256": file_digest(self.target)})

    def write_text(self, text: str) -> None:
        with self.writing() as file:
            file.write(text)

    @property
    def is_table(self) -> bool:
        return self.path.suffix.lower() in _DELIMITERS

    def write_rows(self, rows: Iterable[Json]) -> int:
        """As CSV or TSV if the name says so, and otherwise as JSONL. Returns how many."""
        if self.is_table:
            self.write_text(table(rows := list(rows), self.path.suffix))
            return len(rows)
        count = 0
        with self.writing() as file:
            for row in rows:
                file.write(json.dumps(row, ensure_ascii=False) + "\n")
                count += 1
        return count


def table(rows: list[Json], suffix: str) -> str:
    """The rows as CSV or TSV. The user's extra columns are flattened into it, and lists and objects become JSON."""
    flat = []
    for row in rows:
        ours = {name: value for name, value in row.items() if name != "columns" or not isinstance(value, dict)}
        flat.append((ours, {} if "columns" in ours else row.get("columns", {})))
    taken = {name for ours, _ in flat for name in ours}
    lines = [ours | {f"columns.{k}" if k in taken else k: v for k, v in theirs.items()} for ours, theirs in flat]
    names = list(dict.fromkeys(name for line in lines for name in line))
    writer = csv.writer(text := io.StringIO(), delimiter=_DELIMITERS[suffix.lower()], quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows(map(_cell, cells) for cells in [names, *([line.get(name) for name in names] for line in lines)])
    return text.getvalue()


def _cell(value: Any) -> Any:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    if isinstance(value, list | tuple | dict):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, str) and re.match(r"[\t\r]|\s*[=+\-@＝＋－＠]", value):  # noqa: RUF001
        return value if re.fullmatch(r"-[0-9]+(\.[0-9]+)?", value) else f"'{value}"
    return value
