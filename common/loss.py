"""Losses as named per-token terms. The core owns their normalisation:

    loss = Σ_terms weight · Σ_samples Σ_tokens w·value / Σ_samples d

where a term's `share` gives each sample's token weights w and its part d of the denominator. Shares do
not depend on the forward pass, so denominators are global per optimiser step, and a sample whose w is
zero in every term is never scored.

Only tensor methods are used here, so that importing a recipe does not import torch.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Literal

import numpy as np

from .metrics import Tally
from .samples import Sample
from .settings import Settings
from .system.errors import RunError, suggest

if TYPE_CHECKING:
    from torch import Tensor

Share = Callable[[Sample], tuple[np.ndarray, float]]
Need = Literal["entropy", "reference", "divergence", "teacher", "allowed_mass", "allowed_mean"]
MAX_LOG_RATIO = 40.0
"""Keeps exp() finite, so that a token with zero weight can never turn a gradient into NaN."""


@dataclass
class Scores:
    """One pack's generated tokens, sample after sample. Every tensor has shape [tokens]."""

    samples: list[Sample]
    logprobs: Tensor
    old_logprobs: Tensor
    """Under the weights that made the rollout, in the training context."""
    correction: Tensor | float = 1.0
    """Trainer over sampler probability, capped."""
    extras: dict[Need, Tensor] = field(default_factory=dict)
    """What the terms asked for: entropies, reference log-probabilities, exact KL(π ‖ π_ref) and KL(π ‖ teacher),
    log π(A)."""
    tally: Tally = field(default_factory=Tally)
    known: Collection[str] = ()
    """The names in `values` of the run's other samples."""

    def gather(self, read: Callable[[Sample], np.ndarray | None]) -> Tensor:
        """Line a per-sample array up with the tokens. A sample without one gives zeros."""
        arrays = [np.zeros(s.length) if (array := read(s)) is None else array for s in self.samples]
        return self.logprobs.new_tensor(np.concatenate(arrays))

    def __getitem__(self, name: str) -> Tensor:
        if name not in (known := {*self.known, *(key for sample in self.samples for key in sample.values)}):
            nearest = suggest(name, sorted(known)) if known else "Set it in `rollout` or `credit`."
            raise RunError(f"The loss reads scores['{name}'], but no sample has that in its `values`. {nearest}")
        return self.gather(lambda sample: sample.values.get(name))

    @property
    def advantages(self) -> Tensor:
        return self.gather(lambda sample: sample.advantages)

    def spans(self, level: str) -> Tensor:
        """A number per token, equal within one sequence or one segment and distinct between them."""
        numbers, start = [], 0
        for sample in self.samples:
            segments = segments_of(sample) if level == "segment" else np.zeros(sample.length, dtype=int)
            numbers.append(segments + start)
            start += segments.max() + 1
        return self.logprobs.new_tensor(np.concatenate(numbers)).long()

    def track(self, name: str, values: Tensor) -> None:
        """Log the mean of `values` over the step."""
        self.tally.add(name, values.detach().sum().item(), values.numel())


class Role(Enum):
    """What a term is for. A method that changes another's loss goes by this, never by the term's name."""

    POLICY = auto()
    """Learns from the rewards."""
    ANCHOR = auto()
    """Holds the model near the reference."""
    REGULARISER = auto()
    SUPERVISED = auto()
    """Learns from targets or from a teacher, so it teaches in a tied group too."""


@dataclass(frozen=True)
class Term:
    name: str
    value: Callable[[Scores], Tensor]
    """The loss of each token."""
    share: Share
    """How tokens are averaged, such as `by_token`."""
    weight: float = 1.0
    needs: tuple[Need, ...] = ()
    role: Role = Role.POLICY


def segments_of(sample: Sample) -> np.ndarray:
    return np.zeros(sample.length, dtype=int) if sample.segments is None else sample.segments


def by_token(sample: Sample) -> tuple[np.ndarray, float]:
    return np.ones(sample.length), sample.length


def by_sequence(sample: Sample) -> tuple[np.ndarray, float]:
    return np.full(sample.length, 1 / sample.length), 1


def by_segment(sample: Sample) -> tuple[np.ndarray, float]:
    segments = segments_of(sample)
    sizes = np.bincount(segments)
    return 1 / sizes[segments], float(np.count_nonzero(sizes))


def averaged(settings: Settings) -> Share:
    """The share that the setting `average` names."""
    if settings.average == "fixed":
        return lambda sample: (np.ones(sample.length), settings.max_new_tokens)
    return {"token": by_token, "sequence": by_sequence, "segment": by_segment}[settings.average]


