"""ExPO: learning from the model's own explanation of an answer that it could not find."""

from ...common.data.questions import Question
from ...common.recipe import Recipe
from .config import ExpoSettings
from .method import Explaining, ExplainingOrDpo
from .task import LevelledTask


class ExPO(LevelledTask, Recipe[ExpoSettings, Question]):
    name = "expo"
    title = "ExPO"
    paper = "arXiv 2507.02834"
    summary = "Learns problems it never solves by explaining their known answers, with the answer then hidden."
    settings_type = ExpoSettings
    baselines = ("grpo", "answer-only")
    methods = (ExplainingOrDpo,)
    part = Explaining


RECIPE = ExPO
