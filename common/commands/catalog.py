"""From a method's name to its class, with the parts that the user adds and the rewards that need a model."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..grading import rewards
from ..recipe import Recipe
from ..resolving.parts import Selection, outside
from ..resolving.precedence import Choice, parts_in, resolve, stored_and_named
from ..runs.folder import RunFolder
from ..runs.weights import check_base
from ..settings import usercode
from ..system.errors import UserError
from ..teacher.reward_model import ModelReward
from ..teacher.rubric import RubricReward
from ..teacher.trained_judge import TrainedJudge


@dataclass(frozen=True)
class Catalog:
    """Looks methods up by name. The built-in ones are passed in, because `common` never imports `recipes`."""

    names: Callable[[], list[str]]
    built_in: Callable[[str], type[Recipe]]

    def find(self, name: str) -> Selection:
        """A built-in method, or the user's `FILE.py:CLASS`, whose file is then run."""
        if ":" in name:
            origin = usercode.anchored(name)
            return Selection(outside(usercode.load(name, "The recipe"), origin), origin)
        if name.endswith(".py"):
            raise UserError(f"Name the recipe's class too, as {name}:CLASS.")
        return Selection(self.built_in(name))

    def select(self, name: str, choice: Choice) -> Selection:
        """The method, with the parts that `--with` or the configuration adds."""
        found, in_run = self.find(name), bool(choice.config and RunFolder.around(choice.config))
        kind = found.kind if found.origin else found.kind.for_settings(*stored_and_named(found.kind, choice, in_run))
        openers: dict[str, rewards.Opener] = {rewards.JUDGE: self._judge, rewards.RUBRIC: _rubric}
        donors = tuple(map(self.built_in, parts_in(choice)))
        return Selection(kind, found.origin, donors, openers | {rewards.MODEL: ModelReward})

    def _judge(self, name: str, folder: str, settings: Any) -> rewards.Reward:
        """`--reward judge:RUN`. Only its weights and wording are used, and none of the code that it may name."""
        named = RunFolder(Path(folder))
        run = RunFolder.around(named.path) or named
        model = run.trained_model() if run.path == named.path else named.path  # Or the folder of one of its steps.
        if not hasattr(kind := self.built_in(method := run.record()["method"]), "as_reward"):
            raise UserError(f"--reward judge:{folder} is a run of {method}. Name a run of brrm.")
        choice = Choice(config=run.config, flags={"trl": {"trust_remote_code": False}})
        judge: Any = resolve(self.select(kind.name, choice), choice)
        check_base(model)
        return TrainedJudge(name, judge, model, settings.judge.reference)


def _rubric(name: str, file: str, settings: Any) -> rewards.Reward:
    return RubricReward(name, file, settings.judge, settings.seed)
