"""Checkpoints that are either whole or ignored, and stopping cleanly on a signal."""

import shutil
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from .. import world
from ..errors import Interrupted, log
from ..files import read_json, sync_folder, write_json
from ..recipe import Recipe

MARKER = "recipe_state.json"
"""Written last: a checkpoint without it was cut short."""


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("-")[2])


def prune(folder: Path, keep: int) -> Path | None:
    """Remove unfinished checkpoints and all but the last `keep` whole ones. Returns the latest."""
    found = sorted(folder.glob("checkpoint-*"), key=step_of)
    kept = [checkpoint for checkpoint in found if (checkpoint / MARKER).exists()][-keep:]
    for checkpoint in found:
        if checkpoint not in kept:
            (checkpoint / MARKER).unlink(missing_ok=True)
            shutil.rmtree(checkpoint)
    return kept[-1] if kept else None


class Checkpoints(TrainerCallback):
    """Decides when to save: on schedule or after a signal, and only between rollouts."""

    def __init__(self, folder: Path, recipe: Recipe, period: int = 1) -> None:
        self.folder, self.recipe, self.period = folder, recipe, period
        self.interval = -(-recipe.settings.trl.save_steps // period) * period
        self.signal = self._stopping = 0

    def latest(self) -> Path | None:
        """The checkpoint to resume from. Also restores the recipe's own state."""
        found = world.on_main(self._prune)
        if found is not None:
            self.recipe.state = read_json(found / MARKER)[world.rank()]
        return found

    def _prune(self) -> Path | None:
        return prune(self.folder, self.recipe.settings.trl.save_total_limit)

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """While training, the first SIGINT or SIGTERM waits for a checkpoint and the second does not."""

        def handle(number: int, frame: Any) -> None:
            if self.signal:
                raise Interrupted(number)
            self.signal = number
            log.warning("Saving a checkpoint when this rollout ends, then stopping. Press Ctrl-C to stop now.")

        watched = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, handle) for number in watched}
        try:
            yield
        except BaseException:
            if world.is_main():
                self._prune()  # Frees what a half-written checkpoint took of a full disk.
            raise
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
        if stopped := max(world.gather(self.signal)):
            raise Interrupted(stopped)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        step, last = state.global_step, state.global_step == state.max_steps
        self._stopping = (step % self.period == 0 or last) and max(world.gather(self.signal))
        control.should_save = bool(self._stopping) or step % self.interval == 0 or last
        control.should_log = control.should_log or control.should_save

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        states = world.gather(self.recipe.state)
        if world.is_main():
            checkpoint = self.folder / f"checkpoint-{state.global_step}"
            sync_folder(checkpoint)
            write_json(checkpoint / MARKER, states)
            self._prune()
        if self._stopping:
            raise Interrupted(self._stopping)
