"""What a model's layers call in place of their stock attention and recurrence, when sequences share prefixes."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from torch import Tensor

ScanStep = Callable[[Tensor, Tensor, Tensor | None], tuple[Tensor, Tensor]]
"""From [rows, length, features] padded with zeros, each row's state and each row's length: outputs and new states.

Decoding gives no lengths: each row has one token, and the state may be changed in place.
"""


class AttentionOptions(NamedTuple):
    """How one layer computes attention."""

    scale: float
    window: int | None = None
    """The size of the sliding window, which includes the query's token."""
    sinks: Tensor | None = None
    """Attention sinks: for each head, the score of an extra key whose value is zero."""
    cap: float | None = None
    """Soft-capping: scores become cap · tanh(score / cap)."""

    @property
    def plain(self) -> bool:
        return self.sinks is None and not self.cap


class SharedPrefix(Protocol):
    """The context of one forward pass over an unpadded row of tokens. It knows which tokens precede each."""

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """Attention of each token over its ancestors and itself. All tensors are [tokens, heads, dim]."""

    def scan(self, module: Any, step: ScanStep, x: Tensor, empty: Tensor) -> Tensor:
        """Run the recurrence `step` along every sequence, from the initial state `empty`. `x` is [tokens, features]."""
