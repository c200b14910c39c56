"""TriMPI: teaching a vision-language model a rulebook, so that prompts can leave it out."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...common.data.problems import subset
from ...common.data.rows import Row
from ...common.errors import UserError, log
from ...common.metrics import Metrics
from ...common.recipe import Output, Purpose, Recipe, Step
from ...common.samples import Conversation, Group
from ...common.stages import Preparation, Reinforcement, Stage, Supervised, TinyModel
from ...common.teacher import check_teacher
from . import data, evaluate, gta_examples, rollout, scenes, tiny, traces
from .config import TrimpiSettings
from .data import Query
from .prompts import Prompts, read_markdown
from .reward import similarity_of

if TYPE_CHECKING:
    from ...common.model.sampler import Sampler


class TriMPI(Recipe[TrimpiSettings, Query]):
    name = "trimpi"
    title = "TriMPI"
    paper = "arXiv 2510.09474"
    summary = "Teaches a vision-language model a rulebook in three stages, so that prompts can leave it out."
    headline = "accuracy"
    settings_type = TrimpiSettings
    fields = data.FIELDS
    baselines = ("grpo", "long-sft")

    @cached_property
    def prompts(self) -> Prompts:
        return Prompts(self.settings)

    def read(self, row: Row, purpose: Purpose) -> Iterable[Query]:
        settings = self.settings
        needs_policy = purpose != "prepare" and (settings.checks.with_policy or settings.judge.model)
        needs_policy = needs_policy or (purpose == "train" and (settings.trains_with_policy or settings.teacher.model))
        for query in data.read(row, purpose, settings):
            if needs_policy and query.kind == "own" and not settings.policy:
                raise UserError(
                    f"{row.where} is neither a CLEVR scene nor a GTA dialogue, so it needs a policy of yours. "
                    "Name its Markdown file with --set policy=FILE."
                )
            yield query

    def builtin(self, name: str) -> Iterable[dict[str, Any]] | None:
        task, _, split = name.partition("/")
        if split not in scenes.SPLITS or task not in ("clevr", "gta"):
            return None
        return scenes.drawn_rows(split, self.settings.clevr) if task == "clevr" else gta_examples.rows(split)

    def side_files(self) -> list[Path]:
        settings = self.settings
        policies = [file for file in (settings.policy, settings.checks.override_policy) if file]
        images = [image for file in policies for image in read_markdown(file)[1] if not image.startswith("data:")]
        return [Path(file) for file in (*policies, *images, settings.clevr.crops_from) if file]

    def check(self, purpose: Purpose) -> None:
        settings = self.settings
        self.side_files()
        if settings.policy and settings.checks.override and not settings.checks.override_policy:
            log.warning("Override is not measured: name the changed policy with --set checks.override_policy=FILE.")
        if purpose == "train" and settings.teacher.model and settings.supervised and settings.reasoning:
            check_teacher(settings.teacher)
        for name, role in (("teacher", settings.teacher), ("judge", settings.judge)):
            if role.base_url and not role.model:
                check_teacher(role, name)
        if purpose != "predict":
            if settings.judge.model:
                check_teacher(settings.judge, "judge")
            similarity_of(settings)

    def tiny_model(self) -> TinyModel:
        return tiny.MODEL

    def conversation(self, problem: Query) -> Conversation:
        return evaluate.context(problem, self.prompts)

    def contexts(self, problem: Query, purpose: Purpose) -> list[Conversation]:
        """Only the longest: a context with the policy holds the one without."""
        prompts, checks = self.prompts, self.settings.checks
        shown = self.settings.trains_with_policy if purpose == "train" else checks.with_policy or checks.prefill_rows
        changed = purpose != "train" and evaluate.overrides(problem, prompts)
        longest = prompts.with_policy(problem) if shown else prompts.context(problem)
        return [longest, *([prompts.with_policy(problem, changed=True)] if changed else [])]

    def stages(self, problems: list[Query]) -> list[Stage]:
        settings = self.settings
        if not settings.supervised:
            return [Reinforcement()]
        chosen = subset(traces.traceable(problems, settings), settings.traces.rows)
        examples = partial(traces.examples, chosen, self.prompts)
        writing = Preparation(traces.STAGE, partial(traces.write_traces, chosen, self.prompts))
        return [
            *([writing] if settings.reasoning else []),
            Supervised("pretrain", settings.pretrain, len(chosen), partial(examples, with_policy=True), True),
            Supervised("sft", settings.sft, len(chosen), partial(examples, with_policy=False)),
            Reinforcement(),
        ]

    def samples_per_problem(self) -> int:
        return rollout.group_size(self.settings)

    def rollout(self, problems: Sequence[Query], sampler: Sampler, step: Step[Query]) -> list[Group]:
        return rollout.policy_rollout(problems, sampler, self.prompts, step.tally)

    def solve(self, problems: Sequence[Query], sampler: Sampler) -> list[Output]:
        return evaluate.solve(problems, sampler, self.prompts)

    def score(self, problems: Sequence[Query], outputs: Sequence[Output]) -> Metrics:
        return evaluate.score(problems, outputs, self.prompts)

    def answer(self, problem: Query, output: Output) -> dict[str, Any]:
        return {"answer": evaluate.answer_of(problem, output["outputs"][0]), **output}


RECIPE = TriMPI
