"""`--reward judge:RUN`: a judge that a recipe has trained."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..grading.reward_functions import FunctionReward
from ..grading.rewards import Reply
from ..system.errors import UserError, suggest
from ..weights import fingerprint


class TrainedJudge(FunctionReward):
    def __init__(self, name: str, recipe: Any, model: Path, reference: str | None) -> None:
        super().__init__(name, recipe.as_reward(model, reference), loads_a_model=True)
        self.settings, self.model, self.reference = recipe.settings, model, reference

    def fingerprint(self) -> object:
        return [fingerprint.of_source(str(self.model)), self.settings.model_dump(mode="json"), self.reference]

    def try_on(self, replies: Sequence[Reply], more: Sequence[str], call: bool) -> None:
        columns = list(dict.fromkeys(name for reply in replies for name in reply.columns))
        if self.reference and self.reference not in columns:
            raise UserError(
                f"Setting judge.reference: the rows have no column '{self.reference}'. "
                f"{suggest(self.reference, columns)}"
            )
        super().try_on(replies, more, call)
