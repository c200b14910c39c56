"""Inferring, per file, how answers name an option: by letter, by text, or by an index from 0 or 1."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from ..rows.row import Row, RowError
from ..system.errors import UserError, log

SETTINGS = ("label_base", "answer_kind", "decimal_mark")
FROM_0, FROM_1, LETTER, TEXT = "by its index from 0", "by its index from 1", "by its letter", "by its text"
EITHER = "by its letter or its text"
"""The last resort, for a file that mixes the two."""
_FIXES = {TEXT: "answer_kind=text", LETTER: "answer_kind=letter", FROM_0: "label_base=0", FROM_1: "label_base=1"}
Readings = Mapping[str, Any]
"""What a row's label means under each convention that can read it."""


def _allowed(row: Row, readings: Readings) -> Readings:
    kind, base = (row.schema.conventions.get(name) for name in ("answer_kind", "label_base"))
    ways = {"letter": {LETTER}, "text": {TEXT}, "index": {FROM_0, FROM_1}}.get(kind or "", set(readings))
    ways -= {(FROM_1, FROM_0)[base]} if base is not None else set()
    return {way: value for way, value in readings.items() if way in ways}


def _example_rows(rows: Iterable[Row], read: Callable[[Row], Readings]) -> list[tuple[Row, Readings]]:
    """One example row for each pattern of which conventions can read it, and which of them agree."""
    found: dict[Any, tuple[Row, Readings]] = {}
    for row in rows:
        with suppress(RowError):
            if readings := _allowed(row, read(row)):
                values = list(readings.values())
                found.setdefault((*readings, *map(values.index, values)), (row, readings))
    return list(found.values())


def _fix(ways: Iterable[str]) -> str:
    ways = [way for way in _FIXES if way in set(ways)]
    index = "answer_kind=index --set " if {TEXT, LETTER} & set(ways) else ""
    return "Say which with " + " or ".join(f"--set {index * (way in (FROM_0, FROM_1))}{_FIXES[way]}" for way in ways)


def _decide(row: Row, field: str, read: Callable[[Row], Readings], usual: list[str]) -> str:
    seen = _example_rows(row.origin.rows() if row.origin else [row], read) or _example_rows([row], read)
    fitting = [way for way in (*_FIXES, EITHER) if all(way in readings for _, readings in seen)]
    fitting = [way for way in fitting if way != EITHER] or fitting
    refusal = UserError if row.origin else RowError
    if not fitting:
        plainest = {
            tuple(w for w in options if w != EITHER): at for at, options in sorted(seen, key=lambda pair: len(pair[1]))
        }
        clash = [f"{at.place} names an option {' or '.join(ways)}" for ways, at in list(plainest.items())[:2]]
        raise refusal(
            f"{row.source}: no one reading fits every '{row.column(field)}': {', but '.join(clash)}. "
            f"{_fix([way for ways in plainest for way in ways])}, and correct the other rows."
        )
    way = next((way for way in usual if way in fitting), None)
    for at, readings in seen if way is None else ():
        if any(readings[other] != readings[fitting[0]] for other in fitting):
            could = " or ".join(f"{readings[other]} {other}" for other in fitting)
            raise refusal(
                f"{at.where}: its '{at.column(field)}' could be {could}, and no row settles it. {_fix(fitting)}."
            )
    way = way or fitting[0]
    doubtful = way not in usual and any(value != options[way] for _, options in seen for value in options.values())
    if row.origin and (doubtful or way in (FROM_0, FROM_1)):
        log.info(f"{row.origin.name}: '{row.column(field)}' is read as naming an option {way}.")
    return way


def meaning(row: Row, field: str, read: Callable[[Row], Readings], usual: Callable[[], list[str]]) -> Any:
    """The row's label under the one convention that fits its whole file. None if that cannot read it.

    Where several fit and disagree, the first of `usual` holds, which a known layout gives. Otherwise it is refused.
    """
    every = read(row)
    if not (readings := _allowed(row, every)):  # Prepared files always use letters.
        return every.get(LETTER) if LETTER in usual() else None
    settled = row.origin.settled if row.origin else {}
    if field not in settled:
        settled[field] = _decide(row, field, read, usual())
    return readings.get(settled[field])
