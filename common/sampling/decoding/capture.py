"""Capturing a step as a CUDA graph."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from ...kernels.gpu import INTERPRETED

Replay = Callable[[], Tensor]
"""Runs the step on what its buffers now hold. The result is overwritten by the next replay of any graph."""


@dataclass
class _Graph:
    graph: torch.cuda.CUDAGraph
    output: Tensor

    def __call__(self) -> Tensor:
        self.graph.replay()
        return self.output


def capture(step: Callable[[], Tensor], others: list[Replay], check_sync: bool) -> Replay:
    """`step` runs once first, which compiles its kernels. The graph shares a memory pool with `others`.

    `check_sync` raises beforehand if the step synchronises with the GPU, since a failed capture can break the process.
    """
    if INTERPRETED:  # Triton's interpreter works on the host, so the step stays as it is.
        return step
    pool = next((other.graph.pool() for other in others if isinstance(other, _Graph)), None)
    graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    stream = _stream(current.device)
    stream.wait_stream(current)
    with torch.cuda.stream(stream):
        step()
        if check_sync:
            usual = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode("error")
            try:
                step()
            finally:
                torch.cuda.set_sync_debug_mode(usual)
        # Other threads, such as NCCL's and those of users' tools, may go on using the GPU.
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            output = step()
    current.wait_stream(stream)
    return _Graph(graph, output)


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """Graphs share memory only if one stream captured them, and cuBLAS keeps a workspace for every stream."""
    return torch.cuda.Stream(device)
