"""What chat rows say beside their text: call ids, weights, encoded arguments, and the Responses API's items."""

import json

import pytest
from grpo_recipes.common.data.questions import QUESTION_FIELDS, read_question
from grpo_recipes.common.data.turns import whole_conversation
from grpo_recipes.common.rows.row import KnownFlaw, Row, RowError, Schema

ASKED = {"role": "user", "content": "Weather?"}
DONE = {"role": "assistant", "content": "Mixed."}
FLAT_TOOL = {"type": "function", "name": "sky", "parameters": {"type": "object", "properties": {}}}


def row(columns=None, full_chats=True, **cells):
    return Row(cells, "rows.jsonl", "line 1", Schema(QUESTION_FIELDS, columns or {}, {"full_chats": full_chats}))


def question(**cells):
    return read_question(row(**cells), "optional", "text")


def call(number, name="sky", arguments="{}"):
    return {"id": number, "type": "function", "function": {"name": name, "arguments": arguments}}


OUT_OF_ORDER = {
    "openai": [
        {"role": "assistant", "tool_calls": [call("a"), call("b"), call("c")]},
        *({"role": "tool", "tool_call_id": name, "content": name} for name in "cab"),
    ],
    "anthropic": [
        {"role": "assistant", "content": [{"type": "tool_use", "id": n, "name": "sky", "input": {}} for n in "abc"]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": n, "content": n} for n in "cab"]},
    ],
    "names": [
        {"role": "assistant", "tool_calls": [call(None, name) for name in "abc"]},
        *({"role": "tool", "name": name, "content": name} for name in "cab"),
    ],
    "responses": [
        *({"type": "function_call", "call_id": n, "name": "sky", "arguments": "{}"} for n in "abc"),
        *({"type": "function_call_output", "call_id": n, "output": n} for n in "cab"),
    ],
}


@pytest.mark.parametrize("layout", OUT_OF_ORDER)
def test_results_follow_the_order_of_their_calls(layout):
    calls, *results = question(prompt=[ASKED, *OUT_OF_ORDER[layout]], answer="rain").after_question
    assert len(calls["tool_calls"]) == 3 and [result["content"] for result in results] == ["a", "b", "c"]


@pytest.mark.parametrize("times", [1, 2, 3])
def test_arguments_are_an_object_however_often_they_were_encoded(times):
    arguments = {"city": "Oslo"}
    for _ in range(times):
        arguments = json.dumps(arguments)
    messages = [ASKED, {"role": "assistant", "tool_calls": [call("a", arguments=arguments)]}]
    assert json.loads(question(messages=messages).answer) == {"name": "sky", "arguments": {"city": "Oslo"}}


@pytest.mark.parametrize(
    "mark", [{"weight": 0}, {"loss_mask": 0}, {"train": False}, {"masked": True}, {"loss": "False"}]
)
def test_a_reply_that_is_marked_is_context_only(mark):
    wrong = {"role": "assistant", "content": "Dunno."} | mark
    whole = whole_conversation(row(messages=[ASKED | mark, wrong, ASKED, DONE | {"weight": 1}, ASKED, wrong]))
    assert [(m.text, m.taught) for m in whole if m.role == "assistant"] == [("Dunno.", False), ("Mixed.", True)]
    with pytest.raises(KnownFlaw, match="teaches nothing"):
        whole_conversation(row(messages=[ASKED, wrong]))


def test_a_weight_between_0_and_1_is_remarked_on():
    whole_conversation(halved := row(messages=[ASKED, DONE | {"weight": 0.5}]))
    assert "weight" in halved.remarks[0]


ITEMS = [
    {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Weather?"}]},
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Look up."}]},
    {"type": "function_call", "id": "fc_1", "call_id": "a", "name": "sky", "arguments": '{"city": "Oslo"}'},
    {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_text", "text": "grey"}]},
]
OUTPUT = [
    {"type": "reasoning", "summary": []},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Rain."}]},
]


@pytest.mark.parametrize("nested", [False, True])
def test_a_responses_request_and_its_output_are_one_conversation(nested):
    request = {"instructions": "Be brief.", "input": ITEMS, "tools": [FLAT_TOOL]}
    cells = {"columns": {"question": "request"}, "request": request} if nested else request
    system, asked, called, result, reply = whole_conversation(row(**cells, output=OUTPUT))
    assert (system.text, asked.text, result.text, reply.text) == ("Be brief.", "Weather?", "grey", "Rain.")
    assert called.text == "<think>Look up.</think>" and called.calls[0].arguments == '{"city": "Oslo"}'
    assert json.loads(system.tools[0])["function"]["name"] == result.name == "sky"
    assert question(**cells, output=OUTPUT).answer == "Rain."


def test_an_item_of_another_kind_is_named():
    with pytest.raises(RowError, match=r"line 1: .*'web_search_call'"):
        question(input=[ASKED, {"type": "web_search_call", "id": "w"}], answer="rain")


def test_earlier_runs_read_their_rows_as_they_did():
    twice = {"role": "assistant", "weight": 0, "tool_calls": [call("z", arguments='"{}"')]}
    problem = question(input=[ASKED, *OUT_OF_ORDER["openai"], twice, ASKED], instructions="Be brief.", full_chats=False)
    assert [turn["content"] for turn in problem.history] == ["Weather?", "", "c", "a", "b", ""]
    function = {"name": "sky", "arguments": '"{}"'}
    assert problem.history[-1] == {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"type": "function", "function": function}],
    }
