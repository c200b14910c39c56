"""Which sampler the settings ask for. The plan and the run both go by this, and it needs no torch."""

from importlib.util import find_spec
from typing import Literal

from ..settings import Settings
from ..system.errors import require

Placement = Literal["local", "graphs", "colocate", "server"]
ON_VLLM = ("colocate", "server")
GRAPHS_PASSED = False
"""Whether `benchmarks/results/gpu-check.json` shows the graphs passing on a real GPU. `auto` waits for that."""


def local_placement(engine: str, gpu: bool) -> Placement:
    """The built-in sampler to use when vLLM is not used."""
    return "graphs" if engine == "graphs" or (engine == "auto" and gpu and GRAPHS_PASSED) else "local"


def placement(settings: Settings, gpu: bool) -> Placement:
    local = local_placement(settings.engine, gpu)
    if settings.engine in ("local", "graphs") or settings.lora_experts or settings.quantize or settings.tile_size:
        return local
    if settings.trl.vllm_mode == "server":
        return "server"
    if settings.engine == "vllm" and not find_spec("vllm"):
        require("vllm", "vllm", "engine=vllm")
    return "colocate" if settings.engine == "vllm" or (gpu and find_spec("vllm")) else local
