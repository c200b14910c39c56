"""Tests a function. This file is run as a program in the sandbox, and needs only the standard library.

The program under test lives in a child process that never sees the tests or the stream of verdicts. The tests
reach its functions through a pipe that carries plain data. So it cannot pass by exiting, by printing, by
returning an object that equals everything, or by patching what the tests use.

Standard input holds two lines of JSON: the program's part, then the tests'. Each verdict is a line of JSON:
null for a pass, else what went wrong.
"""

import builtins
import ctypes
import importlib
import json
import numbers
import operator
import os
import sys
from collections.abc import Callable
from typing import IO, Any

CONTAINERS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
OPERATIONS: dict[str, Callable[..., Any]] = {
    "call": lambda function, arguments, named: function(*arguments, **named),
    "item": operator.getitem,
    "get": getattr,
    "set": setattr,
    "list": list,
    "bool": bool,
}
PR_SET_DUMPABLE = 4


def encode(value: Any, refer: Callable[[Any], int]) -> Any:
    """Plain data by value, and anything else by a number."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0:
        return encode(value.item(), refer)
    if isinstance(value, numbers.Number):
        number = complex(value)  # type: ignore[call-overload]
        return ["complex", [number.real, number.imag]] if isinstance(value, complex) else number.real
    if isinstance(value, bytes | bytearray):
        return ["bytes", value.hex()]
    if isinstance(value, dict):
        return ["dict", [[encode(key, refer), encode(item, refer)] for key, item in value.items()]]
    for name, kind in CONTAINERS.items():
        if isinstance(value, kind):
            return [name, [encode(item, refer) for item in value]]
    return ["object", refer(value)]


def decode(data: Any, resolve: Callable[[int], Any]) -> Any:
    if not isinstance(data, list):
        return data
    kind, content = data
    if kind == "dict":
        return {decode(key, resolve): decode(item, resolve) for key, item in content}
    if kind in CONTAINERS:
        return CONTAINERS[kind](decode(item, resolve) for item in content)
    return {"complex": lambda pair: complex(*pair), "bytes": bytes.fromhex, "object": resolve}[kind](content)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:300]


def serve(job: dict[str, str], requests: IO[str], replies: IO[str]) -> None:
    """The child: load the program, then do what the tests ask of it."""
    space: dict[str, Any] = {"__name__": "solution"}
    objects: list[Any] = []

    def refer(value: Any) -> int:
        objects.append(value)
        return len(objects) - 1

    def load() -> dict[str, Any]:
        exec(job["prelude"], space)
        exec(compile(job["program"], "program.py", "exec"), space)
        return {name: refer(value) for name, value in space.items()}

    for line in requests:
        name, arguments = json.loads(line)
        try:
            value = (OPERATIONS | {"load": load})[name](*decode(arguments, objects.__getitem__))
            reply = json.dumps([None, encode(value, refer)])
        except BaseException as error:
            reply = json.dumps([describe(error), None])
        print(reply, file=replies, flush=True)


class ProgramError(BaseException):
    """Not an `Exception`, so that a test which expects errors does not take a dead program for one."""


class Link:
    """The parent's end of the pipe."""

    def __init__(self, requests: IO[str], replies: IO[str]) -> None:
        self.requests, self.replies, self.latest = requests, replies, None

    def ask(self, name: str, *arguments: Any) -> Any:
        request = json.dumps([name, encode(arguments, lambda remote: vars(remote)["_number"])])
        try:
            print(request, file=self.requests, flush=True)
            error, data = json.loads(self.replies.readline())
        except (OSError, ValueError):
            raise ProgramError("the program ended before it answered") from None
        if error is not None:
            raise RuntimeError(error)
        self.latest = decode(data, lambda number: Remote(self, number))
        return self.latest


class Remote:
    """An object of the program's. It equals nothing but itself."""

    def __init__(self, link: Link, number: int) -> None:
        vars(self).update(_link=link, _number=number)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self._link.ask("call", self, arguments, named)

    def __getattr__(self, name: str) -> Any:
        return self._link.ask("get", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._link.ask("set", self, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self._link.ask("item", self, key)

    def __iter__(self) -> Any:
        return iter(self._link.ask("list", self))

    def __bool__(self) -> bool:
        return bool(self._link.ask("bool", self))

    def __repr__(self) -> str:
        return "<an object>"


def same(actual: Any, expected: Any) -> bool:
    """Equality with a value that went through JSON, which has no tuples and only text as keys."""
    if isinstance(expected, list):
        return isinstance(actual, list | tuple) and len(actual) == len(expected) and all(map(same, actual, expected))
    if isinstance(expected, dict):
        if not isinstance(actual, dict):
            return False
        got, wanted = ({str(key): item for key, item in side.items()} for side in (actual, expected))
        return got.keys() == wanted.keys() and all(same(got[key], wanted[key]) for key in wanted)
    if isinstance(expected, float) and isinstance(actual, int | float):
        return abs(actual - expected) <= 1e-6 * max(1.0, abs(expected))
    return actual == expected


def scope(link: Link, job: dict[str, Any], prelude: str) -> dict[str, Any]:
    """What the tests see. Only the entry point may replace a built-in, a module or a name of the prelude."""
    defined = {name: Remote(link, number) for name, number in link.ask("load").items()}
    space: dict[str, Any] = {k: value for k, value in defined.items() if not hasattr(builtins, k) and k[:2] != "__"}
    space |= {name: importlib.import_module(name) for name in space if name in sys.stdlib_module_names}
    exec(prelude, space)
    entry = job["entry_point"]
    if entry not in defined and "Solution" not in defined:
        raise NameError(f"the program does not define {entry}")
    space |= {"_same": same, entry: defined[entry] if entry in defined else getattr(defined["Solution"](), entry)}
    exec(job["setup"], space)
    return space


def judge(link: Link, job: dict[str, Any], prelude: str) -> None:
    report, sys.stdout = sys.stdout, sys.stderr  # Tests may print.
    space = scope(link, job, prelude)
    for test in job["tests"]:
        verdict = None
        try:
            exec(test, space)
        except AssertionError:
            verdict = f"it returned {link.latest!r}"[:300]
        except BaseException as error:
            verdict = str(error)[:300] or describe(error)
        print(json.dumps(verdict), file=report, flush=True)


def main() -> None:
    sys.set_int_max_str_digits(0)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0)  # The child may not attach to this process.
    head = b""
    while not head.endswith(b"\n"):  # Unbuffered, so that the child inherits no byte of the tests.
        head += os.read(0, 1) or b"\n"
    job = json.loads(head)
    (request_out, request_in), (reply_out, reply_in) = os.pipe(), os.pipe()
    if os.fork() == 0:
        null = os.open(os.devnull, os.O_RDWR)
        for number in (0, 1, 2):
            os.dup2(null, number)
        os.close(request_in)
        os.close(reply_out)
        serve(job, os.fdopen(request_out), os.fdopen(reply_in, "w"))
        os._exit(0)
    os.close(request_out)
    os.close(reply_in)
    judge(Link(os.fdopen(request_in, "w"), os.fdopen(reply_out)), json.loads(sys.stdin.readline()), job["prelude"])


if __name__ == "__main__":
    main()
