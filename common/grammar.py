"""Grammars, which say what a reply may be. They are written in llguidance's dialect of Lark, and need no tokenizer."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

from llguidance import LLMatcher, LLTokenizer, regex_to_lark

from .system.errors import UserError

MAX_SCHEMA_CHARS = 100_000
MAX_PATTERN_CHARS = 10_000
ANY_ORDER = "x-any-order"
"""Marks an object whose properties may come in any order. Its grammar cannot then require one, or rule out a repeat."""
_ONE_LINE = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}
"""JSON as `json.dumps` writes it. With free white space, a model can run on without ever ending."""
_TYPES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}


class GrammarError(UserError):
    """A schema or a pattern that cannot confine a reply."""


@dataclass(frozen=True)
class Grammar:
    """What follows a reply's thinking, if it has any. Thinking itself is always free."""

    rules: str
    """They define `reply`."""
    schema: str = ""
    """The JSON Schema that a remote server is sent. Unless `is_json`, it is that of the reply as a JSON string."""
    is_json: bool = False
    thinks: bool = False
    """Whether a `<think>` block is allowed also to a model that has no tokens for one."""
    unique_lines: str = ""
    """The lines that a reply may consist of, none of which it may repeat."""
    whole_turn: bool = False
    """Whether `reply` also holds the tokens that open its channel and end the turn, as calls have their own."""
    used_lines: tuple[str, ...] = ()
    """Those of `unique_lines` that count as written already. Grammars that differ only in these compile once."""
    choices: str = ""
    """As a JSON list, all the replies that there are. Each then has one spelling in tokens, the tokenizer's own."""

    @classmethod
    def one_of(cls, texts: Iterable[str]) -> "Grammar":
        choices = list(dict.fromkeys(texts))
        schema = json.dumps({"type": "string", "enum": choices})
        return cls(f"reply: CHOICE\nCHOICE: {_alternatives(choices)}", schema, choices=json.dumps(choices))

    @classmethod
    def of_lines(cls, lines: Iterable[str], count: int) -> "Grammar":
        """`count` different ones of `lines`."""
        choices = list(dict.fromkeys(lines))
        earlier = f'(LINE "\\n"){{{count - 1}}} ' if count > 1 else ""
        rules = f"reply: {earlier}LINE\nLINE: {_alternatives(choices)}"
        return cls(rules, unique_lines="\n".join(choices))

    @classmethod
    def of_schema(cls, schema: Mapping[str, Any]) -> "Grammar":
        """An object's properties come in the schema's order, unless it is marked `ANY_ORDER`."""
        plain = {key: part for key, part in schema.items() if key != ANY_ORDER}
        rules = f"reply: {json_rule(plain)}"
        if schema.get(ANY_ORDER) and (properties := schema.get("properties")):
            members = [f"{quoted(quoted(name) + ': ')} value{number}" for number, name in enumerate(properties)]
            values = [f"value{number}: {json_rule(part)}" for number, part in enumerate(properties.values())]
            listed = f'(member (", " member){{0,{len(members) - 1}}})' + "?" * (not schema.get("required"))
            rules = "\n".join([f'reply: "{{" {listed} "}}"', f"member: {' | '.join(members)}", *values])
        return _checked(cls(rules, json.dumps(plain), is_json=True), "The JSON Schema")

    def accepts(self, text: str) -> bool:
        matcher = _byte_matcher(self.rules).deep_copy()
        return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


@lru_cache(maxsize=64)
def pattern_grammar(pattern: str) -> Grammar:
    """The whole reply, after any thinking, matches the regular expression."""
    if len(pattern) > MAX_PATTERN_CHARS:
        raise GrammarError(f"reply_pattern has over {MAX_PATTERN_CHARS:,} characters. Shorten it.")
    schema = json.dumps({"type": "string", "pattern": f"^(?:{pattern})$"})
    return _checked(Grammar(f"reply: /{regex_to_lark(pattern)}/", schema), "reply_pattern")


def json_rule(schema: Mapping[str, Any]) -> str:
    """The right side of a Lark rule for the values of a schema."""
    implied = {"type": "object"} if "properties" in schema else {}
    if len(text := json.dumps(_closed(implied | dict(schema)) | _ONE_LINE)) > MAX_SCHEMA_CHARS:
        raise GrammarError(f"The JSON Schema has over {MAX_SCHEMA_CHARS:,} characters. Shorten it.")
    return f"%json {text}"


