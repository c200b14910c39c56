"""The task: questions whose labels are read only for scoring, by pass@1 and by the majority vote."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from ...common.data.questions import Labels, Question
from ...common.grpo.task import QuestionTask, option_named
from ...common.metrics import Metrics, fraction, quantity
from ...common.model_interface import Sampler
from ...common.rows.row import Row
from ...common.samples import Sample
from ...common.stages import TinyModel
from ...common.system.errors import UserError, some
from ...common.task import Output, Purpose, output_of, truncation_rate
from .answers import answer_in, ballots_of, pool, same_answer
from .builtin import builtin_rows, tiny_model_for
from .config import SpineSettings
from .method import count, majority


class UnlabelledTask(QuestionTask[SpineSettings]):
    headline = "pass@1"
    transductive = True

    def labels_for(self, purpose: Purpose) -> Labels:
        shown = purpose in ("eval", "prepare") or (purpose == "predict" and self.settings.self_contained)
        return "optional" if shown else "hidden"

    def read(self, row: Row, purpose: Purpose) -> Iterator[Question]:
        return (replace(problem, solution=None, level=None) for problem in super().read(row, purpose))

    def builtin(self, name: str) -> Iterable[dict[str, Any]] | None:
        return builtin_rows(name) or super().builtin(name)

    def tiny_model(self) -> TinyModel:
        return tiny_model_for(self.settings.data)

    def output(self, samples: Sequence[Sample], sampler: Sampler) -> Output:
        return super().output(samples, sampler) | {"length": fmean(sample.length for sample in samples)}

    def solve(self, problems: Sequence[Question], sampler: Sampler) -> list[Output]:
        """Adds a `greedy` response if evaluation samples, and `voters` that are sampled as in training."""
        settings, outputs = self.settings, super().solve(problems, sampler)

        def add(name: str, n: int, **sampling: Any) -> None:
            with sampler.using(**sampling):
                for output, samples in zip(outputs, self.draw(problems, sampler, n), strict=True):
                    output[name] = output_of(samples)

        if settings.eval.temperature > 0:
            add("greedy", 1, temperature=0.0)
        if votes := settings.eval_votes:
            add("voters", votes, temperature=settings.temperature, top_p=settings.top_p, top_k=settings.top_k)
        return [
            output | {"answer": self._voted(problem, output)} for problem, output in zip(problems, outputs, strict=True)
        ]

    def _voted(self, problem: Question, output: Output) -> str | None:
        return majority(self._ballots(problem, output))[0]

    def _answers(self, problem: Question, output: Output) -> list[str | None]:
        checker, trusted = self.checker_for(problem), self.settings.trust_truncated
        return [answer_in(text, cut and not trusted, checker) for text, cut in _responses(output, problem)]

    def _ballots(self, problem: Question, output: Output) -> list[str | None]:
        responses = _responses(output.get("voters", output), problem)
        return ballots_of(responses, self.checker_for(problem), self.settings.trust_truncated)

    def score(self, problems: Sequence[Question], outputs: Sequence[Output]) -> Metrics:
        """Accuracies cover the labelled rows, and other metrics all rows. `pass@1` replaces `accuracy`."""

        def accuracy(name: str, answers: Sequence[Sequence[str | None]]) -> Metrics:
            scores = [
                fmean(any(same_answer(gold, one, self.checker_for(problem)) for gold in problem.golds()) for one in row)
                for problem, row in zip(problems, answers, strict=True)
                if problem.answer is not None
            ]
            return {name: fraction(scores)} if scores else {}

        pairs = list(zip(problems, outputs, strict=True))
        parsed, ballots = [self._answers(*pair) for pair in pairs], [self._ballots(*pair) for pair in pairs]
        metrics = accuracy("pass@1", parsed)
        if all("greedy" in output for output in outputs):
            metrics |= accuracy("greedy", [self._answers(problem, output["greedy"]) for problem, output in pairs])
        if all(len(row) > 1 for row in ballots):
            votes = list(map(majority, ballots))
            metrics |= accuracy("majority_vote", [[winner] for winner, _ in votes])
            metrics["majority_share"] = fraction(share for _, share in votes)
        metrics["parse_rate"] = fraction(1 - row.count(None) / len(row) for row in parsed)
        metrics |= truncation_rate(outputs)
        if all(isinstance(output.get("length"), int | float) for output in outputs):
            metrics["mean_length"] = quantity((output["length"] for output in outputs), counts=True)
        if any(problem.answer is None for problem in problems):
            metrics["labelled_share"] = fraction(problem.answer is not None for problem in problems)
        inherited = super().score(problems, outputs)
        return metrics | {name: metric for name, metric in inherited.items() if name not in (*metrics, "accuracy")}

    def lacks_headline(self, problems: Sequence[Question]) -> str | None:
        return None if any(problem.answer is not None for problem in problems) else "none of them has an answer"

    def describe_change(
        self, problems: Sequence[Question], before: Sequence[Output], after: Sequence[Output]
    ) -> list[str]:
        """The voted answers before and after. Two spellings of one answer are no change."""
        pairs = [
            pool([self._voted(problem, output) for output in outputs], self.checker_for(problem))
            for problem, *outputs in zip(problems, before, after, strict=True)
        ]
        moved = [
            f"id {p.id}: {_shown(old)} → {_shown(new)}"
            for p, (old, new) in zip(problems, pairs, strict=True)
            if old != new
        ]
        examples = f" ({some(moved)})" if moved else ""
        return [
            f"The voted answer changed on {len(moved):,} of {len(problems):,} questions{examples}. "
            "evals/before.jsonl and evals/after.jsonl have each `answer`.",
            *(
                f"Commonest answers {when}: {_commonest(answers)}."
                for when, answers in zip(("before", "after"), zip(*pairs, strict=True), strict=True)
            ),
            "Agreement is not accuracy: training raises majority_share whether or not the majority is right, "
            "and without labels nothing here shows that an answer got better.",
        ]

    def answer(self, problem: Question, output: Output) -> dict[str, Any]:
        """The voted answer, its share, and one response that gives it."""
        ballots = self._ballots(problem, output)
        winner, share = majority(ballots)
        return {"answer": winner, "vote_share": share, "votes": count(ballots)} | {
            **option_named(problem, winner),
            "response": output.get("voters", output)["outputs"][ballots.index(winner)],
            "greedy_answer": self._answers(problem, output.get("greedy", output))[0],
            **output,
        }


def _shown(answer: str | None) -> str:
    return "no answer" if answer is None else f"'{' '.join(answer.split())[:40]}'"


def _commonest(answers: Sequence[str | None]) -> str:
    return some([f"{_shown(answer)} ×{times:,}" for answer, times in Counter(answers).most_common()])


def _responses(responses: Any, problem: Question) -> list[tuple[str, bool]]:
    """The (text, truncated) pairs of an output, or of its `voters` or `greedy`. Missing flags count as false."""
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
    return pairs
