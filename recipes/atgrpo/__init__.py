"""AT-GRPO: a team of agents, trained on groups that branch at every (problem, agent, turn)."""

from typing import Any

from ...common.recipe import Recipe
from .config import AtgrpoSettings
from .data import Instance
from .episodes import EpisodeTree
from .method import TreeMethod
from .task import EnvironmentTask, names_episodes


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
        """This class for a team's `Environment`; `EpisodeTree` for the tools, environments and agents of `grpo`."""
        uses_episodes = "agent" in stored if stored else names_episodes(named)
        return EpisodeTree if uses_episodes else cls


RECIPE = ATGRPO
