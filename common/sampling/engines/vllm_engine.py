"""Sampling on a vLLM engine inside this process."""

import gc
import itertools
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from trl.trainer.utils import ensure_master_addr_port
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.sampling_params import StructuredOutputsParams

from ...model_interface import Workload
from ...samples import Prompt
from ...scoring.network import Network
from ...system import world
from ...system.errors import RunError, UserError, first_line
from ...text.chat import Chat
from ..generation import Completion, Engine, Request, Sampling
from ..memory.budget import USABLE, Budget
from ..memory.machine import Machine
from ..memory.shapes import shape_of
from ..policies import Policies
from . import vllm_sync as sync
from .vllm_client import rank_limit

FALLBACK_SHARE = 0.3
"""vLLM's share of the GPU when the model's dimensions cannot be read."""


class EngineTaken(UserError):
    """This process's only vLLM engine cannot serve the model."""


@dataclass
class _Running:
    llm: Any
    shapes: tuple
    length: int
    rank: int
    sleeps: bool
    asleep: bool = False
    holds: Callable[[], Network | None] = lambda: None
    """The network whose weights it was last given."""


_running: list[_Running] = []
"""An engine cannot give its memory back, so every stage and run of a process loads its weights into the same one."""
_adapter_ids = itertools.count(1)


def _share(network: Network, workloads: Sequence[Workload], trains: bool) -> float:
    """The share of the GPU that leaves each of the runs room to train, and can hold each one's longest episode."""
    if given := workloads[0].settings.trl.vllm_gpu_memory_utilization:
        return given
    if not torch.cuda.is_available() or not (shape := shape_of(network.base.config.to_dict())):
        return FALLBACK_SHARE
    free, card = torch.cuda.mem_get_info()
    machine = Machine(card, True, world.size(), world.sharded())
    budgets = [Budget(r, shape, machine, r.settings.max_prompt_tokens, network.bfloat16) for r in workloads]
    wanted = min(b.vllm() if trains else b.vllm_for(b.workload.settings.sample_rows) for b in budgets)
    return max(min(wanted, USABLE * free), *(budget.vllm_for(1) for budget in budgets)) / card


@contextmanager
def _as_launched() -> Iterator[None]:
    """vLLM reads a launcher's variables. Left set, they would make Accelerate take one GPU for DDP."""
    defaults = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_PORT": "auto"}
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    ensure_master_addr_port()  # `auto` becomes a free port, so that two runs can share a machine.
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


@cache
def _saved(chat: Chat) -> TemporaryDirectory:
    """Save our tokenizer for vLLM to match stop strings with. The model's files may hold one that garbles text."""
    folder = TemporaryDirectory()
    chat.tokenizer.save_pretrained(folder.name)
    return folder


def _engine(policies: Policies, workload: Workload, expected: Sequence[Workload]) -> _Running:
    network, trl = policies.first, workload.settings.trl
    shapes = tuple(weight.shape for name, weight in network.base.named_parameters() if "lora_" not in name)
    length, rank = sync.context_length(workload, network.chat), sync.adapter_rank(policies)
    for engine in _running:
        if engine.shapes == shapes and engine.length >= length and engine.rank >= rank:
            return engine
    if trl.vllm_enable_sleep_mode and any(engine.sleeps for engine in _running):
        raise EngineTaken(
            "This process already runs a vLLM engine for another model, a shorter context or a lower lora_rank, and "
            "sleep mode allows only one. Start this run in a process of its own."
        )
    workloads = [workload, *expected]
    length = max(sync.context_length(other, network.chat) for other in workloads)
    rank = max([rank, *(other.settings.lora_rank for other in expected)])
    gc.collect()  # The last stage's model.
    torch.cuda.empty_cache()
    share = _share(network, workloads, bool(expected or policies.trained))
    slots = max(len(other.policies) for other in workloads)
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    try:
        with _as_launched():
            llm = LLM(
                model=network.base.name_or_path,
                revision=getattr(network.base, "hub_revision", None),
                tokenizer=None if network.chat.sees_images else _saved(network.chat).name,
                dtype="bfloat16" if network.bfloat16 else "auto" if torch.cuda.is_available() else "float32",
                gpu_memory_utilization=share,
                max_model_len=length,
                max_num_seqs=workload.settings.sample_rows,
                max_num_batched_tokens=min(4096, workload.settings.sample_rows * length),
                enable_sleep_mode=trl.vllm_enable_sleep_mode,
                model_impl=trl.vllm_model_impl,
                trust_remote_code=trl.trust_remote_code,
                distributed_executor_backend="external_launcher",
                logprobs_mode="processed_logprobs",
                structured_outputs_config={"backend": "guidance"},
                **(sync.media_limits([other.settings for other in workloads]) if network.chat.sees_images else {}),
                **({"enable_lora": True, "max_lora_rank": rank_limit(rank), "max_loras": slots} if rank else {}),
            )
    except ValueError as error:
        raise RunError(
            f"vLLM did not start with {share:.2f} of the GPU ({first_line(error)}). "
            "Set trl.vllm_gpu_memory_utilization if that is about memory, and otherwise engine=local."
        ) from error
    _running.append(engine := _Running(llm, shapes, length, rank and rank_limit(rank), trl.vllm_enable_sleep_mode))
    if engine.sleeps:
        llm.sleep(level=2)
        engine.asleep = True
    return engine


