"""Checkers: extracting a reply's answer and comparing it with the gold, plus the matching prompt instruction."""

import inspect
import json
import re
import traceback
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import lru_cache
from numbers import Real
from typing import Annotated, Any

from pydantic import AfterValidator

from ..settings import usercode
from ..system.errors import RunError, UserError, suggest
from .answers import AnswerFormat, after_thinking, before_answer, final_answer, marked_words, set_apart, whole_sentences
from .grader import math_grader
from .labels import HEDGE_WORDS, RETRACTION, LabelFinder, label_key, plain_text
from .objects import field_verdicts, json_in, json_value
from .options import chosen_letter
from .prose import numbers_in, offers_two_boxes, stated_letter, stated_number, states_text

_RETRACTS = re.compile(rf"{HEDGE_WORDS.pattern}|\b(?:no|not|but|wrong|incorrect)\b|n['\u2019]t\b")
_PIECE = re.compile(r".+?(?:[.!?](?=\s)|\n|\Z)\s*", re.DOTALL)


class Checker(ABC):
    instruction = ""
    """The instruction that is appended to the question."""
    template = "\n{answer}"
    """The format of a reply's final answer, for writing demonstrations."""
    hint = "The right answer is {answer}. As if you had not been told, give the reason in a sentence, then the answer."
    """Appended to the question when the model must explain a known answer."""

    @abstractmethod
    def extract(self, text: str) -> str | None:
        """The reply's answer, or None if it gives none."""

    def equal(self, gold: str, answer: str) -> bool | None:
        """None when it could not be decided."""
        return gold == answer

    def right(self, gold: str, text: str) -> bool | None:
        answer = self.extract(text)
        return False if answer is None else self.equal(gold, answer)

    def credit(self, gold: str, text: str) -> float | None:
        """1 for a right reply, and from 0 up for a wrong one where it can be partly right."""
        verdict = self.right(gold, text)
        return None if verdict is None else float(verdict)

    def working(self, gold: str, text: str) -> str:
        """The sentences before the one that gives an answer, be it right or wrong."""
        first = next((piece for piece in _PIECE.finditer(text) if self.states(gold, piece[0])), None)
        return text[: first.start() if first else None].strip()

    def states(self, gold: str, sentence: str) -> bool:
        """Whether a sentence gives an answer. If the whole sentence is extracted, it counts only if it is the gold."""
        answer = self.extract(sentence)
        return answer is not None and (plain_text(answer) != plain_text(sentence) or bool(self.equal(gold, answer)))

    def derives(self, gold: str, text: str) -> bool:
        """Whether a reply gives reasons, and then the answer."""
        return bool(self.working(gold, text) and self.right(gold, text))


class MathChecker(Checker):
    instruction = "Work through it step by step, then give the final answer in \\boxed{}."
    template = "\nThe answer is \\boxed{{answer}}."
    hint = (
        "The correct result is {answer}. Derive it step by step as if you had not been told, "
        "without mentioning this note, then give the final answer in \\boxed{}."
    )

    def __init__(self, answer_format: AnswerFormat = "marked", question: str = "") -> None:
        self.answer_format, self.question = answer_format, question

    def extract(self, text: str) -> str | None:
        marked = final_answer(text, self.answer_format)
        if self.answer_format != "plain":
            return marked
        if marked or "\\boxed" in after_thinking(text):
            return None if offers_two_boxes(text) else marked
        return stated_number(text, numbers_in(self.question))

    def equal(self, gold: str, answer: str) -> bool | None:
        return math_grader().equal(gold, answer)

    def working(self, gold: str, text: str) -> str:
        return before_answer(text)

    def derives(self, gold: str, text: str) -> bool:
        """Whether an equation ends in the gold answer. Just stating it proves nothing, since the hint supplied it."""
        return bool(re.search(rf"=[\s$]*{re.escape(gold)}(?![.,]?\d)", before_answer(text)))


class TextChecker(Checker):
    instruction = "End your reply with 'Answer:' and the answer alone."
    template = "\nAnswer: {answer}"

    def __init__(self, answer_format: AnswerFormat = "marked") -> None:
        self.answer_format = answer_format

    def extract(self, text: str) -> str | None:
        """After a marker, the answer ends with its paragraph."""
        answer = set_apart(text)
        if not answer or "```" in text or "</answer>" in text or not marked_words(after_thinking(text)):
            return answer
        first, *rest = re.split(r"\n[^\S\n]*+\n", answer, maxsplit=1)
        return answer if RETRACTION.search("".join(rest)) else first.strip()

    def equal(self, gold: str, answer: str) -> bool:
        """A remark may follow the answer, unless it takes the answer back."""
        first, *rest = re.split(r"(?<=[.!]) (?=[A-Z])|\n", answer, maxsplit=1)
        remark = "".join(rest).strip()
        remarked = " " in remark and remark.endswith((".", "!")) and not _RETRACTS.search(remark)
        if plain_text(gold) in (plain_text(answer), plain_text(first) if remarked else None):
            return True
        return self.answer_format == "plain" and states_text(answer, gold)

    def right(self, gold: str, text: str) -> bool | None:
        return super().right(gold, text) or plain_text(gold) == plain_text(set_apart(text) or "")


class ChoiceChecker(Checker):
    """One of a fixed set of labels. A reply that offers several, or denies one, has no answer."""

    instruction = "Which label fits? Reply with the label alone."

    def __init__(self, labels: Sequence[str]) -> None:
        self.finder = LabelFinder(labels)

    def extract(self, text: str) -> str | None:
        visible = after_thinking(text)
        marked = marked_words(visible)
        return self.finder.find(marked or visible, bool(marked))

    def equal(self, gold: str, answer: str) -> bool:
        return label_key(gold) == label_key(answer)

    def states(self, gold: str, sentence: str) -> bool:
        return bool(self.extract(sentence) or any(self.finder.mentions(sentence)))


