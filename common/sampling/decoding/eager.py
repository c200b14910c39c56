"""The decoder that launches each step's kernels itself: rows that have drawn the same tokens are decoded as one."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from ...scoring.network import Network
from ...scoring.reuse import Reuse
from ...scoring.tree.switch import replaced
from .draws import Drawn, Draws
from .lanes import Lanes, tier_tokens
from .linear_layers import Products
from .loop import Waiting, take
from .prefix_cache import PrefixCache

WORTH_PREPARING = 8
"""From this many new tokens on, it pays to repack weights."""


class EagerDecoder:
    def __init__(self, network: Network, rows: int, sharers: int = 1) -> None:
        self.network, self.rows, self.sharers = network, rows, sharers
        self.reset()

    def reset(self) -> None:
        self.cache, self.products = PrefixCache(self.rows, self.sharers), Products(self.network, self.sharers)

    @contextmanager
    def batch(self, draws: Draws) -> Iterator["_Batch"]:
        network = self.network
        with network.autocast():
            forwards = self.products.forwards if draws.sampling.max_new_tokens >= WORTH_PREPARING else {}
            # Inference mode makes small calls cheaper, but autocast keeps no cast weights in it.
            with replaced(forwards), nullcontext() if network.bfloat16 else torch.inference_mode():
                yield _Batch(network, self.cache, draws, self.products.reuse if forwards else None)


class _Batch:
    """Its rows start together, and the next ones wait until the last has finished."""

    lanes: Lanes

    def __init__(self, network: Network, cache: PrefixCache, draws: Draws, reuse: Reuse | None) -> None:
        self.network, self.cache, self.draws, self.reuse = network, cache, draws, reuse
        self.lane_of: dict[int, int] = {}

    def admit(self, waiting: Waiting) -> list[int]:
        if self.lane_of:
            return []
        cache = self.cache
        taken = take(waiting, cache.rows, lambda paths: tier_tokens(paths) > cache.batch_tokens)
        prompts = [path for path, _ in taken]
        if self.reuse and not self.reuse.takes(self.network.weights_mark()):
            self.reuse = None
        cache.make_room(prompts)
        self.hidden, places, carried = cache.read(self.network, prompts, self.reuse)
        self.lanes = Lanes(cache, prompts, places, carried, self.draws.sampling.max_new_tokens)
        self.lane_of = {row: lane for lane, (_, rows) in enumerate(taken) for row in rows}
        self.kept = [self.reuse.find(prompt)[-1] for prompt in prompts] if self.reuse else []
        return list(self.lane_of)

    def step(self, rows: list[int]) -> list[Drawn]:
        if self.draws.completions[rows[0]].ids:
            self._read_last_tokens()
        return self.draws.from_logits(self.network.logits(self.hidden), rows, [self.lane_of[row] for row in rows])

    def _read_last_tokens(self) -> None:
        lanes, reuse = self.lanes, self.reuse
        going = [(lane, self.draws.completions[row].ids[-1]) for row, lane in self.lane_of.items()]
        self.lane_of = dict(zip(self.lane_of, lanes.advance(going), strict=True))
        if reuse:
            branches = [branch for _, branch in sorted(set(zip(self.lane_of.values(), going, strict=True)))]
            self.kept = reuse.expect([self.kept[lane] for lane, _ in branches], [token for _, token in branches])
        with self.network.on_tree(lanes):
            self.hidden = self.network.decode(lanes.positions, lanes, input_ids=lanes.tokens[None]).last_hidden_state[0]

    def retire(self, rows: list[int]) -> None:
        self.lanes.finish({self.lane_of.pop(row): self.draws.completions[row].ids[:-1] for row in rows})
        if not self.lane_of:
            del self.lanes  # Before the next prompts are read.
