"""Question rows: a question or a conversation, with options, images, an answer and any further columns."""

import json
import re
from dataclasses import dataclass, field
from typing import Any, Literal

from ..recipe import Problem
from .choices import CHOICE_FIELDS, choices_of, gold_letter
from .images import image_references
from .math import MATH_FIELDS, answer_and_solution, gold_answer, level_of, question_of
from .rows import Row

QUESTION_FIELDS = {
    "id": ("unique_id", "qid", "pubid", "record_id"),
    **MATH_FIELDS,
    **CHOICE_FIELDS,
    "history": (),
    "context": ("contexts", "passage"),
    "images": ("decoded_image", "image", "img_name", "image_path"),
}
PUBMEDQA_CHOICES = ("yes", "no", "maybe")
_PHRASE = re.compile(r"[^\W\d_][\w ,'-]*")
Labels = Literal["required", "optional", "hidden"]
"""`hidden` reads no answer, and keeps no column that could hold one."""


@dataclass(kw_only=True)
class Question(Problem):
    question: str
    """The user's last message."""
    history: list[dict[str, str]] = field(default_factory=list)
    """The system message and the earlier turns, each with `role` and `content`."""
    chat: bool | None = None
    """True when the row gave messages. A reward then gets messages too, and otherwise plain text."""
    choices: list[str] = field(default_factory=list)
    images: list[str] = field(default_factory=list)
    answer: str | None = None
    """A letter when there are choices."""
    solution: str | None = None
    level: int | None = None
    columns: dict[str, Any] = field(default_factory=dict)
    """The row's cells as JSON, under the file's own names. Rewards get them."""

    def identity(self) -> str:
        text = " ".join(self.question.split())  # Letter case matters in math.
        rest = [self.history, self.choices, self.images]
        return f"{text} {rest!r}" if any(rest) else text


def read_question(row: Row, labels: Labels, math: bool = True, image_folder: str = "") -> Question:
    """With `math`, a free-form answer is taken out of a worked solution and checked. Otherwise it stays as written."""
    question, choices = question_of(row), choices_of(row)
    images = image_references(row, folder=image_folder)
    if images:  # MathVision marks where its pictures were. Here they open the prompt.
        question = re.sub(r"<image ?\d*>", "", question).strip() or "Answer the question in the image."
    if choices:  # MedXpertQA repeats its options in the question.
        question = question.partition("\nAnswer Choices:")[0].strip()
    if passages := _passages(row):
        question = "\n".join(passages) + f"\n\n{question}"
        if not choices and _is_pubmedqa(row):
            choices = list(PUBMEDQA_CHOICES)
    problem = Question(id=row.id, question=question, choices=choices, images=images, level=level_of(row))
    if labels != "hidden":
        problem.answer, problem.solution = _label(row, choices, math)
        if problem.answer is None and labels == "required":
            gold_answer(row) if math else row.need("answer")
    return problem


def _passages(row: Row) -> list[str]:
    context = row.nested("context")
    if isinstance(context, dict) and isinstance(context.get("contexts"), list):
        return [row.as_text(passage, "context") for passage in context["contexts"]]
    return row.texts("context")


def _is_pubmedqa(row: Row) -> bool:
    """By the shape of its context, on the Hub and in its own repository, and never by its label."""
    return isinstance(row.nested("context"), dict) or {"contexts", "meshes"} <= row.values.keys()


def _label(row: Row, choices: list[str], math: bool) -> tuple[str | None, str | None]:
    if choices:
        return gold_letter(row, choices), row.text("solution", "") or None
    if not math:
        value = row.get("answer")
        text = json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else row.text("answer", "")
        return text or None, row.text("solution", "") or None
    answer, solution = answer_and_solution(row)
    # A phrase such as `X-Ray` is compared as text. Anything else must be something that the grader reads.
    return (answer, solution) if answer is None or _PHRASE.fullmatch(answer) else gold_answer(row)
