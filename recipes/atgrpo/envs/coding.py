"""Code: a coder writes a program and a tester writes a case, until the program passes that case."""

import ast
import random
from collections.abc import Sequence
from dataclasses import dataclass, field

from ....common.rows.row import Row
from .base import REVISE, Environment, Reward, Task, fenced, program_in
from .code_data import CODE_FIELDS, parse, read_code_task
from .judge import Test, same_output, verdicts

REQUESTS = {
    ("coder", False): "Write a Python program, in a ```python block, that reads standard input and prints the answer.",
    ("coder", True): "Write the function in a ```python block.",
    ("tester", False): "Do not solve this. Write one test: a valid input in an ```input block, "
    "then the correct output for it in an ```output block.",
    ("tester", True): "Do not solve this. Write one test, with literal values, as a line of the form:\n"
    "assert {entry}(ARGUMENTS) == RESULT",
}
DISAGREED = "Earlier attempts did not agree. Either side may be wrong."
EXERCISES = (
    ("the sum of the numbers that are greater than {k}", "sum(x for x in numbers if x > {k})"),
    ("how many of the numbers are less than {k}", "sum(x < {k} for x in numbers)"),
    ("the largest number plus {k}", "max(numbers) + {k}"),
    ("the smallest number times {k}", "min(numbers) * {k}"),
    ("the sum of the numbers, modulo {k}", "sum(numbers) % {k}"),
    ("the length of the list plus {k}", "len(numbers) + {k}"),
    ("the last number minus {k}", "numbers[-1] - {k}"),
    ("the list with {k} added to each number", "[x + {k} for x in numbers]"),
)


@dataclass
class Draft:
    task: Task
    program: str | None = None
    case: Test | None = None
    notes: list[str] = field(default_factory=list)
    passed: float = 0.0
    """The program's gold score, kept for the tester's team reward. Only `reward` writes or reads it."""


def case_in(reply: str, entry: str | None) -> Test | None:
    """The tester's case. For a function it must compare one call with a literal, so `assert True` is no case."""
    if not entry:
        given, wanted = fenced(reply, "input"), fenced(reply, "output")
        return {"input": given, "output": wanted} if given is not None and wanted and wanted.strip() else None
    for line in reversed(reply.splitlines()):
        tree = parse(line.strip(" \t`"))
        match tree.body if tree else None:
            case [ast.Assert(ast.Compare(ast.Call(ast.Name(name), arguments, []) as call, [ast.Eq()], [result]))]:
                if name == entry and all(map(_is_literal, [*arguments, result])):
                    return f"assert {ast.unparse(call)} == {ast.unparse(result)}"
    return None


def _is_literal(node: ast.expr) -> bool:
    try:
        ast.literal_eval(node)
    except (ValueError, TypeError, RecursionError, MemoryError, OverflowError):
        return False
    return True


class Coding(Environment):
    roles = ("coder", "tester")
    answerer = 0
    fields = CODE_FIELDS
    secret = ("tests", "solution", "setup")
    solo_turns = 1
    runs_code = True

    def read(self, row: Row, labelled: bool) -> Task:
        return read_code_task(row, labelled)

    def generate(self, draw: random.Random) -> Task:
        """A one-line exercise on a list of numbers."""
        k = draw.randint(2, 99)
        wording, formula = (text.format(k=k) for text in draw.choice(EXERCISES))
        lists = [[draw.randint(0, 120) for _ in range(size)] for size in (1, 3, 5, 8)]
        return {
            "question": f"Write a function solve(numbers) that takes a list of integers and returns {wording}.",
            "entry_point": "solve",
            "tests": [f"numbers = {numbers}\nassert solve(numbers) == {formula}" for numbers in lists],
            "solution": f"def solve(numbers):\n    return {formula}",
        }

    def review(self, tasks: Sequence[Task]) -> str | None:
        if not self.settings.team or not (missing := sum("solution" not in task for task in tasks)):
            return None
        return (
            f"{missing:,} of {len(tasks):,} training rows have no Python reference 'solution'. "
            "On those, the tester's case counts as correct only if it is one of the gold tests."
        )

    def start(self, task: Task) -> Draft:
        return Draft(task)

    def prompt(self, state: Draft, role: str) -> str:
        entry, history = state.task.get("entry_point"), self.history(state.notes)
        earlier = f"\n\n{DISAGREED if self.settings.team else REVISE}{history}" if history else ""
        return f"{state.task['question']}{earlier}\n\n{REQUESTS[role, bool(entry)].format(entry=entry)}"

    def act(self, state: Draft, role: str, reply: str) -> bool:
        if role == "tester":
            state.case = case_in(reply, state.task.get("entry_point"))
            return state.case is not None
        state.program = program_in(reply)
        return state.program is not None and self._builds(state.program, state.task)

    def _builds(self, program: str, task: Task) -> bool:
        return parse(program) is not None or parse(f"{task.get('prelude', '')}\n{program}") is not None

    def done(self, state: Draft) -> bool:
        if not self.settings.team:
            return self._repeats(state)
        if state.program is None or state.case is None:
            outcome = f"No usable {'program' if state.program is None else 'test'} was written."
        elif verdict := next(verdicts(self.sandbox, state.program, state.task, [state.case])):
            outcome = f"Test: {state.case}\nThe program failed it: {verdict}"
        else:
            return True
        state.notes += [f"Program:\n```python\n{state.program or ''}\n```", outcome]
        return False

    def _repeats(self, state: Draft) -> bool:
        """Whether a role that works alone, and so gets no test result, has repeated its last attempt."""
        program_note = state.program and f"Program:\n```python\n{state.program}\n```"
        if note := program_note or (state.case and f"Test: {state.case}"):
            state.notes.append(note)
        return bool(note) and state.notes[-2:-1] == [note]

    def result(self, state: Draft) -> str | None:
        return state.program

    def success(self, result: str | None, task: Task) -> bool:
        return result is not None and all(v is None for v in verdicts(self.sandbox, result, task, task["tests"]))

    def reward(self, state: Draft, role: str, task: Task) -> Reward:
        if role == "coder":
            state.passed, form = self._grade(state.program, task)
            correct = state.passed
        else:
            form, correct = state.case is not None, state.case is not None and self._is_right(state.case, task)
        return Reward(state.passed, 0.2 * form + 0.8 * correct if self.settings.format_credit else float(correct))

    def _grade(self, program: str | None, task: Task) -> tuple[float, float]:
        """The share of the training tests passed; and a half each for building and for running without an error."""
        if program is None or not self._builds(program, task):
            return 0.0, 0.0
        most = self.settings.training_tests
        tests = task["tests"][:: max(1, len(task["tests"]) // most)][:most]  # Spread out: the first are examples.
        found = list(verdicts(self.sandbox, program, task, tests))
        runs = all(verdict is None or verdict.startswith(("it printed", "it returned")) for verdict in found)
        return found.count(None) / len(tests), (1 + runs) / 2

    def _is_right(self, case: Test, task: Task) -> bool:
        if "solution" in task:
            return next(verdicts(self.sandbox, task["solution"], task, [case])) is None
        if isinstance(case, str):
            call, _, wanted = case.removeprefix("assert ").rpartition(" == ")
            forms = (f"_same({call}, {wanted})", f"{call}\nassert _same(_value, {wanted})")
            return any(test == case or any(form in test for form in forms) for test in task["tests"])
        return any(
            test["input"].split() == case["input"].split() and same_output(case["output"], test["output"])
            for test in task["tests"]
        )
