"""Episodes that the model breaks, those that fail through no fault of its own, and what an agent returns."""

import json
from dataclasses import replace
from itertools import cycle

import grpo_recipes
import httpx2
import kit
import pytest
from grpo_recipes import TextEnvironment
from grpo_recipes.common.runs.results import Evaluation
from grpo_recipes.common.system.errors import RunError, UserError
from playing import SUM, add, call, in_turn, recipe_with, roll

RIGHT, WRONG = json.dumps(r"\boxed{5}"), json.dumps(r"\boxed{4}")
_CLIENT = httpx2.Client()


def ask(row, base_url, api_key):
    body = {"model": "solver", "messages": [{"role": "user", "content": row["question"]}]}
    headers = {"Authorization": f"Bearer {api_key}"}
    answer = _CLIENT.post(f"{base_url}/chat/completions", json=body, headers=headers)
    return answer.raise_for_status().json()["choices"][0]["message"]["content"]


def parsing(row, base_url, api_key):
    return json.loads(ask(row, base_url, api_key))


class Parsing(TextEnvironment):
    def step(self, reply):
        return "", json.loads(reply), True


def rewards(recipe, replies):
    (group,), _, _ = roll(recipe, iter(replies))
    return sorted(sample.reward for sample in group.samples)


def evaluation(recipe, replies):
    rows = [replace(SUM, id=str(n), question=f"Add 2 and 3, {n}.") for n in range(len(replies))]
    sampler = kit.scripted(lambda prompt, _: replies[int(prompt.partition("3, ")[2].partition(".")[0])])
    found = Evaluation.of(recipe, "model", rows, recipe.harness.solve(rows, sampler))
    return found, {name: metric.value for name, metric in found.metrics.items()}


@pytest.mark.parametrize("method", ["grpo", "atgrpo"])
@pytest.mark.parametrize(
    ("way", "replies", "expected"),
    [
        ({"agent": parsing}, [RIGHT, RIGHT, "{"], [0, 1, 1]),
        ({"agent": parsing}, [WRONG, "{", "{"], [-1, -1, 0]),
        ({"agent": parsing, "failure_reward": 0.25}, [RIGHT, WRONG, "{"], [0, 0.25, 1]),
        ({"env": Parsing}, ["-5", "-3", "{"], [-7, -5, -3]),
    ],
)
def test_a_broken_episode_ranks_below_every_finished_one(method, way, replies, expected):
    assert rewards(recipe_with(method, group_size=3, **way), replies) == expected


def test_spine_ranks_a_broken_episode_below_its_minority():
    recipe = recipe_with("spine", agent=parsing, group_size=4, votes=4)
    assert rewards(recipe, [RIGHT, RIGHT, WRONG, "{"]) == [-1, 0, 1, 1]


def test_running_out_of_turns_ranks_below_a_wrong_answer_and_is_not_blamed_on_max_new_tokens():
    recipe = recipe_with(tools=[add], turns=1, group_size=3)
    (group,), logged, _ = roll(recipe, iter([r"\boxed{4}", call(a=2, b=3), call(a=2, b=3)]))
    assert [(sample.reward, sample.truncated) for sample in group.samples] == [(0, False), (-1, False), (-1, False)]
    assert "run out of turns. Raise turns" in recipe.harness.review(logged) and recipe.review(logged) is None
    _, metrics = evaluation(recipe, [r"\boxed{5}", call(a=2, b=3)])
    assert [metrics[name] for name in ("accuracy", "out_of_turns_rate", "truncation_rate")] == [0.5, 0.5, 0]


def test_running_out_of_context_names_max_prompt_tokens():
    recipe = recipe_with(tools=[add], max_prompt_tokens=700)
    (group,), logged, _ = roll(recipe, in_turn(call(a=2, b=3)))
    assert not any(sample.truncated for sample in group.samples)
    assert "Raise max_prompt_tokens" in recipe.harness.review(logged)


def test_an_environment_s_reward_stands_when_the_turns_end():
    class Survival(TextEnvironment):
        def step(self, reply):
            return "Go on.", 1.0, reply == "jump"

    assert rewards(recipe_with(env=Survival, turns=2), ["jump", "walk", "walk"]) == [1, 2]


def half(completions):
    return [0.5] * len(completions)


