"""Every example runs as written, on a tiny model."""

import runpy
import sys
from pathlib import Path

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
