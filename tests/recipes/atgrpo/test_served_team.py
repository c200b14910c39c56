"""A team behind `serve`."""

import json

import kit
from scripted_team import BOARD, team
from served import served


def reply(service, text, model="run"):
    answer = service.client.chat.completions.create(model=model, messages=[{"role": "user", "content": text}])
    return answer.choices[0].message.content


def test_a_plain_request_is_the_board_and_gets_the_team_s_result():
    with served(team(), kit.scripted(lambda *_: "#### D R R U")) as service:
        assert json.loads(reply(service, BOARD)) == {"board": ".#S/.../...", "solved": True}


def test_a_question_gets_the_answer_of_the_last_turn():
    replies = iter(["\\boxed{1}", "So \\boxed{2}", "\\boxed{4}", "So \\boxed{4}"])
    with served(team(env="question", programs=False), kit.scripted(replies)) as service:
        assert reply(service, "2 + 2?") == "4"


def test_a_role_answers_alone_with_its_policy_and_its_system_message():
    recipe = team("adapters", roles={"tool": {"system": "Be brief."}})
    sampler = kit.scripted(lambda prompt, policy: f"{policy} {'Be brief.' in prompt}")
    with served(recipe, sampler) as service:
        assert [model.id for model in service.client.models.list()] == ["run", "tool", "planner"]
        assert [reply(service, "Hello", role) for role in ("tool", "planner")] == ["tool True", "planner False"]
    assert len(sampler.engine.requests) == 2
