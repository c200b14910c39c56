"""Files that commands write: never over an input, and as the work goes on."""

import json
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..data.folders import place_and_part
from ..errors import UserError, log
from ..files import read_jsonl, write_jsonl
from ..layers import flatten
from ..progress import counting, is_first_process
from ..recipe import Output, Recipe
from ..usercode import file_of
from .folder import RunFolder
from .trust import source_file

CHUNK = 256
"""Problems handed to the recipe at once. A journal is written after each such chunk."""
Inputs = Iterable[str | Path | None]


def paths_in(settings: dict[str, Any]) -> Iterator[str]:
    """Settings hold every file and folder that they name by its absolute path."""
    for value in flatten(settings).values():
        for own in value if isinstance(value, list) else [value]:
            if isinstance(own, str) and Path(own).is_absolute():
                yield own


def inputs_of(recipe: Recipe) -> list[str | Path | None]:
    settings = recipe.settings
    sources = [*settings.data, *settings.eval_data, *settings.validation_data]
    named = paths_in(settings.model_dump(mode="json"))
    return [*sources, *named, *recipe.side_files(), *map(source_file, recipe.user_code())]


def _existing(inputs: Inputs) -> Iterator[Path]:
    for name in map(str, filter(None, inputs)):
        with suppress(OSError, ValueError):  # A prompt may look like a path that no system could hold.
            yield from (place.resolve() for place in place_and_part(str(file_of(name) or name))[0])


def check_output(out: Path, inputs: Inputs) -> None:
    """Refuse to replace an input, a file in an input folder, or a part of a run."""
    if out.is_dir():
        raise UserError(f"{out} is a folder. Name a file to write.")
    if not out.exists():
        return
    target = out.resolve()
    if (run := RunFolder.around(target)) and target != run.report:
        raise UserError(f"--out {out} is part of the run {run.path}, and would be lost. Name another file.")
    for path in _existing(inputs):
        if path.samefile(target):
            raise UserError(f"--out {out} is the input, which would be lost. Name another file.")
        if target.is_relative_to(path) and not RunFolder(path).exists():
            raise UserError(f"--out {out} is a file of the input {path}, and would be lost. Name one outside it.")


def check_writable(out: Path) -> None:
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out.parent).close()
    except OSError as error:
        raise UserError(f"Cannot write --out {out} ({error.strerror}). Name another file.") from error


def check_overwrite(run: RunFolder, inputs: Inputs) -> None:
    if lost := next(filter(run.owns, _existing(inputs)), None):
        raise UserError(f"--overwrite would delete {lost}, which this run reads. Use another --out.")


class Journal:
    """One process's outputs so far, beside the file that they are for. `key` stands for all that they depend on."""

    def __init__(self, out: Path, key: str, rank: int = 0) -> None:
        self.path, self.key = out.with_name(f"{out.name}.partial" + (f"-{rank}" if rank else "")), key

    def resume(self) -> tuple[list[Output], int]:
        """The outputs of the whole chunks, and how many samples were drawn for them."""
        try:
            lines = read_jsonl(self.path)
            ends = [number for number, line in enumerate(lines, 1) if line["progress"]]
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{self.path} is in the way, and is not ours. Move it, or name another --out.") from None
        kept = lines[: ends[-1]] if ends and lines[ends[-1] - 1]["progress"]["key"] == self.key else []
        if kept:
            log.info(f"Continuing after the {len(kept):,} rows in {self.path}.")
        elif ends:
            log.info(f"{self.path} is from other rows, settings or weights. Starting again.")
        write_jsonl(self.path, kept)
        return [line["output"] for line in kept], kept[-1]["progress"]["drawn"] if kept else 0

    def add(self, ids: list[str], outputs: list[Output], drawn: int) -> None:
        lines: list[dict[str, Any]] = [
            {"id": name, "output": output, "progress": None} for name, output in zip(ids, outputs, strict=True)
        ]
        lines[-1]["progress"] = {"key": self.key, "drawn": drawn}
        with self.path.open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(line) + "\n" for line in lines)

    def discard(self) -> None:
        self.path.unlink(missing_ok=True)


def in_chunks(recipe: Recipe, problems: list[Any], sampler: Any, journal: Journal | None, size: int) -> list[Output]:
    """The recipe's outputs. Going on from a journal gives what an unbroken pass would have."""
    outputs, sampler.drawn = journal.resume() if journal else ([], 0)
    with counting("evaluating", len(problems), is_first_process()) as advance:
        if outputs:
            advance(len(outputs))
        for start in range(len(outputs), len(problems), size):
            chunk = problems[start : start + size]
            outputs += recipe.solve(chunk, sampler)
            if journal:
                journal.add([problem.id for problem in chunk], outputs[start:], sampler.drawn)
            advance(len(chunk))
    return outputs
