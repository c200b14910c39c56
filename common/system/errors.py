"""The logger, the exception types, and helpers for error messages."""

import difflib
import importlib
import json
import logging
import shlex
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from urllib.parse import unquote

log = logging.getLogger("grpo_recipes")


class UserError(Exception):
    """A mistake the user can fix. The message names the file, row or setting, and the fix."""


class RunError(Exception):
    """A run cannot go on for a known reason. The message says what to do next."""


class Diverged(RunError):
    """The weights, a loss or a gradient are not finite, so the present step must not be saved."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run."""

    def __init__(self, number: int) -> None:
        self.number = number


def suggest(name: str, known: Iterable[str]) -> str:
    """A hint for an unknown name: the closest match, or else all known names, or the nearest few of many."""
    names = list(known)
    if close := difflib.get_close_matches(name, names, n=1):
        return f"Did you mean '{close[0]}'?"
    if len(names) <= 12:
        return f"Choose from: {', '.join(names)}."
    ranked = sorted(difflib.get_close_matches(name, names, len(names), 0), key=lambda match: name not in match)
    return f"Of the {len(names):,} names, the nearest are: {', '.join(ranked[:4])}."


def some(items: Sequence[str], most: int = 5) -> str:
    """The first few of a list that may be long."""
    rest = f" and {len(items) - most:,} more" if len(items) > most else ""
    return "; ".join(items[:most]) + rest


def first_line(error: BaseException) -> str:
    """A library's exception, short enough to quote."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:300]


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f"{purpose} needs the '{extra}' extra ({first_line(error)}). {_install(extra)}") from error


def _install(extra: str) -> str:
    """The command that installs an extra, with the checkout's path where that is known."""
    from importlib import metadata

    checkout, editable = Path(__file__).resolve().parents[2], ["-e"]
    if not (checkout / "constraints.txt").is_file():
        with suppress(metadata.PackageNotFoundError):  # pip records the folder that it installed from.
            origin = json.loads(metadata.distribution("grpo-recipes").read_text("direct_url.json") or "{}")
            checkout, editable = Path(unquote(origin.get("url", str(checkout)).removeprefix("file://"))), []
    if not (constraints := checkout / "constraints.txt").is_file():
        return f"In the checkout, run: pip install -c constraints.txt '.[{extra}]'"
    return f"Run: {shlex.join(['pip', 'install', '-c', str(constraints), *editable, f'{checkout}[{extra}]'])}"
