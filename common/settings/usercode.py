"""The user's own code, which settings name as `FILE.py:NAME` or `MODULE:NAME`."""

import asyncio
import importlib
import inspect
import re
import secrets
import sys
import threading
import traceback
from collections.abc import Collection
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

from pydantic import AfterValidator

from ..system.errors import UserError, suggest
from .usermodules import import_file

ALL = "__all__"
"""As the name in `FILE.py:NAME`: the list of the file's public functions."""
LIVE = "python"
"""`python:TOKEN:NAME` stands for an object that this process handed to the Python API. Files hold `python:NAME`."""
_TOKEN = re.compile(rf"^{LIVE}:[0-9a-f]{{16}}:")
_live: dict[str, Any] = {}
_INTERNAL_PATHS = (
    str(Path(__file__).parents[1]),
    *(str(Path(traceback.__file__).with_name(name)) for name in ("importlib", "asyncio", "concurrent")),
    "<frozen ",
)


def file_of(spec: str) -> Path | None:
    """The file that a `FILE.py:NAME` names. Nothing is run."""
    source = spec.rpartition(":")[0]
    return Path(source).expanduser() if source.endswith(".py") else None


def anchored(spec: str) -> str:
    """The spec with an absolute file path, so that a run can be used from any folder."""
    file = file_of(spec)
    return f"{file.resolve()}:{spec.rpartition(':')[2]}" if file and file.is_file() else spec


Code = Annotated[str, AfterValidator(anchored)]


def register(thing: Any, taken: Collection[str] = ()) -> str:
    """Register a Python object, and return the spec by which settings refer to it. Its name avoids `taken`."""
    inner = getattr(thing, "func", thing)  # A `functools.partial` goes by its function's name.
    name = f"{LIVE}:{getattr(inner, '__name__', type(inner).__name__).strip('<>')}"
    candidates = (name, *(f"{name}_{n + 2}" for n in range(len(taken))))
    name = next(candidate for candidate in candidates if candidate not in stored([*taken]))
    spec = next((key for key, known in list(_live.items()) if known is thing and stored(key) == name), None)
    spec = spec or name.replace(":", f":{secrets.token_hex(8)}:", 1)
    _live[spec] = thing
    return spec


def is_live(spec: str) -> bool:
    return spec.startswith(f"{LIVE}:")


def stored(value: Any) -> Any:
    """A setting's value as saved: without the tokens that identify objects within this process."""
    if isinstance(value, list):
        return list(map(stored, value))
    if isinstance(value, dict):
        return {name: stored(item) for name, item in value.items()}
    return _TOKEN.sub(f"{LIVE}:", value) if isinstance(value, str) else value


def load(spec: str, setting: str) -> Any:
    """The object that `spec` names. `setting` says in messages where the user wrote it."""
    source, _, name = spec.rpartition(":")
    if is_live(spec):
        if spec not in _live:
            raise UserError(f"{setting}: '{name}' was given from Python. Pass it again, or name it as FILE.py:{name}.")
        return _live[spec]
    if not source or not name.isidentifier():
        raise UserError(f"{setting} {spec}: write it as FILE.py:NAME or MODULE:NAME.")
    file = file_of(spec)
    if file and not file.is_file():
        raise UserError(f"{setting} {spec}: there is no file {file}. Check the path.")
    try:
        module = import_file(file.resolve()) if file else _import(source)
    except (Exception, SystemExit) as error:
        raise UserError(f"{setting} {spec}: importing it failed. Correct it.\n{user_traceback(error)}") from error
    defined = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
    if name == ALL:
        found = (getattr(module, key) for key in getattr(module, ALL, None) or defined if not key.startswith("_"))
        return [value for value in found if callable(value) and not inspect.isclass(value)]
    if not hasattr(module, name):
        hint = suggest(name, defined) if defined else ""
        raise UserError(f"{setting} {spec}: {source} defines no '{name}'. {hint}".strip())
    return getattr(module, name)


def _import(name: str) -> ModuleType:
    if "" not in sys.path:  # As under `python`, a module may lie in the current folder.
        sys.path.append("")
    return importlib.import_module(name)


def user_traceback(error: BaseException) -> str:
    """The traceback without the frames of this package and of the import and async machinery."""
    trace = traceback.TracebackException.from_exception(error)
    trace.stack[:] = [frame for frame in trace.stack if not frame.filename.startswith(_INTERNAL_PATHS)]
    return "".join(trace.format(chain=False)).rstrip()


@cache
def event_loop() -> asyncio.AbstractEventLoop:
    """The process's shared event loop, on a thread: a notebook's loop is busy, and clients bind to their first."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # They stop the loop before it hands them to the caller.
                loop.run_forever()

    threading.Thread(target=run, daemon=True).start()
    return loop
