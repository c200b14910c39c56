"""Weights, sampling options and checks shared by the colocated vLLM engine and the vLLM server."""

import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from llguidance import LLMatcher
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor

from ...model_interface import Workload
from ...samples import Prompt
from ...scoring.network import Network
from ...settings import Settings
from ...system.errors import RunError
from ...text.chat import Chat
from ..generation import Request, Sampling
from ..policies import Policies

Weights = Iterator[tuple[str, Tensor]]
FILE_BYTES = 2**31
TOKEN_PIXELS = 32
"""The side of the square that one image token stands for, in models whose images may have any size."""


def context_length(workload: Workload, chat: Chat) -> int:
    settings = workload.settings
    length = settings.trl.vllm_max_model_length or settings.max_prompt_tokens + workload.generated_tokens
    return min(length, chat.positions or length)


def adapter_rank(policies: Policies) -> int:
    return max(config.r for config in policies.first.module.peft_config.values()) if policies.adapters else 0


@torch.no_grad()
def _whole(weight: Tensor) -> Tensor:
    """Under FSDP this gathers, so every process must ask for the same weights in the same order."""
    return (weight.full_tensor() if isinstance(weight, DTensor) else weight).detach()


def base_weights(network: Network) -> Weights:
    """The base weights, one at a time. Adapters are not merged, since bfloat16 would round small updates away."""
    for name, weight in network.base.named_parameters():
        if "lora_" not in name:
            yield name.replace(".base_layer", ""), _whole(weight.bfloat16() if network.bfloat16 else weight)


def write_weights(weights: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    """Write the weights in shards, so that only one shard is in memory."""
    held: dict[str, Tensor] = {}
    size = files = 0
    for name, weight in weights:
        if size > FILE_BYTES:
            save_file(held, folder / f"model-{files}.safetensors")
            held, size, files = {}, 0, files + 1
        held[name] = weight.cpu().contiguous()
        size += weight.nbytes
    save_file(held, folder / f"model-{files}.safetensors")


def adapter_weights(policies: Policies, policy: str) -> dict[str, Tensor]:
    """The adapter's weights, under the names that PEFT saves them with."""
    named = policies.first.module.named_parameters()
    ending = f".{policy}.weight"
    return {name.removesuffix(ending) + ".weight": _whole(p).cpu() for name, p in named if name.endswith(ending)}


def write_adapter(policies: Policies, policy: str, weights: dict[str, Tensor], folder: Path) -> None:
    policies.first.module.peft_config[policy].save_pretrained(str(folder))
    save_file(weights, folder / "adapter_model.safetensors")


def sampling_options(chat: Chat, sampling: Sampling) -> dict[str, Any]:
    return {
        "max_tokens": sampling.max_new_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k,
        "stop": list(sampling.stop),
        "stop_token_ids": sorted(chat.stop_ids),
        "detokenize": bool(sampling.stop),
        "logit_bias": dict.fromkeys(chat.visual_ids, -100.0) or None,
        "logprobs": 0,
    }


def structured_outputs(chat: Chat, request: Request) -> dict[str, str] | None:
    """vLLM's guidance backend is llguidance too, so it allows the tokens that the trainer expects."""
    return {"grammar": LLMatcher.grammar_from_lark(chat.grammars.lark(request.grammar))} if request.grammar else None


def image_options(chat: Chat) -> dict[str, Any]:
    """What makes vLLM's processor treat images as ours does."""
    images = chat.processor.image_processor
    unsplit = getattr(images, "do_image_splitting", None) is False
    return {"do_image_splitting": False, "size": dict(images.size)} if unsplit else {}


def media_limits(runs: Sequence[Settings]) -> dict[str, Any]:
    """vLLM sets memory aside for the largest image and video that the model takes, unless told of smaller ones."""
    side = max(min(run.image_size or 2**31, TOKEN_PIXELS * math.isqrt(run.max_prompt_tokens)) for run in runs)
    count = max(run.max_prompt_tokens for run in runs) // 4
    return {"limit_mm_per_prompt": {"image": {"count": count, "width": side, "height": side}, "video": 0, "audio": 0}}


def check_context(prompt: Prompt, read: Sequence[int], fix: str) -> None:
    if tuple(read) != prompt.ids:
        raise RunError(
            f"vLLM read a prompt as {len(read)} tokens that differ from the trainer's {len(prompt.ids)}, "
            f"so it would sample under another context. {fix}"
        )
