"""Imported by vLLM's workers. Its CPU build keeps a repacked copy of a tied head, which no weight sync reaches."""

import torch
from vllm.model_executor.layers import utils


class Extension:
    """What `--worker-extension-cls` names, so that a server imports this module."""


def _plain(layer, *args, **kwargs):
    layer.cpu_linear = torch.nn.functional.linear


utils.dispatch_cpu_unquantized_gemm = _plain
