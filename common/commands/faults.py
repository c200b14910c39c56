"""Turning a known error into one message and an exit code."""

import errno
import signal

from ..system.errors import Interrupted, RunError, UserError, first_line

_MEMORY_FIX = (
    "Out of memory. Lower pack_tokens (training) or sample_rows (sampling), or set "
    "trl.gradient_checkpointing=true: none changes the gradient, and --resume accepts them. "
    "A new run with lora_rank=16 needs far less."
)
_DISK_FIX = "The disk is full. The last whole checkpoint is kept: free some space, then resume."
_DISK_SIGNS = ("No space left", "File too large", "quota exceeded", "unexpected pos", "file write failed")


def explain(error: BaseException) -> tuple[str, int] | None:
    """The message and exit code for an error, or None for a bug, which should show its traceback."""
    if isinstance(error, UserError):
        return f"Error: {error}", 2
    if isinstance(error, KeyboardInterrupt):
        return "Stopped.", 128 + (error.number if isinstance(error, Interrupted) else signal.SIGINT)
    if isinstance(error, RunError):
        return f"Error: {error}", 1
    text = str(error)
    if isinstance(error, MemoryError) or "out of memory" in text.lower() or "can't allocate memory" in text:
        return f"Error: {_MEMORY_FIX}", 1
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or any(sign in text for sign in _DISK_SIGNS):
        return f"Error: {_DISK_FIX} ({first_line(error)})", 1
    if isinstance(error, PermissionError | NotADirectoryError | FileExistsError | IsADirectoryError) or (
        isinstance(error, OSError) and error.errno in (errno.EROFS, errno.ENAMETOOLONG)
    ):
        return f"Error: cannot use {str(error.filename)[:200]}: {error.strerror}. Name another path.", 2
    return None
