"""TriMPI: teaching a vision-language model a rulebook, so that prompts can leave it out."""

from ...common.recipe import Recipe
from ...common.samples import Conversation
from .config import TrimpiSettings
from .data import Query
from .method import FilePolicyRollout, TaskPolicyRollout, ThreeStages
from .task import PolicyTask


class TriMPI(PolicyTask, Recipe[TrimpiSettings, Query]):
    name = "trimpi"
    title = "TriMPI"
    paper = "arXiv 2510.09474"
    summary = "Teaches a vision-language model a rulebook in three stages, so that prompts can leave it out."
    settings_type = TrimpiSettings
    baselines = ("grpo", "long-sft", "traces-then-answers")
    methods = (ThreeStages, TaskPolicyRollout)
    part = FilePolicyRollout

    def with_policy(self, problem: Query) -> Conversation:
        """What the teacher reads under `distill.context=builtin:policy`."""
        return self.prompts.with_policy(problem)


RECIPE = TriMPI
