"""What every trained stage shares: trainer arguments, the log, and running to the end or from a checkpoint."""

import math
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR
from transformers import PrinterCallback, TrainerCallback

from ..recipe import Recipe
from ..runs.folder import RunFolder
from ..runs.weights import step_of
from ..system import world
from ..system.allocator import keeping_freed_memory
from ..system.errors import Diverged, log
from ..system.files import replacing_folder
from ..system.progress import Display
from ..text.chat import Chat
from ..weights.loading import restore, save_for_next_stage, uses_bfloat16
from .checkpoints import Checkpoints, is_harmless
from .trackers import Trackers
from .trainer import prepare_trainer

_PASSED_ON = {
    "logging_steps",
    "optim",
    "optim_args",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
    "weight_decay",
    "max_grad_norm",
    "gradient_checkpointing",
    "tf32",
    "run_name",
}


@dataclass
class Job:
    """One stage of one run."""

    name: str
    recipe: Recipe
    run: RunFolder
    chat: Chat
    start: str
    """The model that the stage starts from."""
    trackers: Trackers | None = None
    """The trackers of the latest trained stage, which stay open for the evaluation after it."""
    saver: Checkpoints | None = None

    @property
    def checkpoints(self) -> Path:
        return self.run.checkpoints / self.name

    def arguments(self) -> dict[str, Any]:
        settings = self.recipe.settings
        return settings.trl.model_dump(include=_PASSED_ON) | {
            "output_dir": str(self.checkpoints),
            "seed": settings.seed,
            "use_cpu": not torch.cuda.is_available(),
            "bf16": uses_bfloat16(settings),
            "report_to": settings.report_to or "none",
            "save_strategy": "no",  # `Checkpoints` decides.
            "disable_tqdm": True,
            "dataloader_pin_memory": False,
            "logging_nan_inf_filter": False,
        }

    @contextmanager
    def saving_first(self) -> Iterator[None]:
        """Defers an error in end-of-step work, such as an evaluation, until a checkpoint has been saved."""
        try:
            yield
        except Exception as error:
            if not (self.saver and is_harmless(error)):
                raise
            self.saver.failure = self.saver.failure or error

    def store_model(self, source: str, target: Path) -> None:
        """Write `source` as merged weights."""
        with replacing_folder(target) as folder:
            self.merge(source, folder)

    def merge(self, source: str | Path, folder: Path) -> None:
        save_for_next_stage(str(source), self.recipe.settings, self.chat, folder)

    def train(self, trainer: Any, period: int = 1) -> None:
        """Run the trainer to its last step, from the latest whole checkpoint if there is one."""
        prepare_trainer(trainer)
        checkpoints = self.saver = Checkpoints(self.run, self.name, self.recipe, period)
        latest = checkpoints.latest(trainer.args.max_steps)
        done = step_of(latest) if latest else 0
        world.on_main(lambda: self.run.forget_after(self.name, done))
        if latest:
            log.info(f"Resuming {self.name} after step {done}.")
            restore(trainer.model, latest, self.recipe.settings)
        trainer.remove_callback(PrinterCallback)
        self.trackers = Trackers.of(trainer, self.name, self.recipe, self.run)
        with (
            Display(self.name, trainer.args.max_steps, done, world.is_main()) as display,
            checkpoints.guarding(trainer),
            keeping_freed_memory(trainer.args.device.type == "cpu"),
        ):
            trainer.add_callback(_Log(self, display))
            trainer.add_callback(_Rate())
            trainer.add_callback(checkpoints)
            trainer.train(resume_from_checkpoint=latest and str(latest))


class _Rate(TrainerCallback):
    """On resuming, recompute the learning rate from the current settings, in place of the checkpoint's."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        schedule = kwargs["lr_scheduler"]
        if state.global_step and isinstance(schedule, LambdaLR):
            schedule.base_lrs = [args.learning_rate] * len(schedule.base_lrs)
            schedule.last_epoch -= 1
            with warnings.catch_warnings(action="ignore"):  # That no optimiser step came before.
                schedule.step()


class _Log(TrainerCallback):
    def __init__(self, job: Job, display: Display) -> None:
        self.job, self.display = job, display
        self.seconds: list[float] = []

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.began = time.perf_counter()

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.stepping = time.perf_counter()

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        now = time.perf_counter()
        self.seconds.append(now - self.began)
        self.optimizer_seconds = now - self.stepping

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **kwargs: Any) -> None:
        if "loss" not in logs or not world.is_main():
            return
        record = {name: value for name, value in logs.items() if isinstance(value, int | float)}
        record["seconds/step"] = sum(self.seconds) / len(self.seconds)
        record["seconds/optimizer"] = self.optimizer_seconds
        for running_total in ("epoch", "num_tokens"):  # They start again from zero on resuming.
            record.pop(running_total, None)
        self.seconds.clear()
        self.job.run.log({"stage": self.job.name, "step": state.global_step, **record})
        self.display.update(state.global_step, record)


class FiniteGradients(TrainerCallback):
    """Stops a supervised or preference stage before a non-finite gradient reaches the weights."""

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, model: Any, **kwargs: Any) -> None:
        norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None])
        if not all(world.gather(math.isfinite(norm.item()))):
            raise Diverged(
                f"The gradient of step {state.global_step + 1} is not finite, so the step was not taken and the "
                "last checkpoint is unharmed. Resume with a lower learning rate."
            )
