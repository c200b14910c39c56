"""Released names that have moved stay importable at their old paths."""

import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

MOVED = {
    "common.runs.display": dict.fromkeys(
        ("Display", "counting", "is_first_process", "printable", "say", "stderr", "stdout", "take_over_output"),
        "common.progress",
    ),
    "common.commands": dict.fromkeys(("evaluate", "evaluation_rows", "predict", "score_predictions"), "compat"),
    "common.data.text": dict.fromkeys(("HEADER_SEARCH_ROWS", "table_records"), "common.data.tables"),
    "common.model.loading": {"ADAPTER_CONFIG": "common.model.locating"},
    "common.model.network": {"FEATURE_CACHE_VALUES": "common.model.vision"},
    "recipes.atgrpo.envs": {"file_of": "common.usercode"},
    "recipes.atgrpo.envs.game": dict.fromkeys(
        ("Cell", "STEPS", "WORDS", "beside", "cells", "check_symbols", "manhattan", "only_cell", "picture"),
        "recipes.atgrpo.envs.grid",
    ),
    "recipes.expo.data": {"Question": "common.data.questions"},
    "recipes.spine.data": dict.fromkeys(("PUBMEDQA_CHOICES", "Question"), "common.data.questions"),
}
"""Old module → a name that it had → the module that has it now."""


class _Forwarder(Loader):
    """Gives each module of `MOVED` a `__getattr__`, so that no layer has to import another for old names' sake."""

    def __init__(self, moved: dict[str, str], own: ModuleSpec | None) -> None:
        self.moved, self.own = moved, own and own.loader

    @classmethod
    def find_spec(cls, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        if package != __package__ or module not in MOVED:
            return None
        own = PathFinder.find_spec(name, path)  # None where the whole module is gone.
        spec = own or ModuleSpec(name, None)
        spec.loader = cls(MOVED[module], own)
        return spec

    def exec_module(self, module: Any) -> None:
        def forward(name: str) -> Any:
            if name not in self.moved:
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            return getattr(importlib.import_module(f"{__package__}.{self.moved[name]}"), name)

        module.__getattr__ = forward
        if self.own:
            self.own.exec_module(module)


def install() -> None:
    sys.meta_path.insert(0, _Forwarder)


# The functions of `common.commands` that `common.inference.Subject` has taken over.


def _subject(recipe: Any, model: str = "", run: Any = None) -> Any:
    from .common.inference import Subject

    return Subject(recipe, model, run)


def evaluation_rows(recipe: Any, data: list[str], run: Any) -> list[Any]:
    return _subject(recipe, run=run).evaluation_rows(data)


def evaluate(recipe: Any, problems: list[Any], model: str) -> Any:
    return _subject(recipe, model).score(problems)


def score_predictions(recipe: Any, problems: list[Any], file: Path, limit: int | None) -> Any:
    return _subject(recipe).score(problems, limit, predictions=file)


def predict(recipe: Any, model: str, data: list[str], out: Path) -> int:
    return len(_subject(recipe, model).predict(data, out))
