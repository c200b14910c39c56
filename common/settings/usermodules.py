"""Importing the user's files. Each folder is a package of its own, so two `helpers.py` never meet.

The package lies below this module and its name spells the folder. A spawned process that unpickles one of its
functions therefore imports this module first, and then finds the file.
"""

import ast
import builtins
import importlib
import importlib.util
import re
import site
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from os import fsdecode
from pathlib import Path
from types import ModuleType
from typing import Any

__path__: list[str] = []
_DOT = "%2E"
_IMPORTS_BY_NAME = re.compile(rb"\b(importlib|__import__|runpy)\b")
_texts: dict[str, dict[str, bytes]] = {}
"""For each package, the source of every file that has been imported, as it was at that time."""


def import_file(file: Path) -> ModuleType:
    """Import a user's file. It is re-imported after any file of its folder changes, so a notebook sees edits."""
    package = f"{__name__}.{bytes(file.parent).hex()}"
    if any(not Path(name).is_file() or Path(name).read_bytes() != old for name, old in _texts.get(package, {}).items()):
        del _texts[package]
        for name in [name for name in sys.modules if f"{name}.".startswith(f"{package}.")]:
            del sys.modules[name]
    if str(file.parent) not in sys.path:  # For imports that no statement makes, such as pickle's.
        sys.path.append(str(file.parent))
    importlib.invalidate_caches()
    return importlib.import_module(f"{package}.{file.stem.replace('.', _DOT)}")


def helpers(file: Path, root: Path) -> list[Path]:
    """The files under `root` that `file`'s imports lead to, at any depth. Nothing is run."""
    found = [file]
    for importer in found:
        with suppress(SyntaxError, ValueError, OSError):
            found += [other for other in dict.fromkeys(_imported(importer, root)) if other not in found]
    return sorted(found[1:])


def is_library(top: str) -> bool:
    """Whether a top-level module is in the standard library, this package or site-packages. Those take precedence."""
    installed = PathFinder.find_spec(top, [*site.getsitepackages(), site.getusersitepackages()])
    return top in (*sys.stdlib_module_names, __name__.partition(".")[0]) or installed is not None


def _imported(file: Path, root: Path) -> Iterator[Path]:
    for dotted in _named_modules(file.read_bytes()):
        parts = dotted.lstrip(".").split(".")
        level = len(dotted) - len(dotted.lstrip("."))
        if level > len(file.parents) or (not level and is_library(parts[0])):
            continue
        place = file.parents[level - 1] if level else root
        for part in parts:
            place /= part
            yield from filter(Path.is_file, (place / "__init__.py", place.with_name(f"{part}.py")))


def _named_modules(text: bytes) -> Iterator[str]:
    """The modules that a source file may import. If it imports dynamically, every string literal is a candidate."""
    by_name = _IMPORTS_BY_NAME.search(text)
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            start = "." * getattr(node, "level", 0) + (f"{module}." if (module := getattr(node, "module", "")) else "")
            yield from (start + alias.name for alias in node.names)
        elif by_name and isinstance(node, ast.Constant) and isinstance(node.value, str):
            if re.fullmatch(r"\.*\w{1,99}(\.\w{1,99}){0,9}", node.value):
                yield node.value
            if re.fullmatch(r"/?(\w{1,99}/){0,9}\w{1,99}\.py", node.value):
                yield "." + node.value.removesuffix(".py").lstrip("/").replace("/", ".")


def _folder(package: str) -> str:
    return fsdecode(bytes.fromhex(package.rpartition(".")[2]))


def _is_beside(top: str, folder: str) -> bool:
    local = PathFinder.find_spec(top, [folder])
    if local is None or is_library(top):
        return False
    if local.origin is None:  # A folder without `__init__.py` gives way to any real module.
        return (other := importlib.util.find_spec(top)) is None or other.origin is None
    return getattr(sys.modules.get(top), "__file__", None) != local.origin  # The caller's program may share it.


def _import(
    package: str, name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] = (), level: int = 0
) -> ModuleType:
    top = name.partition(".")[0]
    # C code, such as pickle's, passes an empty list, and then looks for the module under the name that it asked for.
    if level or fromlist == []:
        return builtins.__import__(name, globals, locals, fromlist, level)
    if not _is_beside(top, _folder(package)):
        module = builtins.__import__(name, globals, locals, fromlist)
        return _importlib_for(package).get(module.__name__, module) if top == "importlib" else module
    module = builtins.__import__(f"{package}.{name}", globals, locals, fromlist)
    return module if fromlist else sys.modules[f"{package}.{top}"]


@cache
def _importlib_for(caller: str) -> dict[str, ModuleType]:
    """Copies of `importlib` and `importlib.util` that resolve names as the folder's import statements do."""

    def placed(name: str) -> str:
        top = name.partition(".")[0]
        return f"{caller}.{name}" if top and _is_beside(top, _folder(caller)) else name

    def import_module(name: str, package: str | None = None) -> ModuleType:
        return importlib.import_module(placed(name), package and placed(package))

    def find_spec(name: str, package: str | None = None) -> ModuleSpec | None:
        return importlib.util.find_spec(placed(name), package and placed(package))

    def spec_from_file_location(name: str, location: Any = None, **options: Any) -> ModuleSpec | None:
        if str(location).endswith(".py") and not options.get("loader"):
            options["loader"] = _Loader(name, str(Path(location).absolute()), caller)
        return importlib.util.spec_from_file_location(name, location, **options)

    def view(module: ModuleType, **replaced: Any) -> ModuleType:
        copy = ModuleType(module.__name__)
        vars(copy).update(vars(module), __getattr__=partial(getattr, module), **replaced)
        return copy

    util = view(importlib.util, find_spec=find_spec, spec_from_file_location=spec_from_file_location)
    top = view(importlib, import_module=import_module, __import__=partial(_import, caller), util=util)
    return {"importlib": top, "importlib.util": util}


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, package: str) -> None:
        super().__init__(name, path)
        self.package = package

    def exec_module(self, module: ModuleType) -> None:
        text = _texts.setdefault(self.package, {})[self.path] = Path(self.path).read_bytes()
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": partial(_import, self.package)}
        exec(compile(text, self.path, "exec"), vars(module))


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not name.startswith(f"{__name__}."):
            return None
        parent, _, last = name.rpartition(".")
        if parent == __name__:
            package = ModuleSpec(name, None, is_package=True)
            package.submodule_search_locations = [_folder(name)]
            return package
        for folder in path or ():
            for file in (Path(folder, f"{last.replace(_DOT, '.')}.py"), Path(folder, last, "__init__.py")):
                if file.is_file():
                    loader = _Loader(name, str(file), ".".join(name.split(".")[: __name__.count(".") + 2]))
                    return importlib.util.spec_from_file_location(name, file, loader=loader)
        return None


sys.meta_path.insert(0, _Finder)
