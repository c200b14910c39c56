"""pass@1 and the majority vote. On the starting model they are the two baselines that need no training."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import fmean
from string import ascii_uppercase
from typing import TYPE_CHECKING, Any

from ...common.errors import UserError
from ...common.metrics import Metrics, fraction, quantity
from ...common.recipe import Output, output_of, truncation_rate
from .config import SpineSettings
from .data import Question, asking
from .voting import answer_in, count, majority, pool, same_answer

if TYPE_CHECKING:
    from ...common.model.sampler import Sampler


def solve(problems: Sequence[Question], sampler: Sampler, settings: SpineSettings) -> list[Output]:
    """`outputs` follow the `eval` settings, `voters` are drawn as in training, and a greedy response is always made."""
    prompts = [sampler.chat.prompt(asking(problem, settings)) for problem in problems]
    outputs = [
        output_of(samples) | {"length": fmean(sample.length for sample in samples)}
        for samples in sampler.sample(prompts, settings.eval.samples)
    ]

    def add(name: str, n: int, **changes: Any) -> None:
        for output, samples in zip(outputs, sampler.sample(prompts, n, **changes), strict=True):
            output[name] = output_of(samples)

    if settings.eval.temperature > 0:
        add("greedy", 1, temperature=0.0)
    if settings.eval_votes:
        add("voters", settings.eval_votes, temperature=settings.temperature, top_p=settings.top_p, top_k=settings.top_k)
    return outputs


def _answers(responses: Any, problem: Question, settings: SpineSettings) -> list[str | None]:
    """Of an output, or of its `voters` or `greedy`. Saved text that does not say it was cut off counts as whole."""
    try:
        texts = responses["outputs"]
        pairs = list(zip(texts, responses.get("truncated") or [False] * len(texts), strict=True))
    except (TypeError, KeyError, ValueError):
        pairs = []
    if not pairs or not all(isinstance(text, str) for text, _ in pairs):
        raise UserError(
            f"The prediction for id {problem.id} is malformed. It, and its 'voters' and 'greedy' if any, must be "
            '{"outputs": ["text", ...]}, with one flag per text in "truncated" or none.'
        )
    return [answer_in(text, truncated, problem, settings) for text, truncated in pairs]


def score(problems: Sequence[Question], outputs: Sequence[Output], settings: SpineSettings) -> Metrics:
    """Accuracies are over the rows that have a label. The rest needs none."""

    def answers(name: str) -> list[list[str | None]]:
        return [_answers(o.get(name, o), p, settings) for p, o in zip(problems, outputs, strict=True)]

    def accuracy(name: str, given: Sequence[Sequence[str | None]]) -> Metrics:
        pairs = zip(problems, given, strict=True)
        scores = [fmean(same_answer(p.answer, answer) for answer in own) for p, own in pairs if p.answer is not None]
        return {name: fraction(scores)} if scores else {}

    parsed = [_answers(output, problem, settings) for problem, output in zip(problems, outputs, strict=True)]
    voters = answers("voters")
    metrics = accuracy("pass@1", parsed)
    if all("greedy" in output for output in outputs):
        metrics |= accuracy("greedy", answers("greedy"))
    if all(len(own) > 1 for own in voters):
        votes = [majority(pool(own)) for own in voters]
        metrics |= accuracy("majority_vote", [[winner] for winner, _ in votes])
        metrics["majority_share"] = fraction(share for _, share in votes)
    metrics["parse_rate"] = fraction(1 - own.count(None) / len(own) for own in parsed)
    metrics |= truncation_rate(outputs)
    if all(isinstance(output.get("length"), int | float) for output in outputs):
        metrics["mean_length"] = quantity(output["length"] for output in outputs)
    if any(problem.answer is None for problem in problems):
        metrics["labelled_share"] = fraction(problem.answer is not None for problem in problems)
    return metrics


def prediction(problem: Question, output: Output, settings: SpineSettings) -> dict[str, Any]:
    """The voted answer, its share, and one response that gives it."""
    voters = output.get("voters", output)
    ballots = pool(_answers(voters, problem, settings))
    winner, share = majority(ballots)
    row: dict[str, Any] = {"answer": winner, "vote_share": share, "votes": count(ballots)}
    if problem.choices:
        row["choice"] = winner and problem.choices[ascii_uppercase.index(winner)]
    return row | {
        "response": voters["outputs"][ballots.index(winner)],
        "greedy_answer": _answers(output.get("greedy", output), problem, settings)[0],
        **output,
    }
