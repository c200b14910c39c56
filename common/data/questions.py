"""Question rows: a question or a conversation, with options, images, an answer and any further columns."""

import re
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from string import ascii_uppercase
from typing import Any, Literal

from ..grading.labels import label_key
from ..rows.cells import as_json, normal
from ..rows.messages import Turn
from ..rows.row import Row
from ..task import Problem, Wording
from .choices import CHOICE_FIELDS, choices_of
from .golds import golds_of
from .images import image_references
from .math import MATH_FIELDS, gold_answer, level_of
from .slots import slot_values
from .turns import check_roles, is_verbatim, tools_of, turns_of

QUESTION_FIELDS = {
    "id": ("unique_id", "qid", "pubid", "record_id"),
    **MATH_FIELDS,
    **CHOICE_FIELDS,
    "other_answers": ("answer_aliases", "aliases"),
    "context": ("contexts", "passage"),
    "images": ("decoded_image", "image", "img_name", "image_path", "image_file", "img"),
}
PUBMEDQA_CHOICES = ("yes", "no", "maybe")
_PASSAGE_KEYS = ("contexts", "sentences", "text", "content", "passage_text", "paragraph_text", "page_content")
_MAY_HOLD_LABEL = re.compile(
    r"answer|solution|label|target|gold|truth|correct|expect|referen|result|output|response|completion|reward"
    r"|rationale|reason|expla|decision|equation|formula|extra_info|messages|conversation|(^|_)(gt|cot|cop|key)($|_)"
)
Labels = Literal["required", "optional", "hidden"]
"""`hidden` reads no answer, and keeps no column that could hold one."""


@dataclass(kw_only=True)
class Question(Problem):
    question: str
    """The user's last message."""
    history: list[Turn] = field(default_factory=list)
    """The system message and the earlier turns, each with `role` and `content`."""
    after_question: list[Turn] = field(default_factory=list)
    """The rest of the prompt: calls with their results, and the words that open the reply."""
    tools: list[dict[str, Any]] = field(default_factory=list)
    """Those that the row offers, in OpenAI's layout."""
    prompt_values: dict[str, str] = field(default_factory=dict)
    """The cells that the prompt's wording names as `{column}`."""
    chat: bool | None = field(default=None, compare=False)
    """True when the row gave messages. A reward then gets messages too, and otherwise plain text."""
    choices: list[str] = field(default_factory=list)
    images: list[str] = field(default_factory=list)
    answer: str | None = None
    """A letter when there are choices."""
    other_answers: list[str] = field(default_factory=list)
    """Alternative answers that are also correct."""
    solution: str | None = None
    level: int | None = None
    columns: dict[str, Any] = field(default_factory=dict, compare=False)
    """The row's cells as JSON under their original names, except those that a field above holds unchanged."""

    def golds(self) -> list[str]:
        return [] if self.answer is None else [self.answer, *self.other_answers]

    def messages(self) -> list[Turn]:
        """The prompt as the row gave it."""
        return [*self.history, {"role": "user", "content": self.question}, *self.after_question]

    def cells(self) -> dict[str, Any]:
        """What a reward gets: every column but the prompt, and the fields above where no column has their name."""
        names = ("id", "question", "choices", "tools", "answer", "other_answers", "solution", "level")
        fields = {name: getattr(self, name) for name in names}
        return {name: value for name, value in fields.items() if value not in (None, [])} | self.columns

    def identity(self) -> str:
        text = " ".join(self.question.split())  # Letter case matters in math.
        rest: list[Any] = [self.history, self.choices, self.images]
        rest += filter(None, [self.after_question, self.tools, self.prompt_values])
        return f"{text} {rest!r}" if any(rest) else text

    def parts(self) -> list[str]:
        return [unicodedata.normalize("NFC", self.identity())]

    def wording(self) -> Wording:
        turns = [str(turn.get("content") or "") for turn in self.history if turn["role"] != "system"]
        answer = dict(zip(ascii_uppercase, self.choices, strict=False)).get(self.answer or "", self.answer)
        system = [turn for turn in self.history if turn["role"] == "system"]
        rest = replace(self, question="", history=system, choices=[]).identity()
        return Wording(" ".join([*turns, self.question, *self.choices]), answer and answer_key(answer), rest)


def answer_key(answer: str) -> str:
    """Equal for `1,200` and `1200.0`, and for `Card arrival` and `card_arrival`."""
    return label_key(re.sub(r"(?<=\d),(?=\d{3})", "", answer))


