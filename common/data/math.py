"""Math questions in their public schemas: GSM8K, MATH, MATH-500, SVAMP, MAWPS, ASDiv, AIME, AMC and others."""

import re

from ..grading.answers import last_box
from ..grading.grader import math_grader
from .rows import KnownFlaw, Row
from .sources import suffix_of

MATH_FIELDS = {
    "question": ("problem", "prompt", "input", "query"),
    "body": (),
    "answer": ("final_answer", "target", "gold", "ground_truth", "label"),
    "solution": (),
    "level": (),
}


def question_of(row: Row) -> str:
    """Of chat messages, the user's last: a reply after it may hold the answer."""
    asked = [message for message in row.messages("question") if message["role"] in ("user", "human")]
    if not asked:
        raise row.error("'question' has no message with the role 'user'. Add one.")
    question, body = asked[-1]["content"], row.text("body", "")
    if not body:
        return question
    return f"{body}{'.' if body[-1].isalnum() else ''} {question}"


def answer_and_solution(row: Row) -> tuple[str | None, str | None]:
    """The final answer and the worked solution, where the row has them."""
    several = isinstance(row.get("solution"), list)  # OlympiadBench
    solution = next(filter(None, row.texts("solution") if several else [row.text("solution", "")]), None)
    value = row.get("answer")
    if value is None:
        return solution and last_box(solution), solution
    answer = ", ".join(row.texts("answer")) if isinstance(value, list) else row.text("answer")
    if worked := re.fullmatch(r"(?s)(.*)(?:####|\nA:)(.+)", answer):  # GSM8K
        solution = solution or re.sub(r"<<.*?>>", "", worked[1]).strip() or None
        answer = worked[2].strip()
    elif boxed := last_box(answer):
        solution, answer = solution or answer, boxed
    if row.has("body"):  # ASDiv writes `9 (apples)`.
        answer = re.sub(r"(?<=\S) \([^\d()][^()]*\)$", "", answer)
    if (
        row.path
        and suffix_of(row.path) in (".csv", ".tsv")
        and re.fullmatch(r"-?[\d.]+,(\d\d?|\d{4,})|-?0,\d+", answer)
    ):
        raise row.error(
            f"'{answer}' could be a decimal or two numbers. Write a decimal with a point, and a list with spaces."
        )
    if re.fullmatch(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?", answer):
        answer = answer.replace(",", "")
    return answer, solution


def gold_answer(row: Row) -> tuple[str, str | None]:
    """As `answer_and_solution`, for a row that must have an answer that the grader can read."""
    answer, solution = answer_and_solution(row)
    if answer is None and "\\boxed{}" in (solution or ""):  # As in MATH
        raise KnownFlaw(f"{row.where}: the solution's box is empty, so it has no answer.")
    if answer is None and solution is not None:
        raise row.error("the solution has no \\boxed{} answer. Add one, or add an 'answer' column.")
    answer = answer or row.text("answer")
    if not math_grader().readable(answer):
        raise row.error(f"the grader cannot read the answer '{answer[:80]}'. Write a number, LaTeX or a word.")
    return answer, solution


def level_of(row: Row) -> int | None:
    """MATH's difficulty: `Level 5` or 5. `Level ?` has none."""
    digits = re.search(r"\d{1,6}", row.text("level", ""))
    return int(digits[0]) if digits else None
