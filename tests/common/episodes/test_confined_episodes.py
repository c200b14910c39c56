"""Episodes whose turns are confined to well-formed calls or to an answer."""

import re
from typing import Literal

import contract
import grpo_recipes
import kit
import pytest
import stand_in
from grpo_recipes.common.data.questions import Question
from grpo_recipes.common.system.errors import UserError
from playing import call, in_turn, recipe_with, roll

LABELS = ["refund", "top up"]
TICKETS = [{"question": f"Ticket {n}.", "answer": LABELS[n % 2]} for n in range(8)]
TICKET = Question(id="1", question="Ticket.", answer="refund")
SMALL = {"preset": "tiny", "problems": 2, "group_size": 6, "turns": 3, "steps": 1, "eval": {"limit": 2}}


def look(shelf: Literal["upper", "lower"]) -> str:
    """Looks."""
    return shelf


class Guess(grpo_recipes.TextEnvironment):
    def step(self, reply):
        return "Again.", int(reply), False


def first_turn(**settings):
    """The chat, and the grammar that an episode's first turn is sampled under."""
    recipe = recipe_with(**settings)
    recipe.survey_all([TICKET], "train")
    sampler = roll(recipe, in_turn("refund"), [TICKET])[2]
    return sampler.chat, sampler.engine.requests[0].grammar


def test_episodes_are_free_by_default_also_with_labels():
    assert first_turn(tools=[look], checker="choice", labels=LABELS)[1] is None


@pytest.mark.parametrize(
    ("settings", "answers"),
    [
        ({"constrain": True}, ["refund", "12", "Anything."]),
        ({"constrain": True, "checker": "choice", "labels": LABELS}, ["refund"]),
        ({"reply_pattern": "[0-9]+"}, ["12"]),
    ],
)
def test_a_turn_is_a_well_formed_call_or_an_answer(settings, answers):
    chat, grammar = first_turn(tools=[look], **settings)

    def allows(text):
        matcher = chat.grammars.matcher(grammar)._matcher
        return matcher.consume_tokens([*chat.encode(text), chat.end_id])

    assert list(filter(allows, ["refund", "12", "Anything."])) == answers
    calls = [call("look", shelf="upper"), call("look", shelf="middle"), call("see", shelf="upper")]
    assert list(map(allows, calls)) == [True, False, False]


@pytest.mark.parametrize(
    ("settings", "told"),
    [
        ({"env": Guess, "constrain": True}, "nothing to confine"),
        ({"agent": lambda row, base_url, api_key: 0.0, "reply_pattern": "a"}, "Unset constrain and reply_pattern"),
    ],
)
def test_a_setting_that_would_confine_nothing_is_refused(settings, told):
    with pytest.raises(UserError, match=told):
        first_turn(**settings)


def trained(tmp_path, method, **settings):
    run = grpo_recipes.train(method, out=tmp_path / "run", **SMALL | settings)
    (step,) = contract.history(run.path)
    assert step["sampler_gap"] < 1e-4 and step["loss/format"] > 0 and step["episode/crashed"] == 0
    lines = kit.read_jsonl(run.path / "evals/before.jsonl")
    return step, [m for line in lines for episode in line["messages"] for m in episode if m["role"] == "assistant"]


@pytest.mark.parametrize("method", ["grpo", "atgrpo"])
def test_a_random_model_makes_no_malformed_call(models, tmp_path, method):
    given = {"data": TICKETS[2:], "eval_data": TICKETS[:2], "checker": "choice", "max_new_tokens": 300}
    step, _ = trained(tmp_path, method, model=models(), tools=[look], constrain=True, **given)
    assert step["episode/calls"] > 0 and step["episode/failures"] == 0


def test_a_pattern_confines_every_reply_to_an_environment(models, tmp_path):
    _, replies = trained(tmp_path, "grpo", model=models(), env=Guess, reply_pattern="[1-9]", max_new_tokens=4)
    assert len(replies) >= 6 and all(re.fullmatch("[1-9]", reply["content"]) for reply in replies)


def test_a_remote_model_is_evaluated_under_the_same_settings():
    with stand_in.serving() as model:
        model.reply = lambda body: stand_in.said("refund", "stop")
        given = {"model": "m", "base_url": model.url, "api_key_env": "", "checker": "choice", "labels": LABELS}
        result = grpo_recipes.evaluate("grpo", data=TICKETS, tools=[look], constrain=True, **given)
    assert result["metrics"]["accuracy"]["value"] == 0.5
