"""Reading the rows of one source, and reporting skipped rows and unused columns."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from ..rows.row import KnownFlaw, Row, RowError
from ..system.errors import UserError, log, some

SECONDS_BETWEEN_LINES = 2.0
T = TypeVar("T")


@dataclass
class RowLoader:
    source: str
    skip_bad: bool
    rows_word: str = "rows"
    names_columns: bool = True
    """Whether to report unused columns. Off when a reward function receives all of them."""
    passed: list[str] = field(default_factory=list)
    """Files, sheets and lines that were passed over."""
    rows: int = 0
    kept: int = 0
    _unread: dict[str, bool] = field(default_factory=dict)

    def take(self, rows: Iterable[Row | RowError], read: Callable[[Row], Iterable[T]]) -> Iterator[T]:
        filtered, bad, remarks = 0, [], dict[str, list[str]]()
        wait = SECONDS_BETWEEN_LINES
        due = time.monotonic() + wait
        for row in rows:
            self.rows += 1
            try:
                if isinstance(row, RowError):
                    raise row
                found = list(read(row))
            except RowError as error:
                if not (self.skip_bad or isinstance(error, KnownFlaw)):
                    raise UserError(f"{error} (--set bad_rows=skip leaves such rows out.)") from error
                bad.append(str(error))
                continue
            self.kept, filtered = self.kept + len(found), filtered + (not found)
            if found:
                self._note_unread(row)
                for remark in row.remarks:
                    remarks.setdefault(remark, []).append(row.where)
            yield from found
            if time.monotonic() > due:
                log.info(f"Reading and checking {self.source}: {self.rows:,} {self.rows_word} so far.")
                due = time.monotonic() + (wait := min(2 * wait, 30))
        self._report_unread()
        for remark, places in remarks.items():
            log.warning(f"In {len(places):,} {self.rows_word}, {remark}: {some(places)}")
        if bad:
            log.warning(f"Skipped {len(bad):,} unusable {self.rows_word}: {some(bad)}")
        if filtered:
            log.info(f"{self.source}: the recipe's filters left out {filtered:,} {self.rows_word}.")

    def _note_unread(self, row: Row) -> None:
        """Record unused columns, except known fields that this command does not need, such as labels in `predict`."""
        if self.names_columns and (new := [name for name in row.unread() if name not in self._unread]):
            for name in row.schema.fields.keys() - {"reply"}:
                row.get(name)
            self._unread |= {name: name in row.unread() for name in new}

    def _report_unread(self) -> None:
        columns = [f"'{str(name)[:60]}'" for name, unread in self._unread.items() if unread]
        parts = [f"Columns that are not read, and so not shown to the model: {some(columns, 30)}."] * bool(columns)
        parts += [f"Passed over: {some(self.passed, 12)}."] * bool(self.passed)
        if parts:
            log.info(f"{self.source}: {' '.join(parts)}")
