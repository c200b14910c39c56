"""Whether a comma in a table's answers is a decimal mark, decided once for each file."""

import re

from ..rows.row import Origin, Row
from ..system.errors import UserError, log

_NUMBER = re.compile(r"([-−+]?[$€£]? ?)(\d[\d.,]*\d|\d{1,3}(?:[ \u00a0\u202f]\d{3})+[.,]\d+)( ?[%€]| [^\W\d_]+\.?)?")
_POINT = re.compile(r"(\d+|[1-9]\d{0,2}(,\d{3})+|[1-9]\d?(,\d\d)+,\d{3})(\.\d+)?")
_COMMA = re.compile(r"(\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d+)?")
_FIX = "Say which mark is the decimal one with --set decimal_mark=comma or --set decimal_mark=point."


def _digits(answer: object) -> str:
    match = _NUMBER.fullmatch(answer.strip()) if isinstance(answer, str) else None
    return re.sub(r"\s", "", match[2]) if match else ""


def _shown(origin: Origin) -> str | None:
    """The decimal mark that the file's answers imply. A single `2,5` is not enough: it may be two numbers."""
    only_point = only_comma = commas = grouped = 0
    for row in origin.rows():
        digits = _digits(row.get("answer"))
        point, comma = bool(_POINT.fullmatch(digits)), bool(_COMMA.fullmatch(digits))
        only_point, only_comma = only_point + (point and not comma), only_comma + (comma and not point)
        commas += comma and "," in digits
        grouped += comma and not point and "." in digits
    if only_comma:
        return "comma" if not only_point and (grouped or (commas > 1 and origin.delimiter != ",")) else None
    # Spreadsheets put commas between cells only where the decimal mark is a point.
    return "point" if only_point or not commas or origin.delimiter == "," else None


def _mark(row: Row, origin: Origin, answer: str) -> str | None:
    if "decimal_mark" not in origin.settled:
        mark = origin.settled["decimal_mark"] = _shown(origin)
        if mark == "comma" or (mark and "," in answer):
            log.info(f"{origin.name}: the decimal mark is read as a {mark}, as in '{answer}' ({row.place}).")
    return origin.settled["decimal_mark"]


def with_decimal_point(row: Row, answer: str) -> str:
    """A table's answer with a point for its decimal mark. In JSON a comma is one only if `decimal_mark` says so."""
    digits, origin = _digits(row.get("answer")), row.origin
    if digits.isdigit() or not _COMMA.fullmatch(digits):
        return answer
    mark = row.schema.conventions.get("decimal_mark")
    if origin is None or origin.delimiter is None:
        mark = mark if "," in digits and mark else "point"
    mark = mark or (origin and _mark(row, origin, answer))
    if mark is None and not _POINT.fullmatch(digits):
        raise UserError(f"{row.where}: '{answer}' could be a decimal or two numbers. {_FIX}")
    if mark is None and "," in digits:
        raise UserError(
            f"{row.where}: '{answer}' could be {digits.replace(',', '.')} or {digits.replace(',', '')}. {_FIX}"
        )
    if mark != "comma":
        return answer
    return _NUMBER.sub(lambda m: m[1] + digits.replace(".", "").replace(",", ".") + (m[3] or ""), answer, count=1)
