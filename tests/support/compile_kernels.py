"""Compiles, for a named card and with no GPU, the kernels that the real launches ask for. Prints their needs."""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from grpo_recipes.common.kernels.gpu import attention, rowwise
from triton.backends.compiler import GPUTarget

target, compiled = GPUTarget("cuda", int(sys.argv[1]), 32), []
triton.runtime.driver.set_active(
    SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
)
triton.JITFunction.__getitem__ = lambda kernel, grid: (
    lambda *args, **kwargs: compiled.append(kernel.warmup(*args, grid=grid, **kwargs))
)

rows, table = torch.zeros(64, dtype=torch.long), torch.zeros(65, 640, dtype=torch.int32)
for dtype, heads, key_heads, size, rule in [
    (torch.bfloat16, 12, 2, 128, {}),
    (torch.bfloat16, 64, 8, 64, {"window": 128, "sinks": torch.zeros(64)}),
    (torch.bfloat16, 8, 4, 256, {"cap": 50.0}),
    (torch.float32, 4, 4, 80, {}),
]:
    pool = torch.zeros(8, key_heads, size, dtype=dtype)
    attention.paged_attention(torch.zeros(64, heads, size, dtype=dtype), pool, pool, table, rows, rows, 0.1, **rule)
with torch.autocast("cpu", torch.bfloat16):
    rowwise.norm(torch.zeros(1, 64, 1536), torch.zeros(1536), 1e-6)
rowwise.gate(torch.zeros(64, 2 * 8960, dtype=torch.bfloat16))
rowwise.rotate(torch.zeros(64, 16, 128, dtype=torch.bfloat16)[:, :12], *torch.zeros(2, 1, 64, 128))
found = [
    {"name": k.name, "shared": k.metadata.shared, "bytes": len(k.asm["cubin"]), "mma": "mma" in k.asm["ptx"]}
    for k in compiled
]
print(json.dumps(found))
