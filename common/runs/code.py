"""The user's code in a run: which files it is, a copy of them, and whether they have changed."""

import hashlib
import importlib.util
import inspect
import sys
from contextlib import suppress
from functools import partial
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from ..recipe import Recipe
from ..settings import usercode, usermodules
from ..settings.mcp_spec import MCP, McpSpec
from ..system.errors import UserError
from ..system.files import digest
from .folder import RunFolder


def source_file(spec: str) -> Path | None:
    """The file that loading `spec` would run. Nothing is imported, not even a parent package."""
    if file := usercode.file_of(spec):
        return file.resolve() if file.is_file() else None
    top, *inner = spec.rpartition(":")[0].split(".")
    if usercode.is_live(spec) or not top.isidentifier():
        return None
    with suppress(ImportError, ValueError):
        found = importlib.util.find_spec(top) or PathFinder.find_spec(top, [*sys.path, str(Path.cwd())])
        for name in inner:
            found = found and PathFinder.find_spec(name, list(found.submodule_search_locations or ()))
        if found and found.origin and found.has_location:
            return Path(found.origin).resolve()
    return None


def source_files(spec: str) -> list[Path]:
    """The file that `spec` names, followed by the user's modules that it imports."""
    if spec.startswith(MCP):
        scripts = [script.resolve() for script in McpSpec.parse(spec).scripts()]
        return [*scripts, *(file for s in scripts if s.suffix == ".py" for file in usermodules.helpers(s, s.parent))]
    if not (file := source_file(spec)):
        return []
    if usercode.file_of(spec):
        return [file, *usermodules.helpers(file, file.parent)]
    parts = spec.rpartition(":")[0].split(".")
    if usermodules.is_library(parts[0]):
        return [file]
    return [file, *usermodules.helpers(file, file.parents[len(parts) - (file.stem != "__init__")])]


def _bound(thing: Any) -> list[Any]:
    """The plain values that `partial` gave a function."""
    if isinstance(thing, partial):
        values = [*enumerate(thing.args), *sorted(thing.keywords.items())]
        return [*(pair for pair in values if isinstance(pair[1], str | int | float)), *_bound(thing.func)]
    return []


def _texts(spec: str) -> dict[Path, bytes]:
    """The content of each source file, the main one first. A Python object's source is named `object.py`."""
    if files := source_files(spec):
        return {file: file.read_bytes() for file in files}
    with suppress(UserError, OSError, TypeError):  # Not passed to this process, or typed at Python's prompt.
        if usercode.is_live(spec):
            given = usercode.load(spec, "code")
            thing = getattr(given, "func", given)
            definition = thing if inspect.isroutine(thing) or inspect.isclass(thing) else type(thing)
            bound = f"# Given: {values!r}\n" if (values := _bound(given)) else ""
            return {Path("object.py"): (inspect.getsource(definition) + bound).encode()}
    return {}


def _hashes(spec: str) -> list[str]:
    return [hashlib.sha256(text).hexdigest() for text in _texts(spec).values()]


def name_in(spec: str) -> str:
    """What stays of a spec when its files move."""
    return str(McpSpec.parse(spec).without_folders()) if spec.startswith(MCP) else spec.rpartition(":")[2]


def code_digest(recipe: Recipe) -> str:
    """One hash of all the user's code that `recipe` names, with the modules it imports, independent of location."""
    return digest([(name_in(spec), _hashes(spec)) for spec in recipe.all_user_code()])


def code_changes(recipe: Recipe, run: RunFolder) -> list[str]:
    """The user's code that is no longer what `run` last trained with."""
    before = [entry for entry in run.record()["code"] if entry["copy"]]
    changes = []
    for spec in recipe.all_user_code():
        namesakes = [entry for entry in before if name_in(entry["spec"]) == name_in(spec)]
        if not namesakes or not (now := _hashes(spec)):
            continue
        before.remove(old := namesakes[0])
        copy = old["copy"] if old["sha256"] != now[0] else None
        if "helpers" in old and [helper["sha256"] for helper in old["helpers"]] != now[1:]:
            copy = copy or next(
                (helper["copy"] for helper in old["helpers"] if helper["sha256"] not in now), old["copy"]
            )
        if copy:
            changes.append(f"the code of {usercode.stored(spec)} (its earlier text is in {run.path / copy})")
    return changes


def keep_code(recipe: Recipe, run: RunFolder) -> None:
    """Record the path and hash of the user's code and its helpers, and keep a copy, which is never run."""

    def kept(file: Path, text: bytes) -> dict[str, Any]:
        sha256 = hashlib.sha256(text).hexdigest()
        copy = run.code / sha256[:12] / file.name
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(text)
        return {
            "path": str(file) if file.is_absolute() else None,
            "sha256": sha256,
            "copy": str(copy.relative_to(run.path)),
        }

    entries = []
    for spec in recipe.all_user_code():
        main, *helpers = [kept(*pair) for pair in _texts(spec).items()] or [dict.fromkeys(("path", "sha256", "copy"))]
        entries.append({"spec": usercode.stored(spec), **main, "helpers": helpers})
    run.update(code=entries)
