"""What `eval` and `predict` write about a model behind an endpoint is taken by `--demonstrations` as it is."""

import json
import re

import grpo_recipes
import kit
import pytest
import stand_in
from grpo_recipes.common.data.problems import load_splits
from grpo_recipes.common.samples import ToolCall
from grpo_recipes.common.system.errors import UserError
from playing import add

ROWS = [{"question": f"What is {n} plus 1?", "answer": str(n + 1)} for n in range(6)]
TEST_ROW = [{"question": "What is 70 plus 1?", "answer": "71"}]
ADD = {"name": "add", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}}}


def number_in(body):
    return int(re.search(r"What is (\d+)", json.dumps(body["messages"]))[1])


def calling(number):
    function = {"name": "add", "arguments": json.dumps({"a": number, "b": 1})}
    return stand_in.said(None, "tool_calls", tool_calls=[{"id": "c", "type": "function", "function": function}])


def teacher(body):
    """Wrong on 1, cut off on 2, and without a reply to 3. It calls a tool first if it has one."""
    number = number_in(body)
    if body.get("tools") and body["messages"][-1]["role"] != "tool":
        return calling(number)
    if number == 3:
        return stand_in.said(None, "content_filter")
    return stand_in.said(f"Count on. \\boxed{{{number + 1 + (number == 1)}}}", "length" if number == 2 else "stop")


@pytest.fixture
def written(tmp_path):
    """Runs `eval` or `predict` on the teacher, and returns the file."""
    with stand_in.serving() as server:

        def write(command, reply=teacher, name="teacher.jsonl", rows=ROWS, **settings):
            server.reply, out = reply, tmp_path / name
            command("grpo", data=rows, model="big", base_url=server.url, api_key_env="", out=out, **settings)
            return str(out)

        yield write


@pytest.fixture
def examples(tmp_path):
    """The conversations that a student's warm start gets."""

    def read(file, test_rows=TEST_ROW, rows=ROWS[:1], **settings):
        kit.write_jsonl(tmp_path / "a.jsonl", rows)
        kit.write_jsonl(tmp_path / "b.jsonl", test_rows)
        files = {"data": [str(tmp_path / "a.jsonl")], "eval_data": [str(tmp_path / "b.jsonl")]}
        recipe = kit.make_recipe("grpo", preset=None, **files, warm_start={"data": [file]}, **settings)
        return recipe.method.stages(load_splits(recipe).train)[0].examples(tmp_path)

    return read


def numbers(conversations):
    return [int(re.search(r"What is (\d+)", "".join(m.text for m in shown))[1]) for shown in conversations]


@pytest.mark.parametrize("name", ["teacher.jsonl", "teacher.csv"])
def test_the_right_replies_of_eval_are_taught_under_the_student_s_wording(written, examples, name):
    file = written(grpo_recipes.evaluate, name=name, prompt="Be careful! {question}")
    taught = examples(file, test_rows=ROWS[5:], prompt="{question} Box it.")
    assert [[m.text for m in shown] for shown in taught] == [
        [f"What is {n} plus 1? Box it.", f"Count on. \\boxed{{{n + 1}}}"] for n in (0, 4)
    ]


@pytest.mark.parametrize("name", ["teacher.jsonl", "teacher.csv"])
def test_every_whole_reply_of_predict_is_taught(written, examples, name):
    taught = examples(written(grpo_recipes.predict, name=name, checker="math"))
    assert numbers(taught) == [0, 1, 4, 5] and taught[1][-1].text == "Count on. \\boxed{3}"


def says_one(completions, **columns):
    return [float("{1}" in completion) for completion in completions]


@pytest.mark.parametrize("reward", [{}, {"reward": says_one}])
def test_of_several_samples_only_the_right_ones_are_taught(written, examples, reward):
    replies = iter(["So \\boxed{9}", "So \\boxed{1}", "So \\boxed{8}"])
    settings = {"rows": ROWS[:1], "eval": {"samples": 3, "temperature": 1.0}} | reward
    file = written(grpo_recipes.evaluate, lambda body: stand_in.said(next(replies)), **settings)
    assert [shown[-1].text[-3:] for shown in examples(file)] == ["{1}"]


