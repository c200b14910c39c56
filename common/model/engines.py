"""Choosing the engine that samples."""

from importlib.util import find_spec

import torch

from .. import world
from ..errors import require
from ..recipe import Recipe
from ..settings import Settings
from .decoding import LocalEngine
from .policies import Policies
from .sampler import Engine


def wants_vllm(settings: Settings) -> bool:
    if settings.engine == "vllm":
        require("vllm", "vllm", "engine=vllm")
        return True
    return settings.engine == "auto" and torch.cuda.is_available() and find_spec("vllm") is not None


def open_engine(policies: Policies, recipe: Recipe, sharded: bool = False) -> Engine:
    """`sharded` says that FSDP is about to shard `policies`."""
    # In a process launched for FSDP, TRL can send vLLM only sharded weights.
    if wants_vllm(recipe.settings) and sharded == world.sharded():
        from .vllm_engine import VllmEngine

        return VllmEngine(policies, recipe)
    return LocalEngine(policies, recipe.settings.sample_rows, copy=sharded)
