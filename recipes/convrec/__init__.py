"""ConvRec-R1: a recommender cloned from a teacher's lists, grounded in a catalog, then tuned rank by rank."""

from ...common.recipe import Recipe
from .config import ConvRecSettings
from .data import Dialogue
from .method import RankGRPO
from .task import RankingTask


class ConvRec(RankingTask, Recipe[ConvRecSettings, Dialogue]):
    name = "convrec"
    title = "ConvRec-R1"
    paper = "arXiv 2510.20150"
    summary = "Answers a dialogue with ranked catalog items, and gives each rank its own credit."
    settings_type = ConvRecSettings
    baselines = ("grpo", "grpo-length")
    methods = (RankGRPO,)


RECIPE = ConvRec
