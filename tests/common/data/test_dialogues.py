"""Conversations with tools, several answers, and prompts that name columns. The rows are model-written."""

import json

import kit
import pytest
from grpo_recipes.common.data.problems import load, load_to_predict
from grpo_recipes.common.data.questions import QUESTION_FIELDS
from grpo_recipes.common.data.turns import whole_conversation
from grpo_recipes.common.rows.row import Row, RowError, Schema
from grpo_recipes.common.samples import ToolCall
from grpo_recipes.common.system.errors import UserError

STOCK = {"name": "stock", "parameters": {"type": "object", "properties": {"item": {"type": "string"}}}}
CALL = {"name": "stock", "arguments": {"item": "rope"}}
ASKED = {"role": "user", "content": "Any rope?"}
TRACES = {
    "openai": [
        {"role": "assistant", "content": None, "tool_calls": [{"id": "a", "function": CALL}]},
        {"role": "tool", "tool_call_id": "a", "content": "4 coils"},
    ],
    "older": [
        {"role": "assistant", "function_call": {"name": "stock", "arguments": '{"item": "rope"}'}},
        {"role": "function", "name": "stock", "content": "4 coils"},
    ],
    "sharegpt": [{"from": "function_call", "value": json.dumps(CALL)}, {"from": "observation", "value": "4 coils"}],
    "parts": [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "stock", "input": {"item": "rope"}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "4 coils"}]},
    ],
}


def says(text, role="assistant"):
    return {"role": role, "content": text}


@pytest.fixture
def read(tmp_path):
    """The recipe and the first problem. What `prepare` writes must read back the same."""

    def run(*rows, **settings):
        recipe = kit.make_recipe("grpo", data=kit.write_jsonl(tmp_path / "rows.jsonl", rows), **settings)
        problems = load(recipe, recipe.settings.data, "train")
        prepared = kit.write_jsonl(tmp_path / "prepared.jsonl", [problem.record() for problem in problems])
        assert load(recipe, [prepared], "train") == problems
        return recipe, problems[0]

    return run


def whole(row):
    return whole_conversation(Row(row, "rows", "line 1", Schema(QUESTION_FIELDS)))


