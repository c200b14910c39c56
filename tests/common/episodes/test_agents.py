"""The user's own agent, through the real `openai` client and a real agent framework."""

import threading
from itertools import count

import httpx2
import kit
import openai
import pytest
from grpo_recipes.common.episodes import server
from grpo_recipes.common.system.errors import RunError
from playing import SUM, add, call, in_turn, pieces, recipe_with, roll
from transformers.utils import get_json_schema

RIGHT = in_turn(call(a=2, b=3), r"\boxed{5}")


def asking(row):
    return [{"role": "user", "content": row["question"]}]


def with_a_tool(stream):
    def run(row, base_url, api_key):
        client, messages = openai.OpenAI(base_url=base_url, api_key=api_key), asking(row)
        options = {"model": "any", "tools": [get_json_schema(add)], "temperature": 0, "max_tokens": 1}
        while True:
            if stream:
                with client.chat.completions.stream(messages=messages, **options) as pieces:
                    reply = pieces.get_final_completion().choices[0].message
            else:
                reply = client.chat.completions.create(messages=messages, **options).choices[0].message
            if not reply.tool_calls:
                return reply.content
            messages += [reply, {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "5"}]

    return run


async def framework(row, base_url, api_key):
    import agents

    model = agents.OpenAIChatCompletionsModel("any", openai.AsyncOpenAI(base_url=base_url, api_key=api_key))
    agent = agents.Agent("adder", tools=[agents.function_tool(add)], model=model)
    result = agents.Runner.run_streamed(agent, row["question"], run_config=agents.RunConfig(tracing_disabled=True))
    async for _ in result.stream_events():
        pass
    return result.final_output


@pytest.mark.parametrize("agent", [with_a_tool(False), with_a_tool(True), framework], ids=["whole", "stream", "sdk"])
def test_a_reply_that_comes_back_keeps_its_sampled_ids(agent):
    if agent is framework:
        pytest.importorskip("agents").set_tracing_disabled(True)
    spaced = '<tool_call> {"name":"add","arguments":{"b":3,  "a":2}}</tool_call>'
    (group,), logged, sampler = roll(recipe_with(agent=agent), in_turn(spaced, r"\boxed{5}"))
    for sample in group.samples:
        assert pieces(sample, sampler.chat)[0] == f"{spaced}<|end|>\\boxed{{5}}<|end|>"
        assert (sample.reward, sample.earlier, sample.temperature) == (1, [], 1)
    assert logged["tool/add/calls"] == 1


def pair(row, base_url, api_key):
    create = openai.OpenAI(base_url=base_url, api_key=api_key).chat.completions.create
    draft = create(model="writer", messages=asking(row)).choices[0].message.content
    verdict = create(model="critic", messages=[{"role": "user", "content": f"Rate: {draft}"}])
    return float(verdict.choices[0].message.content == "good")


def test_calls_that_continue_nothing_are_samples_of_their_own_and_model_picks_the_policy(monkeypatch):
    recipe, drafts = recipe_with(agent=pair), count()

    def reply(prompt, policy):
        return f"draft {next(drafts)}" if policy == "writer" else "good" if "draft 0" in prompt else "bad"

    monkeypatch.setattr(recipe, "policies", lambda: {"writer": True, "critic": True})
    recipe.method.credit(group := roll(recipe, reply)[0][0].unfolded())
    assert sorted((sample.policy, sample.reward, round(sample.advantages[0], 2)) for sample in group.samples) == [
        ("critic", 0, -0.71),
        ("critic", 1, 0.71),
        ("writer", 0, -0.71),
        ("writer", 1, 0.71),
    ]


def test_without_score_failures_an_agent_that_crashes_or_hangs_is_unscored_until_most_do():
    never = threading.Event()

    def agent(row, base_url, api_key):
        said = with_a_tool(False)(row, base_url, api_key)
        return never.wait() if said == "hang" else 1 / int(said)

    recipe = recipe_with(agent=agent, group_size=4, agent_seconds=3, score_failures=False)
    groups, logged, _ = roll(recipe, iter(["1", "0", "hang", "2"]))
    never.set()
    assert sorted(str(sample.reward) for sample in groups[0].samples) == ["0.5", "1.0", "None", "None"]
    assert logged["episode/crashed"] == 0.5
    with pytest.raises(RunError, match=r"(?s)3 of 4 episodes failed.*ZeroDivisionError"):
        roll(recipe, iter("0001"))
    metrics = recipe.harness.score([SUM] * 3, recipe.harness.solve([SUM] * 3, kit.scripted(iter("120"))))
    assert (metrics["mean_reward"].value, metrics["crash_rate"].value) == (0.75, pytest.approx(1 / 3))


def test_an_agent_that_is_refused_a_further_turn_has_given_no_answer():
    (group,), logged, _ = roll(recipe_with(agent=with_a_tool(False), turns=3), in_turn(call(a=2, b=3)))
    assert [(sample.reward, sample.truncated) for sample in group.samples] == [(0, False)] * 2
    assert (logged["episode/turns"], logged["episode/out_of_turns"]) == (3, 1)


def test_expo_hints_an_agent_and_trains_without_the_hint():
    recipe = recipe_with("expo", agent=with_a_tool(False), hint_prompt="{question} Psst: {answer}")
    (group,), _, sampler = roll(recipe, RIGHT)
    assert "Psst: 5" in sampler.chat.decode(sampler.engine.requests[-1].prompt.ids)
    assert group.samples[-1].taught and group.samples[-1].prompt == group.samples[0].prompt


def test_the_endpoint_refuses_what_is_not_an_episode_s_chat_request(monkeypatch):
    monkeypatch.setattr(server, "MAX_BYTES", 1000)
    statuses = []

    def agent(row, base_url, api_key):
        def post(body, key=api_key, path="chat/completions"):
            return httpx2.post(f"{base_url}/{path}", json=body, headers={"Authorization": f"Bearer {key}"}).status_code

        good, picture = {"messages": asking(row)}, [{"type": "image_url", "image_url": {"url": f"{base_url}/a.png"}}]
        bad = [{}, {"messages": []}, {"messages": [{"role": "user", "content": picture}]}, good | {"pad": "x" * 2000}]
        statuses.append([post(good, "guess"), post(good, path="embeddings"), *map(post, bad), post(good)])
        return 0.0

    roll(recipe_with(agent=agent), in_turn("Hi."))
    assert statuses[0] == [401, 404, 400, 400, 400, 413, 200]
