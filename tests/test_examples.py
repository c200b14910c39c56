"""Every example runs as written, on a tiny model."""

import json
import runpy
import sys
from pathlib import Path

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


def test_the_calculator_study_runs_both_arms_on_problems_that_do_not_recur(models, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    svamp = [{"Body": f"Ann has {n} figs.", "Question": "Twice?", "Equation": f"( {n}.0 * 2.0 )"} for n in range(4)]
    Path("svamp.json").write_text(json.dumps(svamp))
    things = ("cats", "dogs", "hats", "mugs", "pens", "nets", "jars")
    rows = [{"input": f"Bo has {n} {thing} and gets 1.", "target": n + 1} for thing in things for n in range(3)]
    small = ["--model", models(), "--steps", "1", "--seeds", "0", "--held", "2", "1"]
    monkeypatch.setattr(sys, "argv", ["calculator", "svamp.json", str(kit.write_jsonl("m.jsonl", rows)), *small])
    study = runpy.run_path(str(EXAMPLES / "calculator.py"), run_name="__main__")
    lines = [line.split()[:2] for line in capsys.readouterr().out.splitlines() if " seeds " in line]
    assert lines == [[arm, stage] for arm in ("calculator", "no-tool") for stage in ("base", "before", "after")]
    parts = [{row["question"].split()[3] for row in part} for part in study["_splits"]([Path("m.jsonl")], [2, 1])]
    assert list(map(len, parts)) == [2, 1, 4] and len(set.union(*parts)) == 7
    assert study["calc"]("(76 - 25) / 2") == "25.5"
    with pytest.raises(ValueError, match="Use numbers"):
        study["calc"]("open('x', 'w')")
