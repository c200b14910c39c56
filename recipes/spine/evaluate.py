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
from .voting import answer_in, ballots_of, count, majority, same_answer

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
            output[name] = [sample.text for sample in samples]

    if settings.eval.temperature > 0:
        add("greedy", 1, temperature=0.0)
    if settings.eval_votes:
        add("voters", settings.eval_votes, temperature=settings.temperature, top_p=settings.top_p, top_k=settings.top_k)
    return outputs


def _texts(output: Output, name: str) -> list[str]:
    """The named responses, or `outputs` where there are none, as in a file of saved text."""
    texts = output.get(name) or output["outputs"]
    if not (isinstance(texts, list) and all(isinstance(text, str) for text in texts)):
        raise UserError(f"In the predictions, '{name}' must be a list of texts. Correct it or remove it.")
    return texts


def score(problems: Sequence[Question], outputs: Sequence[Output], settings: SpineSettings) -> Metrics:
    """Accuracies are over the rows that have a label. The rest needs none."""

    def answers(name: str) -> list[list[str | None]]:
        pairs = zip(problems, outputs, strict=True)
        return [[answer_in(text, problem, settings) for text in _texts(output, name)] for problem, output in pairs]

    def accuracy(name: str, given: Sequence[Sequence[str | None]]) -> Metrics:
        pairs = zip(problems, given, strict=True)
        scores = [fmean(same_answer(p.answer, answer) for answer in own) for p, own in pairs if p.answer is not None]
        return {name: fraction(scores)} if scores else {}

    parsed = answers("outputs")
    metrics = accuracy("pass@1", parsed)
    if all("greedy" in output for output in outputs):
        metrics |= accuracy("greedy", answers("greedy"))
    if all(len(_texts(output, "voters")) > 1 for output in outputs):
        votes = [majority(ballots_of(_texts(o, "voters"), p, settings)) for p, o in zip(problems, outputs, strict=True)]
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
    texts = _texts(output, "voters")
    ballots = ballots_of(texts, problem, settings)
    winner, share = majority(ballots)
    row: dict[str, Any] = {"answer": winner, "vote_share": share, "votes": count(ballots)}
    if problem.choices:
        row["choice"] = winner and problem.choices[ascii_uppercase.index(winner)]
    return row | {
        "response": texts[ballots.index(winner)],
        "greedy_answer": answer_in(_texts(output, "greedy")[0], problem, settings),
        **output,
    }
