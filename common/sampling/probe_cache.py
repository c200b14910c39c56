"""Remembering that a model has passed the start-up probe, which takes seconds on a CPU.

Whether the token tree suits a model depends on its structure and on the code that runs it, not on its weights.
A failure is never remembered, so its reason is given each time.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

import torch
import transformers

from ..kernels import native
from ..scoring.network import Network
from ..system.files import cache_folder, digest, file_digest

FEWEST_WEIGHTS = 10**7
"""A smaller model is probed in no time."""


def probe_once(network: Network, training: bool, probe: Callable[[Network], None]) -> None:
    """Run `probe`, unless a model of the same structure has passed it on the same code."""
    if not _can_remember(network):
        probe(network)
        return
    mark = cache_folder() / "probes" / _key(network, training)
    with suppress(OSError):
        if mark.is_file():
            network.shares = network.shares_images = True
            return
    probe(network)
    if network.shares and network.shares_images:
        with suppress(OSError):  # The cache may be read-only.
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()


def _can_remember(network: Network) -> bool:
    """Not on a GPU, where the probe also tries out kernels, nor with layers whose version is not in the key."""
    known = ("torch.", "transformers.", "peft.")
    return (
        network.device.type == "cpu"
        and not torch.cuda.is_available()
        and sum(weight.numel() for weight in network.module.parameters()) >= FEWEST_WEIGHTS
        and all(type(part).__module__.startswith(known) for part in network.module.modules())
    )


def _key(network: Network, training: bool) -> str:
    module = network.module
    return digest(
        network.base.config.to_json_string(use_diff=False),
        network.decoder.config._attn_implementation,
        repr(module),
        [(name, weight.shape, weight.dtype) for name, weight in module.named_parameters()],
        hasattr(module, "peft_config") and version("peft"),
        network.chat.sees_images and network.chat.processor.to_json_string(),
        (network.bfloat16, training, network.chat.image_size),
        (torch.__version__, transformers.__version__, torch.backends.cpu.get_cpu_capability()),
        (native.library() is not None, _our_code()),
    )


@cache
def _our_code() -> list[str]:
    common = Path(__file__).parents[1]
    files = (file for layer in ("sampling", "scoring", "kernels") for file in (common / layer).rglob("*"))
    return [file_digest(file) for file in sorted(files) if file.suffix in (".py", ".c", ".h")]
