"""Whole runs through the command line."""

import csv
import json
from dataclasses import replace
from itertools import product
from pathlib import Path

import contract
import kit
import pytest
import torch
from grpo_recipes.common.data.problems import load
from grpo_recipes.recipes.atgrpo.builtin import tiny
from scripted_team import sandboxed

SMALL = Path(__file__).with_name("small.yaml")
EXAMPLE = Path(__file__).parents[3] / "examples/team.py"


UNEVEN = """
import os
from grpo_recipes.recipes.atgrpo.envs import Environment

class Uneven(Environment):
    roles, fields = ("first", "second"), {"board": ()}
    def start(self, task): return [""]
    def prompt(self, state, role): return None if role == "second" and len(state) < 3 else "go"
    def act(self, state, role, reply): return not state.append(reply)
    def done(self, state): return os.environ["RANK"] == "0"
    def result(self, state): return state[-1]
    def success(self, result, task): return result > "Z"
"""


def small(models, *more):
    return ("train", "atgrpo", "--config", SMALL, "--model", models(), *more)


@pytest.fixture
def short_warm_up(monkeypatch):
    monkeypatch.setattr(tiny, "PLAN_PATH", replace(tiny.PLAN_PATH, steps=50))


def values(run, name):
    return json.loads(Path(run, "evals", f"{name}.json").read_text())["metrics"]


@pytest.mark.parametrize("variant", ["atgrpo", "adapters", "models"])
def test_each_regime_resumes_evaluates_and_exports(variant, cli, models):
    contract.check_resume(cli, *small(models, "--variant", variant))
    contract.check_run_folder(cli, "atgrpo", "whole")
    if variant != "atgrpo":
        assert not kit.same_weights("exported/tool", "exported/planner")
        assert not kit.same_weights("exported/planner", models())
        again = cli("eval", "atgrpo", "--run", "whole", "--set", "swap=true", "--json")
        assert json.loads(again.out)["settings"]["swap"]


def test_a_frozen_role_keeps_its_weights(cli, models):
    cli(*small(models, "--variant", "models", "--set", "roles.tool.frozen=true", "--out", "run"))
    start = kit.weights(models())
    assert all(torch.equal(value, start[name]) for name, value in kit.weights("run/model/tool").items())
    assert not kit.same_weights("run/model/planner", models())


@pytest.mark.parametrize(("variant", "steps"), [("grpo", 1), ("single", 0)])
def test_the_baselines_run(variant, steps, cli, models):
    cli(*small(models, "--variant", variant, "--set", f"steps={steps}", "--out", "run"))
    assert ("tool_invalid_rate" in values("run", "after")) == (variant == "grpo")
    assert kit.same_weights("run/model", models()) == (steps == 0)


@pytest.mark.parametrize("variant", ["single-turns", "apart", "outcome", "team-3", "team-5", "team-7"])
def test_each_variant_trains_on_the_tiny_preset(variant, cli, short_warm_up):
    few = kit.sets(problems=4, turns=2, instances="{train: 8, validation: 2, test: 2}")
    cli("train", "atgrpo", "--preset", "tiny", "--variant", variant, "--steps", 1, *few, "--out", "run")
    assert contract.history("run")[0]["grad_norm"] > 0


def test_a_few_steps_teach_the_way_to_the_goal(cli, short_warm_up):
    """The goal is always two cells down and two to the right. Only the walls that do not block the way differ."""
    rows = [{"board": f"{a}{b}{c}{d}/{e}S../{f}.../{g}..G"} for a, b, c, d, e, f, g in product(".#", repeat=7)]
    game = kit.sets(game__moves_per_turn=1, max_new_tokens=2, turns=6, problems=8, learning_rate=3e-3)
    data = ("--data", kit.write_jsonl("rows.jsonl", rows), *kit.sets(eval__holdout=0.5, eval__temperature=1))
    cli("train", "atgrpo", "--preset", "tiny", "--steps", 12, "--seed", 7, *game, *data, "--out", "run")
    assert values("run", "before")["success"]["value"] < 0.15 < 0.35 < values("run", "after")["success"]["value"]


