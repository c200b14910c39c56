"""Making the target y⁺ from an explanation that is sampled under E(q, a*)."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from ...common.data.questions import Question
from ...common.grading.answers import whole_sentences
from ...common.metrics import Tally
from ...common.model_interface import Chat, Sampler
from ...common.samples import Conversation, Group, Prompt, Sample
from ...common.settings.fields import fill
from ...common.task import Known, Problem, Step, Task
from .config import ExplanationSettings

TARGET = "target"
EXPERT = "expert solution"
MENTIONS_HINT = re.compile(
    r"\bhint\b|\b(given|provided|stated|supplied|known) (answer|result)\b|\bcorrect result\b"
    r"|\b(we are|we're|we were|I am|I was|been) told\b|\b(this|the) note\b",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Lesson:
    """One problem as ExPO sees it, whatever the task."""

    problem: Problem
    known: Known
    solving: Conversation
    """P(q)."""
    explaining: Conversation
    """E(q, a*)."""
    ending: str
    """The one formatted answer."""


def lesson_of(problem: Problem, task: Task) -> Lesson:
    known, settings = task.known(problem), task.settings
    hinted = task.reworded(problem, settings.hint_prompt or known.hint, answer=known.answer)
    ending = fill(settings.answer_template or known.template, answer=known.answer)
    return Lesson(problem, known, task.conversation(problem), hinted, ending)


def reasoning_ids(
    lesson: Lesson, explanation: Sample, chat: Chat, settings: ExplanationSettings, tally: Tally
) -> list[int] | None:
    """c̃: the sampled ids, up to where the explanation states an answer of its own. None if it is left out.

    Earlier turns stay whole. An id that the model did not write is held as its complement, and gets no loss.
    """
    start = max((place + 1 for place, own in enumerate(explanation.mask) if not own), default=0)
    earlier = [token if own else ~token for token, own in zip(explanation.ids[:start], explanation.mask, strict=False)]
    last = chat.decode(explanation.ids[start:]) if start else explanation.text
    text = whole_sentences(last) if explanation.truncated else last
    reasoning, mentions = lesson.known.working(text), bool(MENTIONS_HINT.search(explanation.text))
    used = not (explanation.truncated and settings.truncated_explanations == "drop")
    if used and settings.filter_explanations:
        used = lesson.known.derives(text) and not mentions
    tally.add("explanation/mentions_hint", mentions)
    tally.add("explanation/truncated", explanation.truncated)
    tally.add("explanation/no_working", not reasoning)
    tally.add("explanation/used", used)
    if not used:
        return [] if settings.unexplained == "answer" else None
    ids = explanation.ids[start:]
    return (
        earlier + ids[: bisect_left(range(len(ids)), len(reasoning), key=lambda n: len(chat.decode(ids[:n]).strip()))]
    )


def with_answer(lesson: Lesson, reasoning: list[int], chat: Chat) -> Sample:
    """y⁺ = reasoning, one formatted answer and the end of the turn, under P(q): the hint is gone.

    Where `reasoning` opens with ids that the model did not write, those are its prompt.
    """
    prompt = chat.prompt(lesson.solving)
    if context := tuple(~token for token in takewhile(lambda token: token < 0, reasoning)):
        prompt, reasoning = Prompt(context, prompt.pictures), reasoning[len(context) :]
    new_line = not reasoning or reasoning[-1] < 0 or chat.piece(reasoning[-1]).endswith("\n")
    reply = chat.reply(prompt, lesson.ending.lstrip() if new_line else lesson.ending)
    mask = [token >= 0 for token in reasoning] + reply.mask
    ids = [max(token, ~token) for token in reasoning] + reply.ids
    return Sample(reply.prompt, ids, mask, chat.decode(ids), compared=False, taught=True, label=TARGET)


def expert_target(lesson: Lesson, chat: Chat) -> Sample:
    """The worked solution loses its boxes, so that the target too ends with its one formatted answer."""
    reasoning = re.sub(r"\\(boxed|fbox)\b", "", chat.inert(lesson.known.solution or ""))
    return with_answer(lesson, chat.encode(reasoning), chat)


def explain(task: Task, lessons: Sequence[Lesson], sampler: Sampler, tally: Tally) -> list[list[int] | None]:
    problems, hinted = [lesson.problem for lesson in lessons], [lesson.explaining for lesson in lessons]
    pairs = zip(lessons, task.draw(problems, sampler, 1, prompts=hinted), strict=True)
    found = []
    for lesson, (sample,) in pairs:
        ids = (
            reasoning_ids(lesson, sample, sampler.chat, task.settings, tally)
            if sample.text or not sample.source
            else None
        )
        context = task.harness.under_training_prompt(lesson.problem, sample, sampler.chat).prompt
        own = ids is not None and context != sampler.chat.prompt(
            lesson.solving
        )  # As an environment or an agent made it.
        found.append([*(~token for token in context.ids), *(ids or ())] if own and context.ids else ids)
    return found


def targets_of(
    task: Task,
    lessons: Sequence[Lesson],
    sampler: Sampler,
    tally: Tally,
    written: Sequence[list[int] | None] | None = None,
) -> list[Sample | None]:
    """Each lesson's y⁺, of the kind that `targets` names. Explanations are sampled unless `written` has them."""
    chat, settings = sampler.chat, task.settings
    if settings.targets == "expert":
        return [expert_target(lesson, chat) for lesson in lessons]
    if settings.targets == "answer":
        return [with_answer(lesson, [], chat) for lesson in lessons]
    return [
        None if ids is None else replace(with_answer(lesson, ids, chat), sampled_under=chat.prompt(lesson.explaining))
        for lesson, ids in zip(lessons, written or explain(task, lessons, sampler, tally), strict=True)
    ]