def only(applies: Callable[[Sample], bool], share: Share) -> Share:
    """Leave other samples out of a term, and out of its denominator."""
    return lambda sample: share(sample) if applies(sample) else (np.zeros(sample.length), 0)


def masked(share: Share, mask: Callable[[Sample], np.ndarray]) -> Share:
    """Zero some tokens' weights and keep the denominator."""

    def result(sample: Sample) -> tuple[np.ndarray, float]:
        weights, count = share(sample)
        return weights * mask(sample), count

    return result


def span_mean(values: Tensor, spans: Tensor) -> Tensor:
    """Replace each value by the mean over its span."""
    sizes = spans.bincount()
    return values.new_zeros(len(sizes)).index_add(0, spans, values)[spans] / sizes[spans]


def clipped_objective(ratio: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    """min(ρA, clip(ρ, 1 − low, 1 + high)·A)."""
    return (ratio * advantages).minimum(ratio.clamp(1 - low, 1 + high) * advantages)


def soft_objective(ratio: Tensor, advantages: Tensor, positive: float, negative: float) -> Tensor:
    """SAPO: σ(τ(ρ − 1))·(4/τ)·A, where τ goes by the sign of A."""
    temperature = advantages.new_full(advantages.shape, positive).where(advantages > 0, negative)
    return (temperature * (ratio - 1)).sigmoid() * 4 / temperature * advantages


def sampled_kl(logprobs: Tensor, reference: Tensor) -> Tensor:
    """e^d − d − 1 with d = log π_ref − log π."""
    gap = (reference - logprobs).clamp(max=MAX_LOG_RATIO)
    return gap.exp() - gap - 1


def policy_term(settings: Settings, share: Share) -> Term:
    low, high = settings.clip_low, settings.clip_high

    def value(scores: Scores) -> Tensor:
        log_ratio = scores.logprobs - scores.old_logprobs
        if settings.ratio != "token":
            log_ratio = span_mean(log_ratio, scores.spans(settings.ratio))
        ratio, advantages = log_ratio.clamp(max=MAX_LOG_RATIO).exp(), scores.advantages
        if settings.objective == "cispo":  # sg(min(ρ, cap))·A·log π
            scores.track("clipped", (ratio > settings.cispo_cap)[advantages != 0])
            return -ratio.clamp(max=settings.cispo_cap).detach() * advantages * scores.logprobs * scores.correction
        if settings.objective == "sapo":
            return -soft_objective(ratio, advantages, *settings.sapo_temperatures) * scores.correction
        clipped = ((ratio < 1 - low) & (advantages < 0)) | ((ratio > 1 + high) & (advantages > 0))
        scores.track("clipped", clipped[advantages != 0])
        return -clipped_objective(ratio, advantages, low, high) * scores.correction

    credited = masked(share, lambda sample: np.asarray(sample.advantages != 0))
    return Term("policy", value, only(lambda sample: sample.compared, credited))


def kl_term(weight: float, share: Share) -> Term:
    return Term(
        "kl",
        lambda scores: sampled_kl(scores.logprobs, scores.extras["reference"]),
        only(lambda sample: sample.compared, share),
        weight,
        needs=("reference",),
        role=Role.ANCHOR,
    )


def _by_confined_token(sample: Sample) -> tuple[np.ndarray, float]:
    weights = np.zeros(sample.length)
    for start, length, _ in sample.confined if sample.compared else ():
        weights[start : start + length] = 1
    return weights, weights.sum()


def _confined_term(name: str, need: Need, weight: float) -> Term:
    return Term(name, lambda scores: -scores.extras[need], _by_confined_token, weight, (need,), Role.REGULARISER)


def format_term(weight: float) -> Term:
    """−log π(A), for the tokens A that a grammar allows. It teaches the model to keep the format without one."""
    return _confined_term("format", "allowed_mass", weight)


def smoothing_term(weight: float) -> Term:
    """−mean log π_A(a) over a in A. Unlike an entropy bonus, it still lifts an option whose probability is near 0."""
    return _confined_term("smoothing", "allowed_mean", weight)


def distill_term(weight: float, share: Share) -> Term:
    """KL(π ‖ teacher) at each generated token. It is exact at the token's context, and needs no importance weight."""
    sampled = only(lambda sample: sample.compared, share)
    return Term("distill", lambda scores: scores.extras["teacher"], sampled, weight, ("teacher",), Role.SUPERVISED)


def grpo_terms(settings: Settings, share: Share | None = None) -> list[Term]:
    """Plain GRPO: the clipped policy term and the KL penalty."""
    share = share or averaged(settings)
    return [policy_term(settings, share), kl_term(settings.kl_weight, share)]
