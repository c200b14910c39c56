"""The machine that a run would get."""

import os
import shutil
import subprocess
from dataclasses import dataclass

import psutil

from ...settings import Hardware
from ...system.errors import UserError, log
from ...system.launch import asks_for_sharding

GB = 2**30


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


def detect(named: Hardware) -> Machine:
    """This machine under the current launcher, with the `named` hardware settings overriding what is detected."""
    card = named.gpu_gb * GB if named.gpu_gb else _gpu_memory()
    if not card and (named.gpus or named.sharded):
        raise UserError("There is no GPU here to take the size from. Also set hardware.gpu_gb, such as 80.")
    sharded = asks_for_sharding() if named.sharded is None else named.sharded
    processes = named.gpus or int(os.environ.get("WORLD_SIZE", 1))
    return Machine(card or psutil.virtual_memory().total, bool(card), processes, sharded and bool(card))


def _gpu_memory() -> float:
    """The bytes of the first visible GPU, or 0. torch is imported only if there is one."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    if not first or not shutil.which("nvidia-smi"):
        return 0
    query = ["nvidia-smi", f"--id={first}", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    megabytes = subprocess.run(query, capture_output=True, text=True).stdout.strip()
    return int(megabytes) * 2**20 if megabytes.isdigit() and _torch_has_gpu() else 0


def _torch_has_gpu() -> bool:
    import torch

    if not torch.cuda.is_available():
        log.warning(
            f"nvidia-smi shows a GPU, but torch {torch.__version__} cannot use it, so this is planned for and runs on "
            "the CPU. Install a CUDA build of torch that suits the driver, or hide the GPU with CUDA_VISIBLE_DEVICES=."
        )
    return torch.cuda.is_available()
