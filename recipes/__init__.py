"""The methods. Each is a package here whose `RECIPE` is its `Recipe` class."""

import importlib
import pkgutil

from ..common.errors import UserError, suggest
from ..common.recipe import Recipe


def names() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(__path__) if module.ispkg)


def find(name: str) -> type[Recipe]:
    if name not in names():
        raise UserError(f"Unknown method '{name}'. {suggest(name, names())}")
    return importlib.import_module(f"{__name__}.{name}").RECIPE
