"""Questions: free-form, multiple-choice or visual. Training never reads a label."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from ...common.data.choices import CHOICE_FIELDS, choices_of, gold_letter, lettered
from ...common.data.images import image_references, picture
from ...common.data.math import MATH_FIELDS, answer_and_solution, gold_answer, question_of
from ...common.data.rows import Row
from ...common.recipe import Problem, Purpose
from ...common.samples import Conversation, user
from ...common.settings import fill
from .config import SpineSettings

FIELDS = {
    "id": ("unique_id", "qid", "pubid", "record_id"),
    **{name: MATH_FIELDS[name] for name in ("question", "body", "solution")},
    **CHOICE_FIELDS,
    "context": ("contexts", "passage"),
    "images": ("decoded_image", "image", "img_name", "image_path"),
    "q_lang": (),
}
PUBMEDQA_CHOICES = ("yes", "no", "maybe")
_PHRASE = re.compile(r"[^\W\d_][\w ,'-]*")


@dataclass(kw_only=True)
class Question(Problem):
    question: str
    choices: list[str] = field(default_factory=list)
    images: list[str] = field(default_factory=list)
    answer: str | None = None
    """A letter when there are choices. Always None in training."""


def read(row: Row, purpose: Purpose, settings: SpineSettings) -> Iterator[Question]:
    if settings.language and row.text("q_lang", settings.language) != settings.language:
        return
    question, choices = question_of(row), choices_of(row)
    images = image_references(row, folder=settings.image_folder)
    if images:  # MathVision marks where its pictures were. Here they open the prompt.
        question = re.sub(r"<image ?\d*>", "", question).strip() or "Answer the question in the image."
    if choices:  # MedXpertQA repeats its options in the question.
        question = question.partition("\nAnswer Choices:")[0].strip()
    if passages := _passages(row):
        question = "\n".join(passages) + f"\n\n{question}"
        if not choices and _is_pubmedqa(row):
            choices = list(PUBMEDQA_CHOICES)
    answer = _label(row, choices) if purpose in ("eval", "prepare") else None
    yield Question(id=row.id, question=question, choices=choices, images=images, answer=answer)


def _passages(row: Row) -> list[str]:
    context = row.nested("context")
    if isinstance(context, dict) and isinstance(context.get("contexts"), list):
        return [row.as_text(passage, "context") for passage in context["contexts"]]
    return row.texts("context")


def _is_pubmedqa(row: Row) -> bool:
    """By the shape of its context, on the Hub and in its own repository, and never by its label."""
    return isinstance(row.nested("context"), dict) or {"contexts", "meshes"} <= row.values.keys()


def _label(row: Row, choices: list[str]) -> str | None:
    if choices:
        return gold_letter(row, choices)
    answer, _ = answer_and_solution(row)
    # A phrase such as `X-Ray` is compared as text. Anything else must be something that the grader reads.
    return answer if answer is None or _PHRASE.fullmatch(answer) else gold_answer(row)[0]


def asking(problem: Question, settings: SpineSettings) -> Conversation:
    if problem.choices:
        text = fill(settings.choice_prompt, question=problem.question, choices=lettered(problem.choices))
    else:
        text = fill(settings.prompt, question=problem.question)
    return [user(*map(picture, problem.images), text)]
