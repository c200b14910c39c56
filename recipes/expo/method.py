"""ExPO: show the model the answer, sample its explanation, and train on that text without the answer in the prompt.

With q a question, a* its answer, P(q) the ordinary prompt and E(q, a*) the prompt that also gives the answer:

    c̃  ~ π(· | E(q, a*))
    y⁺ = c̃ followed by a*
    ExP-GRPO: L = L_GRPO − β · log π(y⁺ | P(q))
    ExP-DPO:  L = −log σ(β_dpo · (Δ(y⁺) − Δ(y⁻))), where Δ(y) = log π(y | P(q)) − log π_ref(y | P(q))

y⁻ is a wrong solution of the model's. y⁺ gets no reward, advantage, clipping or importance ratio.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from typing import Any

import numpy as np

from ...common.loss import Role, Share, Term, by_sequence, by_token, only
from ...common.method import Method
from ...common.metrics import Tally
from ...common.model_interface import Chat, Sampler
from ...common.samples import Conversation, Group, Prompt, Sample
from ...common.settings import StageSettings
from ...common.stages import Preference, Stage
from ...common.system.errors import UserError
from ...common.system.seeds import rng
from ...common.task import P, Purpose, Step, Task
from .config import ExplanationSettings
from .explanations import Lesson, Reasoning, cached, lesson_of, reasoning_in

TARGET, EXPERT = "target", "expert solution"
_AVERAGES: dict[str, Share] = {
    "token": by_token,
    "sequence": by_sequence,
    "sum": lambda sample: (np.ones(sample.length), 1),
}


def explain(task: Task, lessons: Sequence[Lesson], sampler: Sampler, tally: Tally) -> list[Reasoning | None]:
    """c̃ ~ π(· | E(q, a*)) for each problem, or None where the explanation is unusable."""
    problems, hinted = [lesson.problem for lesson in lessons], [lesson.explaining for lesson in lessons]
    chat, found = sampler.chat, []
    with sampler.using(confine=False):
        drawn = task.draw(problems, sampler, 1, prompts=hinted)
    for lesson, (sample,) in zip(lessons, drawn, strict=True):
        replied = sample.text or not sample.source
        reasoning = reasoning_in(sample, lesson.known, chat, task.settings, tally) if replied else None
        prompt = task.harness.under_training_prompt(lesson.problem, sample, chat).prompt
        if reasoning is not None and prompt != chat.prompt(lesson.solving):  # An environment or an agent wrote it.
            reasoning = Reasoning([*prompt.ids, *reasoning.ids], [False] * len(prompt.ids) + reasoning.mask)
        found.append(reasoning)
    return found


def with_answer(lesson: Lesson, reasoning: Reasoning, chat: Chat) -> Sample:
    """y⁺ under P(q). If `reasoning` opens with tokens that the model did not write, those are the prompt."""
    prompt, start = chat.prompt(lesson.solving), [*reasoning.mask, True].index(True)
    if start:
        prompt = Prompt(tuple(reasoning.ids[:start]), prompt.pictures)
    ids, mask = reasoning.ids[start:], reasoning.mask[start:]
    if lesson.confined and ids and all(mask) and "</think>" not in chat.decode(ids):  # The only place for free text.
        ids = [*chat.encode("<think>" * (not chat.opens_thinking())), *ids, *chat.encode("</think>")]
        mask = [True] * len(ids)
    new_line = not ids or not mask[-1] or chat.piece(ids[-1]).endswith("\n")
    reply = chat.reply(prompt, lesson.ending.lstrip() if new_line else lesson.ending)
    ids, mask = ids + reply.ids, mask + reply.mask
    return Sample(reply.prompt, ids, mask, chat.decode(ids), compared=False, taught=True, label=TARGET)


def expert_target(lesson: Lesson, chat: Chat) -> Sample:
    """y⁺ from the data's worked solution. Its boxes are removed, so that the target has one formatted answer."""
    ids = chat.encode(re.sub(r"\\(boxed|fbox)\b", "", chat.inert(lesson.known.solution or "")))
    return with_answer(lesson, Reasoning(ids, [True] * len(ids)), chat)


def targets_of(
    task: Task, lessons: Sequence[Lesson], sampler: Sampler, tally: Tally, written: Sequence[Reasoning | None] = ()
) -> list[Sample | None]:
    """Each problem's y⁺, of the kind that `targets` names. Explanations are sampled unless `written` has them."""
    chat, settings = sampler.chat, task.settings
    if settings.targets == "expert":
        return [expert_target(lesson, chat) for lesson in lessons]
    if settings.targets == "answer":
        return [with_answer(lesson, Reasoning([], []), chat) for lesson in lessons]
    return [
        replace(with_answer(lesson, found, chat), sampled_under=chat.prompt(lesson.explaining)) if found else None
        for lesson, found in zip(lessons, written or explain(task, lessons, sampler, tally), strict=True)
    ]


def weight_at(settings: ExplanationSettings, step: int, total: int) -> float:
    """β, constant or falling linearly to zero."""
    return settings.explanation_weight * (1 - step / total if settings.anneal else 1)


