"""`rollout_lag=1`: a server samples the next rollout while this one is trained on.

Its samples are then one rollout stale, which the capped importance weight corrects for.
"""

import base64
import io
import json
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import Image

from ..grammar import Grammar
from ..metrics import Tally
from ..recipe import Recipe
from ..samples import Group, Message, Picture, Prompt, Rendered, Sample, ToolCall
from ..sampling.engines.vllm_server import ServerEngine
from ..sampling.generation import Engine
from ..system import world

PENDING = "pending_rollout"
"""Its key in the recipe's state, which every checkpoint holds."""
_KIND = "$grpo-recipes"
_RECORDS = {"Rendered": Rendered, "Message": Message, "ToolCall": ToolCall}


class Lag:
    def __init__(self, recipe: Recipe, engine: Engine, total: int) -> None:
        assert isinstance(engine, ServerEngine), "the preflight refuses a lag without a server"
        self.recipe, self.engine, self.total = recipe, engine, total
        self.period = recipe.settings.steps_per_rollout
        self.drawn_at = 0
        """The optimiser steps behind the weights that drew the groups in training."""
        self._drawing: Future[str] | None = None

    def take(self, number: int, tally: Tally) -> list[Group] | None:
        """The groups that were sampled for step `number`, with their metrics. None for a run's first rollout."""
        pending = self.recipe.state.get(PENDING)
        if not pending or pending["step"] != number:
            self.drawn_at = number
            return None
        groups, entries = _read(pending["rollout"])
        for name, (total, count) in entries.items():
            tally.add(name, total, count)
        self.drawn_at = number - self.period
        return groups

    @contextmanager
    def overlapping(self, number: int, tally: Tally, roll_out: Callable[[int, Tally], list[Group]]) -> Iterator[None]:
        """Wraps an update. A rollout's first one starts `roll_out` for the next, and its last one waits for that."""
        update = number % self.period
        following = number - update + self.period

        def draw() -> str:
            groups = roll_out(following, logged := Tally())
            return _written([groups, logged.entries])

        tally.add("staleness", number - self.drawn_at)
        if update == 0 and following < self.total:
            with _waiting(tally):
                self._drawing = self.engine.in_background(draw)
        try:
            yield
        except Exception:
            wait([self._drawing] if self._drawing else [])  # It may be writing to the state that is about to be saved.
            raise
        if number + 1 == following:
            drawing, self._drawing = self._drawing, None
            with _waiting(tally):
                self.recipe.state[PENDING] = drawing and {"step": following, "rollout": drawing.result()}


@contextmanager
def _waiting(tally: Tally) -> Iterator[None]:
    """Logs as the rollout's time only the wait that did not overlap with the update."""
    start = time.perf_counter()
    yield
    tally.add("seconds/rollout", (time.perf_counter() - start) / world.size(), None)


def _written(value: Any) -> str:
    """As JSON, because reading a pickle from a copied run would run its code. A shared prompt is written once."""
    shared: dict[Prompt | Picture | Grammar, int] = {}

    def plain(item: Any) -> Any:
        if isinstance(item, np.generic):
            return item.item()
        if isinstance(item, np.ndarray):
            return {_KIND: "array", "object": item.tolist(), "dtype": item.dtype.name}
        if isinstance(item, Sample):  # Its source, such as a live environment, has served once it is rewarded.
            return {_KIND: "sample", **vars(item), "source": None}
        if isinstance(item, Group):
            return {_KIND: "group", **vars(item)}
        if type(item) in _RECORDS.values():
            return {_KIND: type(item).__name__, **vars(item)}
        if not isinstance(item, Prompt | Picture | Grammar):
            raise TypeError(f"With rollout_lag, what a rollout returns must be JSON, and {type(item).__name__} is not")
        if item in shared:
            return {_KIND: "again", "number": shared[item]}
        shared[item] = number = len(shared)
        if isinstance(item, Prompt | Grammar):
            return {_KIND: type(item).__name__.lower(), "number": number, **vars(item)}
        item.load().save(file := io.BytesIO(), "PNG", compress_level=1)
        return {_KIND: "picture", "number": number, "key": item.key, "png": base64.b64encode(file.getvalue()).decode()}

    return json.dumps(value, default=plain)


def _read(text: str) -> Any:
    shared: dict[int, Prompt | Picture | Grammar] = {}

    def built(stored: dict[str, Any]) -> Any:
        match stored.pop(_KIND, None):
            case "array":
                return np.array(**stored)
            case "sample":
                return Sample(**stored)
            case "group":
                return Group(**stored)
            case "prompt":
                unexpanded = stored["unexpanded"] and tuple(stored["unexpanded"])
                ids, pictures, rendered = (tuple(stored.get(name, ())) for name in ("ids", "pictures", "rendered"))
                shared[stored["number"]] = Prompt(ids, pictures, unexpanded, rendered)
            case kind if kind in _RECORDS:
                return _RECORDS[kind](**{k: tuple(v) if isinstance(v, list) else v for k, v in stored.items()})
            case "grammar":
                shared[stored["number"]] = Grammar(**{key: part for key, part in stored.items() if key != "number"})
            case "picture":
                image = Image.open(io.BytesIO(base64.b64decode(stored["png"]))).copy()
                shared[stored["number"]] = Picture(stored["key"], lambda: image)
            case None:
                return stored
        return shared[stored["number"]]

    return json.loads(text, object_hook=built)
