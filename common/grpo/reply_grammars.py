"""The grammars of the question task: a label, an option's letter, or JSON of a schema."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from string import ascii_uppercase
from typing import Any

from ..data.questions import Question
from ..grading.labels import label_key
from ..grading.objects import json_value, schema_of
from ..grammar import ANY_ORDER, Grammar, GrammarError, in_schema_order
from ..system.errors import log
from .config import QuestionSettings

_ASKS_FOR_WORKING = re.compile(
    r"(?i)step.by.step|\b(reasoning|(?<!you )think|explain|justify)|(^|[\n.,}] ?)reason|\\boxed"
)


def _wording(problem: Question, settings: QuestionSettings) -> str:
    return (settings.choice_prompt if problem.choices else settings.prompt) or ""


def asks_for_working(problem: Question, settings: QuestionSettings) -> bool:
    """Whether the prompt asks for text outside a `<think>` block, which confining the reply would forbid."""
    wording = _wording(problem, settings)
    return "<think>" not in wording and bool(_ASKS_FOR_WORKING.search(wording))


def confines_labels(given: Mapping[str, Any]) -> bool:
    """Whether, by the settings that the user gave, every reply will be a label and nothing else."""
    reasons = _ASKS_FOR_WORKING.search(f"{given.get('prompt')}. {given.get('choice_prompt')}")
    confined = given.get("constrain", not given.get("reward")) and not given.get("reply_pattern")
    return given.get("checker") == "choice" and bool(confined) and not reasons


def grammar_of(problem: Question, settings: QuestionSettings) -> Grammar | None:
    thinks = "<think>" in f"{_wording(problem, settings)}{problem.messages()}" or settings.teaches_reasoning
    if problem.tools and not settings.plays:  # The answer is then itself a call.
        return None
    if problem.choices:
        return _one_of(tuple(ascii_uppercase[: len(problem.choices)]), thinks)
    if settings.checker == "choice" and settings.labels:
        return _one_of(tuple(settings.labels), thinks)
    return _of_schema(json.dumps(settings.reply_schema), thinks) if settings.reply_schema else None


@lru_cache(maxsize=64)
def _one_of(labels: tuple[str, ...], thinks: bool) -> Grammar:
    return replace(Grammar.one_of(labels), thinks=thinks)


@lru_cache(maxsize=64)
def _of_schema(schema: str, thinks: bool) -> Grammar:
    return replace(Grammar.of_schema(json.loads(schema)), thinks=thinks)


def infer_schema(answers: list[Any], settings: QuestionSettings) -> None:
    """Set `reply_schema` to the one that the answers share. If no grammar can hold it, the default is turned off."""
    settings.reply_schema = schema = schema_of(answers)
    order = list(schema.get("properties", ()))
    if schema["type"] == ["object"] and any(list(item) != [key for key in order if key in item] for item in answers):
        schema[ANY_ORDER] = bool(order)  # Their order probably follows the text, which is the easiest to extract in.
    if settings.constrain is None and not settings.reply_pattern:
        try:
            Grammar.of_schema(settings.reply_schema)
        except GrammarError:
            log.warning("Replies are not confined, since the answers have too many different fields for a grammar.")
            settings.reply_schema, settings.constrain = None, False


@lru_cache(maxsize=64)
def _spellings(labels: tuple[str, ...]) -> dict[str, str]:
    return {label_key(label): label for label in labels}


def gold_reply(problem: Question, settings: QuestionSettings) -> str | None:
    """A right answer, spelled as the grammar would write it. None for an unknown label, which no reply can match."""
    golds: list[Any] = problem.golds()
    if settings.checker == "choice" and not problem.choices:
        spellings = _spellings(tuple(settings.labels))
        return next((spellings[key] for key in map(label_key, golds) if key in spellings), None)
    if golds and settings.checker == "json" and not problem.choices:
        return json.dumps(in_schema_order(json_value(golds[0]), settings.reply_schema), ensure_ascii=False)
    return problem.answer if problem.choices else None
