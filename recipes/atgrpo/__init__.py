"""AT-GRPO: a team of agents, trained on groups that branch at every (problem, agent, turn)."""

from collections.abc import Sequence
from typing import Any

from ...common.episodes.config import OPENENV
from ...common.method import Method
from ...common.model_interface import Sampler
from ...common.recipe import Recipe
from ...common.samples import Group
from ...common.settings import usercode
from ...common.stages import Stage
from ...common.system.errors import UserError, log
from ...common.task import Purpose, Step
from . import rollout
from .config import AtgrpoSettings
from .data import Instance
from .envs import Environment
from .episodes import EpisodeTree
from .task import EnvironmentTask


class TreeMethod(Method[AtgrpoSettings, Instance]):
    """Groups that branch at every (problem, agent, turn)."""

    task: EnvironmentTask
    _reviewed = False

    def check(self, purpose: Purpose) -> None:
        if purpose == "train" and not any(self.policies().values()):
            raise UserError("Every role is frozen, so nothing would be trained. Unfreeze one.")

    def stages(self, problems: list[Instance]) -> list[Stage]:
        if not self._reviewed and (warning := self.task.team.env.review([problem.task for problem in problems])):
            log.warning(warning)
        self._reviewed = True
        return super().stages(problems)

    def policies(self) -> dict[str, bool]:
        return {self.task.team.policy(role): not self.settings.role(role).frozen for role in self.task.team.roles}

    def samples_per_problem(self) -> int:
        actions = [team.turns * len(team.roles) for team in self.task.team.in_training()]
        return self.settings.group_size * sum(n * (n + 1) // 2 if self.settings.looks_ahead else n for n in actions)

    def rollout(self, problems: Sequence[Instance], sampler: Sampler, step: Step[Instance]) -> list[Group]:
        teams = self.task.team.in_training()
        return [group for team in teams for group in rollout.roll_out(team, problems, sampler, step.tally)]


class ATGRPO(EnvironmentTask, Recipe[AtgrpoSettings, Instance]):
    name = "atgrpo"
    title = "AT-GRPO"
    paper = "arXiv 2510.11062"
    summary = "Trains a team of agents by branching at every agent's turn and comparing replies to one prompt."
    settings_type = AtgrpoSettings
    baselines = ("grpo", "single-grpo")
    methods = (TreeMethod,)

    @classmethod
    def for_settings(cls, stored: dict[str, Any], named: dict[str, Any]) -> type[Recipe]:
        """A team plays the built-in environments and any `Environment`. All else that `grpo` takes is an episode."""
        plays = "agent" in stored if stored else _names_episodes(named)
        return EpisodeTree if plays else cls


def _names_episodes(named: dict[str, Any]) -> bool:
    env = str(named.get("env") or "")
    if named.get("tools") or named.get("agent") or env.startswith(OPENENV):
        return True
    if ":" not in env or ((file := usercode.file_of(env)) and not file.exists()):
        return False
    found = usercode.load(usercode.anchored(env), "env")
    return not isinstance(found, type) or (hasattr(found, "reset") and not issubclass(found, Environment))


RECIPE = ATGRPO
