"""pass@k under P(q), overall and per level."""

from collections.abc import Sequence
from statistics import fmean

from ...common.grading.answers import final_answer
from ...common.grading.grader import math_grader
from ...common.metrics import Metrics, by_key, fraction, pass_at_k
from ...common.recipe import Output, truncation_rate
from .config import ExpoSettings
from .data import Question


def is_correct(problem: Question, text: str, settings: ExpoSettings) -> bool | None:
    """None when the comparison had to be killed."""
    return math_grader().equal(problem.answer or "", final_answer(text, settings.answer_format))


def score(problems: Sequence[Question], outputs: Sequence[Output], settings: ExpoSettings) -> Metrics:
    texts = [output["outputs"] for output in outputs]

    def verdicts(rules: ExpoSettings) -> list[list[bool | None]]:
        return [[is_correct(p, text, rules) for text in own] for p, own in zip(problems, texts, strict=True)]

    strict, lenient = verdicts(settings), verdicts(settings.model_copy(update={"answer_format": "any"}))
    fewest = min(map(len, texts))
    sizes = sorted({fewest, *(2**i for i in range(fewest.bit_length()))})
    passes = {k: [pass_at_k(len(own), own.count(True), k) for own in strict] for k in sizes}

    metrics = {f"pass@{k}": fraction(scores) for k, scores in passes.items()}
    metrics["parse_rate"] = fraction(
        fmean(final_answer(text, settings.answer_format) is not None for text in own) for own in texts
    )
    metrics["pass@1_any_format"] = fraction(own.count(True) / len(own) for own in lenient)
    metrics |= truncation_rate(outputs)
    if any(None in own for own in strict):
        metrics["grader_timeout_rate"] = fraction(own.count(None) / len(own) for own in strict)
    levels = [None if problem.level is None else f"level_{problem.level}" for problem in problems]
    for k in passes:
        metrics |= {f"pass@{k}/{level}": metric for level, metric in by_key(levels, passes[k]).items()}
    return metrics
