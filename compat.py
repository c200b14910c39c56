"""Released names that have moved stay importable at their old paths."""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

MOVED = {
    "common.runs.display": dict.fromkeys(
        ("Display", "counting", "is_first_process", "printable", "say", "stderr", "stdout", "take_over_output"),
        "common.progress",
    ),
}
"""Old module → a name that it had → the module that has it now."""


class _Forwarder:
    """Gives each module of `MOVED` a `__getattr__`, so that no layer has to import another for old names' sake."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        moved = MOVED.get(module) if package == __package__ else None
        if moved is None or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def forward(attribute: str) -> Any:
            if attribute not in moved:
                raise AttributeError(f"module {name!r} has no attribute {attribute!r}")
            return getattr(importlib.import_module(f"{package}.{moved[attribute]}"), attribute)

        def exec_module(loaded: Any) -> None:
            loaded.__getattr__ = forward
            execute(loaded)

        loader.exec_module = exec_module
        return spec


def install() -> None:
    sys.meta_path.insert(0, _Forwarder)
