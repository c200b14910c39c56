"""Checkpoints, which count only once they are complete, and stopping cleanly on a signal."""

import copy
import os
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from ..recipe import Recipe
from ..runs import contents
from ..runs.contents import MARKER, VALIDATION
from ..runs.folder import RunFolder
from ..runs.weights import anchor_adapters, best_score, step_of, whole_checkpoints
from ..system import world
from ..system.errors import Diverged, Interrupted, UserError, log
from ..system.files import link, read_json, replacing_folder, sync_folder, write_json
from .trainer import save_now

ECHO_SECONDS = 5
"""A scheduler and the launcher both pass SIGTERM on. So soon after the first signal, it is not a second."""


def _remove(run: RunFolder, checkpoint: Path) -> None:
    contents.remove(contents.saved_checkpoint(checkpoint, run.record()["policies"]), checkpoint.parent)
    with suppress(OSError):
        checkpoint.rmdir()


def _link(files: Iterable[Path], source: Path, target: Path) -> None:
    """Link a checkpoint's files. The marker that declares it complete is linked last."""
    for file in sorted(files, key=lambda file: file.name == MARKER):
        if file.name == MARKER:
            sync_folder(target)
        link(file, target / file.relative_to(source))


def prune(run: RunFolder, stage: str, keep: int) -> Path | None:
    """Remove unfinished checkpoints and all but the last `keep` whole ones. Returns the latest."""
    folder = run.checkpoints / stage
    kept = whole_checkpoints(folder)[-keep:] if keep else []
    for checkpoint in set(contents.numbered(folder, "checkpoint")) - set(kept):
        _remove(run, checkpoint)
    for best in contents.numbered(run.stages / stage, "best") if kept else ():
        if step_of(best) not in map(step_of, kept):
            run.remove(best)
    return kept[-1] if kept else None


def tidy(run: RunFolder, stage: str, extendable: bool) -> None:
    """Drop a finished stage's checkpoints. What `model/` lacks to go on from the last one stays in `state/`."""
    folder, state = run.checkpoints / stage, run.stages / stage / "state"
    if last := prune(run, stage, int(extendable)):
        final = step_of(last) == run.record()["last_step"]
        weights = run.saved_model(last) if final else []
        _remove(run, state)
        _link(set(contents.saved_checkpoint(last, run.record()["policies"])) - set(weights), last, state)
        if not _best_is_after(run, step_of(last)):
            run.remove(_best_at(run, stage, step_of(last)))
        _remove(run, last)
    (folder / "README.md").unlink(missing_ok=True)  # TRL's model card.
    for empty in (folder, run.checkpoints):
        with suppress(OSError):  # A tracker may keep its logs there.
            empty.rmdir()


def restore_state(run: RunFolder, stage: str, period: int) -> None:
    """Undo `tidy`, so that the stage can be extended."""
    folder, state = run.checkpoints / stage, run.stages / stage / "state"
    last_step = run.record()["last_step"]
    if (state / MARKER).exists():
        step = read_json(state / "trainer_state.json")["global_step"]
        restored = folder / f"checkpoint-{step}"
        if step == last_step:
            _link(run.saved_model(run.model), run.model, restored)
        _link(contents.saved_checkpoint(state, run.record()["policies"]), state, restored)
        anchor_adapters(restored, run, copied_from=run.model if step == last_step else state)
        _remove(run, state)
    elif not whole_checkpoints(folder) and (last_step is None or last_step >= period):
        raise UserError(
            f"{run.path} cannot be extended, because the optimiser's state ({state}) is gone. "
            f"Start a new run from its weights, with --model {run.path}."
        )


def _best_at(run: RunFolder, stage: str, step: int) -> Path:
    """Links to what `best/` held when that step's checkpoint was saved."""
    return run.stages / stage / f"best-{step}"


def _best_is_after(run: RunFolder, step: int) -> bool:
    best = best_score(run)
    return best is not None and best["checkpoint"]["step"] > step


def _copy_best(run: RunFolder, source: Path, target: Path) -> None:
    if (source / VALIDATION).exists():
        with replacing_folder(target) as folder:
            _link(contents.saved_best(source, run.record()["policies"]), source, folder)


def _rewind_best(run: RunFolder, stage: str, step: int) -> None:
    """The steps after a checkpoint are taken again, and may come out differently."""
    if _best_is_after(run, step):
        run.remove(run.best)
    if not best_score(run):
        _copy_best(run, _best_at(run, stage, step), run.best)


