"""Noticing a judge that goes by where a reply stands, and not by what it says."""

from collections.abc import Iterable

from ..system.errors import UserError

VERDICTS_NEEDED = 24
"""In a shuffled or swapped order, a judge that reads the replies hardly ever keeps to one position so long."""


class PositionCheck:
    def __init__(self, judge: str, fix: str) -> None:
        self.judge, self.fix = judge, fix
        self.verdicts = 0
        self.always: set[str] | None = None
        """The positions that every winner so far has had."""

    def add(self, winners: Iterable[set[str]]) -> None:
        """Each winner's position, by all its names, such as `number 2` and `last`. Raises where they never vary."""
        for position in winners:
            self.verdicts += 1
            self.always = position if self.always is None else self.always & position
        if self.always and self.verdicts >= VERDICTS_NEEDED:
            raise UserError(
                f"{self.judge} picked the reply shown {min(self.always)} in all its {self.verdicts:,} verdicts, "
                f"whatever the replies said, so its reward means nothing. {self.fix}"
            )