class Explaining(Method[Any, P]):
    """ExP-GRPO, around any method. `--with expo` adds it."""

    needs = ("known answers",)
    part_settings = ExplanationSettings

    @property
    def explains(self) -> bool:
        return self.settings.targets == "explanation" and self.settings.explanation_weight > 0

    def survey(self, problems: list[P], purpose: Purpose) -> None:
        for problem in problems if purpose == "train" and self.settings.targets == "expert" else ():
            if self.task.known(problem).solution is None:
                raise UserError(f"targets=expert needs a worked 'solution', and id {problem.id} has none. Add one.")

    def contexts(self, problem: P, purpose: Purpose) -> list[Conversation]:
        return [lesson_of(problem, self.task).explaining] if purpose == "train" and self.explains else []

    def check(self, purpose: Purpose) -> None:
        if purpose == "train" and self.explains:
            self.task.check_other_prompts("ExPO")

    def samples_per_problem(self) -> int:
        return super().samples_per_problem() + self.explains

    def rollout(self, problems: Sequence[P], sampler: Sampler, step: Step[P]) -> list[Group]:
        groups = super().rollout(problems, sampler, step)
        first = {group.problem: group for group in reversed(groups)}
        per_problem = groups if len(groups) == len(problems) else [first[problem.id] for problem in problems]
        chosen = []
        for problem, group in zip(problems, per_problem, strict=True):
            right = self.task.known(problem).right
            all_wrong = not any(right(sample.text) for sample in group.members)
            step.tally.add("all_wrong_groups", all_wrong)
            if all_wrong or not self.settings.all_wrong_only:
                chosen.append((problem, group))
        if self.settings.explanation_weight:
            self._add_targets(chosen, sampler, step)
        return groups

    def _add_targets(self, chosen: list[tuple[P, Group]], sampler: Sampler, step: Step[P]) -> None:
        """Attach y⁺ to each group and, on steps that log likelihoods, the worked solution, which is not trained on."""
        settings, written = self.settings, list[Reasoning | None]()
        lessons = [lesson_of(problem, self.task) for problem, _ in chosen]
        if settings.targets == "explanation" and settings.refresh_every != 1:
            write = partial(explain, self.task, sampler=sampler, tally=step.tally)
            written = cached(self.task, [problem for problem, _ in chosen], step, self.state, write)
        targets = targets_of(self.task, lessons, sampler, step.tally, written)
        measure = settings.likelihood_every > 0 and step.number % settings.likelihood_every == 0
        for (_, group), lesson, target in zip(chosen, lessons, targets, strict=True):
            if target is not None:
                group.samples.append(replace(target, prescore=measure))
            if measure and settings.targets == "explanation" and lesson.known.solution:
                expert = expert_target(lesson, sampler.chat)
                group.samples.append(replace(expert, taught=False, label=EXPERT, prescore=True))

    def loss(self, step: Step[P]) -> list[Term]:
        """Adds −β · log π(y⁺ | P(q))."""
        weight = weight_at(self.settings, step.number, step.total)
        step.tally.add("explanation/weight", weight)
        share = only(lambda sample: sample.taught, _AVERAGES[self.settings.target_average])
        term = Term("explanation", lambda scores: -scores.logprobs, share, weight, role=Role.SUPERVISED)
        return [*super().loss(step), term]

    def observe(self, groups: list[Group], tally: Tally) -> None:
        super().observe(groups, tally)
        for sample in (s for group in groups for s in group.samples if s.prescore and not s.compared):
            kind = self.settings.targets if sample.taught else "expert"
            tally.add(f"{kind}/nll", -sample.values["logprobs"].sum(), sample.length)


def preference_pairs(problems: list[Any], sampler: Sampler, task: Task) -> list[tuple[Sample, Sample]]:
    """ExP-DPO's (y⁺, y⁻). A question that the model solves makes no pair."""
    lessons = [lesson_of(problem, task) for problem in problems]
    drawn = task.draw(problems, sampler, 1)
    missed = [(lesson, s) for lesson, (s,) in zip(lessons, drawn, strict=True) if lesson.known.right(s.text) is False]
    chosen = targets_of(task, [lesson for lesson, _ in missed], sampler, Tally())
    return [(target, rejected) for target, (_, rejected) in zip(chosen, missed, strict=True) if target]


class ExplainingOrDpo(Explaining[P]):
    """With `algorithm=dpo`, ExP-DPO replaces RL: each round samples pairs and trains on them with TRL's DPO."""

    @property
    def explains(self) -> bool:
        return super().explains or (self.settings.targets == "explanation" and self.settings.algorithm == "dpo")

    def stages(self, problems: list[P]) -> list[Stage]:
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
            batch = list(islice(order, min(len(problems), steps * settings.problems)))
            name, pairs = f"dpo-{number + 1}" if dpo.online else "dpo", partial(preference_pairs, task=self.task)
            stages.append(Preference(name, stage, len(batch), batch, pairs, dpo.beta))
        return stages
