"""The task: give the answer that a policy prescribes, without the policy in the prompt."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from ...common.credit import penalise_truncated
from ...common.grammar import Grammar
from ...common.metrics import Metrics
from ...common.model_interface import Sampler
from ...common.rows.row import Row
from ...common.samples import Conversation, Group, Sample
from ...common.stages import TinyModel
from ...common.system.errors import UserError, log
from ...common.task import Ability, Known, Output, Purpose, Step, Task
from ...common.teacher import check_teacher
from . import data, evaluate, grammars, traces
from .builtin import gta_examples, scenes, tiny, trays
from .config import TrimpiSettings
from .data import Query
from .prompts import Prompts, policy_files
from .reward import before_answer, half_of, reply, reward, well_formed


class PolicyTask(Task[TrimpiSettings, Query]):
    headline = "accuracy"
    fields = data.FIELDS
    subject = ("data", "policy")

    @cached_property
    def prompts(self) -> Prompts:
        return Prompts(self.settings)

    def read(self, row: Row, purpose: Purpose) -> Iterable[Query]:
        settings = self.settings
        needs_policy = purpose != "prepare" and (settings.checks.with_policy or settings.judge.model)
        needs_policy = needs_policy or (purpose == "train" and (settings.trains_with_policy or settings.teacher.model))
        for query in data.read(row, purpose, settings):
            if needs_policy and query.kind == "custom" and not self.prompts.policy(query):
                raise UserError(
                    f"{row.where} is neither a CLEVR scene nor a GTA dialogue, so it needs a policy of yours. "
                    "Name its Markdown file with --set policy=FILE."
                )
            yield query

    def survey(self, problems: list[Query], purpose: Purpose) -> None:
        if self.settings.constrain is not False and self.settings.answer_schema is None:
            self.settings.answer_schema = grammars.schema_of_answers(problems, self.settings)

    def builtin(self, name: str) -> Iterable[dict[str, Any]] | None:
        task, _, split = name.partition("/")
        if task == "trays" and split in (*scenes.SPLITS, "shown"):
            return trays.rows(split)
        if split not in scenes.SPLITS or task not in ("clevr", "gta"):
            return None
        return scenes.drawn_rows(split, self.settings.clevr) if task == "clevr" else gta_examples.rows(split)

    def side_files(self) -> list[Path]:
        settings = self.settings
        crops = [Path(settings.clevr.crops_from)] if settings.clevr.crops_from else []
        return policy_files(settings.policy, settings.checks.override_policy) + crops

    def user_code(self) -> list[str]:
        checker = self.settings.checker or ""
        return [checker] if ":" in checker else []

    def check(self, purpose: Purpose) -> None:
        settings = self.settings
        self.side_files()
        if settings.policy and settings.checks.override and not settings.checks.override_policy:
            log.warning("Override is not measured: name the changed policy with --set checks.override_policy=FILE.")
        for name, role in (("teacher", settings.teacher), ("judge", settings.judge)):
            if role.base_url and not role.model:
                check_teacher(role, name)
        if purpose != "predict":
            if settings.judge.model:
                check_teacher(settings.judge, "judge")
            self.prompts.scorer.similarity  # noqa: B018
        self.prompts.scorer.checker  # noqa: B018

    def tiny_model(self) -> TinyModel:
        return tiny.MODEL

    def conversation(self, problem: Query) -> Conversation:
        return self.prompts.context(problem)

    def contexts(self, problem: Query, purpose: Purpose) -> list[Conversation]:
        """Only the longest, since a prompt with the policy contains the one without."""
        prompts, checks = self.prompts, self.settings.checks
        shown = self.settings.trains_with_policy if purpose == "train" else checks.with_policy or checks.prefill_rows
        changed = purpose != "train" and evaluate.overrides(problem, prompts)
        longest = prompts.with_policy(problem) if shown else prompts.context(problem)
        return [longest, *([prompts.with_policy(problem, changed=True)] if changed else [])]

    def shortest_reply(self, problem: Query) -> str | None:
        return problem.answer and f"\\boxed{{{problem.answer}}}"

    def grammar(self, problem: Query) -> Grammar | None:
        return grammars.grammar_of(problem, self.settings)

    def gold_reply(self, problem: Query) -> str | None:
        return grammars.gold_reply(problem, self.settings)

    def thinks(self, problem: Query) -> bool:
        return self.settings.reasoning

    def confines_by_default(self, problems: list[Query]) -> bool:
        """A user's labels or JSON, unless the prompt leaves the reasoning outside a `<think>` block."""
        settings = self.settings
        in_block = "<think>" in settings.prompt or not settings.reasoning
        return in_block and bool(settings.answer_schema) and any(problem.kind == "custom" for problem in problems)

    def lacks(self, ability: Ability) -> str | None:
        return None if ability == "known answers" else super().lacks(ability)

    def known(self, problem: Query) -> Known:
        answer = problem.answer or ""
        trace = traces.reasoning_of(problem.trace) if problem.trace else traces.oracle_trace(problem, self.settings)

        def right(text: str) -> bool:
            return self.prompts.scorer.accuracy(problem, text) == 1

        def derives(text: str) -> bool:
            return bool(traces.reasoning_of(text)) and right(text)

        hint = "{question}" + traces.ANSWER_NOTE.format("{answer}")
        solution = before_answer(reply(answer, trace)) if trace else None
        return Known(answer, f" {reply('{answer}')}", hint, before_answer, right, solution=solution, derives=derives)

    def draw(
        self, problems: Sequence[Query], sampler: Sampler, n: int = 1, *rest: Any, **options: Any
    ) -> list[list[Sample]]:
        """Notes on each sample whether the chat template wrote `<think>`, which the format reward must know."""
        drawn = super().draw(problems, sampler, n, *rest, **options)
        for sample in (sample for samples in drawn for sample in samples if sampler.chat.opens_thinking()):
            sample.info["opens_thinking"] = True
        return drawn

    def reward_groups(self, problems: Sequence[Query], groups: Sequence[Group], step: Step[Query]) -> None:
        settings = self.settings
        for query, group in zip(problems, groups, strict=True):
            for sample in group.samples:
                formatted = well_formed(sample.text, settings.reasoning, "opens_thinking" in sample.info)
                accuracy = self.prompts.scorer.accuracy(query, sample.text)
                sample.reward, sample.label = reward(formatted, accuracy, settings.format_weight), half_of(sample)
                sample.info = {"format": formatted, "accuracy": accuracy}
                step.tally.add("format", formatted)
                step.tally.add(f"accuracy/{sample.label.replace(' ', '_')}", accuracy)
            penalise_truncated(group.samples, settings.truncation_penalty)
            group.info["answer"] = query.answer

    def solve(self, problems: Sequence[Query], sampler: Sampler) -> list[Output]:
        return evaluate.solve(problems, sampler, self.prompts, self.confining)

    def score(self, problems: Sequence[Query], outputs: Sequence[Output]) -> Metrics:
        return evaluate.score(problems, outputs, self.prompts)

    def answer(self, problem: Query, output: Output) -> dict[str, Any]:
        return {"answer": self.prompts.scorer.answer(problem, output["outputs"][0]), **output}
