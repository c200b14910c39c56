"""The settings of the question task: its checker, its rewards and its wording."""

import json
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from ..data.text import read_text
from ..episodes.config import EpisodeSettings
from ..grading import rewards
from ..grading.answers import AnswerFormat
from ..grading.checkers import BUILT_IN, CheckerName, OptionChecker
from ..grading.objects import described
from ..settings import Settings
from ..settings.fields import Resume, Section, Source, Strings, template
from ..settings.teacher import JudgeSettings
from ..system.errors import first_line


def _as_texts(value: Any) -> Any:
    if isinstance(value, str):
        return [label.strip() for label in value.split(",")]
    if isinstance(value, list) and any(isinstance(label, bool) or label is None for label in value):
        raise ValueError("YAML reads a bare yes, no, on, off or null as something else. Put each label in quotes")
    return [str(label) for label in value] if isinstance(value, list | tuple) else value


LabelList = Annotated[list[str], BeforeValidator(_as_texts)]


def _schema(given: dict[str, Any] | str | None) -> dict[str, Any] | None:
    """Load a JSON Schema, which may be wrapped in OpenAI's `response_format` or in a function definition."""
    if given is None:
        return None
    try:
        schema: Any = json.loads(read_text(Path(given).expanduser())) if isinstance(given, str) else given
        for wrapper in ("json_schema", "schema", "function", "parameters"):
            schema = schema.get(wrapper, schema)
        if described(schema):
            return dict(schema)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise ValueError(f"{str(given)[:200]} is not a JSON Schema ({first_line(error)}). Correct it") from error
    raise ValueError(f"{str(given)[:200]} has no 'properties'. Add them")


def _read_schema(given: dict[str, Any] | str | None) -> dict[str, Any] | None:
    return given if isinstance(given, dict) else _schema(given)


def around(checker: str, instruction: str, fields: bool = False) -> str:
    """The default prompt template. Labels or fields come first, so that all prompts share that prefix."""
    lead = "Labels: {labels}\n\n" * (checker == "choice") + "Fields: {fields}\n\n" * (fields and checker == "json")
    return f"{lead}{{question}}\n\n{instruction}".strip()


QUESTION_SETTINGS = (
    *("columns", "label_base", "answer_kind", "decimal_mark", "image_folder", "language"),
    *("checker", "labels", "json_fields", "json_schema", "answer_format", "partial_credit", "reward", "reward_weights"),
    *("prompt", "choice_prompt", "hint_prompt", "answer_template", "constrain", "reply_schema", "reply_pattern"),
)
"""How one task's rows are read, asked and judged. In a run of several tasks, only each task has them."""
TASK_SETTINGS = (
    *QUESTION_SETTINGS,
    *("max_new_tokens", "group_size", "temperature", "top_p", "top_k", "advantage", "advantage_epsilon"),
    *("truncation_penalty", "grammar_weight", "label_smoothing", "explanation_weight", "target_average"),
    *("targets", "filter_explanations", "unexplained", "truncated_explanations", "trust_truncated"),
)
"""All that may differ between a run's tasks, where its method has the setting."""


def task_values(settings: Settings) -> dict[str, Any]:
    return settings.model_dump(include=set(TASK_SETTINGS))


class NeedsAnswers(Section):
    """A marker base class for the settings of a method that needs gold answers even with custom rewards."""


class TruncationSettings(Section):
    """Settings for a task whose reward does not by itself penalise truncated replies."""

    truncation_penalty: Annotated[float, Field(ge=0, le=1), Resume.RL] = 0.5
    """The share of its reward that a reply loses in training when it is cut off at `max_new_tokens`."""
    long_answers: Annotated[Literal["refuse", "keep"], Resume.ALWAYS] = "refuse"
    """Whether to `refuse` a row whose answer cannot fit in `max_new_tokens`, as a bad row, or to `keep` it."""


