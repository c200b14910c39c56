"""SPINE: adapting to unlabelled questions by majority vote, through the tokens where a response forks."""

from ...common.data.questions import Question
from ...common.recipe import Recipe
from .config import SpineSettings
from .method import Forking, Voting
from .self_training import SelfTraining
from .task import UnlabelledTask


class SPINE(UnlabelledTask, Recipe[SpineSettings, Question]):
    name = "spine"
    title = "SPINE"
    paper = "arXiv 2511.17938"
    summary = "Adapts to unlabelled questions by majority vote, training only the tokens where a response forks."
    settings_type = SpineSettings
    baselines = ("grpo", "random-tokens")
    methods = (Voting, SelfTraining, Forking)
    part = Forking


RECIPE = SPINE
