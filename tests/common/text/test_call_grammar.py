"""The grammar of tool calls, in each family's own layout: what it allows is read back as a call that fits."""

import json
import random
from datetime import date
from enum import IntEnum
from typing import Literal

import numpy as np
import pydantic
import pytest
from call_families import FAMILIES, family_chat, tool, turn
from grpo_recipes.common.grammar import Grammar, GrammarError
from grpo_recipes.common.samples import Message, ToolCall, offering, user


class Floor(IntEnum):
    GROUND = 0
    ATTIC = 3


class Strict(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", strict=True)


class Room(Strict):
    beds: int = pydantic.Field(ge=1, le=4)
    view: Literal["sea", "sea and hills"] = "sea"
    annex: "Room | None" = None


class Book(Strict):
    guest: str
    room: Room
    floor: Floor
    paid: bool = False
    code: str = pydantic.Field("AB1", pattern="^[A-C]{2}[0-9]$")
    note: str | None = pydantic.Field(None, max_length=5)
    nights: list[int] = pydantic.Field([1], min_length=1, max_length=2)


class BookAll(Strict):
    hotel: Literal["Ritz", "7"] = "Ritz"


MODELS = {"book": Book, "book-all": BookAll, "ping": Strict}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": model.model_json_schema()}}
    for name, model in MODELS.items()
]
CITY = Grammar.of_schema({"type": "object", "properties": {"name": {"enum": ["Oslo"]}}, "required": ["name"]})
ASKED = offering([user("Go.")], TOOLS)
ONE_A_TURN = ("llama3_1", "llama3_2", "gptoss")
everywhere = pytest.mark.parametrize("family", FAMILIES)


def walk(chat, grammar, draw):
    """Random allowed tokens. Within free text it mostly takes those that could end it, or be mistaken for markup."""
    matcher, ids, size = chat.grammars.matcher(grammar), [], len(chat.tokenizer)
    endings = ['"', "\n</parameter>", "</arg_value>", '<|"|>', "</think>", "<channel|>", "<|end|>", "<tool_call>"]
    pieces = [*map(chat.encode, [*endings, "</tool_call>", "  ", "\n", "{"]), [chat.end_id]]
    queue = []
    while not ids or ids[-1] not in chat.stop_ids:
        allowed = matcher.allowed.mask(size)
        if not queue and allowed.sum() > 100 and draw.random() < 0.8:
            queue = list(draw.choice(pieces))
        if not (queue and allowed[queue[0]]):
            queue = [int(draw.choice(np.flatnonzero(allowed)))]
        matcher.consume(token := queue.pop(0))
        ids.append(token)
        assert len(ids) < 20_000
    return ids


def allows(chat, grammar, ids):
    """By the grammar's language: the mask also insists on the usual tokenisation of forced text."""
    matcher = chat.grammars.matcher(grammar)._matcher
    return matcher.consume_tokens(ids) and matcher.is_accepting()


def written(chat, *calls, text=""):
    taught = chat.demonstration([*ASKED, Message("assistant", (text,), calls)])
    return chat.encode(chat.decode(taught.ids, control=True).replace("\n<think></think>", ""))


def call(name, **arguments):
    return ToolCall(name, json.dumps(arguments))


@everywhere
def test_every_walk_through_the_grammar_is_read_as_calls_that_fit_their_schemas(family):
    chat, draw, counts, names = family_chat(family), random.Random(0), set(), set()
    grammar = chat.call_grammar(ASKED[0].tools, required=True)
    for _ in range(24):
        ids = walk(chat, grammar, draw)
        calls = chat.message(turn(chat, ASKED, ids), ASKED[0].tools).calls
        assert calls and all(made.name for made in calls), chat.decode(ids, control=True)
        for made in calls:
            MODELS[made.name].model_validate_json(made.arguments)
        again = chat.message(turn(chat, ASKED, written(chat, *calls)), ASKED[0].tools).calls
        assert [made.as_dict() for made in again] == [made.as_dict() for made in calls]
        counts, names = counts | {len(calls)}, names | {made.name for made in calls}
    assert names == set(MODELS) and (max(counts) > 1) == (family not in ONE_A_TURN)


