"""What the wheel holds and needs."""

import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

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


@pytest.mark.parametrize("name", ["transformers", "trl"])
def test_an_install_without_constraints_takes_no_untested_release_of_a_library_whose_private_parts_we_use(name):
    needed = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    (allowed,) = (found.specifier for found in needed if found.name == name)
    pins = dict(line.split("==") for line in (ROOT / "constraints.txt").read_text().splitlines() if "==" in line)
    tested = Version(pins[name])
    assert tested in allowed and f"{tested.major}.{tested.minor + 1}" not in allowed
