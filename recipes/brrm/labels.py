"""Which response a row's label prefers."""

import re
from string import ascii_lowercase

from ...common.data.conventions import FROM_0, FROM_1, Readings, meaning
from ...common.rows.cells import normal
from ...common.rows.row import Row
from ...common.system.errors import UserError

_TIE = re.compile(r"(tie|draw|equal|same|both|neither|a=b)(_.*)?")
_WORDS = {"first": 1, "left": 1, "a>b": 1, "a>>b": 1, "second": 2, "right": 2, "b>a": 2, "b>>a": 2}
_ONE_HOT = ("winner_model_a", "winner_model_b", "winner_tie")


def response_fields(row: Row) -> tuple[str, ...]:
    if row.has("responses"):
        return ("responses",)
    numbered = [f"response_{number}" for number in range(10)]
    fields = numbered[:2] if row.has("response_0") else numbered[1:3]
    return (*fields, *filter(row.has, numbered[numbered.index(fields[-1]) + 1 :]))


def is_one_hot(row: Row) -> bool:
    return all(name in row.values for name in _ONE_HOT[:2])


def _labels(row: Row) -> list[str]:
    return [normal(text).removesuffix(".0") for text in row.texts("preferred")]


def _named(row: Row, label: str, count: int) -> int | None:
    """The response that a non-numeric label names: `B`, `model_b`, `second`, or the name of a response's column."""
    columns = [row.column(name) for name in response_fields(row)]
    if label in columns and len(columns) > 1:
        return columns.index(label) + 1
    bare = re.sub(r"^(model|response|answer|output|option|assistant)_?", "", label).strip("[]()")
    words = _WORDS | {letter: number for number, letter in enumerate(ascii_lowercase[:count], 1)}
    return words.get(bare) or (
        int(bare) if bare != label and bare in ("1", "2") and not row.has("response_0") else None
    )


def _readings(row: Row) -> Readings:
    """The preferred responses under each way of counting (from 0, from 1) that keeps numeric labels in range."""
    labels, fields = _labels(row), response_fields(row)
    if not (labels and all(re.fullmatch(r"[0-9]{1,4}", label) for label in labels)):
        return {}
    count = len(row.items("responses")) if len(fields) == 1 else len(fields)
    shifts = {FROM_0: 1, FROM_1: 0} if row.origin else {FROM_1: 0}
    found = {way: sorted({int(label) + shift for label in labels}) for way, shift in shifts.items()}
    return {way: numbers for way, numbers in found.items() if numbers[0] >= 1 and numbers[-1] <= count}


def _likely_base(row: Row) -> list[str]:
    """Whether labels count from 0 or 1, as numbered columns (or the field that `prepare` writes) suggest."""
    first = row.column(response_fields(row)[0]) or ""
    if first.endswith("0"):
        return [FROM_0]
    return [FROM_1] if first.endswith("1") or (first, row.column("preferred")) == ("responses", "preferred") else []


def preferred(row: Row, count: int) -> list[int] | None:
    """The preferred numbers, from 1, of a row that lists its responses. None for a tie."""
    if row.has("overall_preference"):
        margin = row.integer("overall_preference")
        return [1 if margin < 0 else 2] if margin else None
    if is_one_hot(row) and not row.has("preferred"):
        won = [row.text(name, "0").lower() in ("1", "1.0", "true") for name in _ONE_HOT]
        return None if won[2] or won[0] == won[1] else [1 + won[1]]
    row.need("preferred")
    labels = _labels(row)
    if len(labels) == 1 and _TIE.fullmatch(labels[0]):
        return None
    named = [_named(row, label, count) for label in labels]
    if all(named):
        return sorted(set(filter(None, named)))
    base = row.schema.conventions.get("label_base")
    if labels == ["0"] and base is None and row.origin and (row.column(response_fields(row)[0]) or "").endswith("1"):
        raise UserError(
            f"{row.where}: '{row.column('preferred')}' is 0, but the responses are numbered from 1 to {count}. If 0 "
            "is the first response, give --set label_base=0. If it is a tie, write tie."
        )
    is_prepared = next(iter(row.original)) == "id" and isinstance(row.original.get("preferred"), list)
    numbers = _readings(row).get(FROM_1) if is_prepared and base == 0 else None
    if numbers := numbers or meaning(row, "preferred", _readings, lambda: _likely_base(row)):
        return list(numbers)
    raise row.error(
        f"'preferred' is {', '.join(labels)[:60]}. Number the responses from 1 to {count}, or write A, B or tie."
    )


def strength(row: Row) -> int | None:
    name = "overall_preference" if row.has("overall_preference") else "strength"
    if not row.has(name):
        return None
    value = abs(row.integer(name)) if name == "overall_preference" else row.integer(name)
    if not 1 <= value <= 3:
        raise row.error(f"'{name}' is {row.text(name)}. Give a strength from 1 to 3.")
    return value
