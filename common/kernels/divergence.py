"""The KL divergence between two heads' distributions on a CPU, one tile of the vocabulary at a time."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .matmul import compute_type, product, weight_gradient
from .vocabulary import tile_width, tiles

Side = tuple[Tensor, Tensor, float]
"""Hidden states, a head's weight, and the factor on its logits."""


def tiled_kl(hidden: Tensor, weight: Tensor, scale: float, theirs: Side) -> Tensor:
    """KL(softmax(scale · hidden·Wᵀ) ‖ theirs) for each row. `theirs` gets no gradient."""
    their_hidden, their_weight, their_scale = theirs
    theirs = their_hidden.to(compute_type(their_weight)), their_weight, their_scale
    return _TiledKL.apply(hidden.to(compute_type(weight)), weight, scale, theirs)


def _both(ours: Side, theirs: Side) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each tile's part of the vocabulary, and each side's logits there."""
    first, second = (tiles(hidden, weight, 1 / scale, tile_width(hidden)) for hidden, weight, scale in (ours, theirs))
    return ((part, logits, their_logits) for (part, logits), (_, their_logits) in zip(first, second, strict=True))


def _exponentiate(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Turn logits into unnormalised probabilities in place. Returns their sum, and the logits' log-sum-exp."""
    peak = logits.amax(1)
    total = logits.sub_(peak[:, None]).exp_().sum(1)
    return total, peak.double() + total.double().log()


class _TiledKL(torch.autograd.Function):
    """What TRL's kernel computes. Without Triton, that makes dozens of passes over each of its large tiles.

    With logits x and y, KL = E[x − y] − log Z(x) + log Z(y), and ∂KL / ∂x = p · (x − y − E[x − y]). So both are
    exactly zero where the two models agree, and Adam finds no rounding noise to amplify.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, scale: float, theirs: Side) -> Tensor:
        by_tile = []
        for _, logits, their_logits in _both((hidden, weight, scale), theirs):
            gaps = logits - their_logits
            total, log_z = _exponentiate(logits)
            by_tile.append((gaps.mul_(logits).sum(1) / total, log_z, _exponentiate(their_logits)[1]))
        gaps, log_zs, their_log_zs = map(torch.stack, zip(*by_tile, strict=True))
        mean_gap, log_z = (log_zs.softmax(0) * gaps).sum(0), log_zs.logsumexp(0)
        ctx.save_for_backward(hidden, weight, mean_gap.float()[:, None], log_z.float()[:, None])
        ctx.scale, ctx.theirs = scale, theirs
        return (mean_gap - log_z + their_log_zs.logsumexp(0)).float()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, mean_gap, log_z = ctx.saved_tensors
        to_hidden, factor = torch.zeros_like(hidden, dtype=torch.float32), ctx.scale * gradient[:, None]
        to_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        for part, logits, their_logits in _both((hidden, weight, ctx.scale), ctx.theirs):
            gaps = torch.sub(logits, their_logits, out=their_logits).sub_(mean_gap)
            to_logits = logits.sub_(log_z).exp_().mul_(gaps).mul_(factor).to(hidden.dtype)
            to_hidden += product(to_logits, weight[part].T)
            if to_weight is not None:
                to_weight[part] = weight_gradient(to_logits, hidden, weight[part])
        return to_hidden, to_weight, None, None
