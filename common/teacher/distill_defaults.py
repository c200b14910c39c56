"""The defaults that a teacher brings to the question task. They override the preset, and what is asked overrides them.

A student is asked, confined and graded as a teacher's run was. Rows without answers cannot show their checker, so it
comes from that run, or else from the rows that are scored.
"""

from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from ..data.fitting import ROWS_SEEN, checker_settings
from ..data.questions import QUESTION_FIELDS, read_question
from ..data.sources import BUILTIN, read_rows
from ..grading.checkers import BUILT_IN
from ..grpo.config import QuestionSettings
from ..rows.row import Row, RowError, Schema
from ..system.errors import UserError

Json = dict[str, Any]
_WORDINGS = ("prompt", "choice_prompt")
_INHERITED = (
    *("checker", "labels", "json_fields", "answer_format", *_WORDINGS),
    *("constrain", "reply_schema", "reply_pattern", "max_new_tokens", "chat_template_kwargs"),
)
ALONE_PROBLEMS, ALONE_STEPS, ALONE_LORA_RATE = 16, 64, 5e-4
"""Where the teacher is the only signal. They were set on Banking77, and docs/distillation.md has the result."""


def distill_defaults(settings: QuestionSettings, asked: Json, teacher_run: Json) -> Json:
    """Settings that are not yet `asked` for. Call it again with them added, until it returns none.

    `teacher_run` has the stored settings of the teacher's run, if it is one.
    """
    if not (data := _users(settings.data)):
        return {}
    answered = _has_answers(data, settings.columns, "train")
    named = asked.get("checker") or ("choice" if asked.get("labels") else "json" if asked.get("json_schema") else None)
    checker = named or (checker_settings(data, settings.columns, True).get("checker") if answered else None)
    alone = type(settings) is QuestionSettings and not (answered or settings.reward or settings.self_contained)

    def unasked(values: Json) -> Json:
        return {name: value for name, value in values.items() if name not in asked}

    if task := _teacher_s_task(teacher_run, checker, bool(named)):
        reworded = [name for name in _WORDINGS if task.get(name) and asked.get(name, task[name]) != task[name]]
        if unset := [name for name in reworded if name not in asked["distill"]]:
            return {"distill": {name: task[name] for name in unset}}
        inherited = {name: task[name] for name in _INHERITED if task.get(name) is not None}
        if task.get("constrain") and (reworded or settings.plays):  # Another kind of reply decides for itself.
            del inherited["constrain"]
        if found := unasked(inherited):
            return found
    elif alone and not checker and "answer_format" not in asked:
        return unasked(_checker_without_answers(settings))
    if not (alone and "checker" in asked):  # The preset's values go by the checker.
        return {}
    if "lr_scheduler_type" not in asked.get("trl", {}):
        return {"trl": {"lr_scheduler_type": "linear"}}
    found = {"problems": max(settings.problems, ALONE_PROBLEMS), "temperature": 1.0}
    found |= {"steps": max(settings.steps, ALONE_STEPS)} if settings.steps and "epochs" not in asked else {}
    return unasked(found | ({"learning_rate": ALONE_LORA_RATE} if settings.lora_rank else {}))


def _users(sources: Sequence[str]) -> list[str]:
    return [source for source in sources if not source.startswith(BUILTIN)]


def _checker_without_answers(settings: QuestionSettings) -> Json:
    """That of the scored rows. Where they have no answers either, nothing is added to the prompts."""
    if _has_answers(scored := _users([*settings.validation_data, *settings.eval_data]), settings.columns, "test"):
        return checker_settings(scored, settings.columns, training=False)
    return {"checker": "text", "prompt": "{question}"} | checker_settings(_users(settings.data), settings.columns, True)


def _teacher_s_task(run: Json, checker: object, named: bool) -> Json | None:
    """The run's one task that the rows can be of. A checker of the user's own is code, which a run may not bring."""
    tasks = [run | entry for entry in (run.get("tasks") or {}).values()] or [run]
    # A few rows of labels look like free text.
    kinds = {checker, "choice"} if checker == "text" and not named else {checker} if checker else set(BUILT_IN)
    fitting = [task for task in tasks if "choice_prompt" in task and task.get("checker") in kinds]
    return fitting[0] if len(fitting) == 1 else None


def _has_answers(sources: Sequence[str], columns: dict[str, str], split: str) -> bool:
    """Judged by each source's first rows. One that cannot be read counts as answered, and loading reports it."""
    try:
        for source in sources:
            for row in islice(read_rows(source, Schema(QUESTION_FIELDS, columns), split), ROWS_SEEN):
                with suppress(RowError):
                    if isinstance(row, Row) and read_question(row, "optional", checker="").answer is not None:
                        return True
    except (UserError, OSError):
        return True
    return False
