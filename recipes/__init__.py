"""The methods: plain GRPO, and each package here, whose `RECIPE` is its `Recipe` class."""

import importlib
import pkgutil
from pathlib import Path
from typing import Any

from ..common import rewards, usercode
from ..common.errors import UserError, suggest
from ..common.grpo import GRPO
from ..common.layers import Choice, parts_in, resolve
from ..common.parts import outside, with_parts
from ..common.recipe import Recipe
from ..common.runs.folder import RunFolder
from ..common.runs.weights import check_base


def names() -> list[str]:
    return sorted([GRPO.name, *(module.name for module in pkgutil.iter_modules(__path__) if module.ispkg)])


def find(name: str) -> type[Recipe]:
    """A built-in method, or the user's `FILE.py:CLASS`, whose file is then run."""
    if ":" in name:
        return outside(usercode.load(name, "The recipe"), usercode.anchored(name))
    if name.endswith(".py"):
        raise UserError(f"Name the recipe's class too, as {name}:CLASS.")
    return _built_in(name)


def _built_in(name: str) -> type[Recipe]:
    if name not in names():
        raise UserError(f"Unknown method '{name}'. {suggest(name, names())}")
    return GRPO if name == GRPO.name else importlib.import_module(f"{__name__}.{name}").RECIPE


def _judge(folder: str) -> rewards.Function:
    """`--reward judge:RUN`. Only its weights and wording are used, and none of the code that it may name."""
    run = RunFolder(Path(folder))
    if not hasattr(kind := _built_in(method := run.record()["method"]), "as_reward"):
        raise UserError(f"--reward judge:{folder} is a run of {method}. Name a run of brrm.")
    choice = Choice(config=run.config, flags={"trl": {"trust_remote_code": False}})
    judge: Any = resolve(select(kind.name, choice), choice)
    check_base(run.trained_model())
    return judge.as_reward(run.trained_model())


rewards.SCHEMES[rewards.JUDGE] = _judge


def select(name: str, choice: Choice) -> type[Recipe]:
    """The method, with the parts that `--with` or the configuration adds."""
    return with_parts(find(name), [_built_in(part) for part in parts_in(choice)])
