"""Scores of tokens that were sampled under a grammar, from the distribution that they were sampled from.

With A the tokens that the grammar allowed at a position:  log π_A(y) = log π(y) − log π(A).
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..samples import Sample
from ..text.chat import Chat
from ..text.matching import TokenSet

CHUNK_LOGITS = 2**24
"""The most logits that are held at once."""
FEW_TOKENS = 1024
"""Positions that allow at most this many are projected on those tokens alone."""
FEW_OPTIONS = 512
"""A position that allows more tokens is free text, and `label_smoothing` leaves it alone."""
Logits = Callable[[Tensor, Tensor | None], Tensor]
"""From row numbers, and token ids or None for all: the [rows, tokens] logits, divided by the temperature."""


def allowed_sets(chat: Chat, samples: Sequence[Sample]) -> dict[int, TokenSet]:
    """By position among the samples' generated tokens, for those that were confined."""
    found: dict[int, TokenSet] = {}
    offset = 0
    for sample in samples:
        generated = sample.generated if sample.confined else []
        for start, length, grammar in sample.confined:
            sets = chat.grammars.allowed_at(grammar, tuple(generated[start : start + length]))
            found.update(enumerate(sets, offset + start))
        offset += sample.length
    return found


def confine(
    logprobs: Tensor, entropy: Tensor | None, sets: dict[int, TokenSet], rows: np.ndarray, targets: np.ndarray,
    logits: Logits, vocabulary: int,
) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:  # fmt: skip
    """Renormalise the log-probabilities and entropies at the positions in `sets`.

    Also returns log π(A) and the mean of log π_A over A, which are 0 elsewhere.
    `rows` and `targets` give each position's row of `logits`, and its token.
    """
    device = logprobs.device
    choices = {(rows[at], allowed): targets[at] for at, allowed in sets.items() if allowed.count > 1}
    order = sorted(choices, key=lambda choice: choice[1].count)
    parts = [logprobs.new_zeros(3, 1)]  # For a forced token.
    for chunk in _chunks(order, vocabulary):
        numbers = {allowed: number for number, allowed in enumerate(dict.fromkeys(allowed for _, allowed in chunk))}
        masks = np.stack([allowed.mask(vocabulary) for allowed in numbers])
        tokens, columns = np.array([choices[choice] for choice in chunk]), None
        if chunk[-1][1].count <= FEW_TOKENS:
            columns = np.flatnonzero(masks.any(0))
            masks, tokens = masks[:, columns], np.searchsorted(columns, tokens)
        arrays = (
            np.array([row for row, _ in chunk]),
            tokens,
            masks[[numbers[allowed] for _, allowed in chunk]],
            columns,
        )
        tensors = (array if array is None else torch.from_numpy(array).to(device) for array in arrays)
        parts.append(checkpoint(_renormalised, logits, *tensors, use_reentrant=False, preserve_rng_state=False))

    column_of = {choice: column for column, choice in enumerate(order, 1)}
    positions = torch.tensor(list(sets), device=device)
    index = torch.tensor([column_of.get((rows[at], allowed), 0) for at, allowed in sets.items()], device=device)
    new_logprobs, new_entropy, new_mean = torch.cat(parts, 1).index_select(1, index)
    confined = logprobs.index_copy(0, positions, new_logprobs)
    entropy = None if entropy is None else entropy.index_copy(0, positions, new_entropy)
    return confined, entropy, logprobs - confined, torch.zeros_like(logprobs).index_copy(0, positions, new_mean)


def _chunks(order: list[tuple[int, TokenSet]], vocabulary: int) -> Iterator[list[tuple[int, TokenSet]]]:
    size, few = max(1, CHUNK_LOGITS // vocabulary), sum(allowed.count <= FEW_TOKENS for _, allowed in order)
    for part in (order[:few], order[few:]):
        yield from (part[start : start + size] for start in range(0, len(part), size))


def _renormalised(logits: Logits, rows: Tensor, tokens: Tensor, allowed: Tensor, columns: Tensor | None) -> Tensor:
    """[3, rows]: the log-probability of each row's token among the allowed ones, their entropy, and their mean."""
    logprobs = logits(rows, columns).masked_fill(~allowed, -torch.inf).log_softmax(-1)
    finite, counts = logprobs.masked_fill(~allowed, 0.0), allowed.sum(-1)
    entropy = -(logprobs.exp() * finite).sum(-1)
    mean = finite.sum(-1) / counts * (counts <= FEW_OPTIONS)
    return torch.stack([logprobs.gather(1, tokens[:, None])[:, 0], entropy, mean])
