"""Every example runs as written, on a tiny model."""

import runpy
import sys
from functools import partial
from pathlib import Path

import grpo_recipes
import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize(
    ("name", "printed"),
    [("reward", "'value'"), ("checker", "'value'"), ("recipe", "brief {'value'"), ("api", ""), ("drop_in", "")],
)
def test_an_example_trains(models, tmp_path, monkeypatch, capsys, name, printed):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [name, models()])
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert printed in capsys.readouterr().out
    assert list(tmp_path.rglob("*.safetensors"))


def test_the_router_is_trained_used_and_exported(models, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for split in ("train", "test"):
        rows = (f"{split} {intent},{intent}\n" for intent in ("age_limit", "card_arrival", "top_up_failed"))
        Path(f"{split}.csv").write_text("text,category\n" + "".join(rows))
    monkeypatch.setattr(grpo_recipes, "train", partial(grpo_recipes.train, steps=1))
    monkeypatch.setattr(sys, "argv", ["banking77", str(tmp_path), models()])
    run = runpy.run_path(str(EXAMPLES / "banking77.py"))["run"]
    assert run.settings["labels"] == ["age_limit", "card_arrival"] and capsys.readouterr().out.count("→") == 2
    assert Path("runs/expo-demo-router/model.safetensors").exists()