@everywhere
def test_the_template_s_own_calls_are_allowed_and_wrong_ones_are_not(family):
    chat = family_chat(family)
    good = {"guest": '  A "b"\n', "room": {"beds": 2, "annex": {"beds": 1}}, "floor": 3, "paid": True, "nights": [2, 5]}
    grammar = chat.call_grammar(TOOLS, required=True)
    for made in (call("book", **good), call("book-all", hotel="7"), call("book-all"), call("ping")):
        assert allows(chat, grammar, ids := written(chat, made)), chat.decode(ids, control=True)
        assert chat.message(turn(chat, ASKED, ids), ASKED[0].tools).calls[0].as_dict() == made.as_dict()
    wrong = [{"floor": 1}, {"room": {"beds": 9}}, {"nights": []}, {"paid": "yes"}, {"zone": 1}]
    for made in (*(call("book", **good | change) for change in wrong), call("book"), call("pong"), call("ping", a=1)):
        assert not allows(chat, grammar, written(chat, made)), made
    if family not in ONE_A_TURN:
        two = written(chat, call("ping"), call("ping"))
        assert allows(chat, grammar, two) and not allows(chat, chat.call_grammar(TOOLS, True, parallel=False), two)


@everywhere
def test_unless_a_call_is_required_the_reply_may_be_text_or_the_other_grammar_s(family):
    chat = family_chat(family)

    def reply(text):
        thinking = "</think>\n\n" * chat.opens_thinking()
        return chat.reply(chat.prompt(ASKED), thinking + text).ids

    free, typed = chat.call_grammar(TOOLS, False), chat.call_grammar(TOOLS, False, otherwise=CITY)
    text, city = reply("No rooms < 3 {sorry}."), reply('{"name": "Oslo"}')
    assert allows(chat, free, text) and not allows(chat, typed, text)
    assert allows(chat, typed, city) and not allows(chat, chat.call_grammar(TOOLS, True), city)
    assert chat.message(turn(chat, ASKED, city), ASKED[0].tools).calls == ()
    for grammar in (free, typed):
        assert allows(chat, grammar, written(chat, call("ping"))) and not allows(
            chat, grammar, written(chat, call("x"))
        )
    draw = random.Random(1)
    for grammar in (free, typed) * 6:
        ids = walk(chat, grammar, draw)
        for made in chat.message(turn(chat, ASKED, ids), ASKED[0].tools).calls:
            assert made.name, chat.decode(ids, control=True)
            MODELS[made.name].model_validate_json(made.arguments)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5", "glm", "glm4_7", "gptoss", "gemma4"])
def test_thinking_before_a_call_is_free(family):
    chat = family_chat(family)
    ids = written(chat, call("ping"), text="<think>Any {words} at all.</think>")
    assert "Any {words}" in chat.decode(ids) and allows(chat, chat.call_grammar(TOOLS, required=True), ids)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_coder", "gemma4"])
def test_optional_dated_and_open_arguments(family):
    chat = family_chat(family)
    day, size = {"type": "string", "format": "date"}, {"type": "integer", "nullable": True}
    grammar = chat.call_grammar([tool("plan", day=day, more={"type": "object"}, size=size)], required=True)
    assert allows(chat, grammar, written(chat, call("plan", day=str(date(2030, 1, 31)), more={"k": [1, "x"]})))
    assert not allows(chat, grammar, written(chat, call("plan", day="soon")))
    null = chat.decode(written(chat, call("plan", size=None)), control=True).replace(":None", ":null")
    assert allows(chat, grammar, chat.encode(null))


def test_an_unsupported_schema_is_refused_by_the_tool_s_name():
    with pytest.raises(GrammarError, match=r"The tool odd: .*not supported"):
        family_chat("qwen3").call_grammar([tool("odd", a={"type": "array", "uniqueItems": True})], required=True)
