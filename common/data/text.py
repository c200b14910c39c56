"""Text files as people save them: any common encoding, as JSON, JSON lines or a delimited table."""

import codecs
import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any

from ..errors import UserError, log
from .rows import is_blank, normal

MAX_ROW_CHARS = 32 * 2**20
MAX_DOCUMENT_CHARS = 2**30
MAX_DEPTH = 32
HEADER_SEARCH_ROWS = 20
Records = Iterator[tuple[str, Any]]
"""Each record after its place in the file. A broken one comes as a `Broken`."""


class Broken(str):
    """Why a record could not be read, and the fix."""


def _open_bytes(path: Path) -> IO[bytes] | gzip.GzipFile:
    try:
        with path.open("rb") as file:
            zipped = file.read(2) == b"\x1f\x8b"
        return gzip.open(path) if zipped else path.open("rb")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def _encoding(path: Path) -> str:
    with _open_bytes(path) as file:
        head = file.read(4096)
        if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
            return "utf-32"
        if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return "utf-16"
        if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise UserError(f"{path} is a workbook or an archive. Save the sheet as CSV, or unpack it.")
        if head.count(0) > len(head) / 8:
            return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
        file.seek(0)
        decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        first_bad, multibyte, line = 0, False, 1
        while chunk := file.read(2**20):
            text = decoder.decode(chunk, final=len(chunk) < 2**20)
            if not text.isascii():
                multibyte = multibyte or bool(re.search("[\x80-\udc7f\udd00-\U0010ffff]", text))
                if not first_bad and (bad := re.search("[\udc80-\udcff]", text)):
                    first_bad = line + text.count("\n", 0, bad.start())
            if len(chunk) == 2**20 and file.tell() == MAX_ROW_CHARS * 2 and line == 1:
                break  # One endless line: the reader refuses it without the rest being unpacked.
            line += text.count("\n")
    if not first_bad:
        return "utf-8-sig"
    if multibyte:
        raise UserError(f"{path}, line {first_bad}: UTF-8 mixed with another encoding. Save it as UTF-8.")
    log.warning(f"{path} is not UTF-8 (line {first_bad}); reading it as Windows-1252.")
    return "cp1252"


def _lines(path: Path, limit: int = MAX_ROW_CHARS, split: bool = False) -> Iterator[str]:
    """The file's lines, ending in `\\n`. One over `limit` is refused, or with `split` comes in pieces."""
    number = 0
    try:
        with io.TextIOWrapper(_open_bytes(path), _encoding(path)) as file:
            for number, line in enumerate(iter(partial(file.readline, limit), ""), 1):
                if len(line) == limit and not split:
                    raise UserError(f"{path}, line {number}: longer than {limit:,} characters. Shorten it.")
                yield line
    except UnicodeError as error:
        raise UserError(f"{path} is not text after line {number}. Save it as UTF-8.") from error
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"{path} is a damaged gzip file ({error}). Fetch it again.") from error


def read_text(path: Path) -> str:
    pieces, size = [], 0
    for piece in _lines(path, split=True):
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


def _parse(text: str) -> Any:
    try:
        value = json.loads(text)
    except RecursionError:
        return _TOO_DEEP
    return _TOO_DEEP if _too_deep(value) else value


def json_records(path: Path) -> Records:
    """JSON lines or one JSON document, whichever the file holds and whatever it is named."""
    pieces = (piece.strip() for piece in _lines(path, limit=2**16, split=True))
    head = list(islice(filter(None, pieces), 2))
    # A `.json` file that starts with a very long line is one document, such as CLEVR's scenes.
    unbroken = head and len(head[0]) > 2**16 - 100 and ".jsonl" not in path.name.lower() and _is_one_line(path)
    if head and (head[0].startswith("[") or head[0] == "{" or unbroken):
        yield from _document(path)
        return
    for number, line in enumerate(_lines(path), 1):
        if line := line.strip().lstrip("\ufeff").rstrip("\x1a"):
            try:
                yield f"line {number}", _parse(line)
            except ValueError as error:
                reason = getattr(error, "msg", error)
                yield f"line {number}", Broken(f"not valid JSON ({reason}). Put one object on each line.")


