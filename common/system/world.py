"""Distributed helpers: rank, world size, gathering, and splitting work between processes."""

import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from itertools import zip_longest
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState

from . import launch
from .errors import RunError, UserError

T = TypeVar("T")
TIMEOUT = timedelta(hours=24)
"""How long processes wait for each other: for the slowest rollout, or for a whole teacher stage on the first."""


def start() -> None:
    """Join the other processes, if a launcher started any."""
    launch.check()
    if os.environ.get("WORLD_SIZE") == "1" and not sharded():
        os.environ.pop("LOCAL_RANK", None)  # Accelerate takes it as the sign for DDP, which holds gradients twice.
    PartialState(cpu=not torch.cuda.is_available(), timeout=TIMEOUT)  # A group keeps its first time-out.


def sharded() -> bool:
    """Whether Accelerate will shard the trained model. It does not on CPUs."""
    return launch.asks_for_sharding() and torch.cuda.is_available()


def size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def is_main() -> bool:
    return rank() == 0


def gather(value: T) -> list[T]:
    """Every process's value, on every process."""
    if size() == 1:
        return [value]
    values: list[Any] = [None] * size()
    dist.all_gather_object(values, value)
    return values


def on_main(action: Callable[[], T]) -> T:
    """Run `action` on rank 0, and return its result, or raise its `UserError` or `RunError`, on every rank."""
    if size() == 1:
        return action()
    try:
        outcome: Any = action() if is_main() else None
    except (UserError, RunError) as error:
        outcome = error
    outcome = gather(outcome)[0]
    if isinstance(outcome, UserError | RunError):
        raise outcome
    return outcome


def split_work(items: Sequence[Any], work: Callable[[list[Any]], list[T]]) -> list[T]:
    """Split `items` round-robin over the ranks, so that sorted data is shared evenly, and gather the results.

    They are in the order of `items` if `work` returns one for each.
    """
    share, absent = list(items)[rank() :: size()], object()
    parts = gather(work(share) if share else [])
    return [result for turn in zip_longest(*parts, fillvalue=absent) for result in turn if result is not absent]  # type: ignore[misc]
