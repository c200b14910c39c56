"""Sampling under P(q), and making the target y⁺ from an explanation sampled under E(q, a*)."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ...common.grading.answers import before_answer, whole_sentences
from ...common.metrics import Tally
from ...common.recipe import Step
from ...common.samples import Group, Sample
from ...common.settings import fill
from .config import ExpoSettings
from .data import Question, explaining, solving
from .evaluate import is_correct

if TYPE_CHECKING:
    from ...common.model.chat import Chat
    from ...common.model.sampler import Sampler

TARGET = "target"
EXPERT = "expert solution"
MENTIONS_HINT = re.compile(
    r"\bhint\b|\b(given|provided|stated|supplied|known) (answer|result)\b|\bcorrect result\b"
    r"|\b(we are|we're|we were|I am|I was|been) told\b|\b(this|the) note\b",
    re.IGNORECASE,
)


def works_out(reasoning: str, answer: str) -> bool:
    """Whether an equation ends in the answer. Merely stating it proves nothing, since it was supplied."""
    return bool(re.search(rf"=[\s$]*{re.escape(answer)}(?![.,]?\d)", reasoning))


def reasoning_ids(
    problem: Question, explanation: Sample, chat: Chat, settings: ExpoSettings, tally: Tally
) -> list[int] | None:
    """c̃: the sampled ids, up to where the explanation states an answer of its own. None if it is left out."""
    text = whole_sentences(explanation.text) if explanation.truncated else explanation.text
    reasoning, mentions = before_answer(text), bool(MENTIONS_HINT.search(explanation.text))
    used = not (explanation.truncated and settings.truncated_explanations == "drop")
    if used and settings.filter_explanations:
        used = works_out(reasoning, problem.answer or "") and not mentions
    tally.add("explanation/mentions_hint", mentions)
    tally.add("explanation/truncated", explanation.truncated)
    tally.add("explanation/no_working", not reasoning)
    tally.add("explanation/used", used)
    if not used:
        return None
    ids = explanation.ids
    return ids[: bisect_left(range(len(ids)), len(reasoning), key=lambda n: len(chat.decode(ids[:n]).strip()))]


def with_answer(problem: Question, reasoning: list[int], chat: Chat, settings: ExpoSettings) -> Sample:
    """y⁺ = reasoning, one formatted answer and the end of the turn, under P(q): the hint is gone."""
    ending = fill(settings.answer_template, answer=problem.answer)
    if not reasoning or chat.piece(reasoning[-1]).endswith("\n"):
        ending = ending.lstrip()
    reply = chat.reply(chat.prompt(solving(problem, settings)), ending)
    ids = reasoning + reply.ids
    return Sample(reply.prompt, ids, [True] * len(ids), chat.decode(ids), compared=False, label=TARGET)


def expert_target(problem: Question, chat: Chat, settings: ExpoSettings) -> Sample:
    """The worked solution loses its boxes, so that the target too ends with its one formatted answer."""
    reasoning = re.sub(r"\\(boxed|fbox)\b", "", chat.inert(problem.solution or ""))
    return with_answer(problem, chat.encode(reasoning), chat, settings)


def explain(
    problems: Sequence[Question], sampler: Sampler, settings: ExpoSettings, tally: Tally
) -> list[list[int] | None]:
    prompts = [sampler.chat.prompt(explaining(problem, settings)) for problem in problems]
    drawn = zip(problems, sampler.sample(prompts), strict=True)
    return [reasoning_ids(problem, sample, sampler.chat, settings, tally) for problem, (sample,) in drawn]


def explanation_target(
    problem: Question, reasoning: list[int] | None, chat: Chat, settings: ExpoSettings
) -> Sample | None:
    if reasoning is None:
        return None
    hinted = chat.prompt(explaining(problem, settings))
    return replace(with_answer(problem, reasoning, chat, settings), sampled_under=hinted)


def _key(problem: Question) -> str:
    return f"{problem.question}\n{problem.answer}"


def _stored(step: Step[Question], sampler: Sampler, settings: ExpoSettings, state: dict[str, Any]) -> dict:
    """Explanations for every problem up to the next refresh, written by the model as it is at this one."""
    rollout, period = step.number // settings.steps_per_rollout, settings.refresh_every
    if rollout == 0 or (period and rollout % period == 0):
        left = -(-step.total // settings.steps_per_rollout) - rollout
        coming = {_key(problem): problem for problem in step.upcoming(min(period or left, left))}
        written = explain(list(coming.values()), sampler, settings, step.tally)
        state["explanations"] = dict(zip(coming, written, strict=True))
    return state["explanations"]


def add_targets(
    problems: Sequence[Question],
    groups: list[Group],
    sampler: Sampler,
    step: Step[Question],
    settings: ExpoSettings,
    state: dict[str, Any],
) -> None:
    """Attach each question's target to its group. It gets no reward, advantage or clipping."""
    chat = sampler.chat
    chosen = [
        (problem, group)
        for problem, group in zip(problems, groups, strict=True)
        if not (settings.all_wrong_only and any(sample.reward for sample in group.samples))
    ]
    questions = [problem for problem, _ in chosen]
    if settings.targets == "expert":
        targets: list[Sample | None] = [expert_target(problem, chat, settings) for problem in questions]
    else:
        if settings.refresh_every == 1:
            written = explain(questions, sampler, settings, step.tally)
        else:
            stored = _stored(step, sampler, settings, state)
            written = [stored[_key(problem)] for problem in questions]
        targets = [explanation_target(p, ids, chat, settings) for p, ids in zip(questions, written, strict=True)]

    measure = settings.likelihood_every > 0 and step.number % settings.likelihood_every == 0
    for (problem, group), target in zip(chosen, targets, strict=True):
        if target is not None:
            group.samples.append(replace(target, prescore=measure))
        if measure and settings.targets == "explanation" and problem.solution:
            group.samples.append(replace(expert_target(problem, chat, settings), label=EXPERT, prescore=True))


def preference_pairs(problems: list[Question], sampler: Sampler, settings: ExpoSettings) -> list[tuple[Sample, Sample]]:
    """(y⁺, y⁻), where y⁻ is the model's own solution. Questions that it gets right make no pair."""
    chat = sampler.chat
    own = sampler.sample([chat.prompt(solving(problem, settings)) for problem in problems])
    missed = [(p, s) for p, (s,) in zip(problems, own, strict=True) if is_correct(p, s.text, settings) is False]
    if settings.targets == "expert":
        return [(expert_target(problem, chat, settings), rejected) for problem, rejected in missed]
    written = explain([problem for problem, _ in missed], sampler, settings, Tally())
    return [
        (with_answer(problem, reasoning, chat, settings), rejected)
        for (problem, rejected), reasoning in zip(missed, written, strict=True)
        if reasoning is not None
    ]
