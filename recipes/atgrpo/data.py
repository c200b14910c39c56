"""Tasks as problems, and the rows that an environment generates."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ...common.system.errors import UserError, log
from ...common.system.seeds import derive, rng
from ...common.task import Problem, Wording
from .envs import Environment, Task

SPLITS = ("train", "train", "validation", "test")
"""An instance belongs to the entry that its hash picks."""
KINDS = ("generated", "hard", "fresh")
MAX_MISSES = 1000


@dataclass(kw_only=True)
class Instance(Problem):
    task: Task
    public: Task
    """The task without its secret fields."""

    def record(self) -> dict[str, Any]:
        return {"id": self.id, **self.task}

    def identity(self) -> str:
        return json.dumps(self.public, sort_keys=True)

    def wording(self) -> Wording | None:
        if not isinstance(question := self.task.get("question"), str):
            return None
        rest = {name: value for name, value in self.public.items() if name != "question"}
        answer = self.task.get("answer")
        return Wording(question, None if answer is None else str(answer), json.dumps(rest, sort_keys=True))


def instance(env: Environment, task: Task, name: str = "") -> Instance:
    return Instance(id=name, task=task, public={key: value for key, value in task.items() if key not in env.secret})


def split_of(identity: str | None) -> str:
    return SPLITS[derive(identity) % len(SPLITS)]


def generated(env: Environment, split: str, kind: str = "generated") -> Iterator[dict[str, Any]]:
    """A split's rows. What a task shows decides its split, so splits are disjoint at any size and seed.
    For `fresh` that is its first prompt, which a partial view gives to many tasks.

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
            if split_of(identity) == split and (split == "train" or identity not in seen):
                seen.add(identity)
                yield {"id": f"{split}-{number}", **task}
                break
        else:
            if not seen:
                raise UserError(f"env={env.settings.env} generates too few distinct tasks to split. Vary them more.")
            log.info(f"env={env.settings.env} gave {number:,} distinct {split} tasks of the {wanted:,} asked for.")
            return
