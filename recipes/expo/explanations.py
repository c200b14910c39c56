"""A problem's two prompts, trimming and filtering its sampled explanation, and caching explanations."""

import re
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...common.data.questions import Question
from ...common.grading.answers import whole_sentences
from ...common.metrics import Tally
from ...common.model_interface import Chat
from ...common.samples import Conversation, Sample
from ...common.settings.fields import fill
from ...common.task import Known, Problem, Step, Task
from .config import ExplanationSettings

MENTIONS_HINT = re.compile(
    r"\bhint\b|\b(given|provided|stated|supplied|known) (answer|result)\b|\bcorrect result\b"
    r"|\b(we are|we're|we were|I am|I was|been) told\b|\b(this|the) note\b",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Lesson:
    """A problem with its known answer and both of its prompts."""

    problem: Problem
    known: Known
    solving: Conversation
    """P(q), the task's prompt."""
    explaining: Conversation
    """E(q, a*), the prompt that also gives the answer."""
    ending: str
    """The formatted answer that ends a target."""
    confined: bool = False
    """Whether replies to it are held to a grammar."""


def lesson_of(problem: Problem, task: Task) -> Lesson:
    task = task.for_problem(problem)
    known, settings = task.known(problem), task.settings
    hinted = task.reworded(problem, settings.hint_prompt or known.hint, answer=known.answer)
    ending = fill(settings.answer_template or known.template, answer=known.answer)
    return Lesson(problem, known, task.conversation(problem), hinted, ending, bool(task.confining(problem)))


class Reasoning(NamedTuple):
    """c̃ as token ids. `mask` is false for tokens that the model did not write, such as tool results."""

    ids: list[int]
    mask: list[bool]

    def to_json(self) -> list[int]:
        """As checkpoints store it: one list, with each masked-out id as its bitwise complement."""
        return [token if generated else ~token for token, generated in zip(self.ids, self.mask, strict=True)]

    @classmethod
    def from_json(cls, stored: list[int]) -> "Reasoning":
        return cls([max(token, ~token) for token in stored], [token >= 0 for token in stored])


def reasoning_in(
    explanation: Sample, known: Known, chat: Chat, settings: ExplanationSettings, tally: Tally
) -> Reasoning | None:
    """The explanation up to where its last turn states an answer. None if it is not to be trained on."""
    start = max((place + 1 for place, generated in enumerate(explanation.mask) if not generated), default=0)
    last_turn = explanation.ids[start:]
    text = chat.decode(last_turn) if start else explanation.text
    text = whole_sentences(text) if explanation.truncated else text
    reasoning, mentions = known.working(text), bool(MENTIONS_HINT.search(explanation.text))
    used = not (explanation.truncated and settings.truncated_explanations == "drop")
    if used and settings.filter_explanations:
        used = known.derives(text) and not mentions
    tally.add("explanation/mentions_hint", mentions)
    tally.add("explanation/truncated", explanation.truncated)
    tally.add("explanation/no_working", not reasoning)
    tally.add("explanation/used", used)
    if not used:
        return Reasoning([], []) if settings.unexplained == "answer" else None
    kept = bisect_left(range(len(last_turn)), len(reasoning), key=lambda n: len(chat.decode(last_turn[:n]).strip()))
    return Reasoning(explanation.ids[: start + kept], explanation.mask[:start] + [True] * kept)


def _key(problem: Problem, task: Task) -> str:
    """The cache key, which checkpoints store. For a text-only, single-turn question it is the text and the answer."""
    bare = isinstance(problem, Question) and not (problem.history or problem.choices or problem.images)
    return f"{problem.record()['question'] if bare else problem.identity()}\n{task.known(problem).answer}"


def cached(
    task: Task, problems: list[Problem], step: Step, state: dict[str, Any], explain: Callable[[list[Lesson]], list]
) -> list[Reasoning | None]:
    """The problems' explanations. Each refresh calls `explain` once, for all problems up to the next refresh."""
    settings = task.settings
    rollout, period = step.number // settings.steps_per_rollout, settings.refresh_every
    left = -(-step.total // settings.steps_per_rollout) - rollout
    if rollout == 0 or (period and rollout % period == 0):
        state["explanations"] = {}
    stored = state["explanations"]
    if any(_key(problem, task) not in stored for problem in step.upcoming(1)):  # Also where a run was extended.
        upcoming = step.upcoming(min(period - rollout % period if period else left, left))
        coming = {key: lesson_of(problem, task) for problem in upcoming if (key := _key(problem, task)) not in stored}
        for key, reasoning in zip(coming, explain(list(coming.values())), strict=True):
            stored[key] = None if reasoning is None else reasoning.to_json()
    return [None if (ids := stored[_key(p, task)]) is None else Reasoning.from_json(ids) for p in problems]