@pytest.mark.slow
def test_two_processes_with_different_turn_counts_finish(models, tmp_path):
    (tmp_path / "uneven.py").write_text(UNEVEN)
    data = kit.write_jsonl(tmp_path / "rows.jsonl", [{"board": str(i)} for i in range(20)])
    flags = ("--variant", "adapters", "--data", data, *kit.sets(env=f"{tmp_path}/uneven.py:Uneven", turns=3))
    done = contract.launch("-m", "grpo_recipes.cli", *small(models, *flags, "--out", tmp_path / "run"))
    assert done.returncode == 0, done.stderr
    history = contract.history(tmp_path / "run")
    assert [record["episode/turns"] for record in history] == [2, 2]  # One turn on one process, three on the other.
    assert all(record["grad_norm"] > 0 for record in history)


def test_the_example_team_trains(cli, models, tmp_path, monkeypatch):
    Path("estimate.py").write_text(EXAMPLE.read_text())
    cli(*small(models, "--set", "env=estimate.py:Estimate", "--out", "run"))
    assert any(record["grad_norm"] > 0 for record in contract.history("run"))
    recipe = kit.make_recipe("atgrpo", env="estimate.py:Estimate")
    rows = load(recipe, ["run/evals/rows.jsonl"], "eval")
    assert recipe.harness.score(rows, [{"outputs": [row.task["answer"]]} for row in rows])["success"].value == 1
    monkeypatch.chdir("run")
    contract.check_run_folder(cli, "atgrpo", tmp_path / "run")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "there is no file"),
        ("1 / 0", "ZeroDivisionError"),
        ("class Uneven: pass", "Derive it from"),
        (UNEVEN.replace("def done", "def over"), "lacks done"),
        (UNEVEN.replace('"second"),', '"../up"),'), "distinct words"),
        (UNEVEN, "generates no rows"),
    ],
)
def test_a_broken_environment_is_explained(source, message, cli):
    if source:
        Path("own.py").write_text(source)
    assert message in cli("train", "atgrpo", "--set", "env=own.py:Uneven", "--dry-run", code=2).err


@pytest.mark.parametrize("env", ["plan-path", "sokoban", "sudoku", "code", "math"])
def test_prepared_rows_and_a_csv_of_them_read_back(env, cli):
    flags = {"env": env, "instances": {"test": 5}}
    cli(
        "prepare",
        "atgrpo",
        "--preset",
        "gpu",
        "--data",
        "builtin:generated/test",
        "--out",
        "rows.jsonl",
        *kit.sets(**flags),
    )
    rows = kit.read_jsonl("rows.jsonl")
    with Path("rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])
    recipe = kit.make_recipe("atgrpo", "gpu", **flags)
    expected = load(recipe, ["builtin:generated/test"], "train")
    assert load(recipe, ["rows.jsonl"], "train") == load(recipe, ["rows.jsonl"], "eval") == expected
    assert load(recipe, ["rows.csv"], "train") == expected


def test_saved_text_is_scored_as_the_planners_turns(cli):
    kit.write_jsonl("rows.jsonl", [{"board": "S#G/.../..."}] * 2)
    kit.write_jsonl("saved.jsonl", [{"outputs": ["#### D R", "#### R U"]}, {"outputs": ["#### R R"]}])
    flags = ("--preset", "paper", "--data", "rows.jsonl", "--predictions", "saved.jsonl", "--json")
    assert json.loads(cli("eval", "atgrpo", *flags).out)["metrics"]["success"]["value"] == 0.5
    kit.write_jsonl("saved.jsonl", [{"outputs": ["R"], "episodes": [3]}] * 2)
    assert "Remove that key" in cli("eval", "atgrpo", *flags, code=2).err


@sandboxed
@pytest.mark.parametrize(("preset", "env"), [("gpu", "plan-path"), ("paper", "plan-path"), ("gpu", "code")])
def test_large_presets_plan_offline_and_take_a_step(preset, env, cli, models):
    flags = ("train", "atgrpo", "--preset", preset, *kit.sets(env=env, instances="{train: 4, test: 1}"))
    cli(*flags, "--dry-run")
    few = kit.sets(problems=2, group_size=2, turns=1, max_new_tokens=2, eval__limit=1)
    cli(*flags, "--model", models(), "--steps", 1, *few, "--out", "run")
    assert len(contract.history("run")) == 1


@pytest.mark.slow
def test_the_tiny_preset_beats_its_start_and_random_walking(cli):
    cli("train", "atgrpo", "--preset", "tiny", "--seed", 7, "--out", "run")
    before, after = values("run", "before"), values("run", "after")
    assert after["success"]["low"] > max(before["success"]["high"], after["random_legal_success"]["high"])
