"""The decoding loop, and the interface of the decoders that it drives."""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import islice
from typing import Protocol

from ...scoring.network import Network
from ...scoring.tree.layout import TokenPath
from .draws import Drawn, Draws

Waiting = deque[tuple[TokenPath, list[int]]]
"""Prompts in sorted order, each with the rows that continue it. No entry has more rows than a batch."""


class Batch(Protocol):
    """The rows that are being decoded."""

    def admit(self, waiting: Waiting) -> list[int]:
        """Take prompts from the front, as far as there is room, and prefill them. An empty batch takes at least one."""

    def step(self, rows: list[int]) -> list[Drawn]:
        """The next token of each running row."""

    def retire(self, rows: list[int]) -> None:
        """Drop these rows. Their keys and values may stay in the prefix cache, for a later turn."""


class Decoder(Protocol):
    """What one policy keeps between calls: its prefix cache, and its weights as prepared for decoding."""

    rows: int
    """The most sequences that it decodes at once."""

    def __init__(self, network: Network, rows: int, policy_count: int = 1) -> None:
        """`policy_count` decoders share the device's memory."""

    def reset(self) -> None:
        """Forget all that was computed from the weights, which may change before the next batch."""

    def batch(self, draws: Draws) -> AbstractContextManager[Batch]: ...


def decode(batch: Batch, waiting: Waiting, draws: Draws) -> None:
    """Decode every waiting row until it is finished, or until all running rows are at forced tokens.

    So no step is taken for forced tokens alone. They are appended at once, and the next prefill reads them.
    Rows that are paused leave in the same way, and resume from the prefix cache.
    """
    running: list[int] = []
    while waiting or running:
        running += batch.admit(waiting) if waiting else []
        draws.append(running, batch.step(running))
        staying = [row for row in running if not draws.is_decided(row)]
        staying = [] if all(map(draws.is_forced, staying)) or draws.should_pause() else staying
        if len(staying) < len(running):
            kept = set(staying)
            batch.retire(leaving := [row for row in running if row not in kept])
            draws.append_forced(leaving)
        running = staying


def take(waiting: Waiting, rows: int, too_long: Callable[[list[TokenPath]], bool]) -> list[tuple[TokenPath, list[int]]]:
    """Pop the longest run of entries that fits in `rows` rows and is not `too_long`, but at least one entry."""
    ahead = list(islice(waiting, rows))

    def too_large(count: int) -> bool:
        return sum(len(members) for _, members in ahead[:count]) > rows or too_long([path for path, _ in ahead[:count]])

    return [waiting.popleft() for _ in range(1 + bisect_right(range(2, len(ahead) + 1), False, key=too_large))]
