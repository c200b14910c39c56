"""The RL stage, with the evaluations just before, during and after it."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from ..evaluation.shared_starts import replaying
from ..evaluation.solving import evaluate, open_teacher
from ..runs import weights
from ..runs.collapse import has_collapsed
from ..runs.contents import numbered
from ..runs.results import Evaluation
from ..runs.transcripts import transcript
from ..samples import Group
from ..sampling.engines.choosing import open_engine
from ..sampling.policies import Policies
from ..scoring.frozen import FrozenScorer
from ..system import world
from ..system.errors import UserError
from ..system.files import replacing_folder, write_json
from . import drift
from .job import Job
from .loop import Loop
from .trainer import RecipeTrainer
from .validation import RunRows
from .watch import looks_well

VALIDATIONS = 10
"""How often validation rows are scored in a run that does not set `eval.every`."""
SNAPSHOTS = 10
"""The most snapshots of its weights that a run takes, to fall back on after a collapse."""


class _Evaluations(TrainerCallback):
    def __init__(self, job: Job, loop: Loop, rows: RunRows) -> None:
        self.job, self.loop, self.rows, self.run = job, loop, rows, job.run
        self.trainer: Any = None
        self.latest: Evaluation | None = None

    def _evaluate(self, problems: list[Any], model: str, confine: bool = True) -> Evaluation:
        job, loop = self.job, self.loop
        return evaluate(job.recipe, problems, loop.engine, job.chat, model, confine, loop.policies.teacher)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step == 0:
            drift.note_base(self.job, self.loop.policies)
        if state.global_step == 0 and not world.on_main(lambda: self.run.has_evaluation("before")):
            with replaying(self.loop.engine, self.job.start, self.loop.settings, trainable=True):
                before = self._evaluate(self.rows.held_out, self.job.start)
            world.on_main(lambda: self.run.save_evaluation("before", before))

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        step, every = state.global_step, self.loop.settings.eval.every
        self._snapshot_if_healthy(step)
        with self.job.saving_first():
            if self.rows.validation:
                if step % (every or math.ceil(self.loop.total / VALIDATIONS)) == 0 or step == self.loop.total:
                    self._log("validation", self._validate(step), control)
            elif every and step % every == 0:
                self._log("eval", self._evaluate(self.rows.held_out, f"step {step}"), control)

    def _snapshot_if_healthy(self, step: int) -> None:
        """A snapshot counts as good once the whole window of rollouts after it has shown no sign of collapse."""
        settings, state = self.loop.settings, self.job.recipe.state
        window = settings.collapse.window * settings.steps_per_rollout
        period = window and window * math.ceil(self.loop.total / SNAPSHOTS / window)
        if period and step % period == 0:
            healthy = looks_well(state, settings.collapse)
            if healthy and self._has_snapshot(step - period):
                state["good"] = step - period
            self._drop_snapshots(state.get("good"))
            if healthy and step + period < self.loop.total:
                self._save(self._snapshot(step))

    def _snapshot(self, step: int | str | None) -> Path:
        return self.run.stages / self.job.name / f"good-{step}"

    def _has_snapshot(self, step: int | None) -> bool:
        return world.on_main(lambda: self.run.holds(self._snapshot(step)))

    def _drop_snapshots(self, kept: int | None) -> None:
        for folder in numbered(self._snapshot(kept).parent, "good") if world.is_main() else ():
            if folder != self._snapshot(kept):
                self.run.remove(folder)

    def _log(self, prefix: str, evaluation: Evaluation, control: Any) -> None:
        self.trainer.add_metrics({f"{prefix}/{name}": metric.value for name, metric in evaluation.metrics.items()})
        control.should_log = True

    def _validate(self, step: int) -> Evaluation:
        """Keeps the weights if they are the best so far. Of equal scores, the earliest stays."""
        self.latest = found = self._evaluate(self.rows.validation, str(self.run.model))
        headline = found.headline
        if headline not in found.metrics:
            raise UserError(f"The validation rows give no {headline} to choose by. Give --validation-data with labels.")
        best = world.on_main(lambda: weights.best_score(self.run))
        if best is None or found.metrics[headline].value > best["metrics"][headline]["value"]:
            named = {"model": str(self.run.best), "checkpoint": {"name": "best", "step": step}}
            self._save(self.run.best, found.summary() | named)
        return found

    def _save(self, target: Path, validation: dict[str, Any] | None = None) -> None:
        if not world.is_main():
            self.trainer.save_model(str(target))  # Writes nothing, but FSDP needs every process to gather.
            return
        with replacing_folder(target) as folder:
            self.trainer.save_model(str(folder))
            for name in ("training_args.bin", "README.md"):  # A model card is the user's to write.
                (folder / name).unlink(missing_ok=True)
            weights.anchor_adapters(folder, self.run)
            if validation:
                write_json(folder / weights.VALIDATION, validation)

    def finish(self) -> None:
        self._save(self.run.model)
        state = self.job.recipe.state
        good = state.get("good") if self._has_snapshot(state.get("good")) else None
        collapse = {"good": good} if state.get("collapsed") else None
        world.on_main(lambda: self.run.update(last_step=self.loop.total, collapse=collapse))
        drift.measure(self.job, self.loop.policies)
        label = {"name": "last", "step": self.loop.total}
        if self.rows.validation:
            last = self.latest or self._validate(self.loop.total)
            world.on_main(lambda: self.run.save_evaluation("validation", last, checkpoint=label))
        if self.loop.settings.constrain:
            free = self._evaluate(self.rows.held_out, str(self.run.model), confine=False)
            world.on_main(lambda: self.run.save_evaluation("unconfined", free, checkpoint=label))
        after = self._evaluate(self.rows.held_out, str(self.run.model))
        world.on_main(lambda: self.run.save_evaluation("after", after, checkpoint=label))
        # If only the scores reveal a collapse, the rollouts missed it, and so cannot vouch for the snapshot.
        shown = good is not None and (collapse or not looks_well(state, self.loop.settings.collapse))
        self._drop_snapshots(good if world.on_main(lambda: bool(shown) and has_collapsed(self.run)) else None)


def run_reinforcement(job: Job, rows: RunRows) -> None:
    recipe, settings, run = job.recipe, job.recipe.settings, job.run

    def keep(step: int, groups: list[Group]) -> None:
        every, rollout = settings.save_rollouts_every, step // settings.steps_per_rollout
        last = step + settings.steps_per_rollout >= loop.total
        if world.is_main() and every and (rollout % every == 0 or last):
            run.save_rollout(step + 1, transcript(groups, job.chat, settings.save_rollouts_problems))

    policies = Policies.load(job.start, job.chat, settings, recipe.method.policies(), training=True)
    if settings.distill.model and settings.distill.enabled:
        policies.teacher = open_teacher(recipe, job.chat)
    elif settings.distill.enabled:
        policies.teacher = FrozenScorer(lambda _: policies.reference(), job.chat)
    loop = Loop(recipe, rows.train, policies, open_engine(policies, recipe.workload(), world.sharded()), keep)
    evaluations = _Evaluations(job, loop, rows)
    trainer = evaluations.trainer = RecipeTrainer(loop, job.arguments(), [evaluations])
    try:
        job.train(trainer, period=settings.steps_per_rollout)
    finally:
        if world.is_main():
            with suppress(OSError):  # On a full disk the cause matters more.
                run.update(warnings=recipe.state.get("warnings", []))
    evaluations.finish()
