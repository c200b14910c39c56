"""`engine=graphs`: a decoding step with fixed shapes and addresses, captured once as a CUDA graph and then replayed.

The prefix cache serves as a paged KV cache, and each sequence has a row in a table of its slots. So sequences share
a prefix without copying it, a later turn finds its history, and a finished sequence's row goes to a waiting one.
A step samples each sequence's token from its last hidden state, and then runs the decoder on that token.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...kernels.gpu.attention import paged_attention
from ...scoring.network import Network
from ...scoring.tree.interface import AttentionOptions, ScanStep
from ...scoring.tree.layout import TokenPath, stacked
from ...scoring.tree.switch import replaced
from ...text.matching import TokenSet
from .capture import Replay, capture
from .draws import Drawn, Draws, Restriction, draw, mask_of
from .loop import Waiting, take
from .prefix_cache import PrefixCache
from .static_weights import StaticWeights

SMALLEST_BATCH = 8
"""Batches are padded to a power of two, from this one on."""
REFILL_SHARE = 1 / 4
"""A prefill takes as long as many steps, so it waits until this share of the batch is free."""
HEADROOM = 1.25
"""The pool and the table grow to this multiple of what is needed, because growing discards the graphs."""


class StepShape(NamedTuple):
    """What is fixed in one captured graph. Everything else that differs between steps is in a buffer."""

    size: int
    greedy: bool
    top_k: int
    nucleus: bool


@dataclass
class _Sequence:
    table_row: int
    """Its row in the slot table and in the other buffers."""
    prompt: TokenPath
    slots: list[int]
    """The KV cache slots of the prompt's tokens and of those sampled so far."""
    position: int
    """The position of the next token."""


class GraphDecoder:
    """Its buffers have a row for each of `rows` sequences, and a last one for padding."""

    def __init__(self, network: Network, rows: int, policy_count: int = 1, check_sync: bool = False) -> None:
        self.network, self.rows, self.check_sync = network, rows, check_sync
        self.cache, self.weights = PrefixCache(rows, policy_count), StaticWeights(network)
        vocabulary, width = network.base.get_output_embeddings().weight.shape
        zeros = partial(torch.zeros, device=network.device)
        self.table = zeros(rows + 1, 1, dtype=torch.int32)
        self.hidden = zeros(rows + 1, width, dtype=self.weights.dtype)
        self.allowed = zeros(rows + 1, vocabulary, dtype=torch.bool)
        """The tokens that each sequence may sample next."""
        self.states: dict[Any, Tensor] = {}
        """Each recurrent layer's state."""
        self._graphs: dict[StepShape, tuple[Tensor, Replay]] = {}
        """The captured graphs, each with its input buffer."""
        self._addresses: tuple = ()
        self._stale = True

    def reset(self) -> None:
        self.cache.clear()
        self._stale = True

    @contextmanager
    def batch(self, draws: Draws) -> Iterator["_Batch"]:
        if self._stale and self.weights.refresh():
            self._graphs.clear()
        self._stale = False
        with replaced(self.weights.forwards):
            yield _Batch(self, draws)

    def reserve(self, tokens: int, length: int) -> None:
        """Make room for so many more tokens, in sequences of up to `length`."""
        self.cache.reserve(self.cache.size + tokens + 1, HEADROOM)  # Padding writes to the first free slot.
        if length > self.table.shape[1]:
            self.table = torch.nn.functional.pad(self.table, (0, int(HEADROOM * length) - self.table.shape[1]))
        addresses = tuple((x.data_ptr(), x.shape) for x in (self.table, *self.cache.tensors()))
        if addresses != self._addresses:
            self._addresses = addresses
            self._graphs.clear()

    def run(self, shape: StepShape, inputs: np.ndarray) -> list[list[float]]:
        """One step, with one transfer to the device before it and one back after it."""
        values = torch.from_numpy(inputs)
        if shape not in self._graphs:
            # Capturing first runs the step for real, so it is given the last column, which is padding, for every row.
            buffer = values[:, -1:].repeat(1, shape.size).to(self.network.device)
            others = [replay for _, replay in self._graphs.values()]
            self._graphs[shape] = buffer, capture(partial(self.step, shape, buffer), others, self.check_sync)
        buffer, replay = self._graphs[shape]
        buffer.copy_(values[:, :-1].contiguous(), non_blocking=True)
        return replay().cpu().tolist()

    def step(self, shape: StepShape, inputs: Tensor) -> Tensor:
        """From `inputs`, [8, size], the rows' tokens, log-probabilities and entropies, with no host sync."""
        network, integers, numbers = self.network, inputs[:4].long(), inputs[4:, :, None].float()
        (table_rows, lengths, slots, positions), (uniforms, confined, temperature, top_p) = integers, numbers
        # A cast that autocast had kept would go on giving the weights as they were at capture.
        with torch.autocast(network.device.type, torch.bfloat16, network.bfloat16, cache_enabled=False):
            tokens, logprobs, entropies = draw(
                network.logits(self.hidden.index_select(0, table_rows)),
                None if shape.greedy else uniforms,
                temperature,
                shape.top_k,
                top_p if shape.nucleus else None,
                self.allowed.index_select(0, table_rows),
                confined > 0,
            )
            self.table.view(-1).index_copy_(0, table_rows * self.table.shape[1] + lengths - 1, slots.int())
            attention = _PagedAttention(self, table_rows, lengths, slots)
            with network.on_tree(attention):
                positions = positions.expand(3, -1) if network.vision.on_grid else positions
                hidden = network.decode(positions, attention, input_ids=tokens.view(1, -1)).last_hidden_state[0]
        self.hidden.index_copy_(0, table_rows, hidden.to(self.hidden.dtype))
        return torch.stack([tokens[:, 0].float(), logprobs[:, 0], entropies])


