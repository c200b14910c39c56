"""The grammar of a turn that calls tools, in the model's own layout, with arguments that fit each tool's schema."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from llguidance import regex_to_lark

from ..grammar import Grammar, GrammarError, json_rule, quoted, schema_branches
from .call_layout import CallLayout, Pairs
from .channels import Channels
from .matching import FREE_TEXT, Grammars
from .tool_format import TAG

Schema = dict[str, Any]
_DATE = r"[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
}
"""The formats that are enforced in a string outside JSON."""
_ANY_TYPE = {"type": ["string", "number", "boolean", "null", "array", "object"]}


def arguments_schema(function: Mapping[str, Any]) -> Schema:
    """A tool that declares no arguments takes none."""
    schema = {"type": "object"} | (function.get("parameters") or {"properties": {}})
    return {"additionalProperties": False} | schema if schema.get("properties") == {} else schema


def call_grammar(
    grammars: Grammars,
    layout: CallLayout,
    functions: Sequence[Mapping[str, Any]],
    required: bool,
    otherwise: Grammar | None,
) -> Grammar:
    rules, literal = _Rules(grammars, layout), grammars.literal
    channels: Channels | None = grammars.chat.channels
    arguments = {function["name"]: rules.arguments(function) for function in functions}

    def call(after_name: str) -> str:
        return rules.rule(" | ".join(f"{literal(name + after_name)} {rule}" for name, rule in arguments.items()))

    one = call(layout.after_name)
    more = "" if layout.between is None else f"({literal(layout.between)} {one})*"
    calls = f"{one} {more} {literal(layout.tail)}"
    turns = [f"{literal(layout.head)} {calls}"]
    if otherwise and not required and layout.head.startswith("{"):
        turns = [rules.whole_json(function) for function in functions]
    if channels and channels.call:
        head, _, after_name = channels.call.partition("{}")
        turns.append(f"{literal(head)} {call(after_name)} {literal(layout.tail)}")
    if not required:
        tag = TAG.match(layout.head)
        text = _text_without(tag[0] if tag else layout.head.strip().removesuffix('"').strip())
        answer = "answer" if otherwise else rules.terminal(text)
        turns.append(f"{literal(channels.answer if channels else '')} {answer} <[{grammars.chat.end_id}]>")
        if tag and not otherwise:  # A few words may come before the calls.
            turns.append(f"{rules.ending(text, layout.head)} {calls}")
    lines = [f"reply: {' | '.join(turns)}", *rules.lines]
    if otherwise and not required:
        lines.append(re.sub(r"(?m)^reply:", "answer:", otherwise.rules))
        return replace(otherwise, rules="\n".join(lines), schema="", is_json=False, choices="", whole_turn=True)
    return Grammar("\n".join(lines), thinks=bool(otherwise and otherwise.thinks), whole_turn=True)


def _definitions(root: Schema) -> Schema:
    return {key: root[key] for key in ("$defs", "definitions") if key in root}


def _text_without(*barred: str) -> str:
    return f"{FREE_TEXT} & ~({FREE_TEXT} ({' | '.join(quoted(text) for text in barred if text)}) {FREE_TEXT})"


class _Rules:
    """Collects Lark rules. Each method returns the name of one, or an expression."""

    def __init__(self, grammars: Grammars, layout: CallLayout) -> None:
        self.grammars, self.literal, self.layout = grammars, grammars.literal, layout
        self.lines: list[str] = []
        self._root: Schema = {}
        self._values: dict[tuple[str, Pairs], str] = {}

    def rule(self, body: str) -> str:
        self.lines.append(f"call_{len(self.lines)}: {body}")
        return f"call_{len(self.lines) - 1}"

    def terminal(self, body: str) -> str:
        self.lines.append(f"CALL_{len(self.lines)}: {body}")
        return f"CALL_{len(self.lines) - 1}"

    def ending(self, text: str, closing: str) -> str:
        """Variable text, then fixed text. They are one terminal, since the lexer never gives back what it took."""
        plain, *rest = self.grammars.pieces(closing)
        return f"{self.terminal(f'({text}) {quoted(plain)}')} {self.literal(''.join(rest))}"

    def arguments(self, function: Mapping[str, Any]) -> str:
        schema = arguments_schema(function)
        try:
            Grammar.of_schema(schema)
        except GrammarError as error:
            raise GrammarError(f"The tool {function['name']}: {error}") from None
        if not self.layout.pairs:
            return self.rule(json_rule(schema))
        self._root, self._values = schema, {}
        return self.rule(" | ".join(self._pairs(part, self.layout.pairs) for part in schema_branches(schema, schema)))

    def whole_json(self, function: Mapping[str, Any]) -> str:
        """A call that is bare JSON, as one schema. As fixed text, its opening would shut out a JSON reply."""
        name_key, arguments_key = json.loads(f"{self.layout.head}{self.layout.after_name}0}}")
        schema = arguments_schema(function)
        properties = {name_key: {"const": function["name"]}, arguments_key: schema}
        whole = {"type": "object", "properties": properties, "required": list(properties)} | _definitions(schema)
        return f"{self.rule(json_rule(whole))} {self.literal(self.layout.tail.removeprefix('}'))}"

    def _pairs(self, schema: Schema, pairs: Pairs) -> str:
        """An object's properties in a fixed order. Those that are not required may be left out."""
        properties, further = schema.get("properties") or {}, schema.get("additionalProperties")
        first = later = '""'  # What remains, while no pair has been written and after one has.
        if further or (further is None and not properties):
            names = " | ".join(map(quoted, properties))
            key = self.terminal("/[A-Za-z_][A-Za-z0-9_]*/" + f" & ~({names})" * bool(names))
            pair = f"{key} {self.literal(pairs.assign)} {self._value(further or {}, pairs)}"
            later = self.rule(f"({self.literal(pairs.separator)} {pair})*")
            first = self.rule(f"({self.literal(pairs.first)} {pair} {later})?")
        for name in reversed(sorted(properties, key=str.lower) if pairs.sorts else list(properties)):
            key = name if pairs.nests_json or re.fullmatch(r"\w+", name) else name.join(pairs.quotes)
            rest = f"{self._value(properties[name], pairs)} {later}"
            optional = name not in schema.get("required", ())
            first, later = (
                self.rule(f"{self.literal(before + key + pairs.assign)} {rest}" + f" | {skipped}" * optional)
                for before, skipped in ((pairs.first, first), (pairs.separator, later))
            )
        return first

    def _value(self, schema: Any, pairs: Pairs) -> str:
        """A value with the text that closes it. The rule is named first, since a schema may contain itself."""
        if (key := (json.dumps(schema), pairs)) not in self._values:
            name = self._values[key] = self.rule("")
            place, branches = len(self.lines) - 1, schema_branches(schema, self._root)
            if {} in branches:  # Without quotes, only its schema could tell a value from a text.
                branches = schema_branches(_ANY_TYPE if any(pairs.quotes) else {"type": "string"}, {})
            body = " | ".join(self._typed(branch, pairs) for branch in branches)
            self.lines[place] = f"{name}: {body}"
        return self._values[key]

    def _typed(self, schema: Schema, pairs: Pairs) -> str:
        kind, close = schema["type"], self.literal(pairs.close)
        if kind == "string":
            return self._string(schema, pairs)
        if kind in ("boolean", "null"):
            spelling = dict(zip((True, False, None), pairs.constants, strict=True))
            values = schema.get("enum") or ([None] if kind == "null" else [True, False])
            words = dict.fromkeys(word for value in values for word in (spelling[value], json.dumps(value)) if word)
            return f"({' | '.join(map(quoted, words))}) {close}"
        if pairs.nests_json or kind not in ("object", "array"):
            return f"{self.rule(json_rule(schema | _definitions(self._root)))} {close}"
        inner = replace(pairs, first="", separator=",", close="")
        if kind == "object":
            return f'"{{" {self._pairs(schema, inner)} "}}" {close}'
        return f'"[" {self._items(schema, inner)} "]" {close}'

    def _items(self, schema: Schema, pairs: Pairs) -> str:
        if fixed := schema.get("prefixItems"):
            return ' "," '.join(self._value(item, pairs) for item in fixed)
        item, fewest, most = (
            self._value(schema.get("items", {}), pairs),
            schema.get("minItems", 0),
            schema.get("maxItems"),
        )
        if most == 0:
            return ""
        more = "" if most == 1 else f'("," {item}){{{max(fewest - 1, 0)},{"" if most is None else most - 1}}}'
        return f"({item} {more})" + "?" * (not fewest)

    def _string(self, schema: Schema, pairs: Pairs) -> str:
        opening, closing = pairs.quotes
        barred = [closing, "</think>", *TAG.findall(pairs.close + self.layout.tail)]
        barred += ["\x01", "\x02"] * bool(closing)  # The parser's own marks for a quoted string.
        limits = [_text_without(*barred)]
        if "enum" in schema:
            limits = [f"({' | '.join(map(quoted, schema['enum']))})"]
        if "minLength" in schema or "maxLength" in schema:
            limits.append(f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/")
        if schema.get("format") in _FORMATS:
            limits.append(f"/{_FORMATS[schema['format']]}/")
        if pattern := schema.get("pattern"):
            starts, ends = pattern.startswith("^"), pattern.endswith("$") and not pattern.endswith("\\$")
            core = regex_to_lark(pattern[starts : len(pattern) - ends])
            limits.append(f"({FREE_TEXT * (not starts)} /{core}/ {FREE_TEXT * (not ends)})")
        return f"{self.literal(opening)} {self.ending(' & '.join(limits), closing + pairs.close)}"
