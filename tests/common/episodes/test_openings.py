"""What an environment says reaches the model, and its problems differ."""

from contextlib import contextmanager
from itertools import count

import pytest
from grpo_recipes import Question, TextEnvironment
from grpo_recipes.common.episodes.server import listening
from grpo_recipes.common.system.errors import UserError
from playing import in_turn, recipe_with, roll

SEEDS = [Question(id=str(seed), question="", columns={"seed": seed}) for seed in (1, 2)]


def heard(observation, **settings):
    class Says(TextEnvironment):
        def step(self, reply):
            return observation, 0.0, False

    (group,), logged, _ = roll(recipe_with(env=Says, turns=2, **settings), in_turn("Hm."))
    return group.samples[0].source.calls[1].conversation[-1].text, logged


def test_a_long_observation_keeps_both_ends_and_is_counted(notices):
    text, logged = heard(long := f"Read this. {'x' * 500} What now?", result_chars=60)
    assert text.startswith("Read this.") and text.endswith("What now?") and text.count("x") < 60
    assert logged["episode/results_cut"] == 2 and "Raise result_chars" in notices.text
    assert heard(long, result_chars=60, result_cut="end")[0] == f"{long[:60]}… [cut at 60 of 521 characters]"


@pytest.mark.parametrize(("observation", "text"), [(0, "0"), (0.0, "0.0"), (False, "False"), ([], "[]"), (None, "")])
def test_only_none_is_an_empty_observation(observation, text):
    assert heard(observation)[0] == text


@contextmanager
def served(opening):
    """`opening` gets the seed and how often its session was reset before, and gives the first observation's fields."""
    server = pytest.importorskip("openenv.core.env_server")

    class Said(server.Action):
        text: str

    class Seen(server.Observation):
        note: str = ""

    class Quiz(server.Environment):
        state = server.State()

        def __init__(self):
            super().__init__()
            self.resets = count()

        def reset(self, seed=None, episode_id=None, **more):
            return Seen(**opening(seed, next(self.resets)))

        def step(self, action, **more):
            return Seen(reward=0.0, metadata={"question": "Later.", "ground_truth": "Paris"})

    with listening(server.create_fastapi_app(Quiz, Said, Seen)) as url:
        yield f"openenv:{url.removesuffix('/v1')}"


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"metadata": {"question": "Where?", "answer": "Paris", "city": "Paris"}}, "Where?"),
        ({"note": "Ready.", "metadata": {"task_description": "Where?", "task_id": "7"}}, "Ready.\n\nWhere?"),
        ({"note": "Say: Where?", "metadata": {"question": "Where?", "city": "Paris"}}, "Say: Where?"),
        ({"metadata": {"riddle": "Where?", "secret": "Paris", "step": 0}}, "Where?"),
    ],
)
def test_a_question_in_the_first_metadata_reaches_the_model_and_nothing_else_does(fields, expected):
    with served(lambda seed, resets: fields) as env:
        (group,), _, _ = roll(recipe_with(env=env, turns=2, prompt="{question}"), in_turn("Rome."), SEEDS[:1])
    assert [message.text for message in group.samples[0].source.calls[1].conversation] == [expected, "Rome.", ""]


def test_a_server_that_ignores_the_seed_is_refused():
    with served(lambda seed, resets: {"note": f"Question {resets}."}) as env:
        recipe = recipe_with(env=env, prompt="{question}")
        roll(recipe, in_turn("a"), SEEDS[:1])
        with pytest.raises(UserError, match=r"ignores `seed`.*Question 0"):
            roll(recipe, in_turn("a"), SEEDS[1:])
    for opening in (lambda seed, resets: {"note": f"Question {seed}."}, lambda seed, resets: {"note": "Guess."}):
        with served(opening) as env:
            assert len(roll(recipe_with(env=env, turns=1), in_turn("a"), SEEDS)[0]) == 2


def test_so_is_a_class_that_deals_its_problems_in_turn():
    class Quiz(TextEnvironment):
        def __init__(self):
            self.numbers = count()

        def reset(self, **row):
            return f"Question {next(self.numbers)}."

        def step(self, reply):
            return "", 0.0, True

    with pytest.raises(UserError, match="ignores `seed`"):
        roll(recipe_with(env=Quiz), in_turn("a"), SEEDS)
