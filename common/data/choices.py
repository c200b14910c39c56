"""Multiple-choice rows in their public schemas: ARC, MMLU, MedQA, MedXpertQA, MathVision, GPQA and plain tables.

Whatever a file calls its options, they are shown to the model as A, B, C and so on.
"""

import re
from collections.abc import Sequence
from itertools import takewhile
from string import ascii_uppercase as LETTERS

from ..grading.answers import after_thinking, final_answer
from ..seeds import derive
from .math import MATH_FIELDS
from .rows import Row, is_blank

CHOICE_FIELDS = {
    "choices": ("options", "answer_choices"),
    "answer": (*MATH_FIELDS["answer"], "correct_answer", "final_decision"),
    "answer_key": ("answerkey", "answer_idx", "answer_index", "answer_letter"),
}
_STYLE = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}")
_LETTER = re.compile(
    r"(?i:(?:option|choice) )?(?:\(?([A-Za-z])\)?\.?$|\(([A-Z])\)|([A-Z])(?:[.:)]\s| - |,? (?:because|since|which)\b))"
)
_SECOND_LETTER = re.compile(r"(?:\b(?:or|and)\s+|[,/]\s*)(?:\([A-Z]\)|[A-Z](?:[.:)]|$))")


def _labelled(row: Row) -> list[tuple[str, str]]:
    """Each option after the file's own label for it, which may be empty."""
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
            (item.get("label", item.get("letter", "")), item.get("text", item.get("content")))
            if isinstance(item, dict)
            else ("", item)
            for item in value
        ]
    else:
        raise row.error(f"'choices' must be a list such as [\"red\", \"blue\"], not '{str(value)[:60]}'.")
    if len(pairs) == 1 or len(pairs) > len(LETTERS):
        raise row.error(f"'choices' holds {len(pairs):,}. Give from 2 to {len(LETTERS)} options, or none.")
    if any(is_blank(text) for _, text in pairs):
        raise row.error("one of the 'choices' is empty. Fill it in or remove it.")
    return [(row.as_text(label, "choices"), row.as_text(text, "choices")) for label, text in pairs]


def _from_columns(row: Row) -> list[tuple[object, object]]:
    """GPQA's four columns, or columns named A, B, … or option_a, option_b, …"""
    cells = row.values
    if "incorrect_answer_1" in cells:
        texts = [cells[name] for name in cells if re.fullmatch(r"correct_answer|incorrect_answer_\d", name)]
        # Ordered by the texts alone, so that the order says nothing about which is correct.
        texts = sorted(row.as_text(text, "choices") for text in texts if not is_blank(text))
        return [("", text) for text in sorted(texts, key=lambda text: derive(texts, text))]
    for prefix in ("option_", "choice_", ""):
        names = list(takewhile(cells.__contains__, (prefix + letter for letter in LETTERS.lower())))
        if len(names) >= (2 if prefix else 3):  # Columns `a` and `b` alone are more likely operands.
            while names and is_blank(cells[names[-1]]):
                names.pop()
            return [("", cells[name]) for name in names]
    return []


def choices_of(row: Row) -> list[str]:
    """The options' texts in the order shown. Empty for a free-form question."""
    return [text for _, text in _labelled(row)]


def gold_letter(row: Row, choices: Sequence[str]) -> str | None:
    """The correct option's letter, or None for a row without a label.

    A label is the file's own name for an option, a letter, an option's text, or its index from 0.
    """
    field = "answer_key" if row.has("answer_key") else "answer"
    given = row.texts(field) if isinstance(row.get(field), list) else [row.text(field, "")]
    if not any(given):
        return None
    if len(given) > 1:
        raise row.error(f"'{field}' names {len(given)} options. Keep one.")
    gold, letters = given[0], LETTERS[: len(choices)]
    same = [i for i, text in enumerate(choices) if text == gold]
    same = same or [i for i, text in enumerate(choices) if _plain(text) == _plain(gold)]
    if "incorrect_answer_1" in row.values and same:
        return letters[same[0]]
    for names in ([label.upper() for label, _ in _labelled(row)], list(letters)):
        if (name := gold.strip("().").upper()) and name in names:
            return letters[names.index(name)]
    if re.fullmatch(r"[0-9]{1,2}", gold) and int(gold) < len(choices):
        # MMLU, known by its `subject` column, always means the index.
        if same and int(gold) not in same and field == "answer" and "subject" not in row.values:
            raise row.error(
                f"the answer {gold} could be option {letters[same[0]]} by its text or {letters[int(gold)]} "
                "by its index. Write the letter, or name the column answer_index."
            )
        return letters[int(gold)]
    if same:
        return letters[same[0]]
    raise row.error(
        f"the answer '{gold[:60]}' is none of the {len(choices)} choices. "
        f"Write a letter from A to {letters[-1]}, the option's text, or its index from 0."
    )


def lettered(choices: Sequence[str]) -> str:
    return "\n".join(f"{letter}. {text}" for letter, text in zip(LETTERS, choices, strict=False))


def _plain(text: str) -> str:
    return re.sub(r"[\s$*~]", "", _STYLE.sub(r"\1", text)).casefold().removesuffix(".")


def chosen_letter(text: str, choices: Sequence[str]) -> str | None:
    """The one option that a reply settles on, by letter or by text. None if it names none, or hedges."""
    text = re.sub(r"(?i)(\banswer(?: is)?:?)[ *]*\n\s*", r"\1 ", after_thinking(text)).strip()
    answer = final_answer(text)
    if answer is None or text.startswith("A:"):  # The reply itself may be, or open with, the option.
        if len(re.findall(r"(?m)^\(?[A-Z][.:)]", text)) > 1:
            return None
        answer = text.partition("\n")[0]
    answer = _STYLE.sub(r"\1", answer).replace("*", "").replace("\\ ", " ").strip(" $")
    letters = LETTERS[: len(choices)]
    named = [letter for letter, option in zip(letters, choices, strict=True) if _plain(option) == _plain(answer)]
    if match := _LETTER.match(answer):
        letter = next(filter(None, match.groups())).upper()
        if letter in letters and not (named and match.end() < len(answer)):  # `E. coli` is an option's text.
            rest = answer[match.end() :]
            own_text = _plain(rest) == _plain(choices[letters.index(letter)])
            return letter if own_text or not _SECOND_LETTER.search(rest) else None
    named = named or [
        k for k, option in zip(letters, choices, strict=True) if _plain(f"{k}({option})") == _plain(answer)
    ]
    return named[0] if len(named) == 1 else None
