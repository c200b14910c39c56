"""Programming tasks in their public schemas: APPS, CodeContests, LiveCodeBench, MBPP and HumanEval.

A row of your own has a `question`, and `tests` as {"input", "output"} objects or as assertions. It may also have a
reference `solution`, the `entry_point` of a function, `starter_code`, a `prelude` that runs before both the program and
the tests, and a `setup` that runs before the tests.

A function's tests run in another process than the function, so they do not see changes that it makes to its arguments.
A string argument that is stored as unquoted text is misread if it always looks like a number: give a JSON list.
"""

import ast
import base64
import builtins
import json
import pickletools
import re
import warnings
import zlib
from typing import Any

from ....common.data.math import question_of
from ....common.rows.row import KnownFlaw, Row
from .base import Task
from .judge import Test

CODE_FIELDS = {
    "question": ("description", "question_content", "text", "prompt", "problem", "messages", "conversations", "input"),
    "instruction": (),
    "system": ("system_prompt",),
    "tests": ("test_list", "input_output", "test"),
    "public_tests": ("public_test_cases",),
    "private_tests": ("private_test_cases",),
    "generated_tests": (),
    "solution": ("canonical_solution", "code", "solutions"),
    "entry_point": ("fn_name",),
    "starter_code": (),
    "prelude": ("test_imports",),
    "setup": ("test_setup_code",),
    "metadata": (),
    "id": ("task_id", "problem_id", "question_id"),
}
MAX_TEST_BYTES = 256 << 20
PYTHON_3 = 3
"""In CodeContests' numbering of languages."""


