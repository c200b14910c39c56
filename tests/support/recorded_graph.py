"""A CUDA graph's rules without a GPU: the kernels of one call are recorded, and a replay runs no other Python.

So a replay goes wrong where a real one would: on a tensor that has moved, a number that was fixed at capture, or a
cast that autocast had kept. Reading a value on the host fails the capture, as it does there.
"""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch
from grpo_recipes.common.kernels import native
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
WAITING = {aten._local_scalar_dense, aten.nonzero, aten.is_nonzero, aten.equal, aten._unique2, aten.lift_fresh}


def at_its_address(values):
    """A graph holds a tensor's memory, and not the tensor, whose `data` may be replaced."""
    return tree_map_only(torch.Tensor, lambda x: x.detach(), values)


@contextmanager
def triton_launches(seen):
    """The interpreter's own copies stay out of sight of any dispatch mode. `seen` gets each launch."""
    from triton.runtime.interpreter import InterpretedFunction

    run = InterpretedFunction.run

    def unseen(kernel, *args, **kwargs):
        with _disable_current_modes():
            seen(partial(run, kernel, *at_its_address(args), **kwargs))
            return run(kernel, *args, **kwargs)

    InterpretedFunction.run = unseen
    try:
        yield
    finally:
        InterpretedFunction.run = run


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.kernels = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket in WAITING:
            raise RuntimeError(f"{function} is not permitted while a stream is capturing")
        output = function(*args, **kwargs or {})
        if not function.is_view and not function.__name__.startswith(("empty", "new_empty", "_unsafe_view")):
            self.kernels.append(partial(_again, function, *at_its_address((args, kwargs or {}, output))))
        return output


def _again(function, args, kwargs, output):
    for target, new in zip(tree_leaves(output), tree_leaves(function(*args, **kwargs)), strict=True):
        if isinstance(target, torch.Tensor) and target.data_ptr() != new.data_ptr():
            target.copy_(new)


class RecordedGraph:
    """Stands in for `capture.capture`."""

    captured = []

    def __init__(self, step, others=(), rehearse=False):
        with mock.patch.object(native, "library", lambda: None):  # A GPU's tensors never reach the C kernels.
            step()
            with Recording() as recording, triton_launches(recording.kernels.append):
                self.output = step()
        self.kernels = recording.kernels
        self.captured.append(self)

    def __call__(self):
        for kernel in self.kernels:
            kernel()
        return self.output
