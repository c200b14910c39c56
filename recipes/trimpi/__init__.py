"""TriMPI: teaching a vision-language model a rulebook, so that prompts can leave it out."""

from collections.abc import Sequence
from functools import partial

from ...common.data.problems import subset
from ...common.method import Method, rewarded_groups
from ...common.model_interface import Sampler
from ...common.recipe import Recipe
from ...common.samples import Conversation, Group
from ...common.stages import Preparation, Reinforcement, Stage, Supervised, in_place_of_rl
from ...common.system.errors import UserError
from ...common.task import Purpose, Step
from ...common.teacher import check_teacher
from . import traces
from .config import TrimpiSettings
from .data import Query
from .part import FilePolicyRollout
from .rollout import PolicyRollout
from .task import PolicyTask


class ThreeStages(Method[TrimpiSettings, Query]):
    """Masked pretraining on the policy, reasoning SFT, then RL on groups of 2G."""

    task: PolicyTask

    def check(self, purpose: Purpose) -> None:
        settings = self.settings
        if purpose == "train" and settings.teacher.model and settings.supervised and settings.reasoning:
            check_teacher(settings.teacher)

    def stages(self, problems: list[Query]) -> list[Stage]:
        settings = self.settings
        if not settings.supervised:
            return [Reinforcement()]
        chosen = subset(traces.traceable(problems, settings), settings.traces.rows)
        examples = partial(traces.examples, chosen, self.task.prompts)
        writing = Preparation(traces.STAGE, partial(traces.write_traces, chosen, self.task.prompts))
        return [
            *([writing] if settings.reasoning else []),
            Supervised("pretrain", settings.pretrain, len(chosen), partial(examples, with_policy=True), True),
            Supervised("sft", settings.sft, len(chosen), partial(examples, with_policy=False)),
            self._last_stage(problems, chosen),
        ]

    def _last_stage(self, problems: list[Query], chosen: list[Query]) -> Stage:
        settings = self.settings
        if settings.last_stage == "rl":
            only = settings.traces.rl_only_on_traced
            return Reinforcement(problems=partial(traces.traced, chosen), size=len(chosen)) if only else Reinforcement()
        if problems and len(chosen) == len(problems) and (settings.traces.show_answer or not settings.teacher.model):
            raise UserError("Every row gets a trace, so none is left for last_stage=answers. Lower traces.rows.")
        examples = partial(traces.answer_examples, problems, chosen, self.task.prompts)
        return Supervised("answers", in_place_of_rl(settings, len(problems), settings.sft), len(problems), examples)

    def samples_per_problem(self) -> int:
        return self.settings.group_size * (2 if self.settings.policy_rollout or self.settings.equal_samples else 1)

    def rollout(self, problems: Sequence[Query], sampler: Sampler, step: Step[Query]) -> list[Group]:
        self.task.opens_thinking = sampler.chat.opens_thinking()
        return rewarded_groups(self.task, problems, sampler, step, self.samples_per_problem())


class TaskPolicyRollout(PolicyRollout[Query]):
    """With each query's own policy."""

    task: PolicyTask

    @property
    def guides(self) -> bool:
        return self.settings.policy_rollout

    def guided_prompt(self, problem: Query) -> Conversation:
        return self.task.prompts.with_policy(problem)


class TriMPI(PolicyTask, Recipe[TrimpiSettings, Query]):
    name = "trimpi"
    title = "TriMPI"
    paper = "arXiv 2510.09474"
    summary = "Teaches a vision-language model a rulebook in three stages, so that prompts can leave it out."
    settings_type = TrimpiSettings
    baselines = ("grpo", "long-sft", "traces-then-answers")
    methods = (ThreeStages, TaskPolicyRollout)
    part = FilePolicyRollout


RECIPE = TriMPI
