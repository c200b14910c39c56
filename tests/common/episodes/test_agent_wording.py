"""An agent's model meets one prompt in its demonstrations, in training and in `serve`."""

import contract
import kit
import openai
from grpo_recipes.common.data.problems import load_splits
from playing import add, call, in_turn, recipe_with, roll
from served import served
from transformers.utils import get_json_schema

SYSTEM = {"role": "system", "content": "Be brief."}


def agent(row, base_url, api_key):
    create = openai.OpenAI(base_url=base_url, api_key=api_key).chat.completions.create
    messages = [SYSTEM, {"role": "user", "content": row["question"]}]
    messages += [create(model="any", messages=messages).choices[0].message, {"role": "user", "content": "Sure?"}]
    return create(model="any", messages=messages, tools=[get_json_schema(add)]).choices[0].message.content or ""


def test_the_prompt_is_the_same_in_training_and_in_serve():
    recipe = recipe_with(agent=agent, prompt="{question} Box it.")
    (group,), _, sampler = roll(recipe, in_turn("5", r"\boxed{5}"))
    trained = group.samples[0].source.calls[1].conversation
    assert [message.text for message in trained] == ["Be brief.", "Add 2 and 3. Box it.", "5", "Sure?"]
    turns = [("user", "Add 2 and 3."), ("assistant", "5"), ("user", "Sure?")]
    messages = [SYSTEM, *({"role": role, "content": text} for role, text in turns)]
    with served(recipe, sampler) as service:
        service.client.chat.completions.create(model="any", messages=messages, tools=[get_json_schema(add)])
    assert sampler.engine.requests[-1].prompt == sampler.chat.prompt(trained)


def test_demonstrations_get_the_agent_s_tools_and_system_message(tmp_path):
    data = kit.write_jsonl(tmp_path / "rows.jsonl", contract.ROWS)
    chat = [{"role": "user", "content": "Other?"}, {"role": "assistant", "content": call(a=1, b=1)}]
    shown = {"data": kit.write_jsonl(tmp_path / "shown.jsonl", [{"messages": chat}])}

    def opening(**settings):
        recipe = recipe_with(agent=agent, data=data, warm_start=shown | settings)
        return recipe.method.stages(load_splits(recipe).train)[0].examples(None)[0][0]

    (group,), _, _ = roll(recipe_with(agent=agent), in_turn("5"))
    assert opening() == group.samples[0].source.calls[1].conversation[0]
    assert (opening(like_agent=False).text, opening(like_agent=False).tools) == ("Other?", ())
