"""The rows that an environment generates."""

from collections.abc import Iterator
from typing import Any

from ....common.system.errors import UserError, log
from ....common.system.seeds import derive, rng
from ..data import instance
from ..envs import Environment

SPLITS = ("train", "train", "validation", "test")
"""Indexed by a task's hash, so half of all tasks are for training."""
KINDS = ("generated", "hard", "fresh")
MAX_MISSES = 1000


def rows(env: Environment, split: str, kind: str = "generated") -> Iterator[dict[str, Any]]:
    """A split's rows. A hash of a task's public fields decides its split, so splits are disjoint at any size.
    `fresh` hashes the first prompt instead, because under a partial view many tasks share one.

    Only training rows may repeat: in evaluation, repeats would make the intervals too narrow.
    """
    draw, wanted = rng("atgrpo instances", split), getattr(env.settings.instances, split)
    seen: set[str | None] = set()
    for number in range(wanted):
        for _ in range(MAX_MISSES):
            if (task := env.generate(draw)) is None:
                raise UserError(f"env={env.settings.env} generates no rows. Give it some with --data.")
            if kind == "hard" and not env.is_hard(task):
                continue
            identity = env.prompt(env.start(task), env.roles[0]) if kind == "fresh" else instance(env, task).identity()
            if SPLITS[derive(identity) % len(SPLITS)] == split and (split == "train" or identity not in seen):
                seen.add(identity)
                yield {"id": f"{split}-{number}", **task}
                break
        else:
            if not seen:
                raise UserError(f"env={env.settings.env} generates too few distinct tasks to split. Vary them more.")
            log.info(f"env={env.settings.env} gave {number:,} distinct {split} tasks of the {wanted:,} asked for.")
            return
