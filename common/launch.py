"""What the launcher asked for, and the machine that a run would get. Neither needs torch."""

import os
import shutil
import subprocess
from dataclasses import dataclass

import psutil

from .errors import UserError
from .settings import Hardware

GB = 2**30


def asks_for_sharding() -> bool:
    return os.environ.get("ACCELERATE_USE_FSDP") == "true"


def check() -> None:
    if os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
        raise UserError(
            "DeepSpeed is not supported: it steps inside backward, which breaks accumulation over packs. "
            "Launch with configs/fsdp2.yaml instead."
        )
    if os.environ.get("ACCELERATE_USE_PARALLELISM_CONFIG") == "true":
        raise UserError("Tensor and context parallelism are not supported. Launch with configs/fsdp2.yaml.")
    if asks_for_sharding() and os.environ.get("FSDP_VERSION") != "2":
        raise UserError("FSDP1 is not supported. Set fsdp_version: 2, as configs/fsdp2.yaml does.")


@dataclass(frozen=True)
class Machine:
    memory: float
    """Bytes on one device."""
    gpu: bool
    processes: int = 1
    sharded: bool = False

    def __str__(self) -> str:
        device = f"{'GPU' if self.gpu else 'CPU'} with {self.memory / GB:.0f} GB"
        return device if self.processes == 1 else f"{self.processes} × {device}, {'FSDP2' if self.sharded else 'DDP'}"


def machine(named: Hardware) -> Machine:
    """This machine under this launcher, with what is `named` in their place."""
    card = named.gpu_gb * GB if named.gpu_gb else _gpu_memory()
    if not card and (named.gpus or named.sharded):
        raise UserError("There is no GPU here to take the size from. Also set hardware.gpu_gb, such as 80.")
    sharded = asks_for_sharding() if named.sharded is None else named.sharded
    processes = named.gpus or int(os.environ.get("WORLD_SIZE", 1))
    return Machine(card or psutil.virtual_memory().total, bool(card), processes, sharded and bool(card))


def _gpu_memory() -> float:
    """Of the first visible GPU, or 0."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    if not first or not shutil.which("nvidia-smi"):
        return 0
    query = ["nvidia-smi", f"--id={first}", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    megabytes = subprocess.run(query, capture_output=True, text=True).stdout.strip()
    return int(megabytes) * 2**20 if megabytes.isdigit() else 0