class OptionChecker(Checker):
    """The letter of one of a row's own options."""

    instruction = "Reply with the letter of the right option."
    template = "\nAnswer: {answer}"

    def __init__(self, options: Sequence[str], answer_format: AnswerFormat = "marked") -> None:
        self.options, self.answer_format = options, answer_format

    def extract(self, text: str) -> str | None:
        letter = chosen_letter(text, self.options)
        return stated_letter(text, self.options) if letter is None and self.answer_format == "plain" else letter

    def states(self, gold: str, sentence: str) -> bool:
        """Only an explicit choice counts, since reasoning often mentions an option's text."""
        return chosen_letter(sentence, self.options) is not None


class JsonChecker(Checker):
    instruction = "Reply with JSON alone."

    def extract(self, text: str) -> str | None:
        found = json_in(text)
        return found and json.dumps(json_value(found), ensure_ascii=False, sort_keys=True)

    def equal(self, gold: str, answer: str) -> bool:
        return self._share(gold, answer) == 1

    def credit(self, gold: str, text: str) -> float:
        return self._share(gold, self.extract(text))

    def _share(self, gold: str, answer: str | None) -> float:
        """The fraction of correct fields, among all fields of the gold and the answer."""
        try:
            right, invented = field_verdicts(gold, answer)
        except ValueError:
            return 0.0
        return sum(right.values()) / (len(right) + invented)

    def working(self, gold: str, text: str) -> str:
        start = re.search(r"```|[\[{]", text)
        return whole_sentences(text[: start.start()]) if start else super().working(gold, text)


class CustomChecker(Checker):
    """Wraps the user's checker, which has `extract` and `equal`, and optionally `instruction`, `template`, `hint`."""

    def __init__(self, spec: str) -> None:
        self.spec, self.checker = spec, usercode.load(spec, "checker")
        if inspect.isclass(self.checker):
            self.checker = self._call("constructor", self.checker)
        if not all(callable(getattr(self.checker, name, None)) for name in ("extract", "equal")):
            raise UserError(f"checker {spec} needs the functions extract(text) and equal(gold, answer). Add them.")
        for name in ("instruction", "template", "hint"):
            setattr(self, name, getattr(self.checker, name, getattr(self, name)))
        if "{answer}" not in self.template:
            raise UserError(f"checker {spec}: its template must contain {{answer}}.")

    def _call(self, name: str, function: Any, *arguments: str) -> Any:
        try:
            result = function(*arguments)
        except SystemExit as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            fix = f"Return a value in place of leaving at {place.filename}, line {place.lineno}."
            raise self._mistake("tried to exit in", name, arguments, fix) from error
        except Exception as error:
            fix = f"Correct it.\n{usercode.user_traceback(error)}"
            raise self._mistake("failed in", name, arguments, fix) from error
        if inspect.iscoroutine(result) or inspect.isgenerator(result):
            result.close()
            raise self._mistake("gave no value from", name, arguments, "Make it a plain function that returns one.")
        return result

    def _mistake(self, what: str, name: str, arguments: Sequence[str], fix: str) -> RunError:
        shown = ", ".join(repr(argument[:200]) for argument in arguments)
        return RunError(f"The checker {self.spec} {what} {name}({shown}). {fix}")

    def extract(self, text: str) -> str | None:
        answer = self._call("extract", self.checker.extract, text)
        return None if answer is None else str(answer)

    def _share(self, gold: str, answer: str) -> float | None:
        verdict = self._call("equal", self.checker.equal, gold, answer)
        verdict = verdict.tolist() if hasattr(verdict, "tolist") else verdict
        if verdict is not None and not (isinstance(verdict, Real) and 0 <= float(verdict) <= 1):
            fix = "Return True, False, a number from 0 to 1 for partial credit, or None if it cannot be decided."
            raise self._mistake(f"returned {repr(verdict)[:80]} from", "equal", (gold, answer), fix)
        return None if verdict is None else float(verdict)

    def equal(self, gold: str, answer: str) -> bool | None:
        share = self._share(gold, answer)
        return None if share is None else share == 1

    def credit(self, gold: str, text: str) -> float | None:
        answer = self.extract(text)
        return 0.0 if answer is None else self._share(gold, answer)


BUILT_IN: dict[str, type[Checker]] = {
    "math": MathChecker,
    "choice": ChoiceChecker,
    "text": TextChecker,
    "json": JsonChecker,
}


def _named(name: str) -> str:
    if name not in BUILT_IN and ":" not in name:
        raise ValueError(f"'{name}' is no checker. {suggest(name, [*BUILT_IN, 'FILE.py:NAME'])}".removesuffix("."))
    return usercode.anchored(name)


CheckerName = Annotated[str, AfterValidator(_named)]


def make_checker(
    name: str, answer_format: AnswerFormat = "marked", labels: Sequence[str] = (), question: str = ""
) -> Checker:
    """The checker that the setting names. The user's own is loaded here."""
    if name == "math":
        return MathChecker(answer_format, question)
    if name == "text":
        return TextChecker(answer_format)
    if name == "choice":
        return _choice_checker(tuple(labels))
    return BUILT_IN[name]() if name in BUILT_IN else CustomChecker(name)


_choice_checker = lru_cache(maxsize=8)(ChoiceChecker)