def _key(problem: Problem, task: Task) -> str:
    """Checkpoints hold explanations under this key. A bare question goes by its exact text."""
    bare = isinstance(problem, Question) and not (problem.history or problem.choices or problem.images)
    return f"{problem.record()['question'] if bare else problem.identity()}\n{task.known(problem).answer}"


def _stored(task: Task, step: Step, sampler: Sampler, state: dict[str, Any]) -> dict[str, list[int] | None]:
    """Explanations for every problem up to the next refresh, written by the model as it is at this one."""
    settings = task.settings
    rollout, period = step.number // settings.steps_per_rollout, settings.refresh_every
    left = -(-step.total // settings.steps_per_rollout) - rollout
    if rollout == 0 or (period and rollout % period == 0):
        state["explanations"] = {}
    stored = state["explanations"]
    if any(_key(problem, task) not in stored for problem in step.upcoming(1)):  # Also where a run was extended.
        upcoming = step.upcoming(min(period - rollout % period if period else left, left))
        coming = {key: lesson_of(problem, task) for problem in upcoming if (key := _key(problem, task)) not in stored}
        stored.update(zip(coming, explain(task, list(coming.values()), sampler, step.tally), strict=True))
    return stored


def add_targets(
    task: Task, pairs: Sequence[tuple[Problem, Group]], sampler: Sampler, step: Step, state: dict[str, Any]
) -> None:
    """Attach each problem's target to its group. It gets no reward, advantage or clipping."""
    settings, written = task.settings, None
    lessons = [lesson_of(problem, task) for problem, _ in pairs]
    if settings.targets == "explanation" and settings.refresh_every != 1:
        stored = _stored(task, step, sampler, state)
        written = [stored[_key(problem, task)] for problem, _ in pairs]
    targets = targets_of(task, lessons, sampler, step.tally, written)

    measure = settings.likelihood_every > 0 and step.number % settings.likelihood_every == 0
    for (_, group), lesson, target in zip(pairs, lessons, targets, strict=True):
        if target is not None:
            group.samples.append(replace(target, prescore=measure))
        if measure and settings.targets == "explanation" and lesson.known.solution:
            expert = expert_target(lesson, sampler.chat)
            group.samples.append(replace(expert, taught=False, label=EXPERT, prescore=True))


def preference_pairs(problems: list[Any], sampler: Sampler, task: Task) -> list[tuple[Sample, Sample]]:
    """(y⁺, y⁻), where y⁻ is the model's own solution. Questions that it gets right make no pair."""
    lessons = [lesson_of(problem, task) for problem in problems]
    drawn = task.draw(problems, sampler, 1)
    missed = [(lesson, s) for lesson, (s,) in zip(lessons, drawn, strict=True) if lesson.known.right(s.text) is False]
    chosen = targets_of(task, [lesson for lesson, _ in missed], sampler, Tally())
    return [(target, rejected) for target, (_, rejected) in zip(chosen, missed, strict=True) if target]
