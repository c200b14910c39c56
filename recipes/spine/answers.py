"""Extracting the answers that vote, and merging equivalent ones."""

import re
from collections.abc import Sequence
from typing import Any

from ...common.data.questions import Question
from ...common.grading.answers import final_answer
from ...common.grading.checkers import Checker, MathChecker
from ...common.grading.grader import MAX_ANSWER_CHARS
from ...common.metrics import Tally
from ...common.samples import Group
from ...common.system.seeds import derive

RECENT_QUESTIONS = 32
Ballots = Sequence[str | None]
"""One answer per response, with equivalent answers spelled alike. None is an unparsed response."""


def answer_in(text: str, truncated: bool, checker: Checker) -> str | None:
    """A response's answer. In a truncated math response only a box counts, since its last number is mid-working."""
    if not isinstance(checker, MathChecker):
        return checker.extract(text)
    answer = final_answer(text, "boxed") if truncated else checker.extract(text)
    # An empty `\text{}` or a lone full stop is no answer, and so must not be able to win.
    return answer if answer and len(answer) <= MAX_ANSWER_CHARS and re.search(r"\w", spelling(answer)) else None


def ballots_of(responses: Sequence[tuple[str, bool]], checker: Checker, trust_truncated: bool) -> list[str | None]:
    """The ballots of (text, truncated) pairs. A truncated response does not vote, unless it is trusted."""
    answers = [None if cut and not trust_truncated else answer_in(text, False, checker) for text, cut in responses]
    return pool(answers, checker)


def spelling(answer: str) -> str:
    """The answer normalised: lower case, without LaTeX text commands, a final full stop, or the brackets of `(A)`."""
    text = re.sub(r"\\(?:text|textbf|mathrm)\{([^{}]*)\}", r"\1", answer).casefold().strip(" $").removesuffix(".")
    return re.sub(r"^\(([a-z])\)$", r"\1", " ".join(text.split()))


def same_answer(first: str, second: str | None, checker: Checker) -> bool:
    """Whether two answers are equivalent. If the checker times out, they are not."""
    if second is None:
        return False
    one, other = spelling(first), spelling(second)
    letters = re.fullmatch("[a-z]", one) and re.fullmatch("[a-z]", other)
    if isinstance(checker, MathChecker) and (one == other or letters):
        return one == other
    return bool(checker.equal(first, second))


def pool(answers: Sequence[str | None], checker: Checker | None = None) -> list[str | None]:
    """Replace each answer by the first one that means the same, so that `0.5` and `1/2` share their votes.

    It must match every answer of the pool that it joins: `50%` matches `50` and `0.5`, which differ.
    """
    checker = checker or MathChecker()
    pools: dict[str, list[str]] = {}
    pooled: dict[str | None, str | None] = {None: None}
    for answer in answers:
        if answer is not None and answer not in pooled:
            matching = (first for first in pools if all(same_answer(other, answer, checker) for other in pools[first]))
            pooled[answer] = leader = next(matching, answer)
            pools.setdefault(leader, []).append(answer)
    return [pooled[answer] for answer in answers]


def track_answers(problems: Sequence[Question], groups: Sequence[Group], state: dict[str, Any], tally: Tally) -> None:
    """Log `repeated_answer`: how often a question gets the same majority answer as another recent one."""
    recent = state.setdefault("recent_answers", [])
    for problem, group in zip(problems, groups, strict=True):
        if (winner := group.info["majority"]) is not None:
            key, answer = derive(problem.identity()), spelling(winner)
            recent[:] = [entry for entry in recent if entry[0] != key][-RECENT_QUESTIONS:]
            tally.add("repeated_answer", sum(other == answer for _, other in recent), len(recent))
            recent.append([key, answer])
