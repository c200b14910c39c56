"""Rows for an environment or an agent, which may bring the prompt and the reward themselves."""

from dataclasses import dataclass

from ..data.questions import Labels, Question
from ..rows.cells import as_json
from ..rows.row import Row

SEEDS = {"episodes/train": range(1024), "episodes/validation": range(1024, 1124), "episodes/test": range(2048, 2148)}
"""For an environment or an agent that makes its own problems: each row is only a `seed`."""


@dataclass(kw_only=True)
class Situation(Question):
    """A row for an environment or agent. Any column may define the problem, so all are part of its identity."""

    def identity(self) -> str:
        columns = sorted((name, repr(value)) for name, value in self.columns.items() if name != "id")
        return f"{super().identity()} {self.answer!r} {columns}"


def without_prompt(row: Row, labels: Labels) -> Situation:
    prepared = isinstance(row.original.get("columns"), dict) and "question" in row.original
    cells = as_json(row.original["columns"] if prepared else dict(row.original))
    if labels == "hidden":
        return Situation(id=row.id, question="", columns={k: v for k, v in cells.items() if k != "answer"})
    single = not isinstance(row.get("answer"), list | dict)
    answer = row.text("answer", None if labels == "required" else "") if single else ""
    return Situation(id=row.id, question="", answer=answer or None, columns=cells)
