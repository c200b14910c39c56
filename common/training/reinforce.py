"""The RL stage, with the evaluations just before, during and after it."""

from typing import Any

from transformers import TrainerCallback

from .. import world
from ..data.problems import Splits
from ..evaluation import evaluate
from ..files import replacing_folder
from ..model.engines import open_engine
from ..model.loading import ADAPTER_CONFIG, make_base_relative
from ..model.policies import Policies
from ..runs.transcripts import transcript
from ..samples import Group
from .loop import Loop
from .stage import Job
from .trainer import RecipeTrainer


class _Evaluations(TrainerCallback):
    def __init__(self, job: Job, loop: Loop, problems: list[Any]) -> None:
        self.job, self.loop, self.problems = job, loop, problems
        self.trainer: Any = None

    def _evaluate(self, model: str) -> Any:
        return evaluate(self.job.recipe, self.problems, self.loop.engine, self.job.chat, model)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step == 0 and not world.on_main(lambda: self.job.run.has_evaluation("before")):
            before = self._evaluate(self.job.start)
            world.on_main(lambda: self.job.run.save_evaluation("before", before))

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        every = self.loop.settings.eval.every
        if every and state.global_step % every == 0:
            metrics = self._evaluate(f"step {state.global_step}").metrics
            self.trainer.add_metrics({f"eval/{name}": metric.value for name, metric in metrics.items()})
            control.should_log = True

    def finish(self) -> None:
        after = self._evaluate(str(self.job.run.model))
        world.on_main(lambda: self.job.run.save_evaluation("after", after))


def run_reinforcement(job: Job, splits: Splits) -> None:
    recipe, settings, run = job.recipe, job.recipe.settings, job.run

    def keep(step: int, groups: list[Group]) -> None:
        every, rollout = settings.save_rollouts_every, step // settings.steps_per_rollout
        last = step + settings.steps_per_rollout >= loop.total
        if world.is_main() and every and (rollout % every == 0 or last):
            run.save_rollout(step + 1, transcript(groups, job.chat, settings.save_rollouts_problems))

    policies = Policies.load(job.start, job.chat, settings, recipe.policies(), training=True)
    loop = Loop(recipe, splits.train, policies, open_engine(policies, recipe, world.sharded()), keep)
    evaluations = _Evaluations(job, loop, splits.held_out)
    trainer = evaluations.trainer = RecipeTrainer(loop, job.arguments(), [evaluations])
    job.train(trainer, period=settings.steps_per_rollout)

    if not world.is_main():
        trainer.save_model(str(run.model))  # Writes nothing, but FSDP needs every process to gather.
    else:
        with replacing_folder(run.model) as folder:
            trainer.save_model(str(folder))
            (folder / "training_args.bin").unlink(missing_ok=True)
            for config in folder.rglob(ADAPTER_CONFIG):
                make_base_relative(config.parent, run.path)
    evaluations.finish()
