"""Choosing the engine that samples."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from ...recipe import Recipe
from ...settings import Settings
from ...system import world
from ...system.errors import UserError, log
from ...text.chat import Chat
from ...weights.locating import is_packed
from ...weights.quantizing import is_quantized
from ..decoding.engine import LocalEngine
from ..generation import Engine
from ..graph_probe import graph_decoder
from ..memory.budget import Budget
from ..memory.machine import Machine
from ..memory.shapes import shape_of
from ..placement import ON_VLLM, Placement, local_placement, placement
from ..policies import Policies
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


def open_engine(policies: Policies, recipe: Recipe, sharded: bool = False) -> Engine:
    """`sharded` says that FSDP is about to shard `policies`."""
    where = _placement(recipe.settings, policies.first.base.name_or_path, is_quantized(policies.first.base))
    return _open_vllm(policies, recipe, where) or _open_local(policies, recipe, sharded)


def load_engine(recipe: Recipe, model: str, chat: Chat) -> Engine:
    """An engine for a model that is not being trained. With vLLM, our copy of the weights stays on the host."""
    settings = recipe.settings
    if (where := _placement(settings, model)) in ON_VLLM:
        policies = Policies.load(model, chat, settings, recipe.method.policies(), host=True)
        if engine := _open_vllm(policies, recipe, where):
            return engine
    return _open_local(Policies.load(model, chat, settings, recipe.method.policies()), recipe)


def _placement(settings: Settings, model: str, quantized: bool = False) -> Placement:
    """The settings alone do not show that a model was saved in 4 bits, or an adapter trained on those."""
    where = placement(settings, torch.cuda.is_available())
    if where not in ON_VLLM or not (quantized or is_packed(model)):
        return where
    if settings.engine == "vllm" or where == "server":
        raise UserError("This model's weights are in 4 bits, which vLLM is not given. Set engine=local.")
    return "local"


def _open_local(policies: Policies, recipe: Recipe, sharded: bool = False) -> Engine:
    settings, network, gpu = recipe.settings, policies.first, torch.cuda.is_available()
    rows, graphs = settings.sample_rows, local_placement(settings.engine, gpu) == "graphs"
    if gpu and (shape := shape_of(network.base.config.to_dict())):
        machine = Machine(torch.cuda.mem_get_info()[1], True, world.size(), world.sharded())
        budget = Budget(recipe, shape, machine, settings.max_prompt_tokens, network.bfloat16)
        rows = budget.local_rows(trains=bool(policies.trained))
    return LocalEngine(policies, rows, sharded, graph_decoder if graphs else None)


def _open_vllm(policies: Policies, recipe: Recipe, where: Placement) -> Engine | None:
    settings = recipe.settings
    if where not in ON_VLLM:
        return None
    if where == "server":
        return ServerEngine(policies, recipe)
    from .vllm_engine import EngineTaken, VllmEngine

    try:
        return VllmEngine(policies, recipe, _expected)
    except EngineTaken as error:
        if settings.engine == "vllm":
            raise
        log.warning(f"{error} Until then the local sampler is used, which is slower.")
        return None