@pytest.mark.parametrize(
    ("way", "replies", "name", "expected"),
    [
        ({"agent": parsing}, [RIGHT] * 3, "accuracy", 0.75),
        ({"agent": parsing}, ["1.0"] * 3, "mean_reward", 0.75),
        ({"agent": parsing, "failure_reward": -1}, ["1.0"] * 3, "mean_reward", 0.5),
        ({"agent": parsing, "reward": [half]}, [RIGHT] * 3, "mean_reward", 0.375),
        ({"env": Parsing}, ["-1", "-2", "-3"], "mean_reward", -2.25),
        ({"env": Parsing, "reward": [half]}, ["1"] * 3, "mean_reward", 1.125),
    ],
)
def test_a_broken_episode_is_wrong_in_a_score(way, replies, name, expected):
    found, metrics = evaluation(recipe := recipe_with(**way), ["{", *replies])
    assert (recipe.headline_of(metrics), metrics[name], metrics["crash_rate"]) == (name, expected, 0.25)
    saved = json.loads(json.dumps(found.records()))
    assert found.summary()["n"] == 4 and all("score" in line for line in saved)
    assert recipe.harness.score(found.problems, saved)[name].value == expected


def test_a_failure_that_is_not_the_model_s_is_left_out():
    def agent(row, base_url, api_key):
        if (reply := ask(row, base_url, api_key)) == "down":
            raise RuntimeError("A framework wraps it.") from grpo_recipes.Unscorable("The database is down.")
        return json.loads(reply)

    def lookup():
        raise grpo_recipes.Unscorable("The database is down.")

    for recipe, replies in (
        (recipe_with(agent=agent, group_size=3), [RIGHT, WRONG, "down"]),
        (recipe_with(tools=[lookup], group_size=3), [r"\boxed{5}", r"\boxed{4}", call("lookup")]),
    ):
        assert {sample.reward for sample in roll(recipe, iter(replies))[0][0].samples} == {1, 0, None}
        found, metrics = evaluation(recipe, replies)
        assert (metrics["accuracy"], found.summary()["n"]) == (0.5, 2)
        assert [line["score"] for line in found.records()] == [1, 0, None]


def test_code_that_fails_every_time_stops_the_run_and_one_bad_rollout_does_not():
    recipe = recipe_with(env=Parsing, group_size=32, failure_reward=-1)
    with pytest.raises(RunError, match=r"(?s)32 of 32 episodes failed.*JSONDecodeError"):
        rewards(recipe, cycle("{"))
    assert rewards(recipe, "1" + "{" * 31)[-2:] == [-1, 1]
    assert rewards(recipe, cycle("{")) == [-1] * 32
    with pytest.raises(RunError, match="64 of 64 episodes failed"):
        rewards(recipe, cycle("{"))


def test_a_model_that_is_yet_to_be_taught_scores_zero(tmp_path):
    shown = {"data": kit.write_jsonl(tmp_path / "shown.jsonl", [{"question": "One?", "answer": "1"}])}
    assert evaluation(recipe_with(agent=parsing, warm_start=shown), ["{", "{"])[1]["accuracy"] == 0


def test_text_is_checked_although_a_failure_returns_zero():
    def agent(row, base_url, api_key):
        try:
            return parsing(row, base_url, api_key)
        except ValueError:
            return 0.0

    recipe = recipe_with(agent=agent, group_size=3)
    assert rewards(recipe, [RIGHT, WRONG, r"\boxed{5}"]) == [0, 0, 1]
    _, metrics = evaluation(recipe, [RIGHT, RIGHT, RIGHT, r"\boxed{5}"])
    assert (recipe.headline_of(metrics), metrics["accuracy"]) == ("accuracy", 0.75)


def test_a_numeric_answer_is_checked_and_is_no_reward():
    recipe = recipe_with(agent=parsing, group_size=3)
    assert rewards(recipe, ["5", "900", "1"]) == [0, 0, 1]
    assert rewards(recipe, ["1", "1", "0"]) == [0, 0, 0]
    _, metrics = evaluation(recipe := recipe_with(agent=parsing), ["5.0", "900"])
    assert (recipe.headline_of(metrics), metrics["accuracy"]) == ("accuracy", 0.5)


def test_a_reward_stays_one_and_an_unclear_number_is_asked_about():
    def grading(row, base_url, api_key):
        return 10 * (ask(row, base_url, api_key) == row["answer"])

    def counting(row, base_url, api_key):
        return len(ask(row, base_url, api_key))

    assert rewards(recipe_with(agent=grading), "54") == [0, 10]
    with pytest.raises(UserError, match="agent_returns=answer"):
        rewards(recipe_with(agent=counting), ["abc", "abcde"])
    assert rewards(recipe_with(agent=counting, agent_returns="reward"), ["abc", "abcde"]) == [3, 5]
    assert rewards(recipe_with(agent=counting, agent_returns="answer"), ["abc", "abcde"]) == [0, 1]


def test_an_agent_s_answer_from_a_reply_that_was_cut_off_earns_less():
    replies = iter([r"\boxed{5}", r"\boxed{5}" + " and so on" * 20])
    sampler = kit.scripted(replies, max_new_tokens=30)
    (group,) = recipe_with(agent=ask).rollout([SUM], sampler, grpo_recipes.Step())
    whole, cut = sorted(group.samples, key=lambda sample: sample.truncated)
    assert cut.truncated and cut.reward < whole.reward == 1