def parse(source: str) -> ast.Module | None:
    """The syntax tree of untrusted text. Nothing is run."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def read_code_task(row: Row, labelled: bool) -> Task:
    question, starter, prelude = question_of(row), row.text("starter_code", ""), "\n".join(row.texts("prelude"))
    entry, solution = _entry_point(row, starter), _solution(row)
    tests = [test for name in CODE_FIELDS if name.endswith("tests") for test in _tests(row, name)]
    if entry and len(tests) == 1 and re.search(r"^def check\(", str(tests[0]), re.MULTILINE) and not prelude:
        prelude, tests = question, [f"{tests[0]}\n\ncheck({entry})"]  # HumanEval
        solution = solution and f"{prelude}\n{row.get('solution')}"
        question = f"Complete this function.\n```python\n{question}\n```"
    elif any(isinstance(test, str) for test in tests):
        if not all(isinstance(test, str) and parse(test) for test in tests):
            raise row.error("each of 'tests' must be valid Python, or each an object with 'input' and 'output'.")
        if not entry:  # MBPP names the function only in its tests.
            entry, call = _called(row, tests[0], solution)
            question += f"\nIt is called like this: {call}"
    elif entry:
        tests = _assertions(entry, tests)
    else:
        tests = [{"input": _lines(test["input"]), "output": _lines(test["output"])} for test in tests]
    if starter:
        question += f"\n\nStart from:\n```python\n{starter}\n```"
        prelude = prelude or "from typing import *"
    if labelled and not tests:
        if {"input_output", "difficulty", "url"} <= row.values.keys():
            raise KnownFlaw(f"{row.where}: it has no tests, as some rows of APPS do not.")
        row.need("tests")
        raise row.error("'tests' holds no test. Add one.")
    gold = {"tests": tests, "solution": solution.strip(), "setup": row.text("setup", "")} if labelled else {}
    task = {"question": question, "entry_point": entry, "prelude": prelude} | gold
    return {name: value for name, value in task.items() if value}


def _entry_point(row: Row, starter: str) -> str:
    named = [
        value.get(key)
        for value, key in ((row.nested("tests"), "fn_name"), (row.nested("metadata"), "func_name"))
        if isinstance(value, dict)
    ]
    defined = re.findall(r"^[ \t]*def ([A-Za-z]\w*)\(", starter, re.MULTILINE)
    entry = str(next(filter(None, [row.text("entry_point", ""), *named, *defined]), ""))
    if entry and not entry.isidentifier():
        raise row.error(f"'entry_point' must be a function's name, not '{entry[:60]}'.")
    return entry


def _solution(row: Row) -> str:
    """The first reference that is Python 3."""
    value = row.nested("solution")
    if isinstance(value, dict):
        pairs = zip(value.get("language", []), value.get("solution", []), strict=False)
        value = [text for language, text in pairs if language in (PYTHON_3, "PYTHON3")]
    if isinstance(value, list):
        value = next((text for text in value if isinstance(text, str) and parse(text)), "")
    return row.as_text(value or "", "solution")


def _tests(row: Row, name: str) -> list[Any]:
    value = row.nested(name)
    if name == "private_tests" and isinstance(value, str):
        value = _unpacked(row, value)
    if isinstance(value, dict) and (keys := next((k for k in _COLUMNS if isinstance(value.get(k[0]), list)), None)):
        inputs, outputs = (value.get(key) for key in keys)
        if not (isinstance(inputs, list) and isinstance(outputs, list) and len(inputs) == len(outputs)):
            raise row.error(f"'{name}' needs as many outputs as inputs.")
        return [{"input": given, "output": wanted} for given, wanted in zip(inputs, outputs, strict=True)]
    tests = [] if value is None else value if isinstance(value, list) else [value]
    if not all(isinstance(t, str) or (isinstance(t, dict) and {"input", "output"} <= t.keys()) for t in tests):
        raise row.error(f"each of '{name}' must be a Python assertion, or an object with 'input' and 'output'.")
    return [test.strip() if isinstance(test, str) else test for test in tests]


_COLUMNS = (("inputs", "outputs"), ("input", "output"))


def _unpacked(row: Row, text: str) -> Any:
    """LiveCodeBench stores a JSON string in a compressed pickle. The string is read from its opcodes, unexecuted."""
    try:
        data = zlib.decompressobj().decompress(base64.b64decode(text), MAX_TEST_BYTES)
        return json.loads(next(value for _, value, _ in pickletools.genops(data) if isinstance(value, str)))
    except (ValueError, zlib.error, StopIteration) as error:
        raise row.error(
            f"'private_tests' is neither JSON nor LiveCodeBench's packing of at most {MAX_TEST_BYTES >> 20} MB. "
            "Write it as a list of tests."
        ) from error


def _lines(value: Any) -> str:
    return "\n".join(map(str, value)) if isinstance(value, list) else str(value)


def _called(row: Row, test: str, solution: str) -> tuple[str, str]:
    """The function that a test calls, and that call without its result."""
    nodes = ast.walk(parse(test) or ast.Pass())
    calls = [(n.func.id, n) for n in nodes if isinstance(n, ast.Call) and isinstance(n.func, ast.Name)]
    for name, call in calls:
        if re.search(rf"\bdef\s+{name}\b", solution) or not hasattr(builtins, name):
            return name, ast.unparse(call)
    raise row.error("the first test calls no function of the program. Name it in an 'entry_point' column.")


def _literal(text: str) -> Any:
    """Raises ValueError unless the text is JSON or a Python literal."""
    try:
        return json.loads(text)
    except ValueError:
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.literal_eval(text)
        except (SyntaxError, TypeError, RecursionError, MemoryError) as error:
            raise ValueError(text) from error


def _column(texts: list[str]) -> list[Any]:
    """Values written as text. Where strings are unquoted, one that is no literal shows that all are strings."""
    try:
        return [_literal(text) for text in texts]
    except ValueError:
        return texts


def _assertions(entry: str, tests: list[dict[str, Any]]) -> list[Test]:
    """Calls as Python. Arguments come as a list, or as text with one on each line."""
    calls, outputs = [test["input"] for test in tests], [test["output"] for test in tests]
    if all(isinstance(call, str) for call in calls):
        count = min((call.count("\n") for call in calls), default=0)
        columns = zip(*(call.split("\n", count) for call in calls), strict=True)
        calls = [list(call) for call in zip(*(_column(list(column)) for column in columns), strict=True)]
    if all(isinstance(output, str) for output in outputs) and all(isinstance(t["input"], str) for t in tests):
        outputs = _column(outputs)
    elif all(isinstance(output, list) and len(output) == 1 for output in outputs):  # APPS wraps most results.
        return [
            f"_value = {_call(entry, c)}\nassert _same(_value, {o[0]!r}) or _same(_value, {o!r})"
            for c, o in zip(calls, outputs, strict=True)
        ]
    return [f"assert _same({_call(entry, c)}, {o!r})" for c, o in zip(calls, outputs, strict=True)]


def _call(entry: str, arguments: Any) -> str:
    return f"{entry}({', '.join(map(repr, arguments if isinstance(arguments, list) else [arguments]))})"