@pytest.mark.parametrize("trace", TRACES.values(), ids=TRACES)
def test_calls_results_and_tools_reach_the_model(read, trace):
    row = {"messages": [says("Be brief.", "developer"), ASKED, *trace, says("Plenty")], "functions": [STOCK]}
    recipe, problem = read(row)
    system, _, call, result = recipe.conversation(problem)
    assert (system.role, json.loads(*system.tools)) == ("system", {"type": "function", "function": STOCK})
    assert call.calls == (ToolCall("stock", '{"item": "rope"}'),)
    assert (result.role, result.text, problem.answer) == ("tool", "4 coils", "Plenty")
    assert [message.text for message in whole(row)] == ["Be brief.", "Any rope?", "", "4 coils", "Plenty"]
    assert whole(row)[2:4] == [call, result] and whole(row)[0].tools == system.tools

    recipe, problem = read({"messages": [ASKED, trace[0]]})
    assert len(recipe.conversation(problem)) == 1
    assert recipe.is_right(problem, f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>")


@pytest.mark.parametrize(
    ("row", "texts"),
    [
        ({"prompt": "Any rope?", "completion": "Yes"}, ["Any rope?", "Yes"]),
        ({"prompt": [ASKED], "completion": [*TRACES["openai"], says("Yes")]}, ["Any rope?", "", "4 coils", "Yes"]),
        ({"messages": [ASKED, says("Yes"), says("Thanks", "user")]}, ["Any rope?", "Yes"]),
        ({"messages": [ASKED, says("Yes") | {"reasoning_content": "Hm"}]}, ["Any rope?", "<think>Hm</think>\n\nYes"]),
        ({"question": "Any rope?", "answer": "Yes"}, None),
        ({"messages": [ASKED, says("Yes"), ASKED], "answer": "Yes"}, None),
    ],
)
def test_a_whole_conversation_ends_in_the_last_reply(row, texts):
    assert (whole(row) and [message.text for message in whole(row)]) == texts


@pytest.mark.parametrize(
    "prompt",
    [
        [says("Be brief.", "system"), ASKED, says("Let me look.")],
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nAny rope?<|im_end|>\n"
        "<|im_start|>assistant\nLet me look.",
        "<s>[INST] <<SYS>>\nBe brief.\n<</SYS>>\n\nAny rope? [/INST] Let me look.",
    ],
)
def test_opening_words_are_kept_and_a_template_is_not_applied_twice(read, prompt):
    recipe, problem = read({"prompt": prompt, "answer": 4}, prompt="{question}")
    shown = [(message.role, message.text) for message in recipe.conversation(problem)]
    assert shown == [("system", "Be brief."), ("user", "Any rope?"), ("assistant", "Let me look.")]


def test_a_reply_that_gives_the_answer_is_not_shown_and_an_unknown_role_is_refused(read):
    assert not read({"prompt": [ASKED, says("We have 4.")], "answer": 4})[1].after_question
    assert not read({"messages": [ASKED, *TRACES["openai"], says("4")], "answer": 4})[1].after_question
    assert read({"question": "Any rope?", "answer": 4, "tools": "saw, awl"})[1].columns["tools"] == "saw, awl"
    with pytest.raises(UserError, match="the role 'narrator'"):
        read({"messages": [says("A shop.", "narrator"), ASKED], "answer": 4})


@pytest.mark.parametrize(
    ("cells", "golds"),
    [
        ({"answer": ["Mount Ida", "Ida"]}, ["Mount Ida", "Ida"]),
        ({"answers": {"text": ["Ida", "Ida", "on Ida"], "answer_start": [4, 4, 1]}}, ["Ida", "on Ida"]),
        ({"answer": {"value": "Ida", "aliases": ["Psiloritis"], "normalized_value": "ida"}}, ["Ida", "Psiloritis"]),
        ({"reward_model": {"ground_truth": {"target": ["Ida"]}}}, ["Ida"]),
        ({"answer": "Ida", "answer_aliases": ["Idi"]}, ["Ida", "Idi"]),
        ({"output": "<think>Crete.</think><answer>Ida</answer>"}, ["Ida"]),
        ({"answers": ["4", "IV"]}, ["4", "IV"]),
        ({"answer": ["0.5", "1/2"]}, ["0.5", "1/2"]),
        ({"answer": ["2", "3"]}, ["2, 3"]),
        ({"answer": "6 * 7 = 42\n#### 42!"}, ["42"]),
    ],
)
def test_every_gold_is_right(read, cells, golds):
    recipe, problem = read({"question": "Which?", **cells})
    assert problem.golds() == golds
    assert all(recipe.is_right(problem, f"Answer: {gold}") for gold in golds)
    assert recipe.is_right(problem, "Answer: 9") is False


def test_what_may_be_no_gold_is_refused(read):
    rated = [{"prompt": "6 * 7?", "completion": f"It is {n}.", "label": int(n == 42)} for n in (41, 42)]
    with pytest.raises(UserError, match="'label' seems to rate"):
        read(*rated)
    with pytest.raises(RowError, match="no demonstration"):
        whole(rated[0])
    assert read(rated[0] | {"label": 41}, rated[1] | {"completion": "It is 1."})[1].answer == "41"
    with pytest.raises(UserError, match="factorial"):
        read({"question": "How many orders?", "answer": "Count them.\n#### 5!"})


@pytest.mark.parametrize(
    "context",
    [
        {"title": ["Ida"], "sentences": [["It is high.", " It is bare."]]},
        [["Ida", ["It is high.", "It is bare."]]],
        [{"title": "Ida", "text": "It is high. It is bare."}],
    ],
)
def test_passages_keep_their_titles(read, context):
    _, problem = read({"question": "Which?", "context": context, "answer": "Ida"})
    assert (problem.question, problem.choices) == ("Ida: It is high. It is bare.\n\nWhich?", [])


def test_label_studio_gives_its_data_and_its_choice(read):
    def annotation(label, **more):
        return {"result": [{"from_name": "team", "value": {"choices": [label]}}], **more}

    task = {"data": {"text": "Late."}, "annotations": [annotation("till", was_cancelled=True), annotation("van")]}
    _, problem = read(task)
    assert (problem.question, problem.golds()) == ("Late.", ["van"])


def test_a_prompt_names_columns(read):
    row = {"question": "Which {tone}?", "context": "A hill.", "Shop name": "Ida", "answer": 4}
    recipe, problem = read(row, prompt="{Shop name}: {question} ({context}) {{tone}} \\boxed{answer} {any words}")
    assert recipe.conversation(problem)[-1].text == "Ida: Which {tone}? (A hill.) {tone} \\boxed{answer} {any words}"
    for slot, refusal in (("{shop}", "none of its columns"), ("{answer}", "give the answer away")):
        with pytest.raises(UserError, match=refusal):
            read(row, prompt=f"{{question}} {slot}")


@pytest.mark.parametrize(
    ("method", "row"),
    [
        ("grpo", {"question": "Which?", "answer": 4}),
        ("spine", {"question": "Which?"}),
        ("brrm", {"prompt": "Which?", "response_a": "This", "response_b": "That"}),
        ("trimpi", {"query": "Which?"}),
    ],
)
def test_predict_keeps_the_users_columns_in_any_task(tmp_path, method, row):
    extra = {"reference_no": "R-1", "Ticket key": 7, "reason_code": "", "level": "high"}
    (problem,), record = load_to_predict(
        kit.make_recipe(method), [kit.write_jsonl(tmp_path / "a.jsonl", [row | extra])]
    )
    assert record(problem)["columns"] == extra
