"""Tables as people save them: delimited text, workbooks, and plain lists."""

import csv
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from ..rows.cells import is_blank, normal
from ..system.errors import UserError, first_line, suggest
from .text import MAX_DOCUMENT_CHARS, MAX_ROW_CHARS, Broken, Records, lines_of

HEADER_SEARCH_ROWS = 20
Cells = Iterator[tuple[str, list[Any]]]


@dataclass
class Table:
    records: Callable[[], Records]
    delimiter: str | None = None
    """As in `Origin`."""
    passed: list[str] = field(default_factory=list)
    """Descriptions of the skipped parts of the file, such as titles and other sheets."""


def _header(heads: Iterable[Sequence[list[Any]]], known: set[str]) -> tuple[int, int, int]:
    """Find the header among candidate parses of the first lines: (its known columns, the parse, its line).

    It is the first line that names two known columns, or else one.
    """
    found = [
        (min(named, 2), -skip, named, len(cells), -way)
        for way, head in enumerate(heads)
        for skip, cells in enumerate(head)
        if not all(map(is_blank, cells))
        for named in [len(known & {normal(cell) for cell in cells})]
    ]
    _, skip, named, _, way = max(found, default=(0, 0, 0, 0, 0))
    return named, -way, -skip


def _under_header(path: Path, rows: Cells, known: set[str], delimiter: str, passed: list[str]) -> Records:
    header = [str(cell) for cell in next(rows, ("", []))[1]]
    names = [normal(cell) for cell in header]
    if repeated := [name for name in names if name in known and names.count(name) > 1]:
        raise UserError(f"{path}: two columns are named '{repeated[0]}'. Rename or remove one.")
    # Columns without a name, or with another's, are kept apart so that the notice can name them.
    header = [
        cell if names[i] and names[i] not in names[:i] else f"{cell} (column {i + 1})".strip()
        for i, cell in enumerate(header)
    ]
    for place, cells in rows:
        if not all(map(is_blank, cells[len(names) :])):
            yield place, Broken(f"{len(cells)} cells under {len(names)} columns. Quote text with '{delimiter}'.")
        elif [normal(str(cell)[:100]) for cell in cells] != names:
            yield place, dict(zip(header, cells + [""] * len(header), strict=False))
        else:
            passed.append(f"the header again in {path.name}, {place}")


def _above(path: Path, head: Sequence[list[Any]], skip: int) -> list[str]:
    titled = any(not is_blank(cell) for cells in head[:skip] for cell in cells)
    return [f"what stands above the header in {path.name}, which is on line {skip + 1}"] if titled else []


def delimited(path: Path, known: set[str], only_field: str | None = None) -> Table:
    """A CSV or TSV file. A `.txt` file without a header is a list of `only_field`, a line each."""
    csv.field_size_limit(MAX_ROW_CHARS)
    if (subject := re.fullmatch(r"(.+)_(test|dev|val)\.csv", path.name)) and _is_mmlu(path):
        return Table(partial(_mmlu_records, path, subject[1]), ",")
    lines, marks = [line[:10_000] for line in islice(lines_of(path), HEADER_SEARCH_ROWS)], ",;\t|"
    heads = [[next(csv.reader([line], delimiter=m, skipinitialspace=True), []) for line in lines] for m in marks]
    named, way, skip = _header(heads, known)
    width, delimiter = len(heads[way][skip]) if lines else 0, marks[way]
    if only_field and named < 2 and not (named and skip == 0):
        return Table(partial(_listed, path, only_field))
    passed = _above(path, heads[way], skip)
    literal = delimiter == "\t" and _quotes_are_text(path, skip, width)
    return Table(
        lambda: _under_header(path, _rows(path, delimiter, skip, width, literal), known, delimiter, passed),
        delimiter,
        passed,
    )


