"""Text files as people save them: their lines, and the records of JSON or JSON lines."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import IO, Any

import chardet

from ..rows.messages import is_conversation
from ..system.errors import UserError, log

MAX_ROW_CHARS = 32 * 2**20
MAX_DOCUMENT_CHARS = 2**30
MAX_DEPTH = 32
SAMPLE_BYTES = 8 * 2**20
Records = Iterator[tuple[str, Any]]
"""(location in the file, record) pairs. An unreadable record is a `Broken`."""


class Broken(str):
    """Why a record could not be read, and the fix."""


def _open_bytes(path: Path) -> IO[bytes] | gzip.GzipFile:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if zipped else path.open("rb")


@lru_cache(maxsize=256)
def _codec(path: Path, modified: int, size: int) -> str:
    with _open_bytes(path) as file:
        head = file.read(SAMPLE_BYTES)
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UserError(f"{path} is a workbook or an archive. Save the sheet as CSV, name it .xlsx, or unpack it.")
    name = chardet.detect(head, max_bytes=SAMPLE_BYTES)["encoding"]
    if name is None:
        raise UserError(f"{path} is not text. Save it as UTF-8.")
    if not name.lower().startswith(("utf", "ascii")):
        log.warning(f"{path} is not UTF-8; reading it as {name}. If its letters come out wrong, save it as UTF-8.")
    return "utf-8" if name == "ascii" else name  # The file may go on past the sample.


def lines_of(path: Path, limit: int = MAX_ROW_CHARS, split: bool = False) -> Iterator[str]:
    """The file's lines, ending in `\\n`. One over `limit` is refused, or with `split` comes in pieces."""
    number = 0
    try:
        codec = _codec(path.absolute(), path.stat().st_mtime_ns, path.stat().st_size)
        with io.TextIOWrapper(_open_bytes(path), codec) as file:
            for number, line in enumerate(iter(partial(file.readline, limit), ""), 1):
                if len(line) == limit and not split:
                    raise UserError(f"{path}, line {number}: longer than {limit:,} characters. Shorten it.")
                yield line
    except UnicodeError as error:
        raise UserError(f"{path} changes its encoding after line {number}. Save it as UTF-8.") from error
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"{path} is a damaged gzip file ({error}). Fetch it again.") from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def read_text(path: Path) -> str:
    pieces, size = [], 0
    for piece in lines_of(path, split=True):
        if (size := size + len(piece)) > MAX_DOCUMENT_CHARS:
            raise UserError(f"{path} is over {MAX_DOCUMENT_CHARS:,} characters. Write it as JSON lines, or split it.")
        pieces.append(piece)
    return "".join(pieces)


def _too_deep(value: Any, depth: int = 1) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return depth > MAX_DEPTH or any(_too_deep(child, depth + 1) for child in children)


_TOO_DEEP = Broken(f"nested more than {MAX_DEPTH} levels deep. Flatten it.")


def _parse(line: str) -> Any:
    try:
        value = json.loads(line.removesuffix(","))
    except RecursionError:
        return _TOO_DEEP
    except ValueError as error:
        return Broken(f"not valid JSON ({getattr(error, 'msg', error)}). Put one object on each line.")
    return _TOO_DEEP if _too_deep(value) else value


def _is_document(path: Path) -> bool:
    """Whether the first value runs over several lines, or is a list, or is too long for a line."""
    pieces = lines_of(path, split=True)
    first, *following = [piece.strip() for piece in islice(filter(str.strip, pieces), 3)] or [""]
    if first.startswith("["):
        return True
    if len(first) > MAX_ROW_CHARS - 100:  # Such as CLEVR's scenes
        return ".jsonl" not in path.name.lower()
    runs_on = first.startswith("{") and first[-1] in "[{,:" and isinstance(_parse(first), Broken)
    return runs_on and any(line[-1] != "}" or isinstance(_parse(line), Broken) for line in following)


def json_records(path: Path) -> Records:
    """JSON lines or one JSON document, whichever the file holds and whatever it is named."""
    if _is_document(path):
        yield from _document(path)
        return
    for number, line in enumerate(lines_of(path), 1):
        if line := line.strip().lstrip("\ufeff").rstrip("\x1a"):
            yield f"line {number}", _parse(line)


def _document(path: Path) -> Records:
    text, decoder, at = read_text(path).rstrip("\x1a"), json.JSONDecoder(), 0
    values = []
    try:
        while start := re.compile(r"\S").search(text, at):
            value, at = decoder.raw_decode(text, start.start())
            values += value if isinstance(value, list) and not is_conversation(value) else [value]
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}). Correct it.") from error
    except (RecursionError, ValueError) as error:
        raise UserError(f"{path}: {_TOO_DEEP if isinstance(error, RecursionError) else error}") from error
    for number, value in enumerate(values, 1):
        yield f"item {number}", _TOO_DEEP if _too_deep(value) else value
