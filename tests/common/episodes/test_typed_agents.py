"""Agents that ask for typed output, on both APIs, with a random model."""

import json

import contract
import kit
import numpy as np
import openai
import pytest
import torch
from grpo_recipes.common.sampling.decoding.engine import LocalEngine
from grpo_recipes.common.sampling.generation import Sampler, Sampling
from grpo_recipes.common.scoring.score import score
from playing import SUM, add, call, in_turn, pieces, recipe_with, roll
from pydantic import BaseModel
from transformers.utils import get_json_schema

ASKING = [{"role": "user", "content": "Add."}]
TYPED_AGENTS = """
import pydantic

class Result(pydantic.BaseModel):
    reason: str
    total: int

async def sdk(row, base_url, api_key):
    import agents

    agents.set_tracing_disabled(True)
    config = agents.RunConfig(model_provider=agents.OpenAIProvider(base_url=base_url, api_key=api_key))
    result = await agents.Runner.run(agents.Agent("adder", output_type=Result), row["question"], run_config=config)
    return sum(result.final_output.reason.encode()) % 7 + 0.5

async def typed(row, base_url, api_key):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIChatModel("any", provider=OpenAIProvider(base_url=base_url, api_key=api_key))
    result = await Agent(model, output_type=Result, retries=0).run(row["question"])
    return sum(result.output.reason.encode()) % 7 + 0.5
"""


class Result(BaseModel):
    reason: str
    total: int


def client(base_url, api_key):
    return openai.OpenAI(base_url=base_url, api_key=api_key, max_retries=0)


def tool(name, **more):
    parameters = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"]}
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


@pytest.fixture(scope="module")
def policies(models):
    return kit.load_policies(models())


def played(policies, agent, tokens, n=3, **sampling):
    sampler = Sampler(LocalEngine(policies, 16), policies.first.chat, Sampling(tokens, **sampling))
    with sampler.engine.session():
        return recipe_with(agent=agent, agent_returns="reward").episodes.play([SUM], sampler, n)[0]


@pytest.mark.parametrize(("name", "package"), [("sdk", "agents"), ("typed", "pydantic_ai")])
def test_a_typed_agent_trains_from_a_random_model(cli, models, tmp_path, name, package):
    pytest.importorskip(package)
    (tmp_path / "mine.py").write_text(TYPED_AGENTS)
    small = kit.sets(problems=1, group_size=3, max_new_tokens=80, eval__limit=1, agent_returns="reward")
    given = ("--data", kit.write_jsonl("rows.jsonl", contract.ROWS), "--agent", f"mine.py:{name}", *small)
    cli("train", "grpo", "--preset", "tiny", "--model", models(), "--steps", 2, *given, "--out", "run")
    history = contract.history("run")
    assert [line["episode/crashed"] + line["episode/broken"] for line in history] == [0, 0]
    assert any(line["grad_norm"] for line in history) and any(line["truncated"] for line in history)
    assert all(line["sampler_gap"] < 1e-3 for line in history if "sampler_gap" in line)


@pytest.mark.parametrize("confine", [True, False])
def test_json_that_is_cut_off_is_closed_by_tokens_that_are_not_trained_on(policies, confine):
    def agent(row, base_url, api_key):
        parse = client(base_url, api_key).chat.completions.parse
        first = parse(model="any", messages=ASKING, response_format=Result).choices[0].message
        again = [*ASKING, {"role": "assistant", "content": first.content}, {"role": "user", "content": "Sure?"}]
        return float(parse(model="any", messages=again, response_format=Result).choices[0].message.parsed.total % 2)

    episodes, chat = played(policies, agent, 20, confine=confine), policies.first.chat
    samples = [episode.sample() for episode in episodes]
    assert not any(episode.error or sample.earlier for episode, sample in zip(episodes, samples, strict=True))
    assert all(s.length == 40 and len(s.confined) == 2 and '"total"' in pieces(s, chat)[1] for s in samples)
    assert '"required": ["reason", "total"]' in chat.decode(samples[0].prompt.ids)
    with torch.no_grad():
        scored = score(policies.first, samples).logprobs.numpy()
    assert scored == pytest.approx(np.concatenate([sample.sampler_logprobs for sample in samples]), abs=2e-4)


