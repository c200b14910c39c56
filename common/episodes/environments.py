"""Environments: TRL's classes, whose methods are tools, and text environments, which answer every reply."""

import copy
import inspect
import math
import random
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from ..settings import usercode
from ..system.errors import RunError, UserError
from . import limits
from .config import EpisodeSettings
from .content import Parts, parts_of
from .schemas import Tool

_NOT_TOOLS = ("reset", "get_reward")


class TextEnvironment(ABC):
    """A game or a simulated user. Each episode gets an instance, and its `close()` is called if it has one."""

    def reset(self, **row: Any) -> Any:
        """Start an episode. What it returns, a text, an image or a list of both, joins the row's prompt."""
        return None

    @abstractmethod
    def step(self, reply: str) -> tuple[Any, float, bool]:
        """(observation, reward, done). The episode's return is the sum of the rewards."""


def load_environment(settings: EpisodeSettings) -> Callable[[Mapping[str, Any]], Any]:
    """Load the factory of a row's environment. As in TRL, the column `environment` picks from a dict of them."""
    found = usercode.load(settings.env, "--env")
    if not callable(found) and not isinstance(found, Mapping):
        raise UserError(f"--env {settings.env} is not a class. Name the class, or a function that makes an instance.")

    def make(row: Mapping[str, Any]) -> Any:
        if isinstance(found, Mapping) and row.get("environment") not in found:
            raise UserError(f"--env {settings.env}: give each row an 'environment', one of {', '.join(found)}.")
        factory = found[row["environment"]] if isinstance(found, Mapping) else found
        environment = _called(factory, "Making the environment", settings.tool_seconds)
        if not callable(getattr(environment, "reset", None)):
            raise UserError(f"--env {settings.env} has no reset(**row). Add one.")
        return environment

    return make


@contextmanager
def wrapping_errors(what: str) -> Iterator[None]:
    try:
        yield
    except (UserError, RunError):
        raise
    except (Exception, SystemExit) as error:
        raise RunError(f"{what} failed. Correct it.\n{usercode.user_traceback(error)}") from error


def _called(code: Callable[[], Any], name: str, seconds: float) -> Any:
    """Call environment code on this thread, since its resources may be thread-bound. A failure stops the run."""
    with wrapping_errors(name):
        try:
            return limits.awaited(limits.on_this_thread(code, name, seconds), name, seconds)
        except TimeoutError as error:
            raise RunError(f"{name} timed out: {error} Correct it, or raise tool_seconds.") from error


def _closes(environment: Any) -> bool:
    """Whether it has a cleanup `close()`. One that takes arguments, such as a door's name, is a tool instead."""
    return callable(close := getattr(environment, "close", None)) and not inspect.signature(close).parameters


def close_all(environments: Sequence[Any], seconds: float) -> None:
    """Close every environment, even if some raise. After one failure, the rest get a short time limit."""

    def close(environment: Any, failure: type[BaseException] | None, *_: object) -> None:
        _called(environment.close, f"{type(environment).__name__}.close", min(seconds, 1) if failure else seconds)

    with ExitStack() as closing:
        for environment in filter(_closes, environments):
            closing.push(partial(close, environment))


def tools_of(environment: Any) -> list[Tool]:
    if environment is None or isinstance(environment, TextEnvironment):
        return []
    ours = (*_NOT_TOOLS, *["close"] * _closes(environment))
    names = (name for name, _ in inspect.getmembers(type(environment), inspect.isfunction))
    return [getattr(environment, name) for name in names if not name.startswith("_") and name not in ours]


def checked_reward(value: Any, giver: str) -> float | None:
    value = value.item() if hasattr(value, "item") else value
    if value is not None and not (isinstance(value, Real) and math.isfinite(value)):
        raise RunError(f"{giver} gave the reward {repr(value)[:80]}. Give a finite number, or None.")
    return None if value is None else float(value)


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed the global random generators, and restore their states afterwards."""
    torch, states = sys.modules.get("torch"), (random.getstate(), np.random.get_state())
    kept = torch.get_rng_state() if torch else None
    random.seed(seed)
    np.random.seed(seed)
    if torch:
        torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        if torch:
            torch.set_rng_state(kept)


def reset(environment: Any, row: Mapping[str, Any], seed: int, seconds: float) -> Parts:
    """Reset with `seed`, which goes to the generators that the environment holds and to `reset` if it takes one."""
    for attribute in getattr(environment, "__dict__", {}).values():
        if isinstance(attribute, random.Random | np.random.RandomState):
            attribute.seed(seed)
        elif isinstance(attribute, np.random.Generator):
            attribute.bit_generator.state = type(attribute.bit_generator)(seed).state
    parameters = inspect.signature(environment.reset).parameters
    given = ({"seed": seed} if "seed" in parameters else {}) | copy.deepcopy(dict(row))
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        given = {name: value for name, value in given.items() if name in parameters}
    with wrapping_errors(name := f"{type(environment).__name__}.reset"):
        opening = _called(partial(environment.reset, **given), name, seconds)
        return () if opening is None else tuple(filter(None, parts_of(opening)))


def start(
    make: Callable[[Mapping[str, Any]], Any], row: Mapping[str, Any], seed: int, made: list[Any], seconds: float
) -> tuple[Any, Parts]:
    """Create and reset an environment, and return it with its first observation. `made` collects it for closing."""
    with _seeded(seed):
        made.append(environment := make(row))
        return environment, reset(environment, row, seed, seconds)


def ignores_seed(
    make: Callable[[Mapping[str, Any]], Any], row: Mapping[str, Any], seed: int, made: list[Any], seconds: float
) -> bool:
    """Whether a second reset with the same seed gives a different first observation."""
    environment, first = start(make, row, seed, made, seconds)
    with suppress(RunError), _seeded(seed):  # An environment may forbid a second reset.
        return reset(environment, row, seed, seconds) != first
    return False


def _numbers(value: Any) -> Any:
    """An environment's numeric state. Strings are left out: they may name resources that differ per instance."""
    if isinstance(value, dict | list | tuple):
        return [_numbers(item) for item in (value.values() if isinstance(value, dict) else value)]
    return repr(value) if isinstance(value, Real) else None


def in_same_state(first: tuple[Any, Parts], other: tuple[Any, Parts]) -> tuple[Any, Parts]:
    """`other` if it starts in the same state as `first`, else a copy of `first`. One with `close` is not copied."""
    hidden = [_numbers(getattr(environment, "__dict__", None)) for environment, _ in (first, other)]
    if first[1] == other[1] and (hidden[0] == hidden[1] or _closes(first[0])):
        return other
    if not _closes(first[0]):
        try:
            return copy.deepcopy(first[0]), first[1]
        except Exception:  # Copying may raise anything.
            if first[1] == other[1]:
                return other
    raise unequal_starts(first[1], other[1])


def unequal_starts(*openings: Parts) -> UserError:
    first, other = ("".join(p if isinstance(p, str) else f"[image {p.key[:6]}]" for p in parts) for parts in openings)
    return UserError(
        f"The environment starts one problem's episodes differently ({first[:60]!r} and {other[:60]!r}), so their "
        "rewards cannot be compared. Let reset take a `seed` and draw from that. If the difference does not matter, "
        "--set same_start=false."
    )
