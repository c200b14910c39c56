"""Detecting position bias: a judge that picks a reply by its position rather than its content."""

from collections.abc import Iterable

from ..system.errors import UserError

VERDICTS_NEEDED = 24
"""With shuffled replies, an unbiased judge almost never picks the same position this many times."""


class PositionCheck:
    def __init__(self, judge: str, fix: str) -> None:
        self.judge, self.fix = judge, fix
        self.verdicts = 0
        self.always: set[str] | None = None
        """The positions that every winner so far has had."""

    def add(self, winners: Iterable[set[str]]) -> None:
        """Record each winner's position, as names such as `number 2` and `last`. Raises if it never varies."""
        for position in winners:
            self.verdicts += 1
            self.always = position if self.always is None else self.always & position
        if self.always and self.verdicts >= VERDICTS_NEEDED:
            raise UserError(
                f"{self.judge} picked the reply shown {min(self.always)} in all its {self.verdicts:,} verdicts, "
                f"whatever the replies said, so its reward means nothing. {self.fix}"
            )
