"""Credit for earlier turns, where the reward comes only at the end."""

import kit
import pytest
from grpo_recipes.common.task import Step
from scripted_team import problems, rewards, team

WORD = """
from grpo_recipes.recipes.atgrpo.envs import Environment

class Word(Environment):
    roles = ("first", "second")
    fields = {"word": ()}
    def start(self, task): return []
    def prompt(self, state, role): return f"So far [{''.join(state)}]"
    def act(self, state, role, reply): state.append(reply); return True
    def done(self, state): return len(state) == 4
    def result(self, state): return "".join(state)
    def success(self, result, task): return result == task["word"]
"""


def spelled(tmp_path, **settings):
    """The first letter is drawn as b, a, b, c. The others are always a."""
    (tmp_path / "word.py").write_text(WORD)
    recipe, openings = team(env=f"{tmp_path}/word.py:Word", **settings), iter("babc")
    sampler = kit.scripted(lambda prompt, _: next(openings) if "[]" in prompt else "a")
    return recipe.roll_out(problems(recipe, {"word": "aaaa"}), sampler, Step()), sampler.engine.requests


def test_a_candidate_earns_what_playing_it_out_does(tmp_path):
    groups, requests = spelled(tmp_path)
    assert rewards(groups) == [[0, 1, 0, 0], [0] * 4, [0] * 4, [1] * 4]
    assert len(requests) == 4 * 4 + 3 * 3, "each distinct candidate is played out once, unless it has no rival"


def test_without_lookahead_later_turns_add_nothing(tmp_path):
    groups, requests = spelled(tmp_path, lookahead=False)
    assert (rewards(groups), len(requests)) == ([[0] * 4] * 4, 16)


@pytest.mark.parametrize(
    ("settings", "temperatures"), [({}, [0, 1, 1, 0]), ({"eval": {"temperature": 0.6}}, [0.6] * 4)]
)
def test_a_panels_proposers_do_not_all_decode_greedily(settings, temperatures):
    recipe, sampler, used = team(agents=4, turns=1, **settings), kit.scripted(lambda *_: "D"), []
    generate = sampler.engine.generate
    sampler.engine.generate = lambda *call: used.append(call[1].temperature) or generate(*call)
    with sampler.using(temperature=recipe.settings.eval.temperature):
        recipe.harness.solve(problems(recipe), sampler)
    assert used == temperatures