def is_harmless(error: BaseException) -> bool:
    """Whether a checkpoint can still be saved after this error. With several processes, saving would hang."""
    return isinstance(error, Exception) and not isinstance(error, Diverged) and world.size() == 1


class Checkpoints(TrainerCallback):
    """Decides when to save: on schedule, after a signal or an error, and only between rollouts."""

    def __init__(self, run: RunFolder, stage: str, recipe: Recipe, period: int = 1) -> None:
        self.run, self.folder, self.recipe, self.period = run, run.checkpoints / stage, recipe, period
        self.interval = -(-recipe.settings.trl.save_steps // period) * period
        self.stage, self.signal, self._stopping = stage, 0, 0
        self._signalled = 0.0
        self.failure: Exception | None = None
        """Raised once the next checkpoint is saved."""
        self._state_at_rollout_start: dict[str, Any] | None = None
        """The recipe's state when this rollout began, for as long as the weights are those of that moment."""

    def latest(self, total: int) -> Path | None:
        """The checkpoint to resume from. Also restores the recipe's own state."""

        def usable() -> Path | None:
            for checkpoint in whole_checkpoints(self.folder):
                if step_of(checkpoint) % self.period and step_of(checkpoint) < total:
                    _remove(self.run, checkpoint)  # The end of a shorter run, in the middle of a rollout.
            found = self._prune()
            _rewind_best(self.run, self.stage, step_of(found) if found else 0)
            return found

        found = world.on_main(usable)
        if found is not None:
            self.recipe.restore(read_json(found / MARKER)[world.rank()])
        return found

    def _prune(self) -> Path | None:
        return prune(self.run, self.stage, self.recipe.settings.trl.save_total_limit)

    @contextmanager
    def guarding(self, trainer: Any) -> Iterator[None]:
        """While training, the first SIGINT or SIGTERM waits for a checkpoint and the second does not."""
        installer = os.getpid()

        def handle(number: int, frame: Any) -> None:
            if os.getpid() != installer:  # A reward's forked worker, which its pool must be able to end.
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
            if self.signal and number == signal.SIGTERM and time.monotonic() - self._signalled < ECHO_SECONDS:
                return
            if self.signal:
                raise Interrupted(number)
            self.signal, self._signalled = number, time.monotonic()
            log.warning("Saving a checkpoint when this rollout ends, then stopping. Press Ctrl-C to stop now.")

        watched = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, handle) for number in watched}
        try:
            yield
        except BaseException as error:
            if is_harmless(error):
                self._save_before_stopping(trainer)
            if world.is_main():
                self._prune()  # Frees what a half-written checkpoint took of a full disk.
            raise
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
        if self.failure:
            raise self.failure
        if stopped := max(world.gather(self.signal)):
            raise Interrupted(stopped)

    def _save_before_stopping(self, trainer: Any) -> None:
        step, saved = trainer.state.global_step, whole_checkpoints(self.folder)
        if self._state_at_rollout_start is not None and step > (step_of(saved[-1]) if saved else 0):
            self.recipe.restore(self._state_at_rollout_start)
            with suppress(Exception):  # The first error is the one to show.
                save_now(trainer)
                log.info(f"Saved a checkpoint of {self.stage} step {step} before stopping.")

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step % self.period == 0:
            self._state_at_rollout_start = copy.deepcopy(self.recipe.state)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._state_at_rollout_start = None

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        step, between = state.global_step, state.global_step % self.period == 0
        last = between and step + self.period > state.max_steps
        self._stopping = between and max(world.gather(self.signal))
        control.should_save = bool(self._stopping or (between and self.failure)) or step % self.interval == 0 or last
        control.should_log = control.should_log or control.should_save or step == state.max_steps

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        states = world.gather(self.recipe.state)
        if world.is_main():
            checkpoint = self.folder / f"checkpoint-{state.global_step}"
            anchor_adapters(checkpoint, self.run)
            _copy_best(self.run, self.run.best, _best_at(self.run, self.stage, state.global_step))
            sync_folder(checkpoint)
            write_json(checkpoint / MARKER, states)
            self._prune()
        if self.failure:
            raise self.failure
        if self._stopping:
            world.gather(None)  # The launcher ends the first process, marker or not, as soon as another exits.
            raise Interrupted(self._stopping)
