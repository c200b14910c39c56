"""Math questions in their public schemas: GSM8K, MATH, MATH-500, SVAMP, MAWPS, ASDiv, AIME, AMC, verl and others."""

import datetime
import re

from ..grading.answers import closing_boxes, final_answer, tagged
from ..grading.grader import math_grader, plain_number
from ..rows.row import KnownFlaw, Row
from .decimals import with_decimal_point
from .turns import TURN_FIELDS, flatten, reply_of, turns_of

MATH_FIELDS = {
    **TURN_FIELDS,
    "answer": (
        *("final_answer", "target", "gold", "ground_truth", "label", "reward_model.ground_truth"),
        *("correct_answer", "expected_answer", "gold_answer", "reference_answer", "gt_answer"),
    ),
    "solution": (),
    "level": (),
}
_MISSING = re.compile(r"(?i:n/a|nan|null|<na>)|NA|\\N")
_EXCLAIMED = re.compile(r"(-?\$?\d[\d,]*+(?:\.\d++)?) ?([!?*;:\s\u2600-\u27bf\ufe0f\U0001f300-\U0001faff]+)")
_MONTH = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
_MADE_A_DATE = re.compile(rf"\d\d?-{_MONTH}|{_MONTH}-\d\d")


def question_of(row: Row) -> str:
    """All that the row asks as one text, with its system message and earlier turns."""
    turns = turns_of(row)
    if turns.images:
        raise row.error("'question' holds an image, which is not read here. Remove the row.")
    return flatten([*turns.history, {"role": "user", "content": turns.question}, *turns.after_question])


def _without_exclamation(answer: str, working: str) -> str:
    """Strip trailing exclamation marks and emoji. One `!` may be a factorial, unless the working reaches the number."""
    if not (match := _EXCLAIMED.fullmatch(answer)):
        return answer
    arrives = re.search(rf"=\s*{re.escape(match[1])}(?![!\d]|[.,]\d)", working)
    return match[1] if match[2] != "!" or arrives else answer


def _worked(text: str) -> tuple[str | None, str | None]:
    """The final answer that a text marks as such, and the working before it."""
    worked = re.fullmatch(r"(?s)(.*)(?:####|\nA:)(.+)", text)  # GSM8K, unless it is a Markdown heading
    if worked and "\n" not in worked[2].strip() and not closing_boxes(worked[2]):
        return _without_exclamation(worked[2].strip(), worked[1]), re.sub(r"<<.*?>>", "", worked[1]).strip() or None
    if inside := tagged(text):
        return closing_boxes(inside) or inside, text
    boxed = closing_boxes(text)
    return boxed, boxed and text


def _from_solution(solution: str) -> tuple[str | None, str | None]:
    """A row without an answer column. Its solution may be the bare answer."""
    if "\\boxed" in solution and not tagged(solution):
        return closing_boxes(solution), solution
    answer, working = _worked(solution)
    if answer is not None:
        return answer, working
    if plain_number(solution) is not None or re.fullmatch(r"\$[^$]+\$|\S+", solution):
        return solution, None
    answer = final_answer(solution)
    return answer and _without_exclamation(answer, solution), solution


def _written(row: Row) -> str:
    value = row.get("answer")
    if isinstance(value, str) and re.match(r"""\s*\[\s*['"]""", value):  # A list of texts, saved in a table's cell
        value = row.nested("answer")
    if isinstance(value, dict) or (isinstance(value, list) and any(isinstance(item, dict) for item in value)):
        raise row.error("the answer is a JSON object, but the checker is math. Use --set checker=json.")
    answer = ", ".join(row.texts("answer")) if isinstance(value, list) else row.text("answer")
    if _MISSING.fullmatch(answer):
        raise row.error(f"'answer' is missing: it holds {answer}. Fill it in.")
    if isinstance(value, datetime.date) or _MADE_A_DATE.fullmatch(answer):
        raise row.error(f"the answer {answer} is a date, as a spreadsheet makes of 1/2. Type it into a text cell.")
    return answer


def answer_and_solution(row: Row) -> tuple[str | None, str | None]:
    """The final answer and the worked solution, where the row has them."""
    several = isinstance(row.get("solution"), list)  # OlympiadBench
    solution = next(filter(None, row.texts("solution") if several else [row.text("solution", "")]), None)
    if not row.has("answer"):
        solution = solution or reply_of(row)
        return _from_solution(solution) if solution else (None, None)
    answer = _written(row)
    final, working = _worked(answer)
    answer = final or with_decimal_point(row, answer)
    solution = (
        solution
        or working
        or (reply_of(row) if row.column("question") in (None, "input", "messages", "conversations") else None)
    )
    if row.has("body"):  # ASDiv writes `9 (apples)`.
        answer = re.sub(r"(?<=\S) \([^\d()][^()]*\)$", "", answer)
    if re.fullmatch(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?", answer):
        answer = answer.replace(",", "")
    return answer, solution


def gold_answer(row: Row, found: tuple[str | None, str | None] | None = None) -> tuple[str, str | None]:
    """As `answer_and_solution`, for a row that must have an answer that the grader can read."""
    answer, solution = found or answer_and_solution(row)
    if answer is None and "\\boxed{}" in (solution or ""):  # As in MATH
        raise KnownFlaw(f"{row.where}: the solution's box is empty, so it has no answer.")
    if answer is None and solution is not None:
        raise row.error("the solution has no \\boxed{} answer. Add one, or add an 'answer' column.")
    answer = answer or row.text("answer")
    if solution and re.fullmatch(r"\d+!", answer) and "\\boxed" not in solution and row.get("answer") != answer:
        raise row.error(f"'{answer}' could be a number or its factorial. Remove the '!', or write \\boxed{{{answer}}}.")
    if not math_grader().readable(answer):
        raise row.error(f"the grader cannot read the answer '{answer[:80]}'. Write a number, LaTeX or a word.")
    return answer, solution


def level_of(row: Row) -> int | None:
    """MATH's difficulty: `Level 5` or 5. `Level ?` has none."""
    digits = re.search(r"\d{1,6}", str(row.get("level")))
    if not digits:
        row.values.asked.discard("level")  # It is a column like any other.
    return int(digits[0]) if digits else None