class _PagedAttention(NamedTuple):
    """The `SharedPrefix` of one step: attention over the paged KV cache."""

    decoder: GraphDecoder
    table_rows: Tensor
    lengths: Tensor
    slots: Tensor

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        keys, values = self.decoder.cache.kv[module]
        keys.index_copy_(0, self.slots, key)
        values.index_copy_(0, self.slots, value)
        return paged_attention(query, keys, values, self.decoder.table, self.table_rows, self.lengths, *options)

    def scan(self, module: Any, step: ScanStep, x: Tensor, empty: Tensor) -> Tensor:
        states = self.decoder.states[module]
        output, state = step(x[:, None], states.index_select(0, self.table_rows), None)
        states.index_copy_(0, self.table_rows, state.to(states.dtype))
        return output[:, 0]


class _Batch:
    """Continuous batching on the host: each sequence's table row and KV cache slots."""

    def __init__(self, decoder: GraphDecoder, draws: Draws) -> None:
        self.decoder, self.cache, self.draws = decoder, decoder.cache, draws
        self.running: dict[int, _Sequence] = {}
        self.free = list(range(decoder.rows))
        self.restrictions: dict[int, Restriction] = {}
        """By table row, what its row of `allowed` stands for."""
        self.has_room = True
        """Whether rows have finished since the last prompts were admitted or turned away."""

    def admit(self, waiting: Waiting) -> list[int]:
        decoder, cache, most = self.decoder, self.cache, self.draws.sampling.max_new_tokens
        if not self.has_room or len(self.free) < max(len(waiting[0][1]), REFILL_SHARE * decoder.rows):
            return []
        sequences, self.has_room = list(self.running.values()), False
        room = cache.batch_tokens - len({slot for s in sequences for slot in s.slots[: len(s.prompt)]})
        if room <= 0:
            return []
        taken = take(waiting, len(self.free), lambda paths: cache.new_tokens(paths) > room)
        prompts = [path for path, _ in taken]
        moved = cache.make_room(prompts, [np.array(sequence.slots) for sequence in sequences])
        for sequence, slots in zip(sequences, moved, strict=True):
            sequence.slots = slots.tolist()
        with decoder.network.autocast():
            hidden, slots_of, states_of = cache.prefill(decoder.network, prompts, None)
        prompt_of = {row: number for number, (_, rows) in enumerate(taken) for row in rows}
        for row, number in prompt_of.items():
            path = prompts[number]
            self.running[row] = _Sequence(self.free.pop(0), path, slots_of[number].tolist(), path.positions.max() + 1)

        table_rows, numbers = self._table_rows(list(prompt_of)), self._upload(list(prompt_of.values()))
        decoder.hidden.index_copy_(0, table_rows, hidden.index_select(0, numbers).to(decoder.hidden.dtype))
        for module, state in states_of[0].items():
            if module not in decoder.states:
                decoder.states[module] = state.new_zeros(decoder.rows + 1, *state.shape)
            states = torch.stack([states[module] for states in states_of]).index_select(0, numbers)
            decoder.states[module].index_copy_(0, table_rows, states)
        left = sum(most - len(self.draws.completions[row].ids) for row in self.running)
        decoder.reserve(left, max(map(len, prompts)) + most)
        table = self._upload(stacked([np.array(sequence.slots) for sequence in self.running.values()])).int()
        decoder.table[:, : table.shape[1]].index_copy_(0, self._table_rows(list(self.running)), table)
        return list(prompt_of)

    def step(self, rows: list[int]) -> list[Drawn]:
        sampling, cache = self.draws.sampling, self.cache
        self._write_masks(rows)
        size = min(max(SMALLEST_BATCH, 1 << (len(rows) - 1).bit_length()), self.decoder.rows)
        columns = []
        for slot, (row, uniform) in enumerate(zip(rows, self.draws.uniforms(rows), strict=True), cache.size):
            sequence = self.running[row]
            sequence.slots.append(slot)
            confined = isinstance(self.restrictions[sequence.table_row], TokenSet)
            columns.append((sequence.table_row, len(sequence.slots), slot, sequence.position, uniform, confined))
            sequence.position += 1
        cache.size += len(rows)
        columns += [(self.decoder.rows, 1, cache.size, 0, 1.0, False)] * (size + 1 - len(rows))
        inputs = np.empty((8, size + 1))
        inputs[:6], inputs[6], inputs[7] = np.transpose(columns), sampling.temperature or 1.0, sampling.top_p
        shape = StepShape(size, not sampling.temperature, sampling.top_k, sampling.top_p < 1)
        tokens, logprobs, entropies = self.decoder.run(shape, inputs)
        return list(map(Drawn, map(int, tokens[: len(rows)]), logprobs, entropies))

    def retire(self, rows: list[int]) -> None:
        self.has_room = True
        for row in rows:
            sequence = self.running.pop(row)
            self.free.append(sequence.table_row)
            sampled = self.draws.completions[row].ids[len(sequence.prompt) - len(sequence.slots) :]
            path, slots = sequence.prompt.extended(sampled), np.array(sequence.slots)
            self.cache.insert(path, slots)
            states = {module: x[sequence.table_row] for module, x in self.decoder.states.items()}
            self.cache.save_snapshot(path, slots, states)

    def _write_masks(self, rows: list[int]) -> None:
        """Upload the masks of allowed tokens that have changed."""
        changed = [
            row for row in rows if self.restrictions.get(self.running[row].table_row) is not self.draws.restriction(row)
        ]
        if changed:
            restrictions, allowed = list(map(self.draws.restriction, changed)), self.decoder.allowed
            self.restrictions.update(zip((self.running[row].table_row for row in changed), restrictions, strict=True))
            numbers = {restriction: number for number, restriction in enumerate(dict.fromkeys(restrictions))}
            masks = self._upload(np.stack([mask_of(restriction, allowed.shape[1]) for restriction in numbers]))
            index = self._upload([numbers[restriction] for restriction in restrictions])
            allowed.index_copy_(0, self._table_rows(changed), masks.index_select(0, index))

    def _table_rows(self, rows: list[int]) -> Tensor:
        return self._upload([self.running[row].table_row for row in rows])

    def _upload(self, values: Any) -> Tensor:
        return torch.from_numpy(np.asarray(values)).to(self.decoder.network.device, non_blocking=True)
