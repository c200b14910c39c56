"""A remote server is sent the schema of a confined reply."""

import json
from dataclasses import replace

import pytest
from grpo_recipes.common.grammar import Grammar
from grpo_recipes.common.remote.endpoint import RemoteModel
from grpo_recipes.common.samples import offering, user
from grpo_recipes.common.settings import Settings
from stand_in import failed, said, serving

LABELS = Grammar.one_of(["yes", "no"])
OBJECT = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


@pytest.fixture
def server(monkeypatch, tmp_path):
    monkeypatch.setenv("GRPO_RECIPES_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving() as server:
        yield server


def draw(server, grammar, conversation=None):
    sampler = RemoteModel(Settings(eval={"temperature": 0}), "big", server.url).sampler
    return sampler.sample([sampler.chat.prompt(conversation or [user("So?")])], grammars=[grammar])[0][0].text


def sent_schema(server):
    spec = server.requests[-1]["response_format"]["json_schema"]
    return spec["schema"], spec["strict"]


def test_a_label_is_asked_for_inside_an_object_and_cached_apart_from_a_free_reply(server):
    server.reply = lambda body: said('{"answer": "no"}' if "response_format" in body else "Maybe.", "stop")
    assert [draw(server, grammar) for grammar in (None, LABELS, None, LABELS)] == ["Maybe.", "no"] * 2
    schema, strict = sent_schema(server)
    assert len(server.requests) == 2 and strict and schema["properties"] == {"answer": json.loads(LABELS.schema)}
    assert draw(server, replace(LABELS, thinks=True)) == "Maybe."


def test_an_object_is_sent_as_it_is_and_a_list_is_wrapped(server):
    server.script = [said('{"n": 1}', "stop"), said("{}", "stop"), said('{"answer": [{"n": 2}]}', "stop")]
    assert draw(server, Grammar.of_schema(OBJECT)) == '{"n": 1}'
    assert sent_schema(server) == (OBJECT | {"additionalProperties": False}, True)
    assert draw(server, Grammar.of_schema(OBJECT | {"required": []})) == "{}" and not sent_schema(server)[1]
    listed = {"type": "array", "items": {"$ref": "#/$defs/one"}, "$defs": {"one": OBJECT}}
    assert draw(server, Grammar.of_schema(listed)) == '[{"n": 2}]' and "one" in sent_schema(server)[0]["$defs"]


def test_a_server_without_schemas_is_asked_without(server):
    server.reply = lambda body: (
        failed(400, param="response_format") if "response_format" in body else said("no", "stop")
    )
    assert draw(server, LABELS) == "no" and len(server.requests) == 2


def test_a_required_call_is_asked_for_by_tool_choice(server):
    asked = offering([user("So?")], [{"type": "function", "function": {"name": name}} for name in "fg"])
    chat = RemoteModel(Settings(), "big", server.url).sampler.chat
    for tools in (asked[0].tools, asked[0].tools[1:]):
        draw(server, chat.call_grammar(tools, required=True), asked)
    named = {"type": "function", "function": {"name": "g"}}
    assert [body["tool_choice"] for body in server.requests] == ["required", named]
