"""Attention of one new token per sequence, over a pool of keys and values and a table of each sequence's slots.

A sequence's keys are split between several programs, so that a small batch fills the GPU, and a second kernel joins
their parts. The query heads that share a key head are one matrix. Scores and sums are in float32.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import INTERPRETED

PROGRAMS, MOST_SPLITS = (8, 2) if INTERPRETED else (512, 16)
"""Keys are split until there are about this many programs, a few for each multiprocessor."""
TILE_BYTES = 2**14
"""The bytes of keys that a program reads at once."""
LOWEST = tl.constexpr(-1e30)
"""Stands for the score of no key. With −∞, a part without keys would give NaN."""


@triton.jit
def _attend(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    table_rows: tl.tensor,
    lengths: tl.tensor,
    outputs: tl.tensor,
    log_sums: tl.tensor,
    query_row_stride: tl.tensor,
    query_head_stride: tl.tensor,
    table_stride: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    CAP: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
) -> None:
    """One part of the keys of one key head of one sequence: the output over them, and the log of its softmax's sum."""
    row, key_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    key_heads, splits = tl.num_programs(1), tl.num_programs(2)
    length = tl.load(lengths + row).to(tl.int32)
    first = tl.maximum(length - window, 0)
    share = tl.cdiv(length - first, splits * BLOCK_TOKENS) * BLOCK_TOKENS
    start = first + split * share
    end = tl.minimum(start + share, length)
    table += tl.load(table_rows + row) * table_stride

    members, key_dims, value_dims = tl.arange(0, BLOCK_HEADS), tl.arange(0, BLOCK_KEY), tl.arange(0, BLOCK_VALUE)
    heads, is_head = key_head * GROUP + members, members < GROUP
    in_key, in_value = (key_dims < KEY_SIZE)[None, :], (value_dims < VALUE_SIZE)[None, :]
    query += row * query_row_stride + heads[:, None] * query_head_stride + key_dims[None, :]
    queries = tl.load(query, is_head[:, None] & in_key, 0.0)
    peak = tl.full([BLOCK_HEADS], LOWEST, tl.float32)
    total = tl.zeros([BLOCK_HEADS], tl.float32)
    output = tl.zeros([BLOCK_HEADS, BLOCK_VALUE], tl.float32)
    for block in range(start, end, BLOCK_TOKENS):
        tokens = block + tl.arange(0, BLOCK_TOKENS)
        seen = tokens < end
        slots = (tl.load(table + tokens, seen, 0).to(tl.int64) * key_heads + key_head)[:, None]
        key = tl.load(keys + slots * KEY_SIZE + key_dims[None, :], seen[:, None] & in_key, 0.0)
        scores = tl.dot(queries, tl.trans(key), input_precision="ieee") * scale
        if CAP > 0:
            scores = CAP * (2 * tl.sigmoid(scores * (2 / CAP)) - 1)  # cap · tanh(score / cap)
        scores = tl.where(seen[None, :], scores, LOWEST)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        decay, weights = tl.exp(peak - new_peak), tl.exp(scores - new_peak[:, None])
        value = tl.load(values + slots * VALUE_SIZE + value_dims[None, :], seen[:, None] & in_value, 0.0)
        output = output * decay[:, None] + tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        peak, total = new_peak, total * decay + tl.sum(weights, 1)

    total = tl.maximum(total, 1.0)  # It is less only without keys.
    parts = (row * key_heads * GROUP + heads) * splits + split
    tl.store(
        outputs + parts[:, None] * VALUE_SIZE + value_dims[None, :],
        output / total[:, None],
        is_head[:, None] & in_value,
    )
    tl.store(log_sums + parts, peak + tl.log(total), is_head)


@triton.jit
def _join(
    outputs: tl.tensor,
    log_sums: tl.tensor,
    sinks: tl.tensor,
    joined: tl.tensor,
    count: tl.tensor,
    HEADS: tl.constexpr,
    SPLITS: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
) -> None:
    """Weigh each head's parts by their sums. A sink is one more part, whose output is zero."""
    heads, dims = tl.program_id(0) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS), tl.arange(0, BLOCK_VALUE)
    is_head, parts = heads < count, heads[:, None] * SPLITS + tl.arange(0, SPLITS)[None, :]
    inside = is_head[:, None] & (dims < VALUE_SIZE)[None, :]
    logs = tl.load(log_sums + parts, is_head[:, None], 0.0)
    peak = tl.max(logs, 1)
    weights = tl.exp(logs - peak[:, None])
    total = tl.sum(weights, 1)
    if sinks is not None:
        total += tl.exp(tl.load(sinks + heads % HEADS).to(tl.float32) - peak)
    output = tl.load(outputs + parts[:, :, None] * VALUE_SIZE + dims[None, None, :], inside[:, None, :], 0.0)
    output = tl.sum(output * weights[:, :, None], 1) / total[:, None]
    tl.store(joined + heads[:, None] * VALUE_SIZE + dims[None, :], output, inside)


def paged_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    table_rows: Tensor,
    lengths: Tensor,
    scale: float,
    window: int | None = None,
    sinks: Tensor | None = None,
    cap: float | None = None,
) -> Tensor:
    """`query` is [rows, heads, dim], and the contiguous pools are [slots, key heads, dim].

    Row i attends to the slots `table[table_rows[i], :lengths[i]]`, or to the last `window` of them.
    """
    (rows, heads, key_size), (_, key_heads, value_size) = query.shape, values.shape
    query = query if query.stride(2) == 1 else query.contiguous()
    splits = min(MOST_SPLITS, triton.next_power_of_2(triton.cdiv(PROGRAMS, rows * key_heads)))
    block_heads, block_key, block_value = (
        max(16, triton.next_power_of_2(size)) for size in (heads // key_heads, key_size, value_size)
    )
    outputs = query.new_empty(rows * heads, splits, value_size, dtype=torch.float32)
    log_sums = query.new_empty(rows * heads, splits, dtype=torch.float32)
    _attend[rows, key_heads, splits](
        *(query, keys, values, table, table_rows, lengths, outputs, log_sums),
        *(query.stride(0), query.stride(1), table.stride(0), scale, window or 2**30),
        CAP=cap or 0.0,
        GROUP=heads // key_heads,
        KEY_SIZE=key_size,
        VALUE_SIZE=value_size,
        BLOCK_HEADS=block_heads,
        BLOCK_KEY=block_key,
        BLOCK_VALUE=block_value,
        BLOCK_TOKENS=min(64, max(16, TILE_BYTES // (block_key * keys.element_size()))),
        num_stages=2,
    )
    joined, together = query.new_empty(rows, heads, value_size), max(1, 2048 // (splits * block_value))
    _join[(triton.cdiv(rows * heads, together),)](
        outputs, log_sums, sinks, joined, rows * heads, heads, splits, value_size, together, block_value
    )
    return joined
