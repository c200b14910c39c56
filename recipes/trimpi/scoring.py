"""A reply's accuracy: by the paper's rules on its two datasets, and by exact match or a checker on custom rows."""

import re
from decimal import Decimal
from functools import cached_property
from statistics import fmean

from ...common.grading.checkers import BUILT_IN, Checker, make_checker
from ...common.grading.objects import same_json
from ...common.grading.options import chosen_letter
from .calls import Call, Similarity, bert_score, call_scores, parse_call, parse_json, word_overlap
from .config import TrimpiSettings
from .data import Query
from .reward import boxed_answer, normalised

_AMOUNT = re.compile(r"([$€£]?) ?([+-]?(?:0|[1-9]\d*|[1-9]\d{0,2}(?:,\d{3})+)(?:\.\d+)?) ?(%?)")
"""A number with an optional currency or percent sign. With a leading zero it is an identifier, and does not match."""


def unescaped(answer: str) -> str:
    """The answer without LaTeX's wrappers and escapes. JSON is returned unchanged."""
    if parse_json(answer) is not None:
        return answer
    bare = re.sub(r"\\(?:text(?:bf|tt|it|rm)?|math(?:rm|tt|bf))\{([^{}]*)\}", r"\1", answer.replace("{,}", ","))
    return re.sub(r"\\([_%$&#{} ])", r"\1", bare).strip()


def same_answer(gold: str, answer: str) -> bool:
    """JSON and amounts by their value, and other text without regard to letter case and spacing."""
    gold, answer = unescaped(gold), unescaped(answer)
    if (value := parse_json(gold)) is not None:
        return same_json(value, parse_json(answer))

    def key(text: str) -> object:
        amount = _AMOUNT.fullmatch(text := normalised(text).replace("−", "-"))
        return (amount[1], Decimal(amount[2].replace(",", "")), amount[3]) if amount else text

    return key(gold) == key(answer)


class Scorer:
    def __init__(self, settings: TrimpiSettings) -> None:
        self.settings = settings

    @cached_property
    def checker(self) -> Checker | None:
        return make_checker(self.settings.checker) if self.settings.checker else None

    @property
    def similarity(self) -> Similarity:
        model = self.settings.similarity_model
        return bert_score(model, self.settings.similarity_layer) if model else word_overlap

    def _is_exact(self, query: Query) -> bool:
        return query.kind == "custom" and (self.settings.matching == "exact" or self.checker is not None)

    def answer(self, query: Query, text: str) -> str | None:
        """The content of the reply's box, or what the user's checker extracts."""
        if query.choices:
            return chosen_letter(text, query.choices)
        if not self._is_exact(query):
            return boxed_answer(text)
        if self.checker and self.settings.checker not in BUILT_IN:
            return self.checker.extract(text)
        answer = boxed_answer(text)
        if answer is None or self.settings.checker == "math":
            return answer
        answer = unescaped(answer)
        return answer if parse_json(answer) is None or answer.startswith(("{", "[")) else f"{{{answer}}}"

    def call_scores(self, query: Query, gold: Call, text: str) -> tuple[float, float]:
        """The name's score and the arguments'. Exact matching takes the share of both calls' arguments that agree."""
        given = parse_call(self.answer(query, text) or "")
        if not self._is_exact(query) or given is None or given.name != gold.name:
            return call_scores(gold, given, self.similarity)
        wanted, actual = gold.arguments, given.arguments
        agreed = [key in wanted and key in actual and same_json(wanted[key], actual[key]) for key in wanted | actual]
        return 1.0, fmean(agreed or [True])

    def accuracy(self, query: Query, text: str, gold: str | None = None) -> float:
        """The reply's accuracy against `gold`, by default the query's answer."""
        gold, answer = gold or query.answer or "", self.answer(query, text)
        if answer is None or query.choices:
            return float(answer == gold)
        if self._is_exact(query):
            return float(bool((self.checker.equal if self.checker else same_answer)(gold, answer)))
        if call := parse_call(gold):
            return fmean(self.call_scores(query, call, text))
        return float(normalised(answer) == normalised(gold))
