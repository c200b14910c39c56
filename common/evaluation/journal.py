"""Outputs kept as the work goes on, so that an interrupted `eval` or `predict` continues."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..recipe import Recipe
from ..system.errors import UserError, log
from ..system.files import create_like, read_jsonl, write_jsonl
from ..system.progress import counting, is_first_process
from ..task import Output

CHUNK = 256
"""Problems handed to the recipe at once. A journal is written after each such chunk."""
_KEYS, _OPENING = {"id", "output", "progress"}, b'{"id": '


class Journal:
    """One process's outputs so far, saved beside the output file. `key` is a hash of all that they depend on."""

    def __init__(self, out: Path, key: str, rank: int = 0) -> None:
        self.out, self.key = out, key
        self.path = out.with_name(f"{out.name}.partial" + (f"-{rank}" if rank else ""))

    def _lines(self) -> list[dict[str, Any]]:
        with suppress(ValueError, AttributeError, IsADirectoryError):
            lines = read_jsonl(self.path)
            begun = self.path.read_bytes() if self.path.exists() and not lines else b""
            if _OPENING.startswith(begun[: len(_OPENING)]) and all(line.keys() == _KEYS for line in lines):
                return lines
        raise UserError(f"{self.path} is in the way, and is not ours. Move it, or name another --out.")

    def resume(self, ids: list[str]) -> tuple[list[Output], int]:
        """The saved outputs of all complete chunks, and how many samples were drawn for them."""
        lines, whole = self._lines(), 0
        for number, (line, name) in enumerate(zip(lines, ids, strict=False), 1):
            if line["id"] != name or (line["progress"] and line["progress"]["key"] != self.key):
                break
            whole = number if line["progress"] else whole
        if kept := lines[:whole]:
            log.info(f"Continuing after the {len(kept):,} rows in {self.path}.")
        elif any(line["progress"] for line in lines):
            log.info(f"{self.path} is from other rows, settings or weights. Starting again.")
        create_like(self.out, self.path)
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
    """Solve the problems chunk by chunk. Resuming from a journal gives the same outputs as an uninterrupted pass."""
    outputs, sampler.drawn = journal.resume([problem.id for problem in problems]) if journal else ([], 0)
    with counting("evaluating", len(problems), is_first_process()) as advance:
        if outputs:
            advance(len(outputs))
        for start in range(len(outputs), len(problems), size):
            chunk = problems[start : start + size]
            outputs += recipe.harness.solve(chunk, sampler)
            if journal:
                journal.add([problem.id for problem in chunk], outputs[start:], sampler.drawn)
            advance(len(chunk))
    return outputs
