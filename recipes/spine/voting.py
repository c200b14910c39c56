"""Answers, their vote, and the reward for agreeing with it."""

import re
from collections import Counter
from collections.abc import Sequence

from ...common.grading.answers import final_answer
from ...common.grading.checkers import Checker, MathChecker
from ...common.grading.grader import MAX_ANSWER_CHARS

Ballots = Sequence[str | None]
"""One answer per response, with equivalent answers spelled alike. None is an unparsed response."""


def answer_in(text: str, truncated: bool, checker: Checker) -> str | None:
    """The last number of an unfinished response is an operand, or half of a number, so it is not an answer."""
    if not isinstance(checker, MathChecker):
        return checker.extract(text)
    answer = final_answer(text, "boxed") if truncated else checker.extract(text)
    # An empty `\text{}` or a lone full stop is no answer, and so must not be able to win.
    return answer if answer and len(answer) <= MAX_ANSWER_CHARS and re.search(r"\w", spelling(answer)) else None


def ballots_of(responses: Sequence[tuple[str, bool]], checker: Checker, trust_truncated: bool) -> list[str | None]:
    """From each response's text and whether it was cut off. One that was cut off does not vote."""
    answers = [None if cut and not trust_truncated else answer_in(text, False, checker) for text, cut in responses]
    return pool(answers, checker)


def spelling(answer: str) -> str:
    """Without letter case, text commands, a closing full stop, or the brackets of `(A)`."""
    text = re.sub(r"\\(?:text|textbf|mathrm)\{([^{}]*)\}", r"\1", answer).casefold().strip(" $").removesuffix(".")
    return re.sub(r"^\(([a-z])\)$", r"\1", " ".join(text.split()))


def same_answer(first: str, second: str | None, checker: Checker) -> bool:
    """A comparison that had to be killed counts as different."""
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
            fitting = (
                first for first, own in pools.items() if all(same_answer(other, answer, checker) for other in own)
            )
            pooled[answer] = leader = next(fitting, answer)
            pools.setdefault(leader, []).append(answer)
    return [pooled[answer] for answer in answers]


def count(ballots: Ballots) -> dict[str, int]:
    """Votes per answer, most first. Ties go to the answer that came first."""
    return dict(Counter(ballot for ballot in ballots if ballot is not None).most_common())


def majority(ballots: Ballots) -> tuple[str | None, float]:
    """y*, and its share of all responses, parsed or not. None when nothing parsed."""
    winner, votes = next(iter(count(ballots).items()), (None, 0))
    return winner, votes / len(ballots)


def vote_rewards(ballots: Ballots, leave_one_out: bool = False) -> list[float]:
    """r_i = 1 if answer i is y*, else 0. With `leave_one_out`, y* is the vote of the other responses."""
    if leave_one_out:
        winners = [majority([*ballots[:i], *ballots[i + 1 :]])[0] for i in range(len(ballots))]
    else:
        winners = [majority(ballots)[0]] * len(ballots)
    return [float(ballot is not None and ballot == winner) for ballot, winner in zip(ballots, winners, strict=True)]
