"""Calls as published models write them, and demonstrations and history as their templates have them."""

import json
from dataclasses import replace

import pytest
from call_families import family_chat, tool, turn
from grpo_recipes.common.episodes.episode import Episode
from grpo_recipes.common.samples import Message, ToolCall, assistant, offering, user
from grpo_recipes.common.system.errors import UserError

ASKED = offering([user("Edit it.")], [tool("write", text={"type": "string"}), tool("file-size", unit={"enum": [1, 8]})])
WRITE = ToolCall("write", '{"text": "a"}')
THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


def calls_in(family, written):
    chat = family_chat(family)
    return chat.message(turn(chat, ASKED, written), ASKED[0].tools).calls


def calling(*calls, text=""):
    return Message("assistant", (text,), calls)


def result(text, name="write"):
    return Message("tool", (text,), name=name)


def learned(family, *messages):
    chat = family_chat(family)
    sample = chat.demonstration([*ASKED, *messages])
    return chat.decode(sample.generated, control=True), chat.decode(sample.ids, control=True)


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.write <|constrain|>json",
        "<|channel|>commentary to=functions.write json",
        "<|channel|>analysis to=functions.write",
        " to=functions.write<|channel|>commentary <|constrain|>json",
    ],
)
@pytest.mark.parametrize("thought", ["", THOUGHT])
def test_gpt_oss_may_name_its_recipient_before_or_after_the_channel(header, thought):
    assert calls_in("gptoss", f'{thought}{header}<|message|>{{"text":"a"}}<|call|>') == (WRITE,)
    assert [call.name for call in calls_in("gptoss", f'{thought}{header}<|message|>{{"text":<|call|>')] == [""]


@pytest.mark.parametrize(
    "written",
    [
        '<|python_tag|>{"name": "write", "parameters": {"text": "a"}}<|eom_id|>',
        '<|python_tag|>{"type": "function", "name": "write", "parameters": {"text": "a"}}<|eot_id|>',
        '{"name":"write","arguments":{"text":"a"}}<|eom_id|>',
    ],
)
def test_llama_s_calls_are_read_in_each_form_and_end_the_turn(written):
    chat = family_chat("llama3_1")
    assert calls_in("llama3_1", written) == (WRITE,) and chat.encode(written)[-1] in chat.stop_ids
    assert [call.name for call in calls_in("llama3_1", "<|python_tag|>print(1)<|eom_id|>")] == [""]


@pytest.mark.parametrize("family", ["plain", "qwen3", "qwen3_5", "qwen3_coder", "glm", "glm4_7", "gemma4", "llama3_2"])
def test_arguments_come_back_exactly(family):
    calls = [ToolCall("write", json.dumps({"text": text})) for text in ("\tx = 1\n\n", "\n y ", "007", "None")]
    for call in (*calls, ToolCall("file-size", '{"unit": 8}')):
        assert calls_in(family, learned(family, calling(call))[0]) == (call,)


@pytest.mark.parametrize("family", ["gptoss", "llama3_1"])
def test_where_a_turn_holds_one_call_several_are_taught_one_after_the_other(family):
    both = calling(WRITE, ToolCall("file-size", '{"unit": 8}'))
    messages = [both, result("saved"), result("12 bytes", "file-size"), assistant("Done.")]
    taught, whole = learned(family, *messages)
    assert "file-size" in taught and "saved" not in taught
    prompt = family_chat(family).decode(family_chat(family).prompt([*ASKED, *messages[:-1]]).ids, control=True)
    for text in (whole, prompt.partition("Edit it.")[2]):
        assert text.index("write") < text.index("saved") < text.index("file-size") < text.index("12 bytes")
    with pytest.raises(UserError, match="several calls"):
        learned(family, both)


@pytest.mark.parametrize(("family", "opening"), [("gptoss", "analysis<|message|>"), ("gemma4", "<|channel>thought\n")])
def test_reasoning_before_a_call_is_taught_in_the_model_s_channel(family, opening):
    taught, _ = learned(family, calling(WRITE, text="<think>Plan.</think>\n\nOn it."), result("ok"), assistant("Done."))
    assert "think>" not in taught and taught.index(f"{opening}Plan.") < taught.index("On it.") < taught.index("write")


def test_a_call_that_is_only_thought_of_is_not_made():
    assert calls_in("glm4_7", "<tool_call>write</tool_call></think>No need.<|user|>") == ()


def test_gemma_keeps_its_own_call_format_where_the_prompt_ends_in_an_empty_thought():
    assert learned("gemma4_large", calling(WRITE))[0].startswith("<|tool_call>call:write{")


def test_glm_is_taught_to_end_its_call():
    taught, whole = learned("glm", calling(WRITE), result("ok"), assistant("Done."))
    assert "</tool_call><|observation|>" in taught and whole.count("<|observation|>") == 1


def test_a_reply_that_is_context_only_is_read_but_not_learned():
    wrong = [replace(calling(WRITE), taught=False), result("no"), replace(assistant("Oops."), taught=False)]
    taught, whole = learned("qwen3", *wrong, user("Again."), assistant("Done."))
    assert taught == "Done.<|im_end|>" and "Oops." in whole and '"text": "a"' in whole


def prompts_of(family, *steps):
    """Each step is a reply, and the message that answers it."""
    chat, episode, conversation = family_chat(family), Episode(0, 9), ASKED
    for written, answer in (*steps, (None, None)):
        call = episode.begin_call(conversation, chat, 10_000, "default", "")
        if written:
            sample = replace(turn(chat, ASKED, written), prompt=call.prompt)
            conversation = [*conversation, episode.end_call(call, sample, chat), answer]
    return chat.decode(call.prompt.ids, control=True).partition("Edit it.")[2]


def test_an_earlier_reply_of_gpt_oss_ends_as_its_template_ends_it():
    wanted = "<|channel|>final<|message|>One.<|end|><|start|>user"
    shown = prompts_of("gptoss", (f"{THOUGHT}<|channel|>final<|message|>One.<|return|>", user("More.")))
    assert wanted in shown and "Hm." not in shown
    whole = learned("gptoss", assistant("One."), user("More."), assistant("Two."))[1]
    assert wanted in whole and whole.endswith("Two.<|return|>")


def test_gpt_oss_reads_the_error_of_a_broken_call_after_its_thinking():
    broken = f"{THOUGHT} to=functions.write<|channel|>commentary json<|message|>{{oops<|call|>"
    shown = prompts_of("gptoss", (broken, result("It failed.", "unknown")))
    assert broken in shown and "It failed." in shown
    assert "It failed." in prompts_of("gptoss", (broken, result("It failed.")), (f"{THOUGHT}<|return|>", user("So?")))


@pytest.mark.parametrize(
    ("family", "call", "end"),
    [
        ("gemma4", "<|channel>thought\nHm.<channel|><|tool_call>call:write{}<tool_call|><|tool_response>", "<turn|>"),
        (
            "qwen3",
            '<think>Hm.</think><tool_call>{"name": "write", "arguments": {}}</tool_call><|im_end|>',
            "<|im_end|>",
        ),
    ],
)
def test_thinking_stays_through_a_call_and_is_dropped_at_the_user_s_next_message(family, call, end):
    assert "Hm." in prompts_of(family, (call, result("ok")))
    shown = prompts_of(family, (call, result("ok")), (f"Done.{end}", user("More.")))
    assert "Hm." not in shown and "Done." in shown