def test_every_tool_choice_and_json_object(policies):
    replies = []

    def agent(row, base_url, api_key):
        def ask(**options):
            done = client(base_url, api_key).chat.completions.create(model="any", messages=ASKING, **options)
            return done.choices[0].message

        tools, named = [tool("f"), tool("g")], {"type": "function", "function": {"name": "g"}}
        choices = [ask(tools=tools, tool_choice=c, parallel_tool_calls=False) for c in ("none", "required", named)]
        replies.append([*choices, ask(response_format={"type": "json_object"})])
        return 0.0

    assert not any(episode.error for episode in played(policies, agent, 150, n=6))
    for none, required, named, anything in replies:
        (call,) = required.tool_calls
        assert not none.tool_calls and json.loads(call.function.arguments)["n"] in (1, 2)
        assert [call.function.name for call in named.tool_calls] == ["g"]
        assert isinstance(json.loads(anything.content), dict)
    assert {required.tool_calls[0].function.name for _, required, *_ in replies} == {"f", "g"}


@pytest.mark.parametrize("honoured", [True, False])
def test_only_strict_tools_are_confined_unasked_and_an_earlier_run_s_never(honoured):
    def agent(row, base_url, api_key):
        for tools in ([tool("f")], [tool("f", strict=True)]):
            client(base_url, api_key).chat.completions.create(model="any", messages=ASKING, tools=tools)
        return 0.0

    sampler = roll(recipe_with(agent=agent, agent_formats=honoured), in_turn("Hi."))[2]
    assert sum(bool(request.grammar) for request in sampler.engine.requests) == 2 * honoured


def test_what_cannot_be_honoured_is_refused_by_name():
    def schema(**keywords):
        return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": keywords}}}

    bad = [
        *(schema(type="thing"), schema(description="x" * 200_000), schema(type=5, properties={"a": {}})),
        *({"response_format": {"type": "xml"}}, {"tool_choice": "required"}, {"frequency_penalty": 0.5}),
        *({"logit_bias": {"1": 5}}, {"logprobs": True}, {"guided_regex": "a"}, {"tools": [{"type": "web_search"}]}),
        {"tool_choice": {"type": "function", "function": {"name": "h"}}, "tools": [tool("f")]},
    ]
    refused = []

    def agent(row, base_url, api_key):
        create = client(base_url, api_key).chat.completions.create
        for fields in bad:
            with pytest.raises(openai.BadRequestError) as error:
                create(model="any", messages=ASKING, extra_body=fields)
            refused.append(error.value.param == next(iter(fields)) and error.value.param in error.value.message)
        create(model="any", messages=ASKING, frequency_penalty=0, seed=1, temperature=0, user="me")
        return 0.0

    assert roll(recipe_with(agent=agent), in_turn("Hi."))[1]["episode/crashed"] == 0
    assert refused == [True] * 2 * len(bad)


@pytest.mark.parametrize("stream", [False, True])
def test_the_agents_sdk_on_its_defaults_keeps_its_sampled_ids(stream):
    agents = pytest.importorskip("agents")
    agents.set_tracing_disabled(True)

    async def run(row, base_url, api_key):
        config = agents.RunConfig(model_provider=agents.OpenAIProvider(base_url=base_url, api_key=api_key))
        agent = agents.Agent("adder", instructions="Be brief.", tools=[agents.function_tool(add)])
        if not stream:
            return (await agents.Runner.run(agent, row["question"], run_config=config)).final_output
        result = agents.Runner.run_streamed(agent, row["question"], run_config=config)
        async for _ in result.stream_events():
            pass
        return result.final_output

    (group,), logged, sampler = roll(recipe_with(agent=run), in_turn(f"So.{call(a=2, b=3)}", r"\boxed{5}"))
    for sample in group.samples:
        assert pieces(sample, sampler.chat)[0] == f"So.{call(a=2, b=3)}<|end|>\\boxed{{5}}<|end|>"
        assert (sample.reward, sample.earlier) == (1, [])
    assert logged["tool/add/calls"] == 1 and "Be brief." in sampler.chat.decode(sample.prompt.ids)


def test_results_are_shown_in_the_order_of_their_calls():
    def agent(row, base_url, api_key):
        create, tools = client(base_url, api_key).chat.completions.create, [get_json_schema(add)]
        reply = create(model="any", messages=ASKING, tools=tools).choices[0].message
        results = [{"role": "tool", "tool_call_id": c.id, "content": f"R{n}"} for n, c in enumerate(reply.tool_calls)]
        create(model="any", messages=[*ASKING, reply, *reversed(results)], tools=tools)
        return 0.0

    (group,), _, sampler = roll(recipe_with(agent=agent), in_turn(call(a=1, b=1) + call(a=2, b=2), "Done."))
    shown = pieces(group.samples[0], sampler.chat)[1]
    assert shown.index("R0") < shown.index("R1")
