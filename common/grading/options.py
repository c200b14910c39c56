"""Multiple choice: the options as a prompt shows them, and the one that a reply settles on."""

import re
from collections.abc import Sequence
from string import ascii_uppercase as LETTERS

from .answers import after_thinking, final_answer
from .labels import DENIED_AFTER, RETRACTION

_STYLE = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}")

_LETTER = re.compile(
    r"(?i:(?:option|choice) )?(?:\(?([A-Za-z])\)?\.?$|\(([A-Z])\)|([A-Z])(?:[.:)]\s| - |,? (?:because|since|which)\b))"
)

_SECOND_LETTER = re.compile(r"(?:\b(?:or|and)\s+|[,/]\s*)(?:\([A-Z]\)|[A-Z](?:[.:)]|$))")


def lettered(choices: Sequence[str]) -> str:
    return "\n".join(f"{letter}. {text}" for letter, text in zip(LETTERS, choices, strict=False))


def bare(text: str) -> str:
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
    answer = answer.replace("\uff08", "(").replace("\uff09", ")")
    letters = LETTERS[: len(choices)]
    named = [letter for letter, option in zip(letters, choices, strict=True) if bare(option) == bare(answer)]
    if match := _LETTER.match(answer):
        letter = next(filter(None, match.groups())).upper()
        if letter in letters and not (named and match.end() < len(answer)):  # `E. coli` is an option's text.
            rest = answer[match.end() :]
            own_text = bare(rest) == bare(choices[letters.index(letter)])
            after = rest.strip().casefold().removeprefix(choices[letters.index(letter)].casefold())
            unsure = _SECOND_LETTER.search(rest) or DENIED_AFTER.match(after) or RETRACTION.search(after)
            return letter if own_text or not unsure else None
    named = named or [k for k, option in zip(letters, choices, strict=True) if bare(f"{k}({option})") == bare(answer)]
    return named[0] if len(named) == 1 else None