def _closed(schema: Any) -> Any:
    """An object that lists its properties has no others, unless it says so. The parts of an `allOf` stay open."""
    if not isinstance(schema, dict):
        return list(map(_closed, schema)) if isinstance(schema, list) else schema
    closed = {key: part if key in ("allOf", "enum", "const") else _closed(part) for key, part in schema.items()}
    lists = schema.get("properties") and "object" in (schema.get("type") or "") and "allOf" not in schema
    closed = {"additionalProperties": False} | closed if lists else closed
    if closed.get("nullable") is True:  # How transformers and OpenAPI write an Optional.
        return {"anyOf": [{key: part for key, part in closed.items() if key != "nullable"}, {"type": "null"}]}
    return closed


def schema_branches(schema: Any, root: Mapping[str, Any], depth: int = 16) -> list[dict[str, Any]]:
    """A schema as alternatives of one `type` each, without references at their top. `{}` stands for any value."""
    if not isinstance(schema, dict) or not depth:
        return [{}]

    def merged(key: str, *parts: Any) -> list[dict[str, Any]]:
        rest = {name: value for name, value in schema.items() if name != key}
        whole = (rest | part if isinstance(part, dict) else rest for part in parts)
        return [branch for part in whole for branch in schema_branches(part, root, depth - 1)]

    if schema.get("nullable"):
        return [*merged("nullable", {}), {"type": "null"}]
    if "$ref" in schema:
        target: Any = root
        for step in str(schema["$ref"]).split("/")[1:]:
            target = target.get(step) if isinstance(target, Mapping) else None
        return merged("$ref", target)
    if "allOf" in schema:
        parts = [schema, *(schema_branches(part, root, depth - 1)[0] for part in schema["allOf"])]
        joined = {key: value for part in parts[1:] for key, value in part.items()}
        if properties := {name: value for part in parts for name, value in part.get("properties", {}).items()}:
            joined |= {"properties": properties, "required": [name for p in parts for name in p.get("required", ())]}
        return merged("allOf", joined)
    if union := next((key for key in ("anyOf", "oneOf") if key in schema), None):
        return merged(union, *schema[union])
    if values := [schema["const"]] if "const" in schema else schema.get("enum"):
        by_type = {kind: [value for value in values if type(value) is python] for python, kind in _TYPES.items()}
        return [{"type": kind, "enum": members} for kind, members in by_type.items() if members]
    kinds = schema.get("type") or ("object" if "properties" in schema else "array" if "items" in schema else [])
    return [schema | {"type": kind} for kind in (kinds if isinstance(kinds, list) else [kinds])] or [{}]


def in_schema_order(value: Any, schema: Any) -> Any:
    """The JSON value as the schema's grammar writes it: each object's keys in their order, and an integer as one."""

    def ordered(item: Any, part: Any) -> Any:
        branches = schema_branches(part, schema)
        if isinstance(item, list):
            items = {"anyOf": [branch.get("items") for branch in branches if branch.get("type") == "array"]}
            return [ordered(inner, items) for inner in item]
        if isinstance(item, dict):
            objects = [branch for branch in branches if branch.get("type") == "object"]
            best = min(objects, key=lambda branch: len(item.keys() - branch.get("properties", {})), default={})
            listed, others = best.get("properties", {}), best.get("additionalProperties")
            keys = item if best.get(ANY_ORDER) else listed | item
            return {key: ordered(item[key], listed.get(key, others)) for key in keys if key in item}
        kinds = {branch.get("type") for branch in branches}
        whole = isinstance(item, float) and item.is_integer() and "integer" in kinds and "number" not in kinds
        return int(item) if whole else item

    return ordered(value, schema)


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _alternatives(texts: list[str]) -> str:
    return " | ".join(map(quoted, texts))


@cache
def _bytes() -> LLTokenizer:
    return LLTokenizer("byte")


@lru_cache(maxsize=64)
def _byte_matcher(rules: str) -> LLMatcher:
    return LLMatcher(_bytes(), LLMatcher.grammar_from_lark(f"start: reply\n{rules}"), log_level=0)


def _checked(grammar: Grammar, called: str) -> Grammar:
    check_matcher(_byte_matcher(grammar.rules), called)
    return grammar


def check_matcher(compiled: LLMatcher, called: str) -> None:
    matcher = compiled.deep_copy()
    matcher.compute_bitmask()
    if matcher.is_error():
        lines = matcher.get_error().splitlines()
        reason = next((line for line in lines if line.startswith("error: ")), lines[0]).removeprefix("error: ")
        raise GrammarError(f"{called} is not supported ({reason.split('): ', 1)[-1][:200]}). Simplify it.")
