"""A grammar as the fields of a request, for a server that confines replies itself."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ..grammar import Grammar
from ..samples import Conversation
from .wire import ChatReply, tidy

WRAPPER = "answer"
"""OpenAI's API takes only the schema of an object, so any other reply is asked for as this property of one."""
WRAPPER_TOKENS = 16
"""Added to the token limit, for the object around such a reply."""


@dataclass(frozen=True)
class CallGrammar(Grammar):
    """A server writes calls in its own format, so this has no rules. `schema` is that of a reply without calls."""

    names: tuple[str, ...] = ()
    required: bool = False
    parallel: bool = True

    @classmethod
    def of(cls, tools: Sequence[Any], required: bool, parallel: bool, otherwise: Grammar | None) -> "CallGrammar":
        schemas = [json.loads(tool) if isinstance(tool, str) else tool for tool in tools]
        names = tuple(schema.get("function", schema)["name"] for schema in schemas)
        # Some servers let a schema rule out calls, so only JSON, which an agent has asked for itself, is passed on.
        reply = otherwise if otherwise and otherwise.is_json else Grammar("")
        return cls("", reply.schema, reply.is_json, reply.thinks, names=names, required=required, parallel=parallel)


def _schema(grammar: Grammar | None) -> dict[str, Any] | None:
    """None where the prompt asks for a `<think>` block, which a server's JSON would rule out."""
    return json.loads(grammar.schema) if grammar and grammar.schema and not grammar.thinks else None


def is_wrapped(grammar: Grammar | None) -> bool:
    return (schema := _schema(grammar)) is not None and schema.get("type") != "object"


def request_fields(grammar: Grammar | None, conversation: Conversation) -> dict[str, Any]:
    fields = _call_fields(grammar, len(conversation[0].tools)) if isinstance(grammar, CallGrammar) else {}
    if (schema := _schema(grammar)) is None:
        return fields
    if is_wrapped(grammar):
        definitions = {key: schema.pop(key) for key in ("$defs", "definitions") if key in schema}
        schema = {"type": "object", "properties": {WRAPPER: schema}, "required": [WRAPPER]} | definitions
    strict = _close_objects(schema)
    spec = {"name": "reply", "schema": schema, "strict": strict}
    return fields | {"response_format": {"type": "json_schema", "json_schema": spec}}


def _call_fields(grammar: CallGrammar, offered: int) -> dict[str, Any]:
    fields: dict[str, Any] = {} if grammar.parallel else {"parallel_tool_calls": False}
    functions = [{"type": "function", "function": {"name": name}} for name in grammar.names]
    if len(functions) >= offered:
        return fields | ({"tool_choice": "required"} if grammar.required else {})
    allowed = {"mode": "required" if grammar.required else "auto", "tools": functions}
    is_named = grammar.required and len(functions) == 1
    return fields | {"tool_choice": functions[0] if is_named else {"type": "allowed_tools", "allowed_tools": allowed}}


def _close_objects(schema: Any) -> bool:
    """Forbid unlisted properties, as our own grammars do. Returns whether OpenAI's strict mode can take the result."""
    if not isinstance(schema, dict):
        return not isinstance(schema, list) or min(map(_close_objects, schema), default=True)
    if "allOf" in schema:
        return False
    strict = _close_objects([part for key, part in schema.items() if key not in ("enum", "const")])
    if "object" not in (schema.get("type") or ""):
        return strict
    if not (properties := schema.get("properties")):
        return False
    is_closed = schema.setdefault("additionalProperties", False) is False
    return strict and is_closed and set(schema.get("required", ())) == set(properties)


def unwrapped(reply: ChatReply, grammar: Grammar | None) -> ChatReply:
    """The reply itself. One from a server that ignored the schema stays as it is."""
    if grammar and is_wrapped(grammar):
        with suppress(ValueError, KeyError, TypeError, RecursionError):
            value = json.loads(reply.text)[WRAPPER]
            is_text = isinstance(value, str) and not grammar.is_json
            return replace(reply, text=tidy(value if is_text else json.dumps(value, ensure_ascii=False)))
    return reply
