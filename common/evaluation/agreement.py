"""Scoring replies by a teacher, where a distillation run has neither answers nor rewards to score them by."""

from collections import defaultdict
from collections.abc import Callable
from statistics import fmean
from typing import Any

import numpy as np

from ..recipe import Recipe
from ..runs.results import Evaluation
from ..samples import Sample
from ..sampling.generation import Engine, Sampler
from ..scoring.frozen import FrozenScorer
from ..system import world
from ..task import Output
from ..teacher.distillation import AGREEMENT, distillation_of


def scored_by_teacher(
    evaluation: Evaluation, engine: Engine, sampler: Sampler, teacher: Callable[[], FrozenScorer]
) -> Evaluation:
    """The evaluation itself if it has a headline. All processes call this together."""
    recipe, problems, outputs = evaluation.recipe, evaluation.problems, evaluation.outputs
    if not recipe.settings.distill.enabled or evaluation.headline in evaluation.metrics or recipe.task.transductive:
        return evaluation
    places = range(world.rank(), len(problems), world.size())
    attempts = _attempts(recipe, [problems[i] for i in places], [outputs[i] for i in places], engine, sampler)
    by_policy = defaultdict(list)
    for place, drawn in zip(places, attempts, strict=True):
        distillation_of(recipe, problems[place]).set_teacher_prompts(problems[place], drawn)
        for sequence in (sequence for attempt in drawn for sequence in _sequences(attempt)):
            by_policy[sequence.policy].append(sequence)
    scorer, choices = teacher(), dict[Sample, np.ndarray]()
    for policy in recipe.method.policies():
        choices |= scorer.choices(policy, by_policy[policy], recipe.settings.pack_tokens)

    def figures(drawn: list[Sample]) -> Output:
        tokens = [np.hstack([np.zeros((2, 0)), *(choices[s] for s in _sequences(attempt))]) for attempt in drawn]
        return {
            AGREEMENT: fmean(first.mean() if len(first) else 1.0 for first, _ in tokens),
            "teacher_same_reply": fmean(first.all() for first, _ in tokens),
            "teacher_logprob": fmean(logprobs.mean() if len(logprobs) else 0.0 for _, logprobs in tokens),
        }

    shares = world.gather(dict(zip(places, map(figures, attempts), strict=True)))
    found = {place: row for share in shares for place, row in share.items()}
    return Evaluation.of(recipe, evaluation.model, problems, [row | found[i] for i, row in enumerate(outputs)])


def _sequences(attempt: Sample) -> list[Sample]:
    return [sequence for sequence in (*attempt.earlier, attempt) if sequence.length]


def _attempts(
    recipe: Recipe, problems: list[Any], outputs: list[Output], engine: Engine, sampler: Sampler
) -> list[list[Sample]]:
    """The evaluated replies as samples. An output does not keep an episode's tokens, so those are played again."""
    task, chat = recipe.task, sampler.chat
    if not all(world.gather(all("completion_ids" in output and "messages" not in output for output in outputs))):
        with engine.session():
            return task.draw(problems, sampler, recipe.settings.eval.samples) if problems else []

    def replies(problem: Any, output: Output) -> list[Sample]:
        prompt, grammar = chat.prompt(task.conversation(problem)), sampler.sampling.confine and task.confining(problem)
        return [
            Sample(prompt, ids, [True] * len(ids), confined=[(0, len(ids), grammar)] if grammar else ())
            for ids in output["completion_ids"]
        ]

    return list(map(replies, problems, outputs))
