"""The grammar of a reply: any thinking, then one box with an option's letter, a case, a call, a label or JSON."""

import json
from collections.abc import Sequence
from functools import lru_cache
from string import ascii_uppercase
from typing import Any

from ...common.grading.checkers import BUILT_IN
from ...common.grading.labels import label_key
from ...common.grading.objects import schema_of
from ...common.grammar import Grammar, in_schema_order, json_rule, quoted
from .builtin import trees
from .calls import parse_json
from .config import TrimpiSettings
from .data import Query
from .reward import BOX, reply

_CALL = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "arguments": {"type": "object"}},
    "required": ["name", "arguments"],
}


def schema_of_answers(queries: Sequence[Query], settings: TrimpiSettings) -> dict[str, Any] | None:
    """For custom rows: their labels under `checker=choice`, or else their schema if all answers are JSON."""
    custom = [query for query in queries if query.kind == "custom"]
    answers = [answer for query in custom for answer in (query.answer, query.override_answer) if answer]
    if not answers or (settings.checker and settings.checker not in BUILT_IN):
        return None
    if settings.checker == "choice":
        labels = {label_key(answer): answer for answer in reversed(answers)}
        return {"enum": sorted(labels.values())} if len(labels) > 1 else None
    values = list(map(parse_json, answers))
    return None if None in values else schema_of(values)


def _labels(schema: dict[str, Any] | None) -> list[str]:
    """Labels stand in the box without JSON's quotes."""
    values = (schema or {}).get("enum", [])
    return values if all(isinstance(value, str) for value in values) else []


def grammar_of(query: Query, settings: TrimpiSettings) -> Grammar | None:
    labels, schema = [], None
    if query.choices:
        labels = list(ascii_uppercase[: len(query.choices)])
    elif query.policy:
        both = (trees.named_tree(query.policy, settings.clevr, changed) for changed in (False, True))
        labels = [f"Case {number}" for number in sorted({n for tree in both for n in trees.outcomes(tree)})]
    else:
        schema = _CALL if query.profile else settings.answer_schema
        labels = _labels(schema)
    return _boxed(tuple(labels), json.dumps(schema), settings.reasoning) if labels or schema else None


@lru_cache(maxsize=64)
def _boxed(labels: tuple[str, ...], schema: str, thinks: bool) -> Grammar:
    opening = f"/ ?/ {quoted(BOX)}"
    if labels:
        return Grammar(f'reply: REPLY\nREPLY: {opening} ({" | ".join(map(quoted, labels))}) "}}"', thinks=thinks)
    Grammar.of_schema(json.loads(schema))  # Raises if the schema is not supported.
    return Grammar(
        f'reply: OPENING answer "}}"\nOPENING: {opening}\nanswer: {json_rule(json.loads(schema))}', thinks=thinks
    )


def gold_reply(query: Query, settings: TrimpiSettings) -> str | None:
    """A custom row's answer, as the grammar would write it. The other kinds of rows always fit theirs."""
    if query.kind != "custom" or not query.answer:
        return None
    if labels := _labels(settings.answer_schema):
        return reply(next((label for label in labels if label_key(label) == label_key(query.answer)), query.answer))
    value = in_schema_order(parse_json(query.answer), settings.answer_schema)
    return reply(query.answer if value is None else json.dumps(value, ensure_ascii=False))
