"""Judging every pair in both orders, and turning verdicts into scores and winners.

For `eval --predictions FILE`, each data row has a line like those of a run's evals/after.jsonl. Its `outputs` holds
the last turn's text twice for each pair: in the row's order, and then swapped. A verdict refers to the order shown.

    A pair       2 texts        (chosen, rejected), (rejected, chosen)
    RM-Bench     18 texts       (c1, r1), (r1, c1), (c1, r2), (r2, c1), ... (r3, c3)
    Best-of-N    2 per loser    (best, l1), (l1, best), (best, l2), (l2, best), ...

`first_turns` and `truncated` are optional lists of the same length. Without `first_turns`, turn 1 is not checked.
Texts that hold only the verdict block need `strict=false`.
"""

from collections.abc import Sequence
from itertools import islice
from statistics import fmean
from typing import Any

import numpy as np

from ...common.metrics import Metrics, by_key, fraction, weighted
from ...common.model_interface import Sampler
from ...common.system.errors import UserError
from ...common.task import Output, truncation_rate
from .benchmarks import AGGREGATES, Scored
from .config import BrrmSettings
from .data import Comparison
from .method import sample_traces
from .protocol import TURNS, Reading, read_trace


def solve(problems: Sequence[Comparison], sampler: Sampler, settings: BrrmSettings) -> list[Output]:
    """Per row, lists aligned with `Comparison.orders`. `outputs` holds the last turn, `first_turns` the one before."""
    cases = [problem.case(order) for problem in problems for order in problem.orders()]
    traces = (trace for (trace,) in sample_traces(cases, 1, sampler, settings, training=False))
    outputs = []
    for problem in problems:
        judged = list(islice(traces, len(problem.orders())))
        output: Output = {"outputs": [t.replies[-1] for t in judged], "truncated": [t.sample.truncated for t in judged]}
        if len(TURNS[settings.procedure]) > 1:
            output["first_turns"] = [trace.replies[0] for trace in judged]
        outputs.append(output)
    return outputs


def readings(problem: Comparison, output: Output, settings: BrrmSettings) -> list[Reading]:
    count, turns = len(problem.orders()), len(TURNS[settings.procedure])
    for name, kind in (("outputs", str), ("first_turns", str), ("truncated", bool)):
        if name in output and not (
            isinstance(values := output[name], list) and list(map(type, values)) == [kind] * count
        ):
            raise UserError(
                f"The predictions for id {problem.id} need {count} {'texts' if kind is str else 'booleans'} in "
                f"'{name}'. Give two for each pair: in the row's order, and then swapped."
            )
    earlier, cut = output.get("first_turns", [None] * count), output.get("truncated", [False] * count)
    return [
        read_trace([first, last][-turns:], truncated, settings)
        for first, last, truncated in zip(earlier, output["outputs"], cut, strict=True)
    ]


def winners(problem: Comparison, read: Sequence[Reading]) -> np.ndarray:
    """[pair, order] → the number of the response that won, or 0 where there is no valid verdict."""
    picks = [order[r.verdict - 1] if r.verdict else 0 for order, r in zip(problem.orders(), read, strict=True)]
    return np.reshape(picks, (-1, 2))


def accuracy(problems: Sequence[Comparison], won: Sequence[np.ndarray]) -> Metrics:
    """Score each benchmark by its official rule. `accuracy` is their mean; all other rows count as one benchmark."""
    parts: dict[str | None, list[Scored]] = {}
    for problem, picks in zip(problems, won, strict=True):
        pairs = np.isin(picks, problem.preferred).mean(axis=1)
        # Best-of-N counts the chance of winning every pair, with each shown in a random order.
        score = float(pairs.prod() if len(problem.preferred) == 1 else pairs.mean())
        parts.setdefault(problem.benchmark, []).append(Scored(problem.subset or "", pairs, score))

    totals, details = [], {}
    for name, rows in parts.items():
        if name is None:
            total = fraction(row.score for row in rows)
            sections = by_key((row.subset or None for row in rows), (row.score for row in rows))
        else:
            total, sections = AGGREGATES[name](rows)
            details[name] = total
        totals.append(total)
        details |= {f"{name or 'accuracy'}/{section}": metric for section, metric in sections.items()}
    return {"accuracy": totals[0] if len(totals) == 1 else weighted(totals), **details}


def score(problems: Sequence[Comparison], outputs: Sequence[Output], settings: BrrmSettings) -> Metrics:
    read = [readings(problem, output, settings) for problem, output in zip(problems, outputs, strict=True)]
    won = [winners(problem, row_readings) for problem, row_readings in zip(problems, read, strict=True)]
    return {
        **accuracy(problems, won),
        "order_consistency": fraction(((w[:, 0] == w[:, 1]) & (w[:, 0] > 0)).mean() for w in won),
        "format_failure_rate": fraction((w == 0).mean() for w in won),
        "picks_first_rate": fraction(fmean(reading.verdict == 1 for reading in row_readings) for row_readings in read),
        **truncation_rate(outputs),
    }


def answer(problem: Comparison, output: Output, settings: BrrmSettings) -> dict[str, Any]:
    """The winner is the response with the most wins. A tie has none."""
    read = readings(problem, output, settings)
    picks = winners(problem, read).ravel().tolist()
    count = len(problem.responses)
    shares = [picks.count(number) / (2 * (count - 1)) for number in range(1, count + 1)]
    turns = zip(*(output[name] for name in ("first_turns", "outputs") if name in output), strict=True)
    return {
        "winner": shares.index(max(shares)) + 1 if shares.count(max(shares)) == 1 else None,
        "scores": shares,
        "judgements": [
            {"order": order, "winner": pick or None, "failure": reading.failure, "turns": texts}
            for order, pick, reading, texts in zip(problem.orders(), picks, read, turns, strict=True)
        ],
    }
