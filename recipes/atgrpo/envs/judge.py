"""Running a program against tests. No expected value ever enters the program's process."""

import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ....common.sandbox import Sandbox
from .base import Task

Test = Any
"""`{"input", "output"}` for a program that reads and prints; Python statements for a function."""
MAX_TIMED_TESTS = 4
"""A function's tests share one process, which gets the time of at most this many tests."""
_CHECKER = Path(__file__).with_name("checker.py").read_text(encoding="utf-8")


def verdicts(sandbox: Sandbox, program: str, task: Task, tests: Sequence[Test]) -> Iterator[str | None]:
    """For each test in turn: None if it passes, else what went wrong."""
    if task.get("entry_point"):
        yield from _call(sandbox, program, task, tests)
        return
    for test in tests:
        run = sandbox.run(program, test["input"])
        if not run.ok:
            yield run.failure
        else:
            yield None if same_output(run.stdout, test["output"]) else f"it printed {run.stdout.strip()[:300]!r}"


def same_output(printed: str, expected: str) -> bool:
    """Word by word. Where a decimal fraction is expected, to within a millionth."""

    def same(word: str, wanted: str) -> bool:
        try:
            return word == wanted or ("." in wanted and math.isclose(float(word), float(wanted), **tolerance))
        except ValueError:
            return False

    tolerance = {"rel_tol": 1e-6, "abs_tol": 1e-6}
    words, wanted = printed.split(), expected.split()
    return len(words) == len(wanted) and all(map(same, words, wanted))


def _call(sandbox: Sandbox, program: str, task: Task, tests: Sequence[str]) -> list[str | None]:
    prelude = task.get("prelude", "")
    if program.lstrip("\n")[:1] in (" ", "\t"):  # Only the body of the function that the prelude begins.
        program = f"{prelude}\n{program}"
    lines = (
        {"prelude": prelude, "program": program},
        {"entry_point": task["entry_point"], "setup": task.get("setup", ""), "tests": tests},
    )
    seconds = sandbox.settings.seconds * min(len(tests), MAX_TIMED_TESTS)
    run = sandbox.run(_CHECKER, "".join(json.dumps(line) + "\n" for line in lines), seconds)
    given = []
    for line in run.stdout.splitlines()[: len(tests)]:
        try:
            given.append(json.loads(line))
        except ValueError:
            break
    return given + [run.failure] * (len(tests) - len(given))