def _is_one_line(path: Path) -> bool:
    return not any("\n" in piece for piece in islice(_lines(path, limit=2**20, split=True), MAX_ROW_CHARS // 2**20))


def _document(path: Path) -> Records:
    text, decoder, at = read_text(path).rstrip("\x1a"), json.JSONDecoder(), 0
    values = []
    try:
        while start := re.compile(r"\S").search(text, at):
            value, at = decoder.raw_decode(text, start.start())
            values += value if isinstance(value, list) else [value]
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}). Correct it.") from error
    except (RecursionError, ValueError) as error:
        raise UserError(f"{path}: {_TOO_DEEP if isinstance(error, RecursionError) else error}") from error
    for number, value in enumerate(values, 1):
        yield f"item {number}", _TOO_DEEP if _too_deep(value) else value


def table_records(path: Path, known: set[str]) -> Records:
    """A CSV or TSV file. The header is the first row that names the most of the `known` columns."""
    csv.field_size_limit(MAX_ROW_CHARS)
    head = list(islice(_lines(path), 200))
    _, _, delimiter, skip, header = max(_header_candidates(head, known), default=(0, 0, ",", 0, []))
    names = [normal(cell) for cell in header]
    if not known & set(names) and (subject := re.fullmatch(r"(.+)_(test|dev|val)\.csv", path.name)):
        yield from _mmlu_records(path, subject[1])
        return
    if repeated := [name for name in names if name in known and names.count(name) > 1]:
        raise UserError(f"{path}: two columns are named '{repeated[0]}'. Rename or remove one.")
    rows = _table_rows(path, delimiter, skip, trim=len(names) > 1)
    next(rows, None)
    if any(line.strip(" \n,;\t|") for line in head[:skip]):
        log.info(f"{path}: the header is on line {skip + 1}; the lines above it are not data.")
    for place, cells in rows:
        if len(names) == 1 and len(cells) > 1:
            cells = [delimiter.join(cells)]  # A list of one column needs no quotes around its commas.
        if any(not is_blank(cell) for cell in cells[len(names) :]):
            yield (
                place,
                Broken(f"{len(cells)} cells under {len(names)} columns. Quote text with '{delimiter}'."),
            )
        elif [normal(cell[:100]) for cell in cells] != names:
            yield place, dict(zip(header, cells + [""] * len(header), strict=False))
        else:
            log.info(f"{path}, {place}: the header again, not data.")


def _header_candidates(head: list[str], known: set[str]) -> Iterator[tuple[int, tuple, str, int, list[str]]]:
    for rank, delimiter in enumerate(",;\t|"):
        for skip, line in enumerate(head[:HEADER_SEARCH_ROWS]):
            cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
            if filled := [cell for cell in cells if cell.strip()]:
                named = len(known & {normal(cell) for cell in filled})
                yield named, (-skip, len(cells), -rank), delimiter, skip, cells


def _table_rows(path: Path, delimiter: str, skip: int, trim: bool = True) -> Iterator[tuple[str, list[str]]]:
    ended = False

    def lines() -> Iterator[str]:
        nonlocal ended
        yield from (line.rstrip("\x1a") for line in islice(_lines(path), skip, None))
        ended = True

    reader = csv.reader(lines(), delimiter=delimiter, skipinitialspace=trim)
    start = skip + 1
    try:
        for cells in reader:
            if ended:
                raise csv.Error("a quotation mark is never closed")
            if any(cell.strip() for cell in cells):
                yield f"line {start}", cells
            start = skip + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {start}: {error}. Correct the row's quoting.") from error


def _mmlu_records(path: Path, subject: str) -> Records:
    """MMLU's own files have no header, and carry the subject in their name."""
    for place, cells in _table_rows(path, ",", 0):
        if len(cells) == 6 and cells[5] in ("A", "B", "C", "D"):
            yield place, {"question": cells[0], "choices": cells[1:5], "answer": cells[5], "subject": subject}
        else:
            yield (
                place,
                Broken("no known header, and not an MMLU row. Name columns with --set columns.FIELD=NAME."),
            )
