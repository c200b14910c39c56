"""AT-GRPO on what plain GRPO trains on: tools, an environment, or the user's own agent."""

from ....common.grpo import GRPO
from ....common.system.errors import UserError
from ....common.task import Ability
from .config import EpisodeTreeSettings
from .method import TreeOverEpisodes


class EpisodeTree(GRPO):
    name = "atgrpo"
    title = "AT-GRPO"
    paper = "arXiv 2510.11062"
    summary = "Branches an episode at every turn, and compares an agent's episodes role by role."
    settings_type = EpisodeTreeSettings
    settings: EpisodeTreeSettings
    baselines = ("grpo",)
    methods = (TreeOverEpisodes,)

    def lacks(self, ability: Ability) -> str | None:
        return "its groups are single turns or roles, which do not end in an answer"

    def check_other_prompts(self, method: str) -> None:
        if self.settings.sampling == "tree":
            raise UserError(f"{self.name} compares turns, which all need one prompt. Use grpo, or drop --with.")
        super().check_other_prompts(method)
