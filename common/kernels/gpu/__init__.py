"""The Triton kernels of `engine=graphs`. Under `TRITON_INTERPRET=1` they run on any device, slowly."""

import triton

INTERPRETED: bool = triton.knobs.runtime.interpret
