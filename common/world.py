"""The processes of a run."""

import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState

from .errors import UserError

T = TypeVar("T")


def start() -> None:
    """Join the other processes, if a launcher started any."""
    if os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
        raise UserError(
            "DeepSpeed is not supported: it steps inside backward, which breaks accumulation over packs. "
            "Launch with configs/fsdp2.yaml instead."
        )
    if os.environ.get("ACCELERATE_USE_PARALLELISM_CONFIG") == "true":
        raise UserError("Tensor and context parallelism are not supported. Launch with configs/fsdp2.yaml.")
    if sharded() and os.environ.get("FSDP_VERSION") != "2":
        raise UserError("FSDP1 is not supported. Set fsdp_version: 2, as configs/fsdp2.yaml does.")
    PartialState(cpu=not torch.cuda.is_available())


def sharded() -> bool:
    """Whether Accelerate will shard the trained model. It does not on CPUs."""
    return os.environ.get("ACCELERATE_USE_FSDP") == "true" and torch.cuda.is_available()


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
    """Run `action` on the first process and give everyone its result, or its `UserError`."""
    if size() == 1:
        return action()
    try:
        outcome: Any = action() if is_main() else None
    except UserError as error:
        outcome = error
    outcome = gather(outcome)[0]
    if isinstance(outcome, UserError):
        raise outcome
    return outcome


def split_work(items: Sequence[Any], work: Callable[[list[Any]], list[T]]) -> list[T]:
    """Give each process a contiguous part of `items`, and everyone the results in order."""
    begin, end = (len(items) * part // size() for part in (rank(), rank() + 1))
    return [result for part in gather(work(list(items[begin:end])) if end > begin else []) for result in part]
