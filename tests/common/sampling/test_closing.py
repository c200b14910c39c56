"""A confined reply can be completed from wherever it was cut off."""

import json
from dataclasses import replace

import jsonschema
import pytest
from call_families import FAMILIES, family_chat
from grpo_recipes.common.grammar import Grammar
from grpo_recipes.common.samples import Message, Sample, ToolCall, offering, user
from grpo_recipes.common.sampling.closing import closing_tokens
from playing import qwen_chat

PROPERTIES = {
    "note": {"type": "string"},
    "code": {"type": "string", "minLength": 3, "maxLength": 9},
    "mail": {"type": "string", "pattern": r"^[a-z]+(\.[a-z]+)*@[a-z]+\.org$"},
    "day": {"type": "string", "format": "date"},
    "tags": {"type": "array", "items": {"type": "string"}, "minItems": 3},
    "count": {"type": "integer", "minimum": 250},
    "next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": list(PROPERTIES)}
VALUE = {"note": 'a "é€" }', "code": "abcd", "mail": "a.b@c.org", "day": "2020-02-29", "tags": list("xyz")}
TEXT = json.dumps(VALUE | {"count": 300, "next": None}, ensure_ascii=False)


@pytest.mark.parametrize("thought", ["", '<think>Say "hm".</think>\n\n'])
def test_json_is_completed_from_every_token(thought):
    chat, grammar = qwen_chat(), Grammar.of_schema(SCHEMA)
    ids = chat.encode(thought + TEXT)
    for cut in range(len(ids) + 1):
        closing = closing_tokens(chat, grammar, ids[:cut])
        assert closing[-1] == chat.end_id and len(closing) < len(ids)
        jsonschema.validate(json.loads(chat.decode(ids[:cut] + closing).rpartition("</think>")[2]), SCHEMA)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_is_completed_from_every_token(family):
    chat = family_chat(family)
    properties = {"text": {"type": "string"}, "times": {"type": "integer"}}
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": "say", "description": "Says it.", "parameters": parameters}
    asked = offering([user("Go.")], [{"type": "function", "function": function}])
    call = ToolCall("say", '{"text": "a <b> c", "times": 12}')
    whole = chat.demonstration([*asked, Message("assistant", ("",), (call,))])
    grammar = replace(chat.call_grammar(asked[0].tools, required=True), thinks=True)
    for cut in range(len(whole.ids)):
        ids = whole.ids[:cut] + closing_tokens(chat, grammar, whole.ids[:cut])
        (read,) = chat.message(Sample(whole.prompt, ids, [True] * len(ids)), asked[0].tools).calls
        jsonschema.validate(json.loads(read.arguments), parameters)
