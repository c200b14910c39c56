"""Problems → rollout → groups → credit, and the optimiser steps that each rollout feeds."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from ..grading.grader import math_grader
from ..grpo.mixed_methods import terms_of
from ..grpo.mixture import note_files
from ..loss import Role
from ..metrics import Tally
from ..recipe import Recipe
from ..samples import Group, Sample
from ..sampling.generation import Engine, Sampler, Sampling
from ..sampling.policies import Policies
from ..system import world
from ..system.errors import RunError, log
from ..system.seeds import derive
from ..task import Step
from .lag import Lag
from .order import order_for
from .update import Updater
from .watch import track_answers, watch


@contextmanager
def timed(tally: Tally, phase: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    tally.add(f"seconds/{phase}", (time.perf_counter() - start) / world.size(), None)


class Loop:
    def __init__(
        self,
        recipe: Recipe,
        problems: list[Any],
        policies: Policies,
        engine: Engine,
        on_rollout: Callable[[int, list[Group]], None] = lambda step, groups: None,
    ) -> None:
        self.recipe, self.settings, self.policies, self.engine = recipe, recipe.settings, policies, engine
        self.on_rollout = on_rollout
        self.total = self.settings.step_count(len(problems))
        self.order = order_for(problems, self.settings, recipe.state)
        self.updater = Updater(policies, self.settings, correct_sampler=not engine.exact)
        self.groups: list[Group] = []
        self.lag = Lag(recipe, engine, self.total) if self.settings.rollout_lag else None

    def step(self, number: int) -> tuple[float, float, dict[str, float]]:
        """Leave step `number`'s gradient on the weights. Returns its loss, its norm and the metrics."""
        rollout, update = divmod(number, self.settings.steps_per_rollout)
        step = self._step(number, Tally())
        terms = terms_of(self.recipe, step)
        if update == 0:
            with timed(step.tally, "rollout"):
                pending = self.lag.take(number, step.tally) if self.lag else None
                self.groups = self._roll_out(rollout, step) if pending is None else pending
                self.order.advance(rollout)
            with timed(step.tally, "score"):
                self._prepare(step, terms)
            self.on_rollout(number, self.groups)
        overlap = self.lag.overlapping(number, step.tally, self._roll_out_ahead) if self.lag else nullcontext()
        with overlap, timed(step.tally, "update"):
            samples = minibatch(self.groups, update % self.settings.minibatches, self.settings.minibatches)
            loss, norm = self.updater.backward(samples, terms, step.tally)

        merged = Tally()
        for tally in world.gather(step.tally):
            merged.merge(tally)
        metrics = merged.result()
        self.engine.check_gap(metrics.get("sampler_gap", 0.0))
        supervised = any(term.weight and term.role is Role.SUPERVISED for term in terms)
        warnings = watch(metrics, norm, supervised, number + 1 == self.total, self.recipe.state, self.settings.collapse)
        review = (self.recipe.harness.review(metrics) or self.recipe.method.review(metrics)) if update == 0 else None
        for warning in filter(None, [review, *warnings]):
            self.recipe.state.setdefault("warnings", []).append(text := f"Step {number + 1}: {warning}")
            log.warning(text)
        return loss, norm, metrics

    def _step(self, number: int, tally: Tally) -> Step:
        rollout = number // self.settings.steps_per_rollout
        step: Step = Step(number, self.total, tally)
        step.upcoming = lambda count: self.order.upcoming(rollout, count)
        return step

    def _roll_out_ahead(self, number: int, tally: Tally) -> list[Group]:
        return self._roll_out(number // self.settings.steps_per_rollout, self._step(number, tally))

    def _roll_out(self, rollout: int, step: Step) -> list[Group]:
        seed = derive(self.settings.seed, "rollout", rollout, world.rank())
        sampler = Sampler(self.engine, self.policies.first.chat, Sampling.for_training(self.settings), seed)
        counted = self._counters()

        def attempt(number: int) -> list[Group]:
            groups = self.recipe.roll_out(problems := self.order.draw(rollout, number), sampler, step)
            note_files(groups, problems)
            self.order.note(groups)
            describe(groups, step.tally)
            return [group.unfolded() for group in groups]

        keeping = nullcontext() if self.lag else self.policies.first.before_update(self.settings.pack_tokens)
        with self.engine.session(), keeping:
            groups = attempt(0)
            if retries := self.settings.dynamic_sampling:
                useful = [group for group in groups if not group.tied]
                for number in range(1, retries + 1):
                    if len(useful) < len(groups):
                        useful += [group for group in attempt(number) if not group.tied]
                groups = useful[: len(groups)]
                step.tally.add("groups_kept", len(groups), None)
        step.tally.add("tokens/sampled", sampler.tokens, None)
        for name, count in self._counters().items():
            step.tally.add(name, count - counted[name], None)
        return groups

    def _counters(self) -> dict[str, int]:
        return {"grader_timeouts": math_grader().timeouts} | self.recipe.task.counters()

    def _prepare(self, step: Step, terms: list) -> None:
        samples = [sample for group in self.groups for sample in group.samples]
        asking = [sample for sample in samples if sample.prescore]
        self.updater.prescore(self.updater.fill_from_sampler(asking), entropy=True)
        for group in self.groups:
            self.recipe.method.credit(group)
        self.recipe.method.observe(self.groups, step.tally)
        if self.settings.steps_per_rollout > 1:
            self.updater.prescore([s for s in samples if not s.prescore and self.updater.is_scored(s, terms)])


def minibatch(groups: list[Group], number: int, parts: int) -> list[Sample]:
    """Whole problems, unless this process has too few for every minibatch: then their samples are dealt out."""
    draws = [[sample for group in draw for sample in group.samples] for draw in by_problem(groups)]
    if len(draws) < parts:
        draws = [[sample] for samples in draws for sample in samples]
    return [sample for samples in draws[number::parts] for sample in samples]


def by_problem(groups: list[Group]) -> list[list[Group]]:
    """Each draw of a problem with all its groups, so that no minibatch holds only one role or one order."""
    draws: dict[tuple[str, int], list[Group]] = {}
    times: Counter[tuple[str, str]] = Counter()
    for group in groups:
        times[group.problem, group.name] += 1
        draws.setdefault((group.problem, times[group.problem, group.name]), []).append(group)
    return list(draws.values())


def describe(groups: list[Group], tally: Tally) -> None:
    """Log what was sampled, before dynamic sampling discards any of it."""
    for task in dict.fromkeys(group.info.get("from_task") for group in groups):  # Two tasks' answers never agree.
        track_answers([group for group in groups if group.info.get("from_task") == task], tally)
    for group in groups:
        _describe_group(group, tally, "")
        if file := group.info.get("file"):
            _describe_group(group, tally, f"/{file}")
            tally.add(f"groups/{file}", 1, None)


def _describe_group(group: Group, tally: Tally, suffix: str) -> None:
    tally.add(f"tied_groups{suffix}", group.tied)
    for sample in group.members:
        tally.add(f"unscorable{suffix}", sample.reward is None)
        if sample.reward is not None:
            if not math.isfinite(sample.reward):
                raise RunError(
                    f"Problem {group.problem} got the reward {sample.reward}, so the step was not taken. "
                    "Return a finite number, or None for a sample that cannot be scored."
                )
            tally.add(f"reward{suffix}", sample.reward)
        tally.add(f"length{suffix}", sample.length)
        tally.add(f"truncated{suffix}", sample.truncated)
        if sample.sampler_logprobs is not None:  # The mean of −log π over draws from π is its entropy.
            tally.add(f"entropy{suffix}", -sample.sampler_logprobs.sum(), sample.length)