class QuestionSettings(TruncationSettings, EpisodeSettings, Settings):
    math_prompt: ClassVar[str] = around("math", BUILT_IN["math"].instruction)

    checker: CheckerName = "math"
    """How answers are found and compared: math, choice, text, json, or FILE.py:NAME. Unset: what fits your data."""
    labels: LabelList = []
    """The labels that `checker=choice` chooses from in rows without options. Empty: the training rows' answers."""
    json_fields: Strings | None = None
    """The fields that the prompt asks for under `checker=json`. Unset: those of the training rows' answers."""
    json_schema: Annotated[dict[str, Any] | str | None, AfterValidator(_schema)] = None
    """A JSON Schema, or its file, from which `json_fields` is written."""
    reply_schema: Annotated[dict[str, Any] | str | None, AfterValidator(_read_schema), Resume.BEFORE_RL] = None
    """A JSON Schema, or its file, that confines replies. Unset: `json_schema`, or that of the training answers."""
    partial_credit: Annotated[bool, Resume.BEFORE_RL] = True
    """Reward a reply that `json` or your own checker finds partly right."""
    answer_format: AnswerFormat = "plain"
    """Where a math answer may stand: only in a box (`boxed`); also after a marker such as `####` (`marked`); also in a
    plain statement (`plain`); or else as the last number (`any`)."""
    reward: Annotated[Strings, AfterValidator(lambda specs: [*map(rewards.anchored, specs)]), Resume.BEFORE_RL] = []
    """Rewards in place of the checker's: FILE.py:FN, MODULE:FN, rubric:FILE, model:NAME, judge:RUN, or `checker`."""
    reward_weights: Annotated[
        list[float], BeforeValidator(lambda v: [v] if isinstance(v, int | float) else v), Resume.BEFORE_RL
    ] = []
    """One weight for each `reward`, in order. Empty: all 1."""
    judge: Annotated[JudgeSettings, Resume.BEFORE_RL] = JudgeSettings()
    prompt: Annotated[str, template("question")] | None = None
    """The last message, after any images. It may hold {labels}, {fields} and {COLUMN}. Unset: the checker's wording."""
    choice_prompt: Annotated[str, template("question", "choices")] | None = None
    """The template that replaces `prompt` in rows with options. It must hold {question} and {choices}."""
    image_folder: Source = ""
    """The folder that image paths are relative to. Empty: the data file's own."""
    language: str = "en"
    """Keep the rows of this language, in data with a `q_lang` column (SLAKE). Empty keeps all."""
    tasks: Annotated[dict[str, dict[str, Any]], Resume.BEFORE_RL] = {}
    """Settings of single tasks in a run on several, by the name of a task's file. Empty: inferred."""
    task: str = ""
    """Use only this one of a run's tasks, as in `predict` or `serve`."""

    @property
    def uses_checker(self) -> bool:
        """False when the user's rewards do all the judging. Prompts and answers then stay as the file has them."""
        return (
            not self.reward
            or rewards.CHECKER in self.reward
            or self.checker != "math"
            or isinstance(self, NeedsAnswers)
        )

    @property
    def teaches_reasoning(self) -> bool:
        """Whether a method's targets reason before they answer, so that a confined reply must be free to."""
        return getattr(self, "targets", "answer") != "answer" and bool(getattr(self, "explanation_weight", 0))

    def set_json_fields(self, fields: list[str]) -> None:
        """Set the JSON fields, and add them to the prompt if that is the default one."""
        self.json_fields, instruction = fields, BUILT_IN["json"].instruction
        if self.prompt == around("json", instruction):
            self.prompt = around("json", instruction, bool(fields))

    @model_validator(mode="after")
    def _settle(self) -> Self:
        if self.reward_weights and len(self.reward_weights) != len(self.reward):
            raise ValueError(
                f"reward_weights has {len(self.reward_weights)} values for {len(self.reward)} rewards. "
                "Give one for each --reward"
            )
        if isinstance(self.json_schema, dict):  # A run then depends on no file.
            self.json_fields, self.reply_schema, self.json_schema = described(self.json_schema), self.json_schema, None
        # Store the default templates, so that a run keeps its prompts. A custom checker is not loaded for this.
        if self.checker in BUILT_IN:
            plain = around(self.checker, BUILT_IN[self.checker].instruction, bool(self.json_fields))
            options = OptionChecker.instruction
            if self.checker == "math":
                plain, options = self.math_prompt, _MATH_OPTIONS
            if not self.uses_checker:
                plain, options = "{question}", ""
            self.prompt = self.prompt or plain
            self.choice_prompt = self.choice_prompt or f"{{question}}\n\n{{choices}}\n\n{options}".strip()
        return self


_MATH_OPTIONS = "Reason step by step, and end with the letter of your choice in \\boxed{}."
