"""Whole runs on episodes: the commands, demonstrations, resuming, two processes, and a server as the model."""

import json
from pathlib import Path

import contract
import kit
import pytest
import stand_in
import yaml
from grpo_recipes.common.data.problems import load_splits
from grpo_recipes.common.text.tool_format import is_plain
from playing import add, recipe_with
from transformers import AutoTokenizer

CODE = '''
import grpo_recipes

def add(a: int, b: int) -> int:
    """Adds."""
    return a + b

class Talk(grpo_recipes.TextEnvironment):
    def reset(self, seed, **row):
        return f"Game {seed % 7}."

    def step(self, reply):
        return f"{len(reply)}.", sum(map(ord, reply)) % 5, False

def odd(completions):
    return [sum(map(ord, messages[-1]["content"])) % 2 for messages in completions]
'''
CALL = {"id": "c", "type": "function", "function": {"name": "add", "arguments": '{"a": 1, "b": 1}'}}
SMALL = kit.sets(problems=2, group_size=3, max_new_tokens=4, turns=2, eval__limit=3)


def chat_row(question, answer=r"\boxed{2}"):
    turns = [{"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "tool_call_id": "c", "content": "2"}]
    return {"messages": [{"role": "user", "content": question}, *turns, {"role": "assistant", "content": answer}]}


@pytest.fixture
def train(cli, models):
    Path("mine.py").write_text(CODE)
    kit.write_jsonl("rows.jsonl", contract.ROWS)
    return ("train", "grpo", "--preset", "tiny", "--model", models(), "--steps", 2, *SMALL)


def test_a_run_with_tools_and_demonstrations_resumes_and_is_used(cli, train):
    shown = kit.write_jsonl("shown.jsonl", [chat_row(f"One and one, {n}?") for n in range(4)])
    given = ("--data", "rows.jsonl", "--tools", "mine.py:add", "--reward", "mine.py:odd", "--demonstrations", shown)
    contract.check_resume(cli, *train, *given, *kit.sets(lora_rank=2, warm_start__steps=2, warm_start__batch_size=2))
    contract.check_run_folder(cli, "grpo", "whole")
    assert [line["stage"] for line in contract.history("whole")] == ["warm_start"] * 2 + ["rl"] * 2
    assert {"base", "before", "after"} == {file.stem for file in Path("whole/evals").glob("*.json")}
    assert is_plain(AutoTokenizer.from_pretrained("exported").chat_template)
    assert kit.read_jsonl("predicted.jsonl")[0]["messages"][0][0]["role"] == "assistant"


def test_an_environment_needs_no_data_and_trains_on_two_processes(cli, train, tmp_path):
    words = (*train, "--env", tmp_path / "mine.py:Talk", "--tools", tmp_path / "mine.py:add", "--out", tmp_path / "run")
    done = contract.launch("-m", "grpo_recipes.cli", *words)
    assert done.returncode == 0, done.stderr
    assert all(line["grad_norm"] > 0 and line["episode/turns"] == 2 for line in contract.history("run"))
    after = json.loads(Path("run/evals/after.json").read_text())
    again = json.loads(cli("eval", "grpo", "--run", "run", "--json").out)
    assert after["headline"] == again["headline"] == "mean_reward" and after["metrics"] == again["metrics"]
    assert "accuracy" not in after["metrics"] and contract.record("run")["processes"] == 2


def test_a_server_is_evaluated_with_the_tools(cli, train):
    def reply(body):
        last = body["messages"][-1]
        assert body["tools"][0]["function"]["name"] == "add"
        if last["role"] == "tool":
            return stand_in.said(f"\\boxed{{{last['content']}}}", "stop")
        return stand_in.said(None, "tool_calls", tool_calls=[CALL])

    with stand_in.serving() as server:
        server.reply = reply
        remote = ("--base-url", server.url, "--model", "big", "--tools", "mine.py:add")
        metrics = json.loads(cli("eval", "grpo", "--data", "rows.jsonl", *remote, "--json").out)["metrics"]
    assert metrics["accuracy"]["value"] == pytest.approx(1 / 7) and metrics["mean_calls"]["value"] == 1


def taught(method="grpo", **settings):
    recipe = recipe_with(method, prompt="{question} Box it.", **settings)
    rows = load_splits(recipe)
    (stage,) = (stage for stage in recipe.method.stages(rows.train) if stage.name == "warm_start")
    return stage, stage.examples(None), rows


def test_demonstrations_are_worded_as_the_task_is_and_never_show_a_test_row(tmp_path):
    data = kit.write_jsonl(tmp_path / "rows.jsonl", contract.ROWS)
    chats = kit.write_jsonl(
        tmp_path / "chats.jsonl", [chat_row("Other? Box it."), *(chat_row(r["question"]) for r in contract.ROWS)]
    )
    stage, examples, rows = taught(data=data, tools=[add], lora_rank=4, warm_start={"data": [chats, data]})
    asked = [example[0].text for example in examples]
    assert len(asked) == 13 and f"{rows.held_out[0].question} Box it." not in asked
    assert all(text.count("Box it.") == 1 for text in asked) and all(example[0].tools for example in examples)
    assert [message.role for message in examples[0]] == ["user", "assistant", "tool", "assistant"]
    assert examples[-1][-1].text.startswith("Add them.") and r"\boxed{12}" in examples[-1][-1].text
    assert stage.settings.lora_rank == 4
    assert taught(data=data, lora_rank=4, warm_start={"data": data, "lora_rank": 0})[0].settings.lora_rank == 0


def test_a_test_row_s_words_about_another_image_may_be_demonstrated(tmp_path):
    for number in range(3):
        kit.noise(number).load().save(tmp_path / f"{number}.png")

    def rows(name, *numbers):
        given = [{"question": "Which?", "images": [f"{number}.png"], "answer": str(number)} for number in numbers]
        return kit.write_jsonl(tmp_path / name, given)

    shown = {"data": rows("shown.jsonl", 1, 2)}
    _, (example,), _ = taught(data=rows("train.jsonl", 0), eval_data=rows("test.jsonl", 1), warm_start=shown)
    assert r"\boxed{2}" in example[-1].text


@pytest.mark.parametrize("method", ["expo", "spine", "brrm", "convrec", "trimpi", "atgrpo"])
def test_every_method_takes_demonstrations_before_its_own_stages(cli, models, method):
    config, kind = kit.small_config(method)
    chat = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Hi."}]
    shown = ("--demonstrations", kit.write_jsonl("shown.jsonl", [{"messages": chat}]))
    words = ("train", method, "--config", config, "--model", models(kind), *shown, "--dry-run")
    stages = list(yaml.safe_load(cli(*words).out)["plan"]["stages"])
    assert (stages[0], stages[-1], stages.count("warm_start")) == ("warm_start", "rl", 1)
    if method == "trimpi":
        stored = list(yaml.safe_load(cli(*words, *kit.sets(warm_start__first=False)).out)["plan"]["stages"])
        assert stored == [*stages[1:-1], "warm_start", "rl"] and "sft" in stored
