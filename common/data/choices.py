"""Multiple-choice rows in their public schemas: ARC, MMLU, MedQA, MedXpertQA, MathVision, GPQA and plain tables.

Whatever a file calls its options, they are shown to the model as A, B, C and so on.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import takewhile
from string import ascii_uppercase as LETTERS

from ..grading.options import bare
from ..rows.cells import is_blank
from ..rows.row import Row
from ..system.seeds import derive
from .conventions import EITHER, FROM_0, FROM_1, LETTER, TEXT, Readings, meaning
from .math import MATH_FIELDS

PLURAL = ("answers", "golden_answers", "gold_answers", "reference_answers", "possible_answers", "accepted_answers")
CHOICE_FIELDS = {
    "choices": ("options", "answer_choices", "answer_options", "endings", "question.choices"),
    "answer": (*MATH_FIELDS["answer"], "final_decision", "correct_option", "correct_choice", "cop", "correct", *PLURAL),
    "answer_key": ("answerkey", "answer_idx", "answer_index", "answer_letter", "correct_index", "correct_letter"),
}
_NUMBERS = [str(number) for number in range(len(LETTERS) + 1)]
_COLUMN_STEMS = dict.fromkeys(("option", "choice", "opt", "op", "alternative", "ending"), 2) | {"answer": 3, "": 3}
"""Prefixes of per-option columns, with the minimum count: `a` and `b` alone are more likely operands."""
_WRONG_OPTION = re.compile(r"(incorrect_answer|wrong_answer|distractor)(_?\d|s)")
_LABEL_PREFIX = re.compile(r"(?s)\(?([A-Za-z](?= ?\))|[A-Za-z](?=[.:]\s| - )|\d\d?(?=[.)]\s)) ?[.:)-]\s*(\S.*)")


def _labelled(row: Row) -> list[tuple[str, str]]:
    """Each option as (the file's label for it, text). The label may be empty."""
    value = row.nested("choices")
    pairs: list[tuple[object, object]]
    if value is None:
        pairs = _from_columns(row)
    elif isinstance(value, dict) and isinstance(texts := value.get("text"), list):  # ARC
        labels = value.get("label") or [""] * len(texts)
        if not isinstance(labels, list) or len(labels) != len(texts):
            raise row.error("'choices' must have one label for each text. Correct it.")
        pairs = list(zip(labels, texts, strict=True))
    elif isinstance(value, dict):  # A table format pads shorter rows with nulls.
        pairs = [(label, text) for label, text in value.items() if text is not None]
    elif isinstance(value, list | tuple):
        pairs = [
            (
                item.get("label", item.get("letter", item.get("key", ""))),
                item.get("text", item.get("content", item.get("value"))),
            )
            if isinstance(item, dict)
            else ("", item)
            for item in value
        ]
    elif len(parts := _split(row.text("choices"))) > 1:
        pairs = [("", part) for part in parts]
    else:
        raise row.error(f"'choices' must be a list such as [\"red\", \"blue\"], not '{str(value)[:60]}'.")
    if len(pairs) == 1 or len(pairs) > len(LETTERS):
        raise row.error(f"'choices' holds {len(pairs):,}. Give from 2 to {len(LETTERS)} options, or none.")
    if any(is_blank(text) for _, text in pairs):
        raise row.error("one of the 'choices' is empty. Fill it in or remove it.")
    pairs_as_text = [(row.as_text(label, "choices"), row.as_text(text, "choices")) for label, text in pairs]
    return _without_label_prefixes(pairs_as_text)


def _split(text: str) -> list[str]:
    """Options typed into one cell: as `A) … B) …`, a line each, or between `|`."""
    parts = re.split(r"[,;]?\s+(?=\(?[B-Jb-j] ?[.)]\s)|[,;]\s*(?=\(?[B-Jb-j] ?\))", text)
    if all(label for label, _ in _without_label_prefixes([("", part) for part in parts])):
        return parts
    return [] if text[0] in "[{|" else text.split("\n" if "\n" in text else "|")


def _without_label_prefixes(pairs: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """`A) 19`, `B) 21` → 19, 21. Only when every option is labelled in order, since `E. coli` is a text."""
    found = list(takewhile(bool, (_LABEL_PREFIX.fullmatch(text) for _, text in pairs)))
    labels = [match[1].upper() for match in found if match]
    if labels in (list(LETTERS[: len(pairs)]), _NUMBERS[1 : len(pairs) + 1]):
        return [(match[1], match[2]) for match in found if match]
    return pairs


@lru_cache(maxsize=64)
def _option_columns(names: tuple[str, ...]) -> list[str]:
    """Columns named A, B, … or option_a, OptionB, … or choice1, choice_2, …"""
    for stem, fewest in _COLUMN_STEMS.items():
        for ends in (LETTERS.lower(), _NUMBERS, _NUMBERS[1:]) if stem else (LETTERS.lower(),):
            for joint in ("_", ""):
                if len(found := list(takewhile(names.__contains__, (stem + joint + end for end in ends)))) >= fewest:
                    return found
    return []


def _lists_wrong_options(row: Row) -> bool:
    return "correct_answer" in row.values and any(map(_WRONG_OPTION.fullmatch, row.values))


def _from_columns(row: Row) -> list[tuple[object, object]]:
    cells = row.values
    if _lists_wrong_options(row):  # GPQA, SciQ, Open Trivia
        wrong = [name for name in cells if _WRONG_OPTION.fullmatch(name)]
        texts = [
            cells["correct_answer"],
            *(text for name in wrong for text in (row.items(name) if name[-1] == "s" else [cells[name]])),
        ]
        # Ordered by the texts alone, so that the order says nothing about which is correct.
        texts = sorted(row.as_text(text, "choices") for text in texts if not is_blank(text))
        return [("", text) for text in sorted(texts, key=lambda text: derive(texts, text))]
    texts = [cells[name] for name in _option_columns(tuple(cells))]
    while texts and is_blank(texts[-1]):
        texts.pop()
    return [("", text) for text in texts]


def choices_of(row: Row) -> list[str]:
    """The options' texts in the order shown. Empty for a free-form question."""
    return [text for _, text in _labelled(row)]


def _gold(row: Row) -> tuple[str, str]:
    """The field that holds the label, and the label. That is empty in a row without one."""
    field = "answer_key" if row.has("answer_key") else "answer"
    value = row.get(field)
    if (
        isinstance(value, str)
        and isinstance(listed := row.nested(field), list)
        and value.strip() not in choices_of(row)
    ):
        value = listed
    given = [row.as_text(item, field) for item in (value if isinstance(value, list) else [value]) if item is not None]
    if len(given) > 1:
        raise row.error(f"'{field}' names {len(given)} options. Keep one.")
    return field, "".join(given)


def _readings(row: Row, implied: Sequence[str] = ()) -> Readings:
    pairs, (_, gold) = _labelled(row) or [("", text) for text in implied], _gold(row)
    if not (pairs and gold):
        return {}
    letters, texts, found = LETTERS[: len(pairs)], [text for _, text in pairs], {}
    same = [i for i, text in enumerate(texts) if text == gold]
    if same := same or [i for i, text in enumerate(texts) if bare(text) == bare(gold)]:
        found[TEXT] = letters[same[0]]
    labelled = _LABEL_PREFIX.fullmatch(gold)
    name = labelled[1] if labelled and bare(labelled[2]) in map(bare, texts) else gold
    name = re.sub(r"(?i)^(option|choice|answer)[ _]?(?=.$)", "", name).strip("().").upper()
    columns = [column.upper().replace("_", "") for column in _option_columns(tuple(row.values))[: len(pairs)]]
    spelled = re.sub(r"[ _]", "", gold).upper()
    for key, names in ((name, [label.upper() for label, _ in pairs]), (name, list(letters)), (spelled, columns)):
        if key and key in names:
            found.setdefault(LETTER, letters[names.index(key)])
    if len(set(found.values())) == 1:
        found[EITHER] = next(iter(found.values()))
    if index := re.fullmatch(r"([0-9]{1,2})(\.0+)?", gold):
        for way, place in ((FROM_0, int(index[1])), (FROM_1, int(index[1]) - 1)):
            if 0 <= place < len(pairs) and (row.origin or way == FROM_0):
                found[way] = letters[place]
    return found


def _usual(row: Row, field: str) -> list[str]:
    """The answer conventions that the row's layout implies, if it is a known layout."""
    columns = _option_columns(tuple(row.values))
    if columns and columns[0][-1] in "01" and not any(re.fullmatch(r"[\d.]+", text) for text in choices_of(row)):
        return [(FROM_0, FROM_1)[int(columns[0][-1])]]
    if field == "answer_key" or {"subject", "choices"} <= row.values.keys():  # MMLU
        return [LETTER, FROM_0]
    is_prepared = next(iter(row.original)) == "id" and isinstance(row.original.get("choices"), list)
    return [LETTER] if is_prepared or any(label for label, _ in _labelled(row)) else []


def gold_letter(row: Row, choices: Sequence[str]) -> str | None:
    """The correct option's letter, or None for a row without a label.

    A label is a letter or the file's own name for an option, an option's text, or its index: one of them in each file.
    """
    field, gold = _gold(row)
    if not gold:
        return None
    if _lists_wrong_options(row) or not _labelled(row):  # The layout gives the text, as PubMedQA's does.
        letter = _readings(row, choices).get(TEXT)
    else:
        letter = meaning(row, field, _readings, lambda: _usual(row, field))
    if letter:
        return str(letter)
    raise row.error(
        f"the answer '{row.checked(gold, field)[:60]}' is none of the {len(choices)} choices. Write a letter from A to "
        f"{LETTERS[len(choices) - 1]}, the option's text, or its index from 0, in the same way in every row."
    )
