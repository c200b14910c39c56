"""Recurrent and convolution layers on a token tree.

Such a layer carries a state in place of a KV cache. The tree is cut into unbranched segments, each of which starts
from its parent's final state. Autograd sums the children's gradients into that state.
"""

import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.activations import ACT2FN

from ...kernels import recurrence, rowwise
from .interface import ScanStep, SharedPrefix
from .layout import TokenTree, stacked

CHUNK, DELTA_CHUNK = 64, 32
"""Tokens in a chunk. The delta rule solves a system of that size."""
DELTA_KERNEL = "torch_chunk_gated_delta_rule"
"""The name of the chunked kernel in the modelling module of a model with gated delta layers."""


class Segments:
    """A tree's new tokens in batches, each of which needs only the states that earlier ones end with."""

    def __init__(self, tree: TokenTree, stops: Iterable[int], device: torch.device) -> None:
        """A segment also ends at each of the slots `stops`."""
        parents = np.arange(tree.first - 1, tree.end - 1)
        for run in tree.runs:
            parents[run.slots[run.start] - tree.first] = run.slots[run.start - 1] if run.start else -1
        forks = np.flatnonzero(parents != np.arange(tree.first - 1, tree.end - 1))
        after = np.array([*parents[forks], *stops], dtype=np.int64) + 1 - tree.first
        cuts = np.unique([0, len(tree), *forks, *after[after > 0]]).tolist()
        depths: dict[int, int] = {}
        levels: dict[int, list[range]] = {}
        for segment in map(range, cuts, cuts[1:]):
            depth = depths[tree.first + segment[-1]] = depths.get(parents[segment.start], -1) + 1
            levels.setdefault(depth, []).append(segment)
        batches: list[list[range]] = []
        for level in levels.values():
            for number, segment in enumerate(sorted(level, key=len, reverse=True)):
                if not number or len(batches[-1][0]) > max(2 * len(segment), CHUNK):
                    batches.append([])
                batches[-1].append(segment)
        self.parents = [[int(parents[segment.start]) for segment in batch] for batch in batches]
        self.ends = [[tree.first + segment[-1] for segment in batch] for batch in batches]
        self.lengths = [torch.tensor([len(segment) for segment in batch], device=device) for batch in batches]
        grids = [stacked([np.array(segment) + 1 for segment in batch]) for batch in batches]  # Row 0 is padding.
        self.sizes, index = [grid.size for grid in grids], np.concatenate([grid.ravel() for grid in grids])
        self.in_order = np.array_equal(index, np.arange(len(tree)) + 1)
        """Whether the batches are the tokens as they come, with no padding."""
        self.index, self.order = (torch.from_numpy(x).to(device) for x in (index, index.argsort()[-len(tree) :]))

    def scan(self, step: ScanStep, x: Tensor, before: Callable[[int], Tensor]) -> tuple[Tensor, dict[int, Tensor]]:
        """Each token's output, and each segment's final state. `before` gives the states of earlier passes' slots."""
        states: dict[int, Tensor] = {}
        x = x if self.in_order else F.pad(x, (0, 0, 1, 0)).index_select(0, self.index)
        outputs, batches = [], x.split(self.sizes)
        for rows, parents, ends, lengths in zip(batches, self.parents, self.ends, self.lengths, strict=True):
            first = torch.stack([states[slot] if slot in states else before(slot) for slot in parents])
            output, last = step(rows.unflatten(0, (len(ends), -1)), first, lengths)
            states.update(zip(ends, last.unbind(), strict=True))
            outputs.append(output.flatten(0, 1))
        output = torch.cat(outputs)
        return output if self.in_order else output.index_select(0, self.order), states


