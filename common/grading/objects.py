"""JSON answers: finding one in a reply, comparing it field by field, and describing the fields to the model."""

import ast
import json
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from .answers import after_thinking

MAX_DEPTH = 64
MAX_FIELDS = 100
"""Objects with more distinct keys than this are treated as mappings, and their fields are not listed."""
_OPENING = re.compile(r"""\{(?=\s*+(?:["'}/]|\w++\s*+:|\Z))|\[(?=\s*+(?:["'\[\]{\d-]|true|false|null|\Z))""")
_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*+"?|[\[\]{}]', re.DOTALL)
_CITATION = re.compile(r"\[[\d, ]+\]")
_CALL = re.compile(r"(?s)<tool_call>((?:(?!</?tool_call>).)*+)</tool_call>")
_NFC = partial(unicodedata.normalize, "NFC")
_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}


def json_value(text: str) -> Any:
    """Also reads a value as Python prints it. Raises `ValueError`."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    try:
        return json.loads(json.dumps(ast.literal_eval(text)))
    except (SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError(text) from error


def _values(text: str) -> Iterator[tuple[Any, int, int]]:
    """Each whole object or array with its place, in one pass. What lies inside a broken one is no answer."""
    at = 0
    while opening := _OPENING.search(text, at):
        depth, deepest, at = 0, 0, len(text)
        for token in _TOKEN.finditer(text, opening.start()):
            depth += (token[0] in ("[", "{")) - (token[0] in ("]", "}"))
            deepest = max(deepest, depth)
            if depth == 0:
                at = token.end()
                break
        with suppress(ValueError):
            if deepest <= MAX_DEPTH:
                yield json.loads(text[opening.start() : at]), opening.start(), at


def json_in(reply: str) -> str | None:
    """A reply's tool calls, or its last whole object or array, or else a last line that is a JSON value."""
    text = after_thinking(reply).strip()

    def cites(start: int, end: int) -> bool:
        before, after = text[max(0, start - 12) : start].rstrip(" *`"), text[end : end + 1]
        alone = before[-1:] in ("", "\n") and after in ("", "\r", "\n")
        marked = before.lower().endswith(("answer:", "answer is"))
        return bool(_CITATION.fullmatch(text, start, end)) and not (alone or marked)

    every = list(_values(text))
    found = [value for value, *place in every if not cites(*place)] or [value for value, *_ in every]
    if len(calls := _CALL.findall(text)) > 1:
        parsed = [value for call in calls for value, *_ in _values(call)]
        found = [parsed] if len(parsed) == len(calls) else []
    elif not found and (last := text.rpartition("\n")[2].lstrip())[:1] not in "[{":
        with suppress(ValueError):
            found = [json.loads(last)]
    return json.dumps(found[-1], ensure_ascii=False).encode(errors="replace").decode() if found else None


def fields_of(value: Any, path: tuple[str | int, ...] = ()) -> dict[tuple[str | int, ...], Any]:
    """Each leaf value by its path. A list without objects is a leaf. A list of one tool call is unwrapped."""
    if not path and isinstance(value, list) and len(value) == 1 and isinstance(call := value[0], dict):
        value = call if call.keys() == {"name", "arguments"} else value
    if isinstance(value, dict) and value:
        inside: list[tuple[Any, Any]] = list(value.items())
    elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
        inside = list(enumerate(value))
    else:
        return {path: value}
    return {place: leaf for step, item in inside for place, leaf in fields_of(item, (*path, step)).items()}


def same_json(first: Any, second: Any, text_key: Callable[[str], str] = str) -> bool:
    """JSON equality: keys in any order, 45.0 as 45, but true is not 1. Strings are compared by `text_key`."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(same_json(first[key], second[key], text_key) for key in first)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(same_json(a, b, text_key) for a, b in zip(first, second, strict=True))
    if isinstance(first, str) and isinstance(second, str):
        return text_key(first) == text_key(second)
    return first == second and isinstance(first, bool) == isinstance(second, bool)


def field_verdicts(gold: str, answer: str | None) -> tuple[dict[tuple[str | int, ...], bool], int]:
    """Whether the answer has each of the gold's fields right, and how many further fields it has."""
    wanted, given = fields_of(json_value(gold)), {} if answer is None else fields_of(json_value(answer))
    right = {path: path in given and same_json(value, given[path], _NFC) for path, value in wanted.items()}
    return right, len(given.keys() - wanted.keys())


def field_scores(gold: str, answer: str | None) -> dict[str, bool]:
    """Whether each field is correct, by dotted name. A field of objects in a list must be correct in all of them."""
    scores: dict[str, bool] = {}
    for path, right in field_verdicts(gold, answer)[0].items():
        if name := ".".join(step for step in path if isinstance(step, str)):
            scores[name] = scores.get(name, True) and right
    return scores


def schema_of(values: Sequence[Any]) -> dict[str, Any]:
    """A JSON Schema that all the values fit."""
    schema: dict[str, Any] = {"type": list(dict.fromkeys(_TYPES.get(type(value), "null") for value in values))}
    if items := [item for value in values if isinstance(value, list) for item in value]:
        schema["items"] = schema_of(items)
    objects = [value for value in values if isinstance(value, dict)]
    if 0 < len(names := dict.fromkeys(name for obj in objects for name in obj)) <= MAX_FIELDS:
        schema["properties"] = {name: schema_of([obj[name] for obj in objects if name in obj]) for name in names}
        schema["required"] = [name for name in names if all(name in obj for obj in objects)]
    return schema


def described(schema: Mapping[str, Any]) -> list[str]:
    """Describe a JSON Schema's fields for the prompt. The default type, string, is not mentioned."""

    def resolved(node: Any, seen: tuple[str, ...]) -> tuple[Mapping[str, Any], tuple[str, ...]]:
        if not isinstance(node, Mapping) or (reference := node.get("$ref", "")) in seen:
            return {}, seen
        target: Any = schema if reference.startswith("#") else {}
        for step in reference.split("/")[1:] if target else ():
            target = target[step]
        return {**target, **node}, (*seen, reference) if reference else seen

    def notes(given: Any, seen: tuple[str, ...]) -> list[str]:
        node, seen = resolved(given, seen)
        types = node.get("type", [])
        types = [types] if isinstance(types, str) else types
        words = [name for name in types if name not in ("array", "object") and types != ["string"]]
        if "enum" in node or "const" in node:
            words = [json.dumps(value, ensure_ascii=False) for value in node.get("enum") or [node.get("const")]]
        if "properties" in node or "object" in types:
            words.append(f"object with {', '.join(fields(node, seen))}".removesuffix(" with "))
        if "array" in types:
            words.append(f"list of {'; '.join(notes(node.get('items'), seen))}".removesuffix(" of "))
        for other in (other for key in ("anyOf", "oneOf", "allOf") for other in node.get(key, ())):
            words.append("; ".join(notes(other, seen)) or "string")
        return list(filter(None, [" or ".join(words), node.get("format"), node.get("description")]))

    def fields(node: Mapping[str, Any], seen: tuple[str, ...]) -> list[str]:
        found = []
        for name, inner in node.get("properties", {}).items():
            more = "; ".join(["optional"] * (name not in node.get("required", [name])) + notes(inner, seen))
            found.append(f"{name} ({more})" if more else name)
        return found

    root, seen = resolved(schema, ())
    items, inner_seen = resolved(root.get("items"), seen)
    listed = fields(items, inner_seen)
    return fields(root, seen) or ([f"a list of objects with {', '.join(listed)}"] if listed else [])
