"""GRPO and six of its papers on one training core. Importing this package does not import torch."""

import ast
import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api import Run as Run
    from .api import compare as compare
    from .api import evaluate as evaluate
    from .api import load as load
    from .api import predict as predict
    from .api import train as train
    from .common.data.questions import Question as Question
    from .common.episodes.environments import TextEnvironment as TextEnvironment
    from .common.episodes.episode import Unscorable as Unscorable
    from .common.grading.checkers import Checker as Checker
    from .common.grpo import GRPO as GRPO
    from .common.grpo import QuestionSettings as QuestionSettings
    from .common.grpo import QuestionTask as QuestionTask
    from .common.harness import Harness as Harness
    from .common.loss import Term as Term
    from .common.method import Method as Method
    from .common.metrics import fraction as fraction
    from .common.metrics import quantity as quantity
    from .common.recipe import Recipe as Recipe
    from .common.rows.row import Row as Row
    from .common.samples import Group as Group
    from .common.samples import Message as Message
    from .common.samples import Sample as Sample
    from .common.samples import assistant as assistant
    from .common.samples import user as user
    from .common.settings import Settings as Settings
    from .common.system.errors import RunError as RunError
    from .common.system.errors import UserError as UserError
    from .common.task import Problem as Problem
    from .common.task import Step as Step
    from .common.task import Task as Task
    from .common.training.drop_in.trainer import GRPOTrainer as GRPOTrainer

_HOMES = {
    alias.name: node.module
    for node in ast.walk(ast.parse(Path(__file__).read_bytes()))
    if isinstance(node, ast.ImportFrom) and node.level
    for alias in node.names
}
"""Each export's module, read from the imports above, which only type checkers run."""


def __getattr__(name: str) -> Any:
    """Each name's module is imported when the name is first used."""
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("grpo-recipes")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
