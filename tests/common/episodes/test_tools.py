"""Episodes among tools: what is trained, what goes wrong, and what the methods make of them."""

import asyncio
import sqlite3
import sys
import threading

import kit
import pytest
import torch
from grpo_recipes.common.data.questions import Question
from grpo_recipes.common.episodes.schemas import schema_of
from grpo_recipes.common.episodes.tools import load_tools
from grpo_recipes.common.sampling.decoding.engine import LocalEngine
from grpo_recipes.common.sampling.generation import Sampler, Sampling
from grpo_recipes.common.scoring.network import Network
from grpo_recipes.common.system.errors import UserError
from grpo_recipes.common.task import Step
from playing import SUM, add, call, in_turn, pieces, qwen_tokenizer, recipe_with, roll

RIGHT = in_turn(call(a=2, b=3), r"\boxed{5}")


def results_of(groups):
    return [message["content"] for message in groups[0].samples[0].info["messages"] if message["role"] == "tool"]


def test_an_episode_is_one_sequence_whose_results_carry_no_loss():
    (group,), logged, sampler = roll(recipe_with(tools=[add]), RIGHT)
    sample = group.samples[0]
    assert pieces(sample, sampler.chat) == [
        f"{call(a=2, b=3)}<|end|>\\boxed{{5}}<|end|>",
        "<|user|><tool_response>\n5\n</tool_response><|end|><|assistant|>",
    ]
    assert (sample.reward, sample.text, sample.earlier) == (1, r"\boxed{5}", [])
    assert (
        sampler.engine.requests[-1].prompt.ids
        == (*sample.prompt.ids, *sample.ids)[: -len(sampler.chat.encode(sample.text)) - 1]
    )
    assert [logged[name] for name in ("episode/turns", "tool/add/calls", "tool/add/failures")] == [2, 1, 0]


def test_an_answer_inside_a_call_is_no_answer():
    (group,), logged, _ = roll(recipe_with(tools=[add], turns=2), in_turn(r"\boxed{5}" + call(a=2, b=3)))
    assert [sample.reward for sample in group.samples] == [0, 0] and logged["episode/turns"] == 2


def test_each_failure_is_an_error_to_read_and_is_counted():
    never = threading.Event()

    def breaks(how: str):
        return {"raise": lambda: 1 / 0, "exit": sys.exit, "hang": never.wait, "flood": lambda: "x" * 99}[how]()

    async def sleeps():
        await asyncio.sleep(60)

    replies = [call("breaks", how=how) for how in ("raise", "exit", "hang", "flood")]
    replies += [call("sleeps"), call("gone"), "<tool_call>{oops", call(a=1), r"\boxed{5}"]
    recipe = recipe_with(tools=[add, breaks, sleeps], turns=9, tool_seconds=0.3, result_chars=80)
    groups, logged, _ = roll(recipe, in_turn(*replies))
    never.set()
    expected = ["by zero", "SystemExit", "within 0.3", "cut at 80 of 99", "within 0.3", "not found", "parsed", "'b'"]
    assert [text in result for text, result in zip(expected, results_of(groups), strict=True)] == [True] * 8
    assert [logged[f"tool/{name}/failures"] for name in ("breaks", "sleeps", "unknown", "add")] == [3, 1, 2, 1]
    assert groups[0].samples[0].reward == 1


def test_a_slow_tool_holds_up_only_its_own_episode():
    other_is_done = threading.Event()

    def slow():
        return other_is_done.wait(20)

    def reply(prompt, policy):
        turns = prompt.count("<|assistant|>")
        if "Slow" in prompt:
            return call("slow") if turns == 1 else "Done."
        if turns == 4:
            other_is_done.set()
        return call(a=1, b=1)

    problems = [Question(id="s", question="Slow", answer="1"), SUM]
    assert results_of(roll(recipe_with(tools=[add, slow], turns=4), reply, problems)[0]) == ["True"]


def test_a_tool_that_must_stay_on_its_thread_does():
    database = sqlite3.connect(":memory:")

    def sql(query: str):
        return database.execute(query).fetchall()

    groups, logged, _ = roll(recipe_with(tools=[sql]), in_turn(call("sql", query="select 2 + 3"), "Five."))
    assert results_of(groups) == ["[(5,)]"] and logged["episode/failures"] == 0


def test_an_episode_ends_where_its_context_is_full():
    _, logged, _ = roll(recipe_with(tools=[add], max_prompt_tokens=700), in_turn(call(a=2, b=3)))
    assert logged["episode/out_of_context"] == logged["episode/broken"] == 1 and 1 <= logged["episode/turns"] < 6


def test_a_file_gives_its_public_functions(tmp_path):
    file = tmp_path / "mine.py"
    file.write_text(
        "from os import getcwd\nclass A: ...\ndef _hidden(): ...\ndef find(word: str, n=1):\n    'Finds.'\n"
    )
    (tool,) = load_tools(kit.make_recipe("grpo", tools=str(file)).settings.tools)
    assert schema_of(tool)["function"] == {
        "name": "find",
        "description": "Finds.",
        "parameters": {
            "type": "object",
            "properties": {"word": {"type": "string"}, "n": {"default": 1}},
            "required": ["word"],
        },
    }
    with pytest.raises(UserError, match="--tools does not apply to brrm"):
        kit.make_recipe("brrm", tools=[str(file)])


