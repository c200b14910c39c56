"""Every example runs as written, on a tiny model."""

import json
import runpy
import sys
from pathlib import Path

import grpo_recipes
import kit
import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("reward", "'value'"),
        ("checker", "'value'"),
        ("recipe", "brief {'value'"),
        ("api", "\nafter -0."),
        ("drop_in", "'rewards/brevity/mean'"),
        ("tools", "'base': {'value'"),
        ("environment", "'value'"),
        ("agent", "'value'"),
    ],
)
def test_an_example_trains(models, tmp_path, monkeypatch, capsys, name, printed):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [name, models()])
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert printed in capsys.readouterr().out
    assert list(tmp_path.rglob("*.safetensors"))


def test_the_calculator_is_compared_with_no_tool(models, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    svamp = [{"Body": f"Ann has {n} figs.", "Question": "Twice?", "Equation": f"( {n}.0 * 2.0 )"} for n in range(4)]
    Path("svamp.json").write_text(json.dumps(svamp))
    rows = [{"input": f"Bo has {n} cats and gets 1.", "target": n + 1} for n in range(20)]
    small = ["--model", models(), "--steps", "1", "--seeds", "1"]
    monkeypatch.setattr(sys, "argv", ["calculator", "svamp.json", str(kit.write_jsonl("m.jsonl", rows)), *small])
    study = runpy.run_path(str(EXAMPLES / "calculator.py"), run_name="__main__")
    assert "| calculator − no-tool |" in capsys.readouterr().out
    arms = [grpo_recipes.load(f"runs/calculator/{arm}/seed-0").settings for arm in ("calculator", "no-tool")]
    assert [len(arm["tools"]) for arm in arms] == [1, 0] and arms[0]["warm_start"] != arms[1]["warm_start"]
    assert study["calc"]("(76 - 25) / 2") == "25.5"
    with pytest.raises(ValueError, match="Use numbers"):
        study["calc"]("open('x', 'w')")
