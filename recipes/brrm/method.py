"""BR-RM: the judge picks criteria (turn 1), then rereads and decides (turn 2). GRPO trains both turns on the verdict.

Advantages and loss are the core's, under this recipe's defaults: Aᵢ = (Rᵢ − mᵢ) / sᵢ over the other G − 1 traces
(`leave_one_out`), shared by the generated tokens of both turns, with ratios clipped to [0.8, 1.28].
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from ...common.method import Method
from ...common.metrics import Tally
from ...common.model_interface import Sampler
from ...common.samples import Conversation, Group, Sample
from ...common.stages import Reinforcement, Stage, Supervised
from ...common.system.seeds import rng
from ...common.task import Step
from .config import BrrmSettings, Rewards
from .data import Comparison
from .grammars import turn_grammars
from .protocol import STRENGTHS, TURNS, Case, Reading, dialogue, grade_of, message, read_trace, templated_trace
from .turns import sample_turns


@dataclass
class Trace:
    sample: Sample
    replies: list[str]
    """Each turn's text, including a `<think>` that the chat template prefilled. A turn that never ran is empty."""


def sample_traces(
    cases: Sequence[Case],
    n: int,
    sampler: Sampler,
    settings: BrrmSettings,
    training: bool = True,
    openings: Sequence[Conversation] = (),
) -> list[list[Trace]]:
    """`n` traces of each case, each one token sequence: prompt, turn 1, the rethink message, turn 2.

    A turn 1 that ran out of tokens gets no turn 2. `openings` replace the default prompts of turn 1.
    In evaluation with `eval_history=rendered`, turn 2 sees turn 1 as the chat template renders it again.
    """
    chat, (_, *later) = sampler.chat, TURNS[settings.procedure]
    grammars = turn_grammars(settings)
    prefill = "<think>" if chat.opens_thinking() else ""
    rendered = not training and settings.eval_history == "rendered"
    budget = settings.max_trace_tokens if training or not settings.eval.max_new_tokens else None
    openings = openings or [dialogue(case, [], settings) for case in cases]
    prompts = [prompt for opening in openings for prompt in [chat.prompt(opening)] * n]
    traces = [
        Trace(sample, [prefill + sample.text] + [""] * len(later))
        for sample in sample_turns(prompts, sampler, settings, budget, has_verdict=not later, grammar=grammars[0])
    ]
    unfinished = [(cases[i // n], trace) for i, trace in enumerate(traces) if later and not trace.sample.truncated]
    inserted = [chat.next_turn(t.sample, message(later[0], case, settings, t.replies[0])) for case, t in unfinished]
    contexts = [
        chat.prompt(dialogue(case, trace.replies[:1], settings)) if rendered else trace.sample.context(ids)
        for (case, trace), ids in zip(unfinished, inserted, strict=True)
    ]
    second_turns = sample_turns(contexts, sampler, settings, budget, has_verdict=True, grammar=grammars[-1])
    for (_, trace), ids, second in zip(unfinished, inserted, second_turns, strict=True):
        if not second.ids:  # The token budget ran out inside the rethink message.
            trace.sample.truncated = True
            continue
        lengths = [trace.sample.length, second.length]
        trace.sample, trace.replies[1] = trace.sample.then(ids, second), prefill + second.text
        trace.sample.segments = np.repeat([0, 1], lengths)
    return [traces[start : start + n] for start in range(0, len(traces), n)]


def outcome_reward(verdict: int | None, label: int, rewards: Rewards) -> float:
    """R = 0 for the right verdict, −10 for the wrong one, and −100 for a malformed trace, which has none."""
    if verdict is None and rewards.malformed is not None:
        return rewards.malformed
    return rewards.correct if verdict == label else rewards.wrong


def graded_reward(grade: int, label: int, strength: int | None, rewards: Rewards, gap: int) -> float:
    """R falls linearly from `correct` to `wrong` with the distance to the nearest grade that the label allows."""
    right = [grade_of(label, size) for size in ([strength] if strength else STRENGTHS)]
    widening = gap - 2  # The numbers −1 and 1 are 2 apart.
    distance = min(abs(grade - target) + widening * (grade * target < 0) for target in right)
    return rewards.correct + (rewards.wrong - rewards.correct) * distance / (2 * max(STRENGTHS) + widening)


class BranchAndRethink(Method[BrrmSettings, Comparison]):
    """A warm start on templated traces, then GRPO on whole traces by their verdict."""

    _warned = False

    def samples_per_problem(self) -> int:
        return self.settings.group_size * (1 + self.settings.both_orders)

    def stages(self, problems: list[Comparison]) -> list[Stage]:
        settings, warm = self.settings, self.settings.warm_start
        size = len(problems) if warm.steps is None else warm.steps * warm.batch_size

        def examples(folder: Path) -> list[Conversation]:
            draw = rng(settings.seed, "warm start")
            chosen = islice(cycle(draw.sample(problems, len(problems))), size)
            return [templated_trace(p.case(draw.choice(p.orders())), draw, settings) for p in chosen]

        return [Supervised("warm_start", warm, size, examples), Reinforcement()]

    def rollout(self, problems: Sequence[Comparison], sampler: Sampler, step: Step[Comparison]) -> list[Group]:
        """A group is G whole traces of one ordered pair. Each row gives one pair, in both orders or a random one."""
        settings, shown, groups = self.settings, [], []
        for problem in problems:
            a, b = rng(settings.seed, "order", step.number, problem.identity()).choice(problem.orders())
            shown += [(problem, order) for order in ([(a, b), (b, a)] if settings.both_orders else [(a, b)])]
        pairs = [replace(p, responses=[p.responses[n - 1] for n in order], preferred=[]) for p, order in shown]
        for (problem, order), samples in zip(shown, self.task.draw(pairs, sampler, settings.group_size), strict=True):
            label = 1 if order[0] in problem.preferred else 2
            for sample in samples:
                reading = read_trace(sample.info.pop("replies"), sample.truncated, settings)
                sample.reward = (
                    graded_reward(reading.grade, label, problem.strength, settings.rewards, settings.grade_gap)
                    if reading.grade
                    else outcome_reward(reading.verdict, label, settings.rewards)
                )
                _log_trace(sample, reading, label, step.tally, settings)
            name = f"better response {'first' if label == 1 else 'second'}"
            info = {"right verdict": label} | ({"subset": problem.subset} if problem.subset else {})
            groups.append(Group(problem.id, samples, name, info=info))
        return groups

    def review(self, metrics: dict[str, float]) -> str | None:
        if self._warned or metrics["format_failures"] < 1:
            return None
        self._warned = True
        return (
            "no trace kept the format, so there is nothing to learn from. "
            "Raise max_new_tokens if `truncated` is high; else raise warm_start.steps or set strict=false."
        )


def _log_trace(sample: Sample, reading: Reading, label: int, tally: Tally, settings: BrrmSettings) -> None:
    sample.label = "malformed" if reading.failure else "correct" if reading.verdict == label else "wrong"
    sample.info = {name: value for name, value in vars(reading).items() if value}
    tally.add("accuracy", reading.verdict == label)
    tally.add("format_failures", reading.verdict is None)
    if reading.verdict:
        tally.add("picks_first", reading.verdict == 1)
    if reading.criteria:
        for name in settings.criteria:
            tally.add(f"criteria/{name}", name in reading.criteria)
    if sample.segments is not None:
        for number, length in enumerate(np.bincount(sample.segments), 1):
            tally.add(f"length/turn_{number}", length)
