"""Which sampler the settings ask for. The plan and the run both go by this, and it needs no torch."""

from importlib.util import find_spec
from typing import Literal

from ...settings import Settings
from ...system.errors import require

Placement = Literal["local", "colocate", "server"]


def placement(settings: Settings, gpu: bool) -> Placement:
    if settings.engine == "local" or settings.lora_experts or settings.quantize or settings.tile_size:
        return "local"
    if settings.trl.vllm_mode == "server":
        return "server"
    if settings.engine == "vllm" and not find_spec("vllm"):
        require("vllm", "vllm", "engine=vllm")
    return "colocate" if settings.engine == "vllm" or (gpu and find_spec("vllm")) else "local"