def test_a_teacher_that_is_never_right_is_refused(written, examples):
    with pytest.raises(UserError, match="no reply to learn from: 6 are wrong"):
        examples(written(grpo_recipes.evaluate, lambda body: stand_in.said("\\boxed{99}")))


def test_a_call_that_is_the_answer_is_taught_as_a_call(written, examples):
    rows = [row | {"tools": [ADD], "answer": {"name": "add", "arguments": {"a": 4, "b": 1}}} for row in ROWS[3:5]]
    [taught] = examples(written(grpo_recipes.evaluate, rows=rows, checker="json"))
    assert taught[-1].calls == (ToolCall("add", '{"a": 4, "b": 1}'),) and taught[0].tools


class Guess(grpo_recipes.TextEnvironment):
    def reset(self, seed, **row):
        self.number, self.turns = seed, 0
        return f"What is {seed} plus 1?"

    def step(self, reply):
        self.turns += 1
        return "Sure?", 0.0 if f"{{{self.number + 1}}}" in reply else -1.0, self.turns == 2


def test_an_environment_s_best_episodes_are_taught_with_what_it_said(written, examples):
    rows = [{"seed": seed} for seed in (0, 1, 4, 5)]
    file = written(grpo_recipes.evaluate, rows=rows, env=Guess)
    taught = examples(file, rows=rows[:1], test_rows=rows[3:], env=f"{__file__}:Guess")
    assert numbers(taught) == [0, 4] and [m.role for m in taught[0]] == ["user", "assistant"] * 2


def two_conversations(row, base_url, api_key):
    from openai import OpenAI

    chat = OpenAI(base_url=base_url, api_key=api_key).chat.completions
    example = [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": "An example."}]
    chat.create(model="policy", messages=[*example, {"role": "user", "content": "Plan."}])
    return (
        chat.create(model="policy", messages=[{"role": "system", "content": "Solve."}, example[0]])
        .choices[0]
        .message.content
    )


def test_each_of_an_agent_s_conversations_is_taught_without_the_replies_that_it_made_up(written, examples):
    plan, solution = examples(written(grpo_recipes.evaluate, rows=ROWS[:2], agent=two_conversations))
    assert [m.taught for m in plan if m.role == "assistant"] == [False, True] and solution[0].text == "Solve."


@pytest.mark.parametrize(
    ("command", "kept"), [(grpo_recipes.evaluate, [0, 4, 5]), (grpo_recipes.predict, [0, 1, 4, 5])]
)
def test_episodes_are_taught_whole_with_their_calls(written, examples, command, kept):
    taught = examples(written(command, tools=[add], checker="math"))
    asked, called, result, reply = taught[-1]
    assert numbers(taught) == kept and json.loads(asked.tools[0])["function"]["name"] == "add"
    assert (called.calls, result.text, reply.text) == (
        (ToolCall("add", '{"a": 5, "b": 1}'),),
        "6",
        "Count on. \\boxed{6}",
    )


def test_a_student_trains_on_the_file(written, models, tmp_path):
    small = {"steps": 1, "problems": 1, "group_size": 2, "max_new_tokens": 8, "turns": 1, "warm_start": {"steps": 2}}
    file = written(grpo_recipes.evaluate, tools=[add])
    run = grpo_recipes.train(
        "grpo",
        model=models(),
        data=ROWS,
        eval_data=TEST_ROW,
        tools=[add],
        demonstrations=file,
        out=tmp_path / "run",
        **small,
    )
    assert [line["step"] for line in kit.read_jsonl(run.path / "metrics.jsonl") if line["stage"] == "warm_start"][
        -1
    ] == 2
