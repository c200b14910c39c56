"""Eager decoding, without CUDA graphs. Rows with the same tokens so far are decoded as one sequence."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from ...scoring.network import Network
from ...scoring.projection_cache import ProjectionCache
from ...scoring.tree.switch import replaced
from .cascade import CascadeAttention, padded_tokens
from .draws import Drawn, Draws
from .linear_layers import PackedWeights
from .loop import Waiting, take
from .prefix_cache import PrefixCache

WORTH_PREPARING = 8
"""From this many new tokens on, it pays to repack weights."""


class EagerDecoder:
    def __init__(self, network: Network, rows: int, policy_count: int = 1) -> None:
        self.network, self.rows, self.policy_count = network, rows, policy_count
        self.reset()

    def reset(self) -> None:
        self.cache = PrefixCache(self.rows, self.policy_count)
        self.weights = PackedWeights(self.network, self.policy_count)

    @contextmanager
    def batch(self, draws: Draws) -> Iterator["_Batch"]:
        network = self.network
        with network.autocast():
            forwards = self.weights.forwards if draws.sampling.max_new_tokens >= WORTH_PREPARING else {}
            # Inference mode makes small calls cheaper, but autocast keeps no cast weights in it.
            with replaced(forwards), nullcontext() if network.bfloat16 else torch.inference_mode():
                yield _Batch(network, self.cache, draws, self.weights.proj_cache if forwards else None)


class _Batch:
    """A static batch: its rows start together, and waiting rows start when all have finished."""

    cascade: CascadeAttention

    def __init__(self, network: Network, cache: PrefixCache, draws: Draws, proj_cache: ProjectionCache | None) -> None:
        self.network, self.cache, self.draws, self.proj_cache = network, cache, draws, proj_cache
        self.sequence_of: dict[int, int] = {}

    def admit(self, waiting: Waiting) -> list[int]:
        if self.sequence_of:
            return []
        cache = self.cache
        taken = take(waiting, cache.rows, lambda paths: padded_tokens(paths) > cache.batch_tokens)
        prompts = [path for path, _ in taken]
        most = sum(len(path) + len(rows) * self.draws.sampling.max_new_tokens for path, rows in taken)
        if self.proj_cache and not self.proj_cache.reserve(most):
            self.proj_cache = None
        cache.make_room(prompts)
        self.hidden, slots, recurrent = cache.prefill(self.network, prompts, self.proj_cache)
        self.cascade = CascadeAttention(cache, prompts, slots, recurrent, self.draws.sampling.max_new_tokens)
        self.sequence_of = {row: seq for seq, (_, rows) in enumerate(taken) for row in rows}
        self.cache_rows = [self.proj_cache.find(prompt)[-1] for prompt in prompts] if self.proj_cache else []
        self.starts = {row: len(self.draws.completions[row].ids) for row in self.sequence_of}
        """How many of each row's tokens were part of its prefill."""
        return list(self.sequence_of)

    def step(self, rows: list[int]) -> list[Drawn]:
        if len(self.draws.completions[rows[0]].ids) > self.starts[rows[0]]:
            self._forward_last_tokens()
        return self.draws.from_logits(self.network.logits(self.hidden), rows, [self.sequence_of[row] for row in rows])

    def _forward_last_tokens(self) -> None:
        cascade, proj_cache = self.cascade, self.proj_cache
        next_tokens = [(seq, self.draws.completions[row].ids[-1]) for row, seq in self.sequence_of.items()]
        self.sequence_of = dict(zip(self.sequence_of, cascade.advance(next_tokens), strict=True))
        if proj_cache:
            branches = [branch for _, branch in sorted(set(zip(self.sequence_of.values(), next_tokens, strict=True)))]
            parents = [self.cache_rows[seq] for seq, _ in branches]
            self.cache_rows = proj_cache.allocate(parents, [token for _, token in branches])
        with self.network.on_tree(cascade):
            output = self.network.decode(cascade.positions, cascade, input_ids=cascade.tokens[None])
        self.hidden = output.last_hidden_state[0]

    def retire(self, rows: list[int]) -> None:
        completions = self.draws.completions
        self.cascade.finish({self.sequence_of.pop(row): completions[row].ids[self.starts[row] : -1] for row in rows})
        if not self.sequence_of:
            del self.cascade  # Before the next prompts are prefilled.
