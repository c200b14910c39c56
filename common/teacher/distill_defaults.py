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
ALONE_PROBLEMS = 16
"""The fewest problems in a step where each has one sample."""


def distill_defaults(settings: QuestionSettings, asked: Json, teacher_run: Json) -> Json:
    """Settings that are not yet `asked` for. Call it again with them added, until it returns none.

    `teacher_run` has the stored settings of the teacher's run, if it is one.
    """
    columns, data = settings.columns, [source for source in settings.data if not source.startswith(BUILTIN)]
    if not data:
        return {}
    answered = _has_answers(data, columns, "train")
    named = asked.get("checker") or ("choice" if asked.get("labels") else "json" if asked.get("json_schema") else None)
    checker = named or (checker_settings(data, columns, True).get("checker") if answered else None)
    alone = not (answered or settings.reward or settings.self_contained)
    found: Json = {}
    if task := _teacher_s_task(teacher_run, checker, bool(named)):
        found = {name: task[name] for name in _INHERITED if task.get(name) is not None}
        reworded = {
            name: task[name] for name in _WORDINGS if task.get(name) and asked.get(name, task[name]) != task[name]
        }
        if reworded := {name: text for name, text in reworded.items() if name not in asked["distill"]}:
            return {"distill": reworded}
    elif alone and not checker and "answer_format" not in asked:
        scored = [
            source for source in (*settings.validation_data, *settings.eval_data) if not source.startswith(BUILTIN)
        ]
        if _has_answers(scored, columns, "test"):
            found = checker_settings(scored, columns, training=False)
        else:  # Nothing will read an answer out of a reply, so nothing is added to the prompts.
            found = {"checker": "text", "prompt": "{question}"} | checker_settings(data, columns, True)
    if (
        not (found := {name: value for name, value in found.items() if name not in asked})
        and alone
        and "checker" in asked
    ):
        found = _without_rewards(settings)
    return {name: value for name, value in found.items() if name not in asked}


def _without_rewards(settings: QuestionSettings) -> Json:
    """The teacher shows every alternative at each token, so nothing need be found by exploring."""
    return {"problems": max(settings.problems, ALONE_PROBLEMS), "entropy_bonus": 0.0}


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
