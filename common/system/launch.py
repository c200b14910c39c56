"""The distributed launcher's options, read from the environment without importing torch."""

import os

from .errors import UserError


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
