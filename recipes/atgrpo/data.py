"""An environment's task as a `Problem`."""

import json
from dataclasses import dataclass
from typing import Any

from ...common.task import Problem, Wording
from .envs import Environment, Task


@dataclass(kw_only=True)
class Instance(Problem):
    task: Task
    public: Task
    """The task without its secret fields."""
    turn: tuple[Any, str] | None = None
    """While a role is asked for its reply: the state, and that role."""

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
