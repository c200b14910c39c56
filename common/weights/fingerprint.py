"""Hashes of the weights that a reward is computed with."""

import hashlib
from pathlib import Path
from typing import Any

from ..system.files import digest
from .locating import base_of, content_of, is_adapter, pinned


def of_source(source: str) -> str:
    """A folder's files, with an adapter's base; or the commit that a Hub id stands for now."""
    if not Path(source).is_dir():
        return pinned(source)
    return digest(content_of(Path(source)), is_adapter(source) and of_source(base_of(source)))


def of_module(module: Any) -> str:
    """A loaded model's tensors, on whichever device."""
    import torch

    hashed = hashlib.sha256()
    for name, tensor in module.state_dict().items():
        if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
            hashed.update(name.encode())
            hashed.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return hashed.hexdigest()
