"""`{column}` placeholders in prompt templates."""

import re
from collections.abc import Collection, Mapping
from functools import lru_cache

from ..rows.cells import is_blank, json_text, normal, unpacked
from ..rows.row import ADDED_TO_PROMPT, Row

OURS = ("question", "choices", "labels", "fields")
"""The placeholders that the task fills, rather than a column."""
_SLOT = re.compile(r"(?P<tex>\\[a-zA-Z]+(?:\{\w*\})*?|[_^])?(?P<escape>\{)?\{(?P<name>[^\W\d][\w -]*)\}(?(escape)\})")
_LABELS = ("answer", "answer_key", "other_answers", "solution")


def _is_slot(match: re.Match[str]) -> bool:
    return not (match["tex"] or match["escape"] or match["name"] in OURS)


@lru_cache(maxsize=64)
def slots_in(wording: str | None, *others: str) -> tuple[str, ...]:
    """The columns that a template refers to. `{{name}}` and arguments of LaTeX commands are not placeholders."""
    return tuple(m["name"] for m in _SLOT.finditer(wording or "") if _is_slot(m) and m["name"] not in others)


def filled(wording: str, values: Mapping[str, object]) -> str:
    """Fill the placeholders in one pass, so that braces inside a value stay as they are."""

    def fill(match: re.Match[str]) -> str:
        slot = f"{{{match['name']}}}"
        is_builtin = match["name"] in OURS or (match["name"] == "answer" and "answer" in values)
        if match["escape"] and not match["tex"] and not is_builtin:
            return slot
        return match[0].replace(slot, str(values.get(match["name"], slot)))

    return _SLOT.sub(fill, wording)


def escaped(wording: str, *others: str) -> str:
    """Escape a template's column placeholders, so that their braces reach the model literally."""

    def escape(match: re.Match[str]) -> str:
        return match[0] if match["tex"] or match["name"] in (*OURS, *others) else f"{{{match[0]}}}"

    return _SLOT.sub(escape, wording)


def slot_values(row: Row, slots: Collection[str]) -> dict[str, str]:
    """The placeholders' values. A column used here is blanked in the row, so it is not also added to the question."""
    values = {}
    stored = [
        mapping
        for name in ("columns", "prompt_values")
        if slots and isinstance(mapping := unpacked(row.get(name)), dict)
    ]
    cells = {normal(name): cell for mapping in stored for name, cell in mapping.items()}
    for slot in dict.fromkeys(slots):
        name, literal = normal(slot), f"write {{{{{slot}}}}} for the braces themselves"
        if name == "answer" or name in map(row.column, _LABELS):
            raise row.error(f"{{{slot}}} in the prompt would give the answer away. Remove it, or {literal}.")
        if name not in row.values and name not in cells:
            if " " in slot:  # Such as {your reasons}
                continue
            columns = ", ".join(row.values)[:200]
            raise row.error(
                f"the prompt has {{{slot}}}, which is none of its columns ({columns}). Name one, or {literal}."
            )
        cell = row.values[name] if name in row.values else cells[name]
        values[slot] = (
            "" if is_blank(cell) else json_text(cell) if isinstance(cell, dict | list) else row.as_text(cell, slot)
        )
        if name in map(row.column, ADDED_TO_PROMPT) and row.column("question") not in (None, name):
            row.values[name] = None
    return values
