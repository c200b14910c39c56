"""Seconds and peak memory of training steps."""

import resource
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from transformers import TrainerCallback


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_gb() -> float:
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return (torch.cuda.max_memory_allocated() if torch.cuda.is_available() else host) / 1e9


class Clock(TrainerCallback):
    """Seconds per whole step and per phase. Stops after `fewest` timed steps, once they took `enough` seconds."""

    def __init__(self, untimed: int = 0, enough: float | None = None, fewest: int = 1) -> None:
        self.steps: list[dict[str, float]] = []
        self.untimed, self.enough, self.fewest = untimed, enough, fewest
        self.rollout: Any = None
        """What the latest rollout returned."""

    @property
    def timed(self) -> list[dict[str, float]]:
        return self.steps[self.untimed :]

    def time_rollouts(self, owner: Any, method: str) -> None:
        inner: Callable[..., Any] = getattr(owner, method)

        def timed(*args: Any, **kwargs: Any) -> Any:
            start = now()
            self.rollout = inner(*args, **kwargs)
            self.steps[-1]["rollout"] += now() - start
            return self.rollout

        setattr(owner, method, timed)

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.steps.append(defaultdict(float))
        self.began = now()

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self.steps[-1]["update"] = now() - self.began - self.steps[-1]["rollout"]

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        step = self.steps[-1]
        step["step"] = now() - self.began
        step["optimizer"] = step["step"] - step["update"] - step["rollout"]
        if self.enough and len(self.timed) >= self.fewest and sum(timed["step"] for timed in self.timed) >= self.enough:
            control.should_training_stop = True
