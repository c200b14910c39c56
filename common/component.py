"""What a recipe's task, harness and methods have in common: the core asks each of them the same few things."""

from pathlib import Path
from typing import Any, Literal

from .samples import Conversation

Purpose = Literal["train", "eval", "predict", "prepare"]
"""Why rows are being read. `predict` needs no labels; `prepare` keeps whatever training or evaluation reads."""


class Component:
    def survey(self, problems: list[Any], purpose: Purpose) -> None:
        """Sees all loaded problems, to settle what no single row can, such as the set of labels."""

    def check(self, purpose: Purpose) -> None:
        """Refuse, before any weights load, what settings alone cannot show to be impossible."""

    def side_files(self) -> list[Path]:
        """Files besides `data` that the settings name, such as a catalog. Resuming notices a change in them."""
        return []

    def user_code(self) -> list[str]:
        """The user's own code that the settings name, as `FILE.py:NAME` or `MODULE:NAME`. None of it is run here."""
        return []

    def contexts(self, problem: Any, purpose: Purpose) -> list[Conversation]:
        """Every prompt that it gives the model for a problem, for checking lengths. Generated turns are left empty."""
        return []
