"""Importing torch and transformers without the garbage collector's passes over them.

They make a million objects that live as long as the process. Passing over those takes a fifth of the import's time,
as much again at exit, and stalls a server in between.
"""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_is_command = False


def run_as_command() -> None:
    """Note that this process is ours, and no user's program that calls the API."""
    global _is_command
    _is_command = True


@contextmanager
def importing_libraries() -> Iterator[None]:
    """Pause the collector. In a command, all that is alive afterwards is never examined again.

    That is done only on the first import of transformers' models: later, weights might be among it.
    """
    first, collecting = "transformers.modeling_utils" not in sys.modules, gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if first and _is_command:
            gc.freeze()
        if collecting:
            gc.enable()
