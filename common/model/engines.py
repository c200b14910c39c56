"""Choosing the engine that samples."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec

import torch

from ..errors import log, require
from ..recipe import Recipe
from ..settings import Settings
from .chat import Chat
from .decoding import LocalEngine
from .policies import Policies
from .sampler import Engine
from .vllm_server import ServerEngine

_expected: list[Recipe] = []


@contextmanager
def expecting(recipes: Sequence[Recipe]) -> Iterator[None]:
    """Names the runs that this process is about to train, so that its one vLLM engine suits them all."""
    known = len(_expected)
    _expected.extend(recipes)
    try:
        yield
    finally:
        del _expected[known:]


def wants_vllm(settings: Settings) -> bool:
    if settings.engine == "local" or settings.lora_experts:
        return False
    if settings.trl.vllm_mode == "server":
        return True
    if settings.engine == "vllm":
        require("vllm", "vllm", "engine=vllm")
        return True
    return torch.cuda.is_available() and find_spec("vllm") is not None


def open_engine(policies: Policies, recipe: Recipe, sharded: bool = False) -> Engine:
    """`sharded` says that FSDP is about to shard `policies`."""
    return _open_vllm(policies, recipe) or LocalEngine(policies, recipe.settings.sample_rows, copy=sharded)


def load_engine(recipe: Recipe, model: str, chat: Chat) -> Engine:
    """An engine for a model that is not being trained. With vLLM, our copy of the weights stays on the host."""
    settings = recipe.settings
    if wants_vllm(settings):
        policies = Policies.load(model, chat, settings, recipe.policies(), host=True)
        if engine := _open_vllm(policies, recipe):
            return engine
    return LocalEngine(Policies.load(model, chat, settings, recipe.policies()), settings.sample_rows)


def _open_vllm(policies: Policies, recipe: Recipe) -> Engine | None:
    settings = recipe.settings
    if not wants_vllm(settings):
        return None
    if settings.trl.vllm_mode == "server":
        return ServerEngine(policies, recipe)
    from .vllm_engine import EngineTaken, VllmEngine

    try:
        return VllmEngine(policies, recipe, _expected)
    except EngineTaken as error:
        if settings.engine == "vllm":
            raise
        log.warning(f"{error} Until then the local sampler is used, which is slower.")
        return None
