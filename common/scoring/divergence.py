"""Next-token distributions at a pack's generated tokens, and the KL divergence between two models' distributions."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..kernels.divergence import tiled_kl
from ..kernels.vocabulary import LogitTransform
from ..text.matching import TokenSet
from .confined import CHUNK_LOGITS, FEW_TOKENS


class Head(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    transform: LogitTransform


@dataclass(frozen=True)
class Distribution:
    """On the token tree it is kept as hidden states and the output head, so that no logits are stored."""

    states: Tensor
    """[rows, hidden]. Without a `head`, the log-probabilities themselves: [rows, vocabulary]."""
    rows: np.ndarray
    """Each generated token's row."""
    temperature: float
    head: Head | None = None

    @property
    def size(self) -> int:
        return len(self.head.weight) if self.head else self.states.shape[1]

    def logits(self, rows: Tensor, tokens: Tensor | None = None) -> Tensor:
        """[rows, tokens], divided by the temperature. None stands for all tokens."""
        if self.head is None:
            return self.states[rows] if tokens is None else self.states[rows[:, None], tokens]
        weight, bias = (x if x is None or tokens is None else x.index_select(0, tokens) for x in self.head[:2])
        logits = F.linear(self.states.index_select(0, rows).to(weight.dtype), weight, bias)  # type: ignore[arg-type,union-attr]
        return self.head.transform(logits.float()) / self.temperature

    def columns(self, tokens: Tensor | slice) -> "Distribution":
        """Over these tokens, in this order."""
        if self.head is None:
            return replace(self, states=self.states[:, tokens])
        weight, bias, transform = self.head
        return replace(self, head=Head(weight[tokens], None if bias is None else bias[tokens], transform))


def chunks(sets: Sequence[TokenSet | None], vocabulary: int) -> Iterator[tuple[list[int], Tensor, Tensor | None]]:
    """Split positions by their allowed tokens, where None allows all. Forced positions are left out.

    Yields a chunk's positions, their masks, and the tokens that the masks are over: None for the whole vocabulary.
    """
    counts = [allowed.count if allowed else vocabulary for allowed in sets]
    size, everything = max(1, CHUNK_LOGITS // vocabulary), np.ones(vocabulary, dtype=bool)
    for few in (True, False):
        positions = [at for at, count in enumerate(counts) if count > 1 and (count <= FEW_TOKENS) == few]
        for start in range(0, len(positions), size):
            chunk = positions[start : start + size]
            masks = np.stack([allowed.mask(vocabulary) if (allowed := sets[at]) else everything for at in chunk])
            tokens = np.flatnonzero(masks.any(0))
            yield chunk, torch.from_numpy(masks[:, tokens] if few else masks), torch.from_numpy(tokens) if few else None


def divergence(ours: Distribution, theirs: Distribution, sets: Mapping[int, TokenSet]) -> Tensor:
    """KL(ours ‖ theirs) at each generated token. At the positions in `sets`, both are renormalised on those tokens."""
    if ours.size != theirs.size:  # Models with one tokenizer may pad their heads to different sizes.
        shared = slice(min(ours.size, theirs.size))
        ours, theirs = ours.columns(shared), theirs.columns(shared)
    cases = list(zip(ours.rows.tolist(), theirs.rows.tolist(), map(sets.get, range(len(ours.rows))), strict=True))
    distinct, device = list(dict.fromkeys(cases)), ours.states.device
    done: list[tuple] = []
    parts = [torch.zeros(1, device=device)]  # For a forced token.

    def rows_of(chosen: list[tuple]) -> Tensor:
        done.extend(chosen)
        return torch.tensor([case[:2] for case in chosen], device=device).T

    if ours.head and theirs.head and (free := [case for case in distinct if case[2] is None]):
        our_rows, their_rows = rows_of(free)
        our_states, their_states = ours.states.index_select(0, our_rows), theirs.states[their_rows]
        parts.append(_free_kl(our_states, ours.head, their_states, theirs.head, ours.temperature))
        distinct = [case for case in distinct if case[2] is not None]
    for chunk, masks, tokens in chunks([case[2] for case in distinct], ours.size):
        inputs = (
            *rows_of([distinct[at] for at in chunk]),
            masks.to(device),
            None if tokens is None else tokens.to(device),
        )
        parts.append(checkpoint(_masked_kl, ours, theirs, *inputs, use_reentrant=False, preserve_rng_state=False))
    places = {case: place for place, case in enumerate(done, 1)}
    return torch.cat(parts).index_select(0, torch.tensor([places.get(case, 0) for case in cases], device=device))


def _free_kl(states: Tensor, head: Head, their_states: Tensor, their_head: Head, temperature: float) -> Tensor:
    if states.is_cpu and all(side.bias is None and side.transform.cap is None for side in (head, their_head)):
        theirs = their_states, their_head.weight, their_head.transform.scale / temperature
        return tiled_kl(states, head.weight, head.transform.scale / temperature, theirs)
    from trl.kernels.chunked_divergence import ChunkedDivergenceFunction  # Slow to import.

    both = (states, *head[:2], their_states, *their_head[:2])
    return ChunkedDivergenceFunction.apply(*both, 1.0, temperature, *head.transform, *their_head.transform)[0]


def _masked_kl(
    ours: Distribution, theirs: Distribution, our_rows: Tensor, their_rows: Tensor, masks: Tensor, tokens: Tensor | None
) -> Tensor:
    log_p, log_q = (
        side.logits(rows, tokens).masked_fill(~masks, -torch.inf).log_softmax(-1)
        for side, rows in ((ours, our_rows), (theirs, their_rows))
    )
    return (log_p.exp() * (log_p - log_q).masked_fill(~masks, 0.0)).sum(-1)