def test_rewards_get_the_episode_s_messages():
    seen = []
    roll(
        recipe_with(tools=[add], reward=[lambda completions: seen.extend(completions) or [0] * len(completions)]), RIGHT
    )
    asked = {"type": "function", "function": {"name": "add", "arguments": {"a": 2, "b": 3}}}
    assert seen[0] == [
        {"role": "assistant", "content": "", "tool_calls": [asked]},
        {"role": "tool", "content": "5", "name": "add"},
        {"role": "assistant", "content": r"\boxed{5}"},
    ]


def test_spine_votes_on_final_answers():
    answers = iter([7, 7, 5])

    def reply(prompt, policy):
        return f"\\boxed{{{next(answers)}}}" if "<tool_response>" in prompt else call(a=2, b=3)

    (group,), _, _ = roll(recipe_with("spine", tools=[add], group_size=3, votes=3), reply)
    assert [sample.reward for sample in group.samples] == [1, 1, 0] and not all(group.samples[0].mask)


@pytest.mark.parametrize("refresh_every", [1, 0])
def test_expo_s_target_is_a_hinted_episode_under_the_plain_prompt(refresh_every):
    wording = {
        "prompt": "{question}",
        "hint_prompt": "{question} Psst: {answer}",
        "answer_template": "\\boxed{{answer}}",
    }
    recipe = recipe_with("expo", tools=[add], refresh_every=refresh_every, **wording)
    (group,), _, sampler = roll(recipe, in_turn(call(a=2, b=3), r"It adds up. \boxed{5}"))
    target = group.samples[-1]
    assert target.taught and target.prompt == group.samples[0].prompt
    assert "Psst: 5" in sampler.chat.decode(sampler.engine.requests[-1].prompt.ids)
    trained, inserted = pieces(target, sampler.chat)
    assert trained == f"{call(a=2, b=3)}<|end|>It adds up.\\boxed{{5}}<|end|>" and "<tool_response>\n5" in inserted


def qwen_folder(folder):
    tokenizer, model = qwen_tokenizer("qwen2_5"), kit.build("qwen2")[1]
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.config.eos_token_id = model.generation_config.eos_token_id = tokenizer.eos_token_id
    for part in (tokenizer, model):
        part.save_pretrained(folder)
    return str(folder)


def test_the_gradient_is_that_of_stock_trl_with_tools(tmp_path):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    folder = qwen_folder(tmp_path / "model")
    policies = kit.load_policies(folder)
    chat = policies.first.chat
    script = [call(a=2, b=3), call(a=1, b=1) + call("gone"), "No.", r"\boxed{5}", call(a=2, b=3), r"\boxed{4}"]
    recipe = recipe_with(tools=[add], group_size=3, prompt="{question}", temperature=1.0)
    groups, _, _ = roll(recipe, iter(script), chat=chat)
    assert [sample.reward for sample in groups[0].samples] == [1, 0, 0]

    arguments = {"loss_type": "dapo", "gradient_checkpointing": False, "bf16": False, "max_completion_length": 999}
    config = GRPOConfig(str(tmp_path), per_device_train_batch_size=3, num_generations=3, use_cpu=True, **arguments)
    rows = [{"prompt": [{"role": "user", "content": SUM.question}]} for _ in range(3)]
    stock = GRPOTrainer(folder, lambda **_: [1.0, 0.0, 0.0], config, Dataset.from_list(rows), tools=[add])
    replies = iter([*chat.encode(text), chat.end_id] for text in script)
    stock._generate_single_turn = lambda prompts, *_, **__: ([next(replies) for _ in prompts], None, None)
    stock.model.train()
    stock.current_gradient_accumulation_steps = 1
    stock.compute_loss(stock.model, stock._generate_and_score_completions(rows)).backward()
    expected = torch.cat([parameter.grad.flatten() for parameter in stock.model.parameters()])
    kit.assert_close(kit.recipe_gradient(recipe, policies, groups)[1], expected)


def test_no_turn_reads_its_history_again(models, monkeypatch):
    from grpo_recipes import TextEnvironment

    class Echo(TextEnvironment):
        def step(self, reply):
            return f"You said {len(reply)} characters. Go on.", len(reply) / 10, False

    policies, read = kit.load_policies(models()), []
    decode = Network.decode
    monkeypatch.setattr(
        Network, "decode", lambda self, at, *a, **k: read.append(at.shape[-1]) or decode(self, at, *a, **k)
    )
    recipe, chat = recipe_with(env=Echo, group_size=4, turns=4), policies.first.chat
    engine = LocalEngine(policies, 16)
    with engine.session():
        groups = recipe.roll_out([SUM, Question(id="2", question="Other.")], Sampler(engine, chat, Sampling(8)), Step())
    paths = [(*sample.prompt.ids, *sample.ids) for group in groups for sample in group.samples]
    distinct = len({path[:end] for path in paths for end in range(1, len(path) + 1)})
    sampled = sum(read)
    kit.recipe_gradient(recipe, policies, groups)
    assert 0.9 < sampled / distinct < 1.15 and 0.9 < (sum(read) - sampled) / distinct < 1.15