def _convolved(shared: SharedPrefix, conv: Any, x: Tensor) -> Tensor:
    """A causal convolution of each channel. Its state is the inputs that the next token still reads."""
    taps = conv.weight[:, 0].T.contiguous()
    reach = len(taps) - 1

    def step(rows: Tensor, state: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
        both = torch.cat([state, rows], 1)
        if lengths is None:
            return (both * taps).sum(1, keepdim=True), both[:, 1:]
        starts = torch.arange(len(rows), device=rows.device) * both.shape[1] + lengths
        last = both.flatten(0, 1)[starts[:, None] + torch.arange(reach, device=rows.device)]
        return recurrence.Convolution.apply(both, taps), last

    output = shared.scan(conv, step, x, x.new_zeros(reach, x.shape[1]))
    return (output if conv.bias is None else output + conv.bias).to(x.dtype)


def _short_convolution(layer: Any, shared: SharedPrefix, hidden_states: Tensor, **_: Any) -> Tensor:
    before, after, x = layer.in_proj(hidden_states)[0].chunk(3, -1)
    return layer.out_proj((after * _convolved(shared, layer.conv, before * x))[None])


def _recur(inputs: Iterable[Tensor | None], state: Tensor, lengths: Tensor | None, chunk: int) -> tuple[Tensor, Tensor]:
    with torch.autocast(state.device.type, enabled=False):
        if lengths is None:
            return recurrence.one_token(*inputs, state), state  # type: ignore[call-arg, arg-type]
        return recurrence.in_chunks(*inputs, state, chunk)  # type: ignore[call-arg, arg-type]


def _delta_rule(layer: Any, dtype: torch.dtype, rows: Tensor, state: Tensor, lengths: Tensor | None) -> tuple:
    """The gated delta rule. Each head is a group of its own, which is how the kernel for GPUs lays out the state."""
    heads, count, on_kernel = layer.num_v_heads, len(rows), lengths is not None and rows.is_cuda
    if on_kernel and (idle := (1 << (count - 1).bit_length()) - count):
        # The kernel is tuned anew for each number of rows, so only powers of two reach it.
        rows, state = F.pad(rows, (0, 0, 0, 0, 0, idle)), F.pad(state, (0, 0) * 4 + (0, idle))
    query, key, value, decay, beta = rows.split([layer.key_dim, layer.key_dim, layer.value_dim, heads, heads], -1)
    query, key = (x.unflatten(-1, (layer.num_k_heads, -1)) for x in (query, key))
    if heads > layer.num_k_heads:
        query, key = (x.repeat_interleave(heads // layer.num_k_heads, 2) for x in (query, key))
    if on_kernel:
        output, state = getattr(sys.modules[type(layer).__module__], DELTA_KERNEL)(
            *(x.to(dtype) for x in (query, key, value.unflatten(-1, (heads, -1)))),
            g=decay.contiguous(),
            beta=beta.to(dtype),
            initial_state=state[:, :, :, 0],
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
        return output[:count].flatten(2), state[:count, :, :, None].float()
    # To length 1, and the queries further by 1 / √size.
    size = layer.head_k_dim
    query, key = (
        rowwise.Norm.apply(x, x.new_full((size,), gain), 1e-6 / size)
        for x, gain in ((query, 1 / size), (key, size**-0.5))
    )
    return _recur(
        (query, key, *(x.unflatten(-1, (heads, 1, -1)) for x in (value, decay, beta))), state, lengths, DELTA_CHUNK
    )


def _delta_inputs(layer: Any, x: Tensor) -> Iterable[Tensor]:
    """Queries, keys and values together; the output gate; beta's logit; the decay's input."""
    if hasattr(layer, "in_proj_qkv"):
        return (linear(x)[0] for linear in (layer.in_proj_qkv, layer.in_proj_z, layer.in_proj_b, layer.in_proj_a))
    parts = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(x), layer.in_proj_ba(x))
    query, key, value, *others = (part[0].flatten(1) for part in parts)
    return torch.cat([query, key, value], 1), *others


def _gated_delta_net(layer: Any, shared: SharedPrefix, hidden_states: Tensor, **_: Any) -> Tensor:
    (mixed, gate, strength, decay), size = _delta_inputs(layer, hidden_states), layer.head_v_dim
    mixed = ACT2FN[layer.activation](_convolved(shared, layer.conv1d, mixed))
    decay = -layer.A_log.float().exp() * F.softplus(decay.float() + layer.dt_bias)
    inputs = torch.cat([mixed.float(), decay, strength.sigmoid().float()], 1)
    empty = inputs.new_zeros(()).expand(layer.num_v_heads, layer.head_k_dim, 1, size)
    output = shared.scan(layer, partial(_delta_rule, layer, mixed.dtype), inputs, empty).to(mixed.dtype)
    return layer.out_proj(layer.norm(output.view(-1, size), gate.reshape(-1, size)).view(1, len(mixed), -1))


def _state_space(layer: Any, rows: Tensor, state: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
    """Mamba-2's x, B and C are the values, keys and queries."""
    groups, size = layer.n_groups, layer.n_groups * layer.ssm_state_size
    parts = rows.split([layer.intermediate_size, size, size, layer.num_heads], -1)
    value, key, query, decay = (x.unflatten(-1, (groups, -1)) for x in parts)
    inputs = query, key, value.unflatten(-1, (-1, layer.head_dim)), decay[..., None], None
    return _recur(inputs, state, lengths, CHUNK)


def _mamba2(layer: Any, shared: SharedPrefix, hidden_states: Tensor, **_: Any) -> Tensor:
    x, width, heads = hidden_states, layer.intermediate_size, layer.num_heads
    # Falcon-H1 scales the projection's input and output, and may have no norm.
    scaled = hasattr(layer, "mup_vector")
    projected = layer.in_proj(x * layer.ssm_in_multiplier) * layer.mup_vector[0] if scaled else layer.in_proj(x)
    gate, mixed, step = projected[0].split([width, layer.conv_dim, heads], -1)
    mixed = ACT2FN[layer.activation](_convolved(shared, layer.conv1d, mixed)).float()
    value, keys_and_queries = mixed.split([width, layer.conv_dim - width], -1)
    value, step = (
        value.unflatten(1, (heads, -1)),
        F.softplus(step.float() + layer.dt_bias).clamp(*layer.time_step_limit),
    )
    inputs = torch.cat([(value * step[..., None]).flatten(1), keys_and_queries, -layer.A_log.float().exp() * step], 1)
    empty = inputs.new_zeros(()).expand(layer.n_groups, layer.ssm_state_size, heads // layer.n_groups, layer.head_dim)
    output = shared.scan(layer, partial(_state_space, layer), inputs, empty).view(value.shape)
    output, gate = output.addcmul(value, layer.D[:, None]).view(1, len(gate), -1), gate[None]
    output = output * F.silu(gate) if isinstance(layer.norm, torch.nn.Identity) else layer.norm(output, gate)
    return layer.out_proj(output.view(gate.shape).to(x.dtype))


_STATEFUL = {"conv1d", "A_log", "dt_bias", "norm", "out_proj"}
_FORWARDS: dict[frozenset[str], Callable[..., Tensor]] = {
    frozenset({"in_proj", "conv", "out_proj"}): _short_convolution,
    frozenset({"in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", *_STATEFUL}): _gated_delta_net,
    frozenset({"in_proj_qkvz", "in_proj_ba", *_STATEFUL}): _gated_delta_net,
    frozenset({"in_proj", "D", *_STATEFUL}): _mamba2,
}
"""Each kind of recurrent layer, by the names of all its parts but its activation function. The probe checks a match."""


def _parts(module: torch.nn.Module) -> frozenset[str]:
    return frozenset({*module._modules, *module._parameters} - {"act"})


def recurrent_forward(layer: torch.nn.Module, shared: SharedPrefix) -> Callable[..., Tensor]:
    return partial(_FORWARDS[_parts(layer)], layer, shared)


def find_recurrent_layers(module: torch.nn.Module) -> list[torch.nn.Module]:
    return [part for part in module.modules() if _parts(part) in _FORWARDS]
