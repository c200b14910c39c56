"""Who may import whom, and what the wheel holds."""

import ast
import shutil
import subprocess
import sys
import zipfile
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCES = ("common", "recipes", "data")


def imports(path):
    package = ".".join(["grpo_recipes", *path.relative_to(ROOT).parts[:-1]])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_common_imports_no_recipe_and_recipes_do_not_import_each_other():
    crossings = []
    for path in (path for folder in SOURCES for path in (ROOT / folder).rglob("*.py")):
        parts = path.relative_to(ROOT).parts
        own = f"grpo_recipes.recipes.{parts[1]}." if parts[0] == "recipes" else "nothing"
        crossings += [
            (str(path), name)
            for name in imports(path)
            if name.startswith("grpo_recipes.recipes") and not name.startswith(own)
        ]
    assert not crossings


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
