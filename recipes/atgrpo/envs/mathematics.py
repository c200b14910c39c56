"""Math: a tool agent computes an answer and a reasoner derives one, until they agree."""

from dataclasses import dataclass, field

from ....common.data.math import MATH_FIELDS, gold_answer, question_of
from ....common.data.rows import Row
from ....common.grading.answers import after_thinking, final_answer
from ....common.grading.grader import math_grader
from ..config import AtgrpoSettings
from .base import Environment, Reward, Task, last_line, program_in
from .printed import as_latex

REQUESTS = {
    "tool": "Write a Python program, in a ```python block, that prints the final answer and nothing else.",
    "reasoner": "Reason step by step, then give the final answer in \\boxed{}.",
}


@dataclass
class Discussion:
    question: str
    answers: dict[str, str | None] = field(default_factory=dict)
    builds: bool = False
    """Whether the latest program was Python at all."""
    earlier: list[str] = field(default_factory=list)
    current: list[str] = field(default_factory=list)
    """Hidden until the turn ends, so that agreement is between independent answers."""


class Mathematics(Environment):
    roles = ("tool", "reasoner")
    fields = MATH_FIELDS
    secret = ("answer",)
    solo_turns = 1

    def __init__(self, settings: AtgrpoSettings) -> None:
        super().__init__(settings)
        self.runs_code = settings.team

    def read(self, row: Row, labelled: bool) -> Task:
        return {"question": question_of(row)} | ({"answer": gold_answer(row)[0]} if labelled else {})

    def start(self, task: Task) -> Discussion:
        return Discussion(task["question"])

    def prompt(self, state: Discussion, role: str) -> str:
        history = self.history(state.earlier)
        earlier = f"\n\nEarlier attempts did not agree. Look for the mistake.{history}" if history else ""
        return f"{state.question}{earlier}\n\n{REQUESTS[role]}"

    def act(self, state: Discussion, role: str, reply: str) -> bool:
        if role == "reasoner":
            answer = final_answer(reply)
            state.current.append(f"Reasoning: {after_thinking(reply).strip()}")
        else:
            program = program_in(reply) or ""
            run = self.sandbox.run(program)
            line = last_line(run.stdout) if run.ok else ""
            answer = as_latex(final_answer(line) or line) or None
            state.builds = bool(program) and not run.failure.startswith(("SyntaxError", "IndentationError", "TabError"))
            outcome = f"It printed: {line}" if run.ok else f"It failed: {run.failure}"
            state.current.append(f"Program:\n```python\n{program}\n```\n{outcome}")
        state.answers[role] = answer
        return answer is not None

    def done(self, state: Discussion) -> bool:
        state.earlier, state.current = state.earlier + state.current, []
        computed = state.answers.get("tool")
        return computed is not None and bool(math_grader().equal(computed, self.result(state)))

    def result(self, state: Discussion) -> str | None:
        return state.answers.get("reasoner")

    def success(self, result: str | None, task: Task) -> bool:
        return bool(math_grader().equal(task["answer"], result))

    def reward(self, state: Discussion, role: str, task: Task) -> Reward:
        answered, correct = state.answers[role] is not None, self.success(state.answers[role], task)
        if self.settings.format_credit:
            local = 0.1 * (state.builds if role == "tool" else answered) + 0.1 * answered + 0.8 * correct
        else:
            local = -1.0 if role == "tool" and not answered else float(correct)
        return Reward(float(self.success(self.result(state), task)), local)
