"""A comparison's runs all score their starting model. Where they ask it the same, its replies are generated once."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import TYPE_CHECKING

from ..runs import weights
from ..settings import Settings
from ..system.seeds import derive

if TYPE_CHECKING:
    from ..sampling.generation import Completion, Engine, Request, Sampling

_HOW_IT_RUNS = {"dtype", "quantize", "lora_rank", "image_size", "tile_size", "engine", "fast", "sample_rows", "trl"}
"""The settings that can change the reply to a given request."""
_replies: ContextVar[dict[Hashable, list["Completion"]] | None] = ContextVar("replies", default=None)


@contextmanager
def sharing_starts() -> Iterator[None]:
    token = _replies.set({})
    try:
        yield
    finally:
        _replies.reset(token)


@contextmanager
def replaying(engine: "Engine", model: str, settings: Settings, trainable: bool) -> Iterator[None]:
    """Within `sharing_starts`, `engine` repeats any batch that `model` has answered. Each run still scores for itself.

    A model that is loaded to be `trainable` may round in another way.
    """
    if (known := _replies.get()) is None:
        yield
        return
    start, generate = (
        (weights.identity(model), trainable, settings.model_dump_json(include=_HOW_IT_RUNS)),
        engine.generate,
    )

    def remembered(requests: list["Request"], sampling: "Sampling", policy: str) -> list["Completion"]:
        asked = derive([(request.prompt, request.seed if sampling.temperature else 0) for request in requests])
        key = (start, asked, tuple(request.grammar for request in requests), sampling, policy)
        if key not in known:
            known[key] = generate(requests, sampling, policy)
        return [replace(completion, ids=list(completion.ids)) for completion in known[key]]

    vars(engine)["generate"] = remembered
    try:
        yield
    finally:
        del vars(engine)["generate"]
