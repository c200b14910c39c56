"""ExPO: learning from the model's own explanation of an answer that it could not find."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import cycle, islice
from typing import Any

from ...common.data.questions import Question
from ...common.grpo.task import QuestionTask
from ...common.metrics import Metrics
from ...common.recipe import Recipe
from ...common.rows.row import Row
from ...common.settings import StageSettings
from ...common.stages import Preference, Stage, TinyModel
from ...common.system.seeds import rng
from ...common.task import Output, Purpose
from ...data import word_problems
from . import evaluate, tiny, totals
from .config import ExpoSettings
from .part import Explaining
from .rollout import preference_pairs


class ExplainingOrDpo(Explaining[Question]):
    """With `algorithm=dpo`, the targets are the chosen sides of pairs, in place of RL."""

    @property
    def explains(self) -> bool:
        return super().explains or (self.settings.targets == "explanation" and self.settings.algorithm == "dpo")

    def stages(self, problems: list[Question]) -> list[Stage]:
        settings, dpo = self.settings, self.settings.dpo
        if settings.algorithm == "grpo":
            return super().stages(problems)
        total = settings.step_count(len(problems))
        rounds = max(1, min(dpo.rounds, total)) if dpo.online else 1
        order = cycle(rng(settings.seed, "dpo").sample(problems, len(problems)))
        stages: list[Stage] = []
        for number in range(rounds):
            steps = (total + number) // rounds
            stage = StageSettings(
                steps=steps,
                batch_size=settings.problems,
                learning_rate=dpo.learning_rate,
                schedule=settings.trl.lr_scheduler_type,
                lora_rank=settings.lora_rank,
            )
            own = list(islice(order, min(len(problems), steps * settings.problems)))
            pairs = partial(preference_pairs, task=self.task)
            stages.append(
                Preference(f"dpo-{number + 1}" if dpo.online else "dpo", stage, len(own), own, pairs, dpo.beta)
            )
        return stages


class ExPO(QuestionTask[ExpoSettings], Recipe[ExpoSettings, Question]):
    name = "expo"
    title = "ExPO"
    paper = "arXiv 2507.02834"
    summary = "Learns problems it never solves by explaining their known answers, with the answer then hidden."
    headline = "pass@1"
    settings_type = ExpoSettings
    baselines = ("grpo", "answer-only")
    fields = {name: others for name, others in QuestionTask.fields.items() if name != "id"}
    methods = (ExplainingOrDpo,)
    part = Explaining
    settings: ExpoSettings

    def read(self, row: Row, purpose: Purpose) -> Iterator[Question]:
        for problem in super().read(row, purpose):
            if purpose == "train" and self.settings.targets == "expert" and problem.solution is None:
                raise row.error("targets=expert needs a worked 'solution'. Add one, or use --variant expo.")
            if purpose != "train" or not self.settings.levels or problem.level in self.settings.levels:
                yield problem

    def builtin(self, name: str) -> Iterable[dict[str, Any]] | None:
        return totals.rows(name) or tiny.rows(name) or word_problems.rows(name) or super().builtin(name)

    def tiny_model(self) -> TinyModel:
        if any(source.startswith(f"builtin:{totals.PREFIX}") for source in self.settings.data):
            return totals.MODEL
        return TinyModel(tiny.warm_up_conversation, steps=500, learning_rate=2e-3, vocabulary=270)

    def score(self, problems: Sequence[Question], outputs: Sequence[Output]) -> Metrics:
        overall, by_level = evaluate.passes(problems, self.verdicts(problems, outputs))
        shared = {name: metric for name, metric in super().score(problems, outputs).items() if name != "accuracy"}
        lenient = evaluate.any_format(problems, outputs) if self.settings.checker == "math" else {}
        return overall | shared | lenient | by_level


RECIPE = ExPO
