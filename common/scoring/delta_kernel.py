"""The kernel of Qwen3.5's recurrent layers on a GPU: transformers takes `fla`'s if it can, and else a slow one."""

import inspect
import sys
from importlib.util import find_spec
from typing import Any

import torch

from ..system.errors import first_line, log
from .network import Network
from .tree.recurrent import CHUNK, DELTA_KERNEL


def check_delta_kernel(network: Network, training: bool) -> None:
    """Warn if the slow kernel is in use. If the fast one fails, switch now and not in the first update."""
    layer = next((layer for layer in network.recurrent_layers if hasattr(layer, "head_k_dim")), None)
    if layer is None or network.device.type != "cuda":
        return
    if not find_spec("fla"):
        log.warning(
            "This model's recurrent layers run on transformers' reference kernel, which is about ten times slower "
            "on a GPU. Install the fast one: pip install flash-linear-attention"
        )
    else:
        replace_if_failing(layer, network.device, torch.bfloat16 if network.bfloat16 else torch.float32, training)


def replace_if_failing(layer: Any, device: torch.device, dtype: torch.dtype, training: bool) -> None:
    module = sys.modules[type(layer).__module__]
    kernel, heads = getattr(module, DELTA_KERNEL), (1, 2 * CHUNK, layer.num_v_heads)

    def ones(*shape: int, dtype: torch.dtype = dtype) -> torch.Tensor:
        return torch.ones(shape, device=device, dtype=dtype, requires_grad=training)

    try:
        with torch.enable_grad():
            output, state = kernel(
                *(ones(*heads, size) for size in (layer.head_k_dim, layer.head_k_dim, layer.head_v_dim)),
                g=-ones(*heads, dtype=torch.float32),
                beta=ones(*heads),
                initial_state=ones(1, layer.num_v_heads, layer.head_k_dim, layer.head_v_dim, dtype=torch.float32),
                output_final_state=True,
                use_qk_l2norm_in_kernel=True,
            )
            if training:
                (output.sum() + state.sum()).backward()
    except Exception as error:  # Triton's errors and the library's own have no common base.
        setattr(module, DELTA_KERNEL, inspect.unwrap(kernel))
        log.warning(
            f"flash-linear-attention fails here ({first_line(error)}), so this model's recurrent layers run on "
            "transformers' reference kernel, which is about ten times slower. On Hopper, installing tilelang helps."
        )
