"""Images from tools and environments."""

import base64
import io
import json

import contract
import grpo_recipes
import kit
import pytest
import stand_in
from families import build
from grpo_recipes.common.system.errors import UserError
from grpo_recipes.common.text.chat import Chat
from PIL import Image
from playing import call, in_turn, recipe_with, roll
from trl import chat_template_utils

RED, GREEN = Image.new("RGB", (40, 40), "red"), Image.new("RGB", (40, 40), "lime")
GREEN.save(_file := io.BytesIO(), "PNG")
ENCODED = base64.b64encode(_file.getvalue()).decode()


def photographing(result):
    def photograph():
        return result

    return photograph


class Screen(grpo_recipes.TextEnvironment):
    """It redraws one frame."""

    def reset(self):
        self.frame = RED.copy()
        return ["Look.", self.frame]

    def step(self, reply):
        self.frame.paste((sum(map(ord, reply)) % 256, 255, 0), (0, 0, 40, 40))
        return self.frame, sum(map(ord, reply)) % 5, False


def vision_chat(template=None):
    processor = build("llava")[0]
    if template:
        processor.chat_template = processor.tokenizer.chat_template = template
    return Chat(processor)


def last_prompt(recipe, reply, chat):
    _, _, sampler = roll(recipe, in_turn(reply, "Done."), chat=chat)
    prompt = sampler.engine.requests[-1].prompt
    return chat.decode(prompt.unexpanded or prompt.ids, True), [p.load().getpixel((0, 0)) for p in prompt.pictures]


@pytest.mark.parametrize(
    "result",
    [
        ["The yard.", GREEN],
        (GREEN, "The yard."),
        [{"type": "image", "image": GREEN}, {"type": "text", "text": "The yard."}],
        [{"type": "text", "text": "The yard."}, {"type": "image", "data": ENCODED, "mimeType": "image/png"}],
        ["The yard.", {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{ENCODED}"}}],
    ],
)
def test_the_images_of_parallel_calls_reach_a_vision_model(result):
    text, colours = last_prompt(recipe_with(tools=[photographing(result)]), call("photograph") * 2, vision_chat())
    assert colours == [(0, 255, 0)] * 2 and text.count("<image>") == text.count("The yard.") == 2


@pytest.mark.parametrize("shows_them", [True, False])
def test_an_image_is_in_the_result_where_the_template_has_room_for_it(shows_them):
    template = chat_template_utils.qwen3_vl_chat_template.replace("<|image_pad|>", "<image>")
    before, role, after = template.partition('message.role == "tool"')
    chat = vision_chat(before + role + (after if shows_them else after.replace("<image>", "")))
    text, colours = last_prompt(recipe_with(tools=[photographing(GREEN)]), call("photograph"), chat)
    assert colours == [(0, 255, 0)] and text.count("<image>") == 1
    assert (text.index("<image>") < text.rindex("</tool_response>")) == shows_them


def test_a_text_model_gets_a_note_from_a_tool_and_an_environment_is_refused(notices):
    (group,), logged, _ = roll(recipe_with(tools=[photographing(GREEN)]), in_turn(call("photograph"), "Done."))
    assert group.samples[0].info["messages"][1]["content"] == "[An image is left out.]"
    assert logged["episode/failures"] == 0 and "each image from photograph" in notices.text
    with pytest.raises(UserError, match="Screen returns images, but the model reads text only"):
        roll(recipe_with(env=Screen), in_turn("Left."))


def test_each_frame_of_an_environment_is_kept_as_it_was():
    assert last_prompt(recipe_with(env=Screen, turns=2), "A", vision_chat())[1] == [(255, 0, 0), (65, 255, 0)]


@pytest.mark.parametrize("family", ["llava", "idefics3"])
def test_training_sees_the_images_that_sampling_saw(models, tmp_path, family):
    small = {"problems": 1, "group_size": 3, "max_new_tokens": 4, "turns": 3, "steps": 1, "eval": {"limit": 1}}
    run = grpo_recipes.train("grpo", preset="tiny", model=models(family), env=Screen, out=tmp_path / "run", **small)
    (step,) = contract.history(run.path)
    assert step["sampler_gap"] < 1e-4 and step["grad_norm"] > 0
    (group,) = kit.read_jsonl(next((run.path / "rollouts").glob("*.jsonl")))
    assert {len(context["images"]) for context in group["contexts"]} == {1, 2, 3}


def test_a_server_gets_the_image_in_a_user_message():
    asked = {"id": "c", "type": "function", "function": {"name": "photograph", "arguments": "{}"}}
    with stand_in.serving() as model:
        model.script = [stand_in.said(None, "tool_calls", tool_calls=[asked]), stand_in.said(r"\boxed{5}", "stop")]
        given = {"model": "m", "base_url": model.url, "api_key_env": "", "tools": [photographing(["Yard.", GREEN])]}
        grpo_recipes.evaluate("grpo", data=[{"question": "How many in the yard?", "answer": "5"}], **given)
    *_, result, shown = model.requests[1]["messages"]
    assert result["content"] == "Yard." and shown["role"] == "user" and ENCODED in json.dumps(shown)