class VllmEngine(Engine):
    exact = False

    def __init__(self, policies: Policies, workload: Workload, expected: Sequence[Workload] = ()) -> None:
        """An engine that has to be started is made to suit the `expected` runs too."""
        self.policies, self.chat = policies, policies.first.chat
        self.engine = _engine(policies, workload, expected)
        self.adapters: dict[str, LoRARequest] = {}

    @contextmanager
    def session(self) -> Iterator[None]:
        """Wake the engine and put it to sleep once per rollout, however many turns that has."""
        engine, policies, llm = self.engine, self.policies, self.engine.llm
        if engine.asleep:
            torch.cuda.empty_cache()
            llm.wake_up(tags=["weights"])
        if policies.trained and not policies.adapters:
            engine.holds = lambda: None
        self._load(policies.first)
        if engine.asleep:
            torch.cuda.empty_cache()
            llm.wake_up(tags=["kv_cache"])
            engine.asleep = False
        with TemporaryDirectory() as folder:
            for policy in policies.networks if policies.adapters else ():
                number = next(_adapter_ids)  # vLLM knows an adapter, and what it cached for it, by name and number.
                path = Path(folder, str(number))
                sync.write_adapter(policies, policy, sync.adapter_weights(policies, policy), path)
                self.adapters[policy] = LoRARequest(str(number), number, str(path))
            yield
        while self.adapters:
            llm.llm_engine.remove_lora(self.adapters.popitem()[1].lora_int_id)
        if engine.sleeps:  # Level 1 keeps a frozen base in the host's memory, and level 2 drops the weights.
            llm.sleep(level=1 if policies.adapters else 2)
            engine.asleep = True
            if not policies.adapters:
                engine.holds = lambda: None

    def _load(self, network: Network) -> None:
        if self.engine.holds() is not network:
            llm = self.engine.llm
            llm.collective_rpc("reload_weights", kwargs={"weights_iterator": sync.base_weights(network)})
            llm.reset_prefix_cache()
            llm.llm_engine.reset_encoder_cache()
            self.engine.holds = weakref.ref(network)

    def generate(self, requests: list[Request], sampling: Sampling, policy: str) -> list[Completion]:
        self._load(self.policies.networks[policy])
        prompts = {prompt: self._prompt(prompt) for prompt in dict.fromkeys(request.prompt for request in requests)}
        outputs = self.engine.llm.generate(
            [prompts[request.prompt] for request in requests],
            [self._parameters(request, sampling) for request in requests],
            lora_request=self.adapters[policy] if self.policies.adapters else None,
            use_tqdm=False,
        )
        completions = []
        for request, output in zip(requests, outputs, strict=True):
            sync.check_context(request.prompt, output.prompt_token_ids, "Use --set engine=local.")
            (drawn,) = output.outputs
            logprobs = [step[token].logprob for token, step in zip(drawn.token_ids, drawn.logprobs, strict=True)]
            completions.append(Completion(list(drawn.token_ids), logprobs, drawn.finish_reason == "length"))
        return completions

    def _parameters(self, request: Request, sampling: Sampling) -> SamplingParams:
        structure = sync.structured_outputs(self.chat, request)
        return SamplingParams(
            **sync.sampling_options(self.chat, sampling),
            seed=request.seed,
            structured_outputs=structure and StructuredOutputsParams(**structure),
        )

    def _prompt(self, prompt: Prompt) -> dict[str, Any]:
        if not prompt.pictures:
            return {"prompt_token_ids": list(prompt.ids)}
        return {
            "prompt_token_ids": list(prompt.unexpanded or prompt.ids),  # vLLM expands the placeholders itself.
            "multi_modal_data": {"image": [self.chat.image(picture) for picture in prompt.pictures]},
            "mm_processor_kwargs": sync.image_options(self.chat),
        }
