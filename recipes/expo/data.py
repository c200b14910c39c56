"""Questions with answers, and the two prompts."""

from collections.abc import Iterator
from dataclasses import dataclass

from ...common.data.math import gold_answer, level_of, question_of
from ...common.data.rows import Row
from ...common.recipe import Problem, Purpose
from ...common.samples import Conversation, user
from ...common.settings import fill
from .config import ExpoSettings


@dataclass(kw_only=True)
class Question(Problem):
    question: str
    answer: str | None = None
    solution: str | None = None
    level: int | None = None

    def identity(self) -> str:
        return " ".join(self.question.split())  # Letter case matters in math.


def read(row: Row, purpose: Purpose, settings: ExpoSettings) -> Iterator[Question]:
    problem = Question(id=row.id, question=question_of(row), level=level_of(row))
    if purpose != "predict":
        problem.answer, problem.solution = gold_answer(row)
    if purpose == "train":
        if settings.targets == "expert" and problem.solution is None:
            raise row.error("targets=expert needs a worked 'solution'. Add one, or use --variant expo.")
        if settings.levels and problem.level not in settings.levels:
            return
    yield problem


def solving(problem: Question, settings: ExpoSettings) -> Conversation:
    """P(q)."""
    return [user(fill(settings.prompt, question=problem.question))]


def explaining(problem: Question, settings: ExpoSettings) -> Conversation:
    """E(q, a*)."""
    return [user(fill(settings.hint_prompt, question=problem.question, answer=problem.answer))]