def _well_quoted(lines: list[str], delimiter: str) -> bool:
    """Whether every closing quotation mark ends its cell."""
    tight = (re.sub(f'" +(?=[{delimiter}\\n]|$)', '"', line) for line in lines)
    try:
        list(csv.reader(tight, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return False
    return True


def _quotes_are_text(path: Path, skip: int, width: int) -> bool:
    """Whether a TSV file is unquoted: every line is a whole row, and some quotation mark is unbalanced."""
    stray = False
    for line in filter(str.strip, islice(lines_of(path), skip, None)):
        if line.count("\t") != width - 1:
            return False
        stray = stray or ('"' in line and not _well_quoted([line], "\t"))
    return stray


def _rows(path: Path, delimiter: str, skip: int, width: int, literal: bool = False) -> Cells:
    taken: list[str] = []

    def lines() -> Iterator[str]:
        for line in islice(lines_of(path), skip, None):
            taken.append(line.rstrip("\x1a"))
            yield taken[-1]

    reader = csv.reader(lines(), delimiter=delimiter, skipinitialspace=width > 1, quotechar=None if literal else '"')
    start = skip + 1
    try:
        for cells in reader:
            if not literal and any('"' in line for line in taken) and not _well_quoted(taken, delimiter):
                plain = taken[0].rstrip("\n").split(delimiter)  # As in `"Hello" has how many letters?,5`
                if len(taken) > 1 or taken[0].count('"') % 2 or (width > 1 and len(plain) != len(cells)):
                    raise csv.Error("a quotation mark is never closed, or is closed inside a cell")
                cells = plain
            if width == 1:
                cells = [delimiter.join(cells)]  # A list of one column needs no quotes around its commas.
            if any(cell.strip() for cell in cells) and not re.fullmatch(r"```\w*\s*", taken[0]):
                yield f"line {start}", cells
            start += len(taken)
            taken.clear()
    except csv.Error as error:
        raise UserError(f"{path}, line {start}: {error}. Correct the row's quoting.") from error


def _listed(path: Path, name: str) -> Records:
    for number, line in enumerate(lines_of(path), 1):
        if "\t" in (line := line.strip().rstrip("\x1a")):
            yield f"line {number}", Broken("several cells, but the file has no header. Add one that names the columns.")
        else:
            yield f"line {number}", {name: line}


def _is_mmlu(path: Path) -> bool:
    _, first = next(_mmlu_records(path, ""), ("", None))
    return isinstance(first, dict) and [cell.upper() for cell in first["choices"]][-3:] != ["A", "B", "C"]


def _mmlu_records(path: Path, subject: str) -> Records:
    """MMLU's own files have no header, and carry the subject in their name."""
    for place, cells in _rows(path, ",", 0, 6):
        if len(cells) == 6 and cells[5] in ("A", "B", "C", "D"):
            yield place, {"question": cells[0], "choices": cells[1:5], "answer": cells[5], "subject": subject}
        else:
            yield place, Broken("not an MMLU row: a question, four options and a letter. Correct it.")


def _sheets(path: Path) -> dict[str, list[list[Any]]]:
    """The sheets that hold anything, with the hidden ones last."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if sum(part.file_size for part in archive.infolist()) > MAX_DOCUMENT_CHARS:
                    raise UserError(f"{path} unpacks to over {MAX_DOCUMENT_CHARS:,} bytes. Save the sheet as CSV.")
        with CalamineWorkbook.from_path(path) as book:
            listed = sorted(book.sheets_metadata, key=lambda sheet: sheet.visible != SheetVisibleEnum.Visible)
            sheets = {tab.name: book.get_sheet_by_name(tab.name).to_python(skip_empty_area=False) for tab in listed}
    except (CalamineError, OSError, zipfile.BadZipFile) as error:
        raise UserError(f"{path} is not a readable workbook ({first_line(error)}). Save the sheet as CSV.") from error
    return {name: rows for name, rows in sheets.items() if rows}


def workbook(path: Path, known: set[str], name: str | None) -> Table:
    """The sheet of that name, or else the first that has a known column."""
    sheets = _sheets(path) or {"": []}
    headers = {sheet: _header([rows[:HEADER_SEARCH_ROWS]], known) for sheet, rows in sheets.items()}
    name = name or max(headers, key=lambda sheet: min(headers[sheet][0], 2))
    if name not in sheets:
        raise UserError(f"{path} has no sheet '{name}' with rows. {suggest(name, sheets)}")
    rows, skip = sheets[name], headers[name][2]
    passed = [f"{path.name}@{other}" for other in sheets if other != name] + _above(path, rows, skip)

    def cells() -> Cells:
        for number, row in enumerate(rows[skip:], skip + 1):
            if not all(map(is_blank, row)):  # A workbook has only floats.
                typed = [int(c) if isinstance(c, float) and c.is_integer() and abs(c) < 1e15 else c for c in row]
                yield f"row {number}", typed

    return Table(lambda: _under_header(path, cells(), known, "", passed), "", passed)
