"""Choosing the engine that samples."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from ...model_interface import Workload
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

_expected: list[Workload] = []


@contextmanager
def expecting(workloads: Sequence[Workload]) -> Iterator[None]:
    """Names the runs that this process is about to train, so that its one vLLM engine suits them all."""
    known = len(_expected)
    _expected.extend(workloads)
    try:
        yield
    finally:
        del _expected[known:]


def open_engine(policies: Policies, workload: Workload, sharded: bool = False) -> Engine:
    """`sharded` says that FSDP is about to shard `policies`."""
    where = _placement(workload.settings, policies.first.base.name_or_path, is_quantized(policies.first.base))
    return _open_vllm(policies, workload, where) or _open_local(policies, workload, sharded)


def load_engine(workload: Workload, model: str, chat: Chat) -> Engine:
    """An engine for a model that is not being trained. With vLLM, our copy of the weights stays on the host."""
    settings = workload.settings
    if (where := _placement(settings, model)) in ON_VLLM:
        policies = Policies.load(model, chat, settings, workload.policies, host=True)
        if engine := _open_vllm(policies, workload, where):
            return engine
    return _open_local(Policies.load(model, chat, settings, workload.policies), workload)


def _placement(settings: Settings, model: str, quantized: bool = False) -> Placement:
    """The settings alone do not show that a model was saved in 4 bits, or an adapter trained on those."""
    where = placement(settings, torch.cuda.is_available())
    if where not in ON_VLLM or not (quantized or is_packed(model)):
        return where
    if settings.engine == "vllm" or where == "server":
        raise UserError("This model's weights are in 4 bits, which vLLM is not given. Set engine=local.")
    return "local"


def _open_local(policies: Policies, workload: Workload, sharded: bool = False) -> Engine:
    settings, network, gpu = workload.settings, policies.first, torch.cuda.is_available()
    rows, graphs = settings.sample_rows, local_placement(settings.engine, gpu) == "graphs"
    if gpu and (shape := shape_of(network.base.config.to_dict())):
        machine = Machine(torch.cuda.mem_get_info()[1], True, world.size(), world.sharded())
        budget = Budget(workload, shape, machine, settings.max_prompt_tokens, network.bfloat16)
        rows = budget.local_rows(trains=bool(policies.trained))
    return LocalEngine(policies, rows, sharded, graph_decoder if graphs else None)


def _open_vllm(policies: Policies, workload: Workload, where: Placement) -> Engine | None:
    settings = workload.settings
    if where not in ON_VLLM:
        return None
    if where == "server":
        return ServerEngine(policies, workload)
    from .vllm_engine import EngineTaken, VllmEngine

    try:
        return VllmEngine(policies, workload, _expected)
    except EngineTaken as error:
        if settings.engine == "vllm":
            raise
        log.warning(f"{error} Until then the local sampler is used, which is slower.")
        return None
