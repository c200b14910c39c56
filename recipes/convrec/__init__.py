"""ConvRec-R1: a recommender cloned from a teacher's lists, grounded in a catalog, then tuned rank by rank."""

from collections.abc import Sequence
from functools import partial

from ...common.loss import Term, grpo_terms
from ...common.method import Method
from ...common.model_interface import Sampler
from ...common.recipe import Recipe
from ...common.samples import Group
from ...common.stages import Preference, Preparation, Reinforcement, Stage, Supervised, in_place_of_rl
from ...common.system.seeds import rng
from ...common.task import Purpose, Step
from ...common.teacher import ask, check_teacher
from . import demonstrations, loss, tiny
from .config import ConvRecSettings
from .data import Dialogue
from .embeddings import check_embedder
from .rollout import preference_pairs, roll_out
from .task import RankingTask


class RankGRPO(Method[ConvRecSettings, Dialogue]):
    """Demonstrations, SFT, then GRPO with a reward, an advantage and a ratio for each rank."""

    task: RankingTask

    def check(self, purpose: Purpose) -> None:
        settings, own = self.settings, self.settings.demonstrations
        if purpose != "train" or not settings.sft.enabled or (own.use_given and self.task.census.demonstrated):
            return
        if own.remap:
            check_embedder(own)
        asks = self.task.census.lacks_suggestions or own.reflect or (own.remap and own.describe)
        if asks and settings.teacher.model != tiny.SHELF:
            check_teacher(settings.teacher)

    def stages(self, problems: list[Dialogue]) -> list[Stage]:
        settings = self.settings
        if not settings.sft.enabled:
            return [self._last_stage(problems)]
        teacher = tiny.teacher if settings.teacher.model == tiny.SHELF else partial(ask, settings=settings.teacher)
        size = len(demonstrations.chosen(problems, settings))
        return [
            Preparation(
                demonstrations.STAGE,
                lambda folder: demonstrations.prepare(folder, problems, self.task.catalog, settings, teacher),
            ),
            Supervised("sft", settings.sft, size, partial(demonstrations.conversations, settings=settings)),
            self._last_stage(problems),
        ]

    def _last_stage(self, problems: list[Dialogue]) -> Stage:
        settings = self.settings
        if settings.last_stage == "rl":
            return Reinforcement()
        stage = in_place_of_rl(settings, len(problems), settings.sft)
        count = min(len(problems), stage.step_count(len(problems)) * stage.batch_size)
        chosen = rng(settings.seed, "dpo").sample(problems, count)
        return Preference("dpo", stage, count, chosen, partial(preference_pairs, self.task), settings.dpo_beta)

    def rollout(self, problems: Sequence[Dialogue], sampler: Sampler, step: Step[Dialogue]) -> list[Group]:
        return roll_out(self.task, problems, sampler, step.tally)

    def credit(self, group: Group) -> None:
        loss.assign(group, self.settings)

    def loss(self, step: Step[Dialogue]) -> list[Term]:
        settings = self.settings
        return grpo_terms(settings, loss.by_rank(settings.list_length) if settings.average == "segment" else None)


class ConvRec(RankingTask, Recipe[ConvRecSettings, Dialogue]):
    name = "convrec"
    title = "ConvRec-R1"
    paper = "arXiv 2510.20150"
    summary = "Answers a dialogue with ranked catalog items, and gives each rank its own credit."
    settings_type = ConvRecSettings
    baselines = ("grpo", "grpo-length")
    methods = (RankGRPO,)


RECIPE = ConvRec
