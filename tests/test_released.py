"""The recipe folders of the first release, unchanged, train on today's core."""

import importlib
import io
import json
import subprocess
import sys
import tarfile
from pathlib import Path

import kit
import pytest
from grpo_recipes import compat
from grpo_recipes.common import commands

ROOT = Path(__file__).parents[1]
RELEASE = "2201284"
METHODS = ("atgrpo", "brrm", "convrec", "expo", "spine", "trimpi")
SCRIPT = """
import sys
from grpo_recipes import recipes
from grpo_recipes.cli import main
old, *runs = sys.argv[1:]
recipes.__path__[:] = [f"{old}/recipes"]
for method, model in (run.split("=") for run in runs):
    assert sys.modules[recipes.find(method).__module__].__file__.startswith(old)
    main(["train", method, "--config", f"{old}/tests/recipes/{method}/small.yaml", "--model", model, "--out", method])
"""


def test_the_released_recipes_train(models, tmp_path):
    archive = subprocess.run(["git", "archive", RELEASE, "recipes", "tests/recipes"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the repository's history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(old := tmp_path / "old", filter="data")
    kinds = {name: (old / f"tests/recipes/{name}/small.yaml").read_text().split()[2] for name in METHODS}
    runs = [f"{name}={models(kind)}" for name, kind in kinds.items()]
    done = subprocess.run([sys.executable, "-c", SCRIPT, old, *runs], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for name in METHODS:
        records = [json.loads(line) for line in (tmp_path / name / "metrics.jsonl").read_text().splitlines()]
        assert records[-1]["stage"] == "rl" and any(record["grad_norm"] > 0 for record in records)
        assert (tmp_path / name / "evals/after.json").exists()


def test_names_that_moved_are_still_at_their_old_paths(tmp_path):
    for module, names in compat.MOVED.items():
        for name in names:
            assert getattr(importlib.import_module(f"grpo_recipes.{module}"), name) is not None
    recipe, data = kit.make_recipe("expo"), kit.write_jsonl(tmp_path / "a.jsonl", [{"question": "q", "answer": 2}])
    said = kit.write_jsonl(tmp_path / "said.jsonl", [{"outputs": ["#### 2"]}])
    rows = commands.evaluation_rows(recipe, [data], None)
    assert commands.score_predictions(recipe, rows, Path(said), None).metrics["pass@1"].value == 1