def read_question(
    row: Row,
    labels: Labels,
    checker: str = "math",
    image_folder: str = "",
    slots: Collection[str] = (),
    makes_calls: bool = False,
) -> Question:
    """`checker` is the one that the gold is read for, as in `golds_of`. `slots` are the columns that the wording names.

    Where the gold is a conversation's last reply, the calls and results before it are part of the prompt, unless the
    model `makes_calls` of its own.
    """
    values = slot_values(row, slots)
    turns, verbatim = turns_of(row), is_verbatim(row)
    question, choices = turns.question, [] if verbatim else options_of(row)
    images = image_references(row, folder=image_folder, more=turns.images)
    numbered = (name for name in list(row.values) if re.fullmatch(r"image_?\d", name))  # MMMU
    images += [image for name in numbered for image in image_references(row, name, image_folder)]
    if images:  # MathVision marks where its pictures were. Here they open the prompt.
        question = re.sub(r"<image ?\d*>", "", question).strip() or "Answer the question in the image."
    if choices:  # MedXpertQA repeats its options in the question.
        question = question.partition("\nAnswer Choices:")[0].strip()
    if passages := [] if verbatim else _passages(row):
        question = "\n".join(passages) + f"\n\n{question}"
    problem = Question(id=row.id, question=question, history=turns.history, choices=choices, images=images)
    problem.after_question, problem.prompt_values = turns.after_question, values
    problem.tools = tools_of(row, turns.history)
    if turns.replies and not (makes_calls or row.has("answer")):
        results = [i for i, turn in enumerate(turns.replies) if turn["role"] != "assistant"]
        problem.after_question = turns.replies[: results[-1] + 1] if results else []
    check_roles(row, problem.messages())
    problem.chat, problem.level = turns.chat or row.original.get("chat") is True or None, level_of(row)
    if labels != "hidden":
        golds, problem.solution = golds_of(row, choices, checker)
        problem.answer, problem.other_answers = next(iter(golds), None), golds[1:]
        if not golds and labels == "required":
            gold_answer(row) if checker == "math" and not choices else row.need("answer")
            raise row.error("'answer' is empty. Fill it in.")
    problem.columns = _columns(row, problem, labels == "hidden")
    return problem


def _columns(row: Row, problem: Question, hidden: bool) -> dict[str, Any]:
    if isinstance(row.original.get("chat"), bool):
        row.get("chat")
    if isinstance(row.original.get("columns"), dict) and row.original.keys() <= vars(problem).keys():
        cells = row.values["columns"]  # As `prepare` wrote it
    else:
        cells = row.original if row.schema.whole else {name: row.original[name] for name in row.unread()}
    fields = ("answer", "answer_key", "other_answers", "solution", "reply") if hidden else ()
    labels = {name.partition(".")[0] for label_field in fields for name in row.schema.names(label_field)}
    kept = {}
    for name, cell in cells.items():
        value, parsed = as_json(cell), vars(problem).get(name)
        held = name != "history" and parsed not in (None, [], {}) and type(parsed) is type(value) and parsed == value
        if name == "prompt" or held:
            continue
        if not (hidden and (normal(name) in labels or _MAY_HOLD_LABEL.search(normal(name)))):
            kept[str(name)] = value
    return kept


def _passages(row: Row) -> list[str]:
    """Texts, or titles with their texts: as pairs, as objects, or as one object of lists."""

    def joined(value: Any) -> str:
        parts = value if isinstance(value, list) else [value]
        return " ".join(row.as_text(part, "context") for part in parts)

    def passage(value: Any) -> str:
        if isinstance(value, dict) and (key := next((key for key in _PASSAGE_KEYS if value.get(key)), None)):
            value = [value["title"], value[key]] if value.get("title") else joined(value[key])
        if isinstance(value, list | tuple) and len(value) == 2:
            return f"{joined(value[0])}: {joined(value[1])}"
        return joined(value)

    context = row.nested("context")
    key = next((key for key in _PASSAGE_KEYS if isinstance(context, dict) and isinstance(context.get(key), list)), None)
    if key is None:
        return list(map(passage, row.items("context")))
    texts, titles = context[key], context.get("title")
    if isinstance(titles, list) and len(titles) == len(texts):
        return list(map(passage, zip(titles, texts, strict=True)))
    return [passage(context)] if titles else list(map(joined, texts))


def options_of(row: Row) -> list[str]:
    """PubMedQA is known by the shape of its context, on the Hub and in its own repository, and never by its label."""
    context = row.nested("context") if not is_verbatim(row) else None
    pubmedqa = (isinstance(context, dict) and "contexts" in context) or {"contexts", "meshes"} <= row.values.keys()
    return choices_of(row) or (list(PUBMEDQA_CHOICES) if pubmedqa else [])
