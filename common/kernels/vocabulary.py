"""From hidden states to log-probabilities and entropies, one tile of the vocabulary at a time."""

from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .matmul import compute_type, product, weight_gradient

CPU_TILE = 2**20
"""Logits per tile on a CPU, where a tile should stay in cache."""
KEPT_LOGITS = 2**27
"""Up to this many are kept for the backward pass on a CPU. The rest are computed again."""
GPU_VOCABULARY_CHUNK = 32768


class LogitTransform(NamedTuple):
    """What a model does to its logits: scale them, then soft-cap them to cap · tanh(logit / cap)."""

    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def of(cls, config: Any) -> "LogitTransform":
        """Read the config fields that TRL reads. The start-up probe catches a model that uses another."""
        scale = 1.0
        for name in ("logit_scale", "output_multiplier", "lm_head_multiplier", "logits_scaling"):
            if (value := getattr(config, name, None)) is not None:
                scale = 1 / value if name == "logits_scaling" and config.model_type != "hyperclovax" else value
                break
        return cls(scale, getattr(config, "final_logit_softcapping", None))

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits if self.scale == 1 else logits * self.scale
        return logits if self.cap is None else (logits / self.cap).tanh() * self.cap


def project(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    entropy: bool,
    transform: LogitTransform = LogitTransform(),  # noqa: B008
    support: Tensor | None = None,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Each target's log-probability, each position's entropy if asked, and whether the target is the likeliest.

    `support` has for each position the tokens, padded with -1, over which its log-probability is normalised.
    """
    width = GPU_VOCABULARY_CHUNK if hidden.is_cuda else min(len(weight), tile_width(hidden))
    if hidden.is_cpu and bias is None and transform.cap is None and support is None:
        keep = torch.is_grad_enabled() * KEPT_LOGITS // len(hidden)
        temperature /= transform.scale
        return _InPlace.apply(hidden.to(compute_type(weight)), weight, targets, temperature, width, entropy, keep)
    from trl.kernels.chunked_logprob import ChunkedLogProbFunction  # Slow to import.

    outputs = ("is_top1", "entropy") if entropy else ("is_top1",)
    found = ChunkedLogProbFunction.apply(
        hidden, weight, bias, targets, temperature, width, transform.cap, transform.scale, outputs, support
    )
    return found[0], found[1], found[4]


def tile_width(hidden: Tensor) -> int:
    return max(512, CPU_TILE // len(hidden))


def tiles(
    hidden: Tensor, weight: Tensor, temperature: float, width: int, first: int = 0
) -> Iterator[tuple[slice, Tensor]]:
    """Each tile's part of the vocabulary, and its logits in float32."""
    for start in range(first, len(weight), width):
        logits = product(hidden, weight[start : start + width]).float()
        yield slice(start, start + width), logits if temperature == 1 else logits.div_(temperature)


class _InPlace(torch.autograd.Function):
    """What TRL's kernel computes. Without Triton, that allocates a dozen temporaries for each tile."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        temperature: float,
        width: int,
        entropy: bool,
        keep: int,
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """The logits of up to `keep` tokens of the vocabulary are kept.

        Under a frozen head ∂ log p(y) / ∂h is W[y] − E[W], so the backward pass needs only that mean, and no logits.
        """
        by_mean = ctx.needs_input_grad[0] and not (ctx.needs_input_grad[1] or entropy)
        ctx.kept, weighted = [], torch.zeros_like(hidden, dtype=torch.float32) if by_mean else None
        peak = hidden.new_full((len(hidden), 1), -torch.inf, dtype=torch.float32)
        total, moment, chosen = torch.zeros_like(peak), torch.zeros_like(peak), torch.zeros_like(peak)
        for part, logits in tiles(hidden, weight, temperature, width):
            columns = targets[:, None] - part.start
            chosen = chosen.where(columns < 0, logits.gather(1, columns.clamp(0, logits.shape[1] - 1)))
            before, peak = peak, torch.maximum(peak, logits.amax(1, keepdim=True))
            keeps = part.stop <= keep and not by_mean
            decay, mass = (before - peak).exp(), (logits - peak if entropy or keeps else logits.sub_(peak)).exp_()
            ctx.kept += [(part, logits)] * keeps
            total = total * decay + mass.sum(1, keepdim=True)
            if weighted is not None:
                weighted.mul_(decay).add_(product(mass.to(hidden.dtype), weight[part].T))
            if entropy:
                moment = moment * decay + mass.mul_(logits).sum(1, keepdim=True)
        log_z = peak + total.log()
        mean_logit = moment / total
        ctx.save_for_backward(hidden, weight, targets, log_z, mean_logit)
        ctx.temperature, ctx.width = temperature, width
        ctx.mean_weight = None if weighted is None else weighted.div_(total)
        ctx.set_materialize_grads(False)
        entropies = (log_z - mean_logit)[:, 0] if entropy else None
        return (chosen - peak - total.log())[:, 0], entropies, (chosen == peak)[:, 0]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        """∂ log p(y) / ∂z = 1[y] − p, and ∂H / ∂z = −p · (z − E[z])."""
        hidden, weight, targets, log_z, mean_logit = ctx.saved_tensors
        on_logprob = torch.zeros_like(log_z) if grads[0] is None else grads[0][:, None]
        on_logprob = on_logprob / ctx.temperature
        to_hidden = on_logprob * weight[targets]
        if ctx.mean_weight is not None:
            return to_hidden.sub_(on_logprob * ctx.mean_weight), None, None, None, None, None, None
        to_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        kept, ctx.kept = ctx.kept, []  # They are overwritten below.
        for part, logits in chain(kept, tiles(hidden, weight, ctx.temperature, ctx.width, len(kept) * ctx.width)):
            factor = -on_logprob
            if grads[1] is not None:
                factor = (mean_logit - logits).mul_(grads[1][:, None] / ctx.temperature).sub_(on_logprob)
            to_logits = logits.sub_(log_z).exp_().mul_(factor).to(hidden.dtype)
            to_hidden += product(to_logits, weight[part].T)
            if to_weight is not None:
                to_weight[part] = weight_gradient(to_logits, hidden, weight[part])
        if to_weight is not None:
            to_weight.index_add_(0, targets, (on_logprob * hidden).to(weight.dtype))
        return to_hidden, to_weight, None, None, None, None, None
