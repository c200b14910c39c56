"""Checkers in the question environment, and the user's own code and data."""

import json
from pathlib import Path

import kit
import pytest
from grpo_recipes.common.data.problems import load
from grpo_recipes.common.system.errors import UserError
from scripted_team import rewards, roll_out, sandboxed, solve, team

TICKETS = [{"question": f"Ticket {n}", "answer": ("lost_card", "refund")[n % 2]} for n in range(20)]
OWN = """
from pathlib import Path
Path(__file__).with_name("ran").touch()

class Initial:
    instruction = "Give one word."
    def extract(self, text): return text.strip() or None
    def equal(self, gold, answer): return gold[0] == answer[0]
"""


def rows(tmp_path, records, variant=None, **settings):
    recipe = team(variant, env="question", group_size=2, **settings)
    found = load(recipe, [kit.write_jsonl(tmp_path / "rows.jsonl", records)], "train")
    return recipe, [problem.task for problem in found]


@pytest.mark.parametrize(
    ("checker", "gold", "wrong", "right", "same"),
    [
        ("choice", "lost_card", "refund", "Lost card.", "Ticket 0 is lost_card"),
        ("text", "New York", "York", "Answer: new york.", "NEW YORK"),
        ("json", {"a": 1, "b": 2}, '{"a": 1}', '{"b": 2, "a": 1}', 'So {"a":1,"b":2}'),
    ],
)
def test_a_checker_serves_rewards_agreement_and_evaluation(checker, gold, wrong, right, same, tmp_path):
    other = TICKETS[1] if checker != "json" else {"question": "Other", "answer": [1]}
    recipe, (task, _) = rows(tmp_path, [{"question": "Ticket 0", "answer": gold}, other], checker=checker)
    assert rewards(roll_out(recipe, [wrong, right, wrong, same], task)[0]) == [[0, 1], [0, 2]]
    episode, prompts = solve(recipe, [wrong, right, same, right], task)
    assert episode["turns"] == 2 and recipe.env.success(episode["result"], task)
    assert not recipe.env.runs_code and not any("boxed" in prompt or "Python" in prompt for prompt in prompts)
    assert ("lost_card, refund" in prompts[0]) == (checker == "choice")


@sandboxed
def test_a_program_can_answer_under_any_checker(tmp_path):
    recipe, (task,) = rows(tmp_path, [{"question": "Two ones", "answer": [1, 1]}], checker="json", programs=True)
    replies = ["print([1])", "import json\nprint(json.dumps([1] * 2, indent=1))", "[]", "[1, 1]"]
    assert rewards(roll_out(recipe, replies, task)[0]) == [[0, 1], [0, 2]]


def test_options_and_earlier_turns_reach_every_role(tmp_path):
    said = [("system", "Be exact."), ("user", "Hello."), ("assistant", "Yes?"), ("user", "Which is a fish?")]
    row = {"prompt": [{"role": r, "content": c} for r, c in said], "choices": ["Cat", "Cod"], "answer": "Cod"}
    recipe, (task,) = rows(tmp_path, [row], checker="choice", system="Team up.")
    conversation = recipe.team.conversation(recipe.env.start(task), "tool")
    assert [(m.role, m.text) for m in conversation[:3]] == [("system", "Team up.\n\nBe exact."), *said[1:3]]
    assert "B. Cod" in conversation[3].text
    assert solve(recipe, ["B", "Cod"], task)[0]["result"] == task["answer"] == "B"
    assert rows(tmp_path, [task], checker="choice")[1] == [task]


def test_labels_under_the_math_checker_are_pointed_out(tmp_path, notices):
    rows(tmp_path, [row | {"answer": row["answer"].replace("_", " ")} for row in TICKETS])
    assert "checker=choice" in notices.text


def test_the_users_code_is_listed_and_runs_on_first_use_only(tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    spec = f"{tmp_path}/own.py:Initial"
    recipe = team(env="question", checker=spec)
    assert recipe.all_user_code() == [spec] and not (tmp_path / "ran").exists()
    assert team(env=spec).user_code() == [spec]
    episode, prompts = solve(recipe, ["plum", "pear"], {"question": "A fruit?", "answer": "peach"})
    assert episode["turns"] == 1 and prompts[0].count("Give one word.") == 1
    with pytest.raises(UserError, match="Derive it from"):
        team(env=spec).check("train")


@pytest.mark.parametrize(("preset", "own_limit"), [("tiny", 2), ("demo", 6)])
def test_a_presets_limits_for_its_own_game_stay_there(preset, own_limit):
    assert kit.make_recipe("atgrpo", preset).settings.max_new_tokens == own_limit
    for other in ({"env": "own.py:Own"}, {"env": "math"}, {"data": ["boards.csv"]}):
        settings = kit.make_recipe("atgrpo", preset, **other).settings
        assert settings.max_new_tokens >= 64 and not settings.system
        assert (settings.game.moves_per_turn, settings.turns) == (50, 4)


def test_a_run_keeps_its_labels_for_rows_without_answers(cli, models):
    data = kit.write_jsonl("tickets.jsonl", TICKETS)
    flags = kit.sets(env="question", checker="choice", turns=1, max_new_tokens=2, problems=2)
    cli("train", "atgrpo", "--model", models(), "--data", data, "--steps", 1, *flags, "--out", "run")
    assert json.loads(Path("run/evals/after.json").read_text())["settings"]["labels"] == ["lost_card", "refund"]
    new = kit.write_jsonl("new.jsonl", [{"question": "Ticket 99"}])
    cli("predict", "atgrpo", "--run", "run", "--data", new, "--out", "routed.jsonl")
    assert len(kit.read_jsonl("routed.jsonl")[0]["episodes"][0]["actions"]) == 2


def test_any_of_a_rows_answers_is_right_and_none_is_shown(tmp_path):
    recipe = kit.make_recipe("atgrpo", env="question", checker="text")
    rows = kit.write_jsonl(tmp_path / "rows.jsonl", [{"question": "Its capital?", "answer": ["Kyiv", "Kiev"]}])
    (problem,) = load(recipe, [rows], "eval")
    assert [recipe.env.success(said, problem.task) for said in ("Kyiv", "Kiev", "Lviv")] == [True, True, False]
    assert problem.public == {"question": "Its capital?"}
