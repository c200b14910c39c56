"""What the wheel holds."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCES = ("common", "recipes", "data")


def test_the_wheel_holds_every_source_preset_and_template(tmp_path):
    copy = tmp_path / "source"
    for folder in SOURCES:
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    expected = {f"grpo_recipes/{path.relative_to(copy)}" for path in copy.rglob("*") if path.is_file()}
    modules = [path.name for path in (*ROOT.glob("*.py"), *ROOT.glob("py.typed"))]
    for name in (*modules, "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, copy]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    packed = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    assert {name for name in packed if ".dist-info" not in name} == {
        *expected,
        *(f"grpo_recipes/{name}" for name in modules),
        "grpo_recipes/README.md",
    }
