"""A `label` that rates a row's reply, and so is no answer to its question."""

import re
from collections.abc import Callable
from contextlib import suppress
from itertools import islice

from ..grading.answers import after_thinking, final_answer
from ..rows.row import Row, RowError
from ..system.errors import UserError

ROWS_SEEN = 200
_DOWN = r"false|no|bad|wrong|incorrect|rejected|undesirable|(thumbs?[ _-])?down|👎|-1|0"
_UP = r"true|yes|good|right|correct|chosen|accepted|desirable|(thumbs?[ _-])?up|👍|10|\d(\.\d+)?"


def _rating(row: Row, reply: str | None, pattern: str = f"{_DOWN}|{_UP}") -> bool:
    """Whether the label could be a rating, and the reply does not give it as its answer."""
    if reply is None or row.column("answer") != "label" or "answer" in row.schema.columns:
        return False
    label = str(row.get("answer")).strip().lower().removesuffix(".0")
    given = (final_answer(reply, "any") or "", after_thinking(reply))
    gives = any(re.match(rf"\W*{re.escape(label)}(?!\w|\.\d)", text.lower()) for text in given)
    return not gives and bool(re.fullmatch(pattern, label))


def is_rated_down(row: Row, reply: str | None) -> bool:
    return _rating(row, reply, _DOWN)


def refuse_ratings(row: Row, reply_of: Callable[[Row], str | None]) -> None:
    """Decided once for a file, since a right answer may stand beside a few wrong replies."""
    settled = row.origin.settled if row.origin else {}
    if row.column("answer") != "label" or "ratings" in settled:
        return
    verdicts = []
    for sampled_row in islice(row.origin.rows(), ROWS_SEEN) if row.origin else [row]:
        with suppress(RowError):
            verdicts.append(_rating(sampled_row, reply_of(sampled_row)))
    if 2 * sum(verdicts) > len(verdicts):
        raise UserError(
            f"{row.source}: 'label' seems to rate each row's reply, and not to answer its question. To learn from the "
            "replies, keep the good rows and remove that column. If it is the answer, say --set columns.answer=label."
        )
    settled["ratings"] = False
