"""The environments, and loading a user's own."""

import importlib.util
import inspect
import re
import sys
from pathlib import Path

from ....common.errors import UserError, first_line, suggest
from ....common.seeds import derive
from .base import Environment, Reward, Task
from .coding import Coding
from .mathematics import Mathematics
from .plan_path import PlanPath
from .sokoban import Sokoban
from .sudoku import Sudoku

__all__ = ["BUILT_IN", "Environment", "Reward", "Task", "file_of", "find"]

BUILT_IN: dict[str, type[Environment]] = {
    "plan-path": PlanPath,
    "sokoban": Sokoban,
    "sudoku": Sudoku,
    "code": Coding,
    "math": Mathematics,
}


def file_of(env: str) -> Path | None:
    return Path(env.rpartition(":")[0]) if ":" in env else None


def find(env: str) -> type[Environment]:
    """The class that the `env` setting names."""
    if (file := file_of(env)) is None:
        if env not in BUILT_IN:
            raise UserError(f"Unknown env '{env}'. {suggest(env, BUILT_IN)} Name your own as FILE:CLASS.")
        return BUILT_IN[env]
    classes, name = _classes_in(file), env.rpartition(":")[2]
    if name not in classes:
        fix = suggest(name, classes) if classes else "Derive it from grpo_recipes.recipes.atgrpo.envs.Environment."
        raise UserError(f"env: {file} has no environment class '{name}'. {fix}")
    found = classes[name]
    if missing := sorted(found.__abstractmethods__) + [n for n in ("roles", "fields") if not hasattr(found, n)]:
        raise UserError(f"env: {name} in {file} lacks {', '.join(missing)}. Define them.")
    roles = found.roles
    plain = isinstance(roles, tuple | list) and all(re.fullmatch(r"[A-Za-z][\w-]*", str(role)) for role in roles)
    if not (plain and roles and len(set(roles)) == len(roles)):
        raise UserError(f"env: {name}.roles is {roles!r}. Make it a tuple of distinct words, which name folders.")
    if not isinstance(found.fields, dict) or not set(found.secret) <= set(found.fields):
        raise UserError(f"env: make {name}.fields a dict such as {{'answer': ()}}, and `secret` a tuple of its keys.")
    return found


def _classes_in(file: Path) -> dict[str, type[Environment]]:
    spec = importlib.util.spec_from_file_location(f"atgrpo_env_{derive(str(file))}", file)
    if not file.is_file() or spec is None or spec.loader is None:
        raise UserError(f"env: {file} is not a Python file. Check the path in FILE:CLASS.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:  # The user's own code can raise anything.
        raise UserError(f"env: {file} failed to load ({type(error).__name__}: {first_line(error)}). Fix it.") from error
    classes = inspect.getmembers(module, inspect.isclass)
    return {name: found for name, found in classes if issubclass(found, Environment) and found is not Environment}
