"""Trackers such as W&B and TensorBoard, given the run's own settings and its before and after scores."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial, partialmethod
from typing import Any

from transformers import TrainerCallback
from transformers.integrations import WandbCallback, get_reporting_integration_callbacks

from ..recipe import Recipe
from ..resolving.yamltext import flatten
from ..runs.contents import REPLACEMENT
from ..runs.folder import RunFolder, config_of

_TRL_NAMES = {
    "num_generations": "group_size",
    "per_device_train_batch_size": "problems",
    "beta": "kl_weight",
    "epsilon": "clip_low",
    "epsilon_high": "clip_high",
    "max_completion_length": "max_new_tokens",
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "max_grad_norm": "trl.max_grad_norm",
}
"""TRL's arguments that have dummy values in the RL trainer, each with the setting that trackers show instead."""


@contextmanager
def tracking(recipe: Recipe) -> Iterator[None]:
    """Around a run. transformers leaves W&B's run open, and the process's next run would go on writing to it."""
    if WandbCallback not in get_reporting_integration_callbacks(recipe.settings.report_to):
        yield
        return
    import wandb  # type: ignore[import-not-found, unused-ignore]

    callers, failed = wandb.run, True
    try:
        yield
        failed = False
    finally:
        if callers is None:
            wandb.finish(exit_code=int(failed))


class Trackers(TrainerCallback):
    """Forwards a trainer's events to its trackers, and delays their end until the final evaluation is logged."""

    def __init__(self, trackers: list[Any], args: Any, run: RunFolder) -> None:
        self.trackers, self.args, self.run = trackers, args, run
        self.ended: tuple[Any, Any, dict[str, Any]] | None = None

    @classmethod
    def of(cls, trainer: Any, stage: str, recipe: Recipe, run: RunFolder) -> "Trackers | None":
        kinds = get_reporting_integration_callbacks(recipe.settings.report_to)
        if not kinds:
            return None
        shown, args = flatten(config_of(recipe)) | {"stage": stage}, copy.copy(trainer.args)
        for theirs, ours in _TRL_NAMES.items() if hasattr(args, "num_generations") else ():
            setattr(args, theirs, shown[ours])
        args.run_name = args.run_name or "/".join([part for part in run.path.parts if part != REPLACEMENT][-3:])
        args.to_dict = partial(dict, shown)  # What every tracker records as the configuration.
        callback = cls([trainer.pop_callback(kind) for kind in kinds], args, run)
        trainer.add_callback(callback)
        return callback

    def _tell(self, event: str, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        for tracker in self.trackers:
            getattr(tracker, event)(self.args, state, control, **kwargs)

    def _score(self, name: str, state: Any, control: Any, **kwargs: Any) -> None:
        if state.is_world_process_zero and (found := self.run.evaluation(name)):
            logs = {f"eval_{name}/{metric}": score["value"] for metric, score in found["metrics"].items()}
            self._tell("on_log", self.args, state, control, logs=logs, **kwargs)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._tell("on_train_begin", args, state, control, **kwargs)
        self._score("base", state, control, **kwargs)
        self._score("before", state, control, **kwargs)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.ended = state, control, kwargs

    def end(self, last: bool) -> None:
        if self.ended:
            state, control, kwargs = self.ended
            if last:
                self._score("after", state, control, **kwargs)
            self._tell("on_train_end", self.args, state, control, **kwargs)
        self.ended = None


for _event in vars(TrainerCallback):
    if _event.startswith("on_") and _event not in vars(Trackers):
        setattr(Trackers, _event, partialmethod(Trackers._tell, _event))
