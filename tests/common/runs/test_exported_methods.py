"""A team's or a judge's export stands alone, and each card says how its model was asked."""

import json
import re
import shutil
import sys
from pathlib import Path

import kit
import pytest
import yaml

GAME = """
from grpo_recipes.recipes.atgrpo.envs import Environment
from relay_rules import ASK


class Relay(Environment):
    roles, answerer = ("speaker", "critic"), 0
    fields, secret = {"topic": (), "answer": ()}, ("answer",)

    def start(self, task):
        return dict(task)

    def prompt(self, state, role):
        return f"{ASK} {state['topic']} as the {role}"

    def act(self, state, role, reply):
        state[role] = reply
        return True

    def done(self, state):
        return True

    def result(self, state):
        return state.get("speaker")

    def success(self, result, task):
        return len(result or "") % 2 == 0
"""


def exported(cli, models, method, *flags, row, adapter=False):
    """Train, predict and export, then delete all but the export. Returns the card and the run's answer."""
    config, model = kit.small_config(method)
    cli("train", method, "--config", config, "--model", models(model), "--steps", 1, "--out", "run", *flags)
    cli("predict", method, "--run", "run", "--data", kit.write_jsonl("new.jsonl", [row]), "--out", "found.jsonl")
    cli("export", "run", "--out", "out", *["--adapter"] * adapter)
    (found,) = kit.read_jsonl("found.jsonl")
    shutil.move("out", "moved")
    for path in set(Path().iterdir()) - {Path("moved")}:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    written = [file.read_text() for file in Path("moved").glob("*.*") if file.suffix in (".md", ".yaml")]
    assert not any(str(Path.cwd()) in text or "secret" in text for text in written)
    return Path("moved/README.md").read_text(), found


def asked(card, row, monkeypatch):
    ((_, code),) = re.findall(r"^(`{3,})python\n(.*?)\n\1$", card, re.M | re.S)
    monkeypatch.chdir("moved")
    for module in ("relay_game", "relay_rules"):  # So that the export's copies are imported.
        sys.modules.pop(module, None)
    exec(code, names := {})
    return json.loads(json.dumps(names["ask"](row)))


@pytest.mark.parametrize(("env", "copy"), [("relay_game.py", "env/relay_game.py"), ("relay_game", "relay_game.py")])
def test_a_team_leaves_with_its_environment_and_answers_as_the_run_does(cli, models, monkeypatch, env, copy):
    monkeypatch.setattr("sys.path", list(sys.path))
    Path("relay_game.py").write_text(GAME)
    Path("relay_rules.py").write_text('ASK = "Talk about"')
    data = kit.write_jsonl("rows.jsonl", [{"topic": f"secret {n}", "answer": "a"} for n in range(12)])
    flags = kit.sets(env=f"{env}:Relay", max_new_tokens=4, group_size=4, roles__critic__system="Be harsh.")
    flags += ["--data", data, "--variant", "models", "--set", "learning_rate=0.05"]
    card, found = exported(cli, models, "atgrpo", *flags, row={"topic": "tea"})
    assert "Talk about {topic} as the speaker" in card and "Be harsh.\n\nTalk about {topic} as the critic" in card
    assert Path("moved/user_code", copy).read_text() == GAME and "{question}" not in card
    assert not kit.same_weights("moved/speaker", "moved/critic")
    assert found["result"] and asked(card, {"topic": "tea"}, monkeypatch) == found


def test_a_built_in_game_s_adapters_answer_as_the_run_does(cli, models, monkeypatch, capsys):
    row, flags = {"board": "S#G/.../..."}, kit.sets(constrain=True, max_new_tokens=8, group_size=4)
    card, found = exported(cli, models, "atgrpo", "--variant", "adapters", *flags, row=row, adapter=True)
    assert "`planner`:\n\n```text\nplanner goal" in card and "Confined replies" in card
    assert asked(card, row, monkeypatch) == found and "'solved': " in capsys.readouterr().out


def test_a_judge_leaves_with_its_criteria_and_markers_and_answers_as_the_run_does(cli, models, monkeypatch):
    row = {"prompt": "tides", "responses": ["true", "false"]}
    flags = kit.sets(criteria="[facts, tone]", prompts__rethink="Weigh {criteria}. {format}", eval__limit=1)
    card, found = exported(cli, models, "brrm", *flags, "--set", "max_prompt_tokens=512", row=row)
    assert "Weigh facts, tone. (c" in card and "<a>\n{response_1}\n</a>" in card and "{question}" not in card
    stored = yaml.safe_load(Path("moved/recipe.yaml").read_text())
    assert stored["criteria"] == ["facts", "tone"] and stored["markers"]["verdict"] == ["[[", "]]"]
    assert asked(card, row, monkeypatch) == found


@pytest.mark.parametrize(
    ("answers", "shown"),
    [(["spam", "ham"], '["ham", "spam"]'), (['{"paid": true}', '{"paid": false}'], '"required": [\n    "paid"')],
)
def test_a_confined_run_s_card_gives_its_labels_or_schema(cli, models, answers, shown):
    data = kit.write_jsonl("rows.jsonl", [{"question": f"secret {n}", "answer": answers[n % 2]} for n in range(12)])
    flags = kit.sets(checker="json" if "{" in answers[0] else "choice", max_new_tokens=24)
    card, _ = exported(cli, models, "grpo", "--data", data, *flags, row={"question": "a"})
    assert shown in card.partition("## Confined replies")[2] and not Path("moved/recipe.yaml").exists()
