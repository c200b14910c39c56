"""Replaying a decoding step as one CUDA graph, since launching its kernels takes longer than running them."""

import warnings
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from weakref import WeakSet

import torch
from torch import Tensor

from ..errors import log
from .network import Network

FREE_BYTES = 2**32
"""A capture cannot take memory back from PyTorch's cache, so below this much the cache is emptied first."""
Step = Callable[[], Tensor]
_refused: WeakSet[Network] = WeakSet()


def available(network: Network) -> bool:
    return network.device.type == "cuda" and network not in _refused


@cache
def _shared(device: torch.device) -> SimpleNamespace:
    """One stream for all captures, and the latest graph, whose memory the next one takes over."""
    return SimpleNamespace(stream=torch.cuda.Stream(device), graph=None)


def _waits_for_host(step: Step) -> bool:
    """A step that reads a value back, as some mixtures of experts do, cannot be captured."""
    mode = torch.cuda.get_sync_debug_mode()
    try:
        with warnings.catch_warnings(action="ignore"):  # PyTorch calls the switch a prototype.
            torch.cuda.set_sync_debug_mode("error")
        step()
    except RuntimeError as error:
        if "synchroniz" not in str(error):
            raise
        return True
    finally:
        torch.cuda.set_sync_debug_mode(mode)
    return False


def capture(network: Network, step: Step) -> Step:
    """`step` must give the same result when it is run twice."""
    shared, graph = _shared(network.device), torch.cuda.CUDAGraph()
    shared.stream.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(shared.stream):
            if network in _refused:
                return step
            if _waits_for_host(step):
                _refused.add(network)
                log.warning("This model's decoding cannot be captured in a CUDA graph, so sampling is slower.")
                return step
            if torch.cuda.mem_get_info()[0] < FREE_BYTES:
                torch.cuda.empty_cache()
            graph.capture_begin(shared.graph and shared.graph.pool(), capture_error_mode="thread_local")
            try:
                output = step()
            finally:
                graph.capture_end()
    finally:
        torch.cuda.current_stream().wait_stream(shared.stream)
    shared.graph = graph

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay


class Replay:
    """Runs `step` from a capture, which is made anew after `forget`."""

    def __init__(self, network: Network, step: Step) -> None:
        self.network, self.step = network, step
        self.captured: Step | None = None

    def forget(self) -> None:
        self.captured = None

    def __call__(self) -> Tensor:
        self.captured = self.captured or capture(self.network, self.step)
        return self.captured()
