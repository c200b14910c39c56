"""SPINE: reward agreement with the majority vote, and train only the high-entropy ("forking") tokens.

For one question, with y* the majority answer and H_t the entropy of the next-token distribution:

    r_i    = 1 if response i answers y*, else 0, and A_i is GRPO's advantage
    m_t    = 1 if token t is in S, the response's high-entropy tokens, else 0
    L_pg   = −(1/T) Σ m_t · min(ρ_t A, clip(ρ_t) A)
    L_band =  (1/T) Σ m_t · [β_low (H_low − H_t)₊ + β_high (H_t − H_high)₊]
    L_kl   =  (1/M) Σ m_t · KL(π ‖ π_ref)_t
    L      = L_pg + L_band + λ · L_kl

T counts the response tokens of the whole optimiser step, and M = Σ m_t. S and the band [H_low, H_high] are computed
for each response separately, from detached entropies.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ...common.data.questions import Question
from ...common.grpo.task import QuestionTask
from ...common.loss import Role, Scores, Share, Term, averaged, masked, only
from ...common.method import Method
from ...common.metrics import Tally
from ...common.model_interface import Sampler
from ...common.samples import Group, Sample
from ...common.system.seeds import derive
from ...common.task import P, Step
from .answers import Ballots, ballots_of, track_answers
from .config import ForkingSettings, SpineSettings

if TYPE_CHECKING:
    from torch import Tensor

FORKING = "forking"
"""The name of the mask m_t in `Sample.values`."""


def count(ballots: Ballots) -> dict[str, int]:
    """Votes per answer, most first. Ties go to the answer that came first."""
    return dict(Counter(ballot for ballot in ballots if ballot is not None).most_common())


def majority(ballots: Ballots) -> tuple[str | None, float]:
    """y*, and its share of all responses, parsed or not. None when nothing parsed."""
    winner, votes = next(iter(count(ballots).items()), (None, 0))
    return winner, votes / len(ballots)


def vote_rewards(ballots: Ballots, leave_one_out: bool = False) -> list[float]:
    """r_i = 1 if answer i is y*, else 0. With `leave_one_out`, y* is the vote of the other responses."""
    if leave_one_out:
        winners = [majority([*ballots[:i], *ballots[i + 1 :]])[0] for i in range(len(ballots))]
    else:
        winners = [majority(ballots)[0]] * len(ballots)
    return [float(ballot is not None and ballot == winner) for ballot, winner in zip(ballots, winners, strict=True)]


class Voting(Method[SpineSettings, Question]):
    """TTRL: GRPO with r_i as the reward. Every response votes, and the first `group_size` are trained on."""

    needs = ("answers that can be compared",)
    task: QuestionTask

    def samples_per_problem(self) -> int:
        return self.settings.vote_count

    def rollout(self, problems: Sequence[Question], sampler: Sampler, step: Step[Question]) -> list[Group]:
        settings, groups = self.settings, []
        for problem, samples in zip(problems, self.task.draw(problems, sampler, settings.vote_count), strict=True):
            responses = [(sample.text, sample.truncated) for sample in samples]
            ballots = ballots_of(responses, self.task.checker_for(problem), settings.trust_truncated)
            (winner, share), rewards = majority(ballots), vote_rewards(ballots, settings.leave_one_out)
            for sample, ballot, reward in zip(samples, ballots, rewards, strict=True):
                sample.reward, sample.answer, sample.info["answer"] = reward, ballot, ballot
                sample.label = "no answer" if ballot is None else "majority" if ballot == winner else "minority"
            unparsed = ballots.count(None)
            step.tally.add("majority_share", share)
            step.tally.add("parse_rate", len(ballots) - unparsed, len(ballots))
            info = {"majority": winner, "majority_share": share, "votes": count(ballots), "unparsed": unparsed}
            groups.append(Group(problem.id, samples[: settings.group_size], info=info))
        track_answers(problems, groups, self.state, step.tally)
        return groups


def top_fraction(entropy: np.ndarray, fraction: float) -> np.ndarray:
    """S = the ⌈fraction · length⌉ tokens of highest entropy. Ties go to the earlier token."""
    kept = max(1, math.ceil(round(fraction * len(entropy), 9)))  # In floating point, 0.2 · 15 exceeds 3.
    mask = np.zeros(len(entropy), dtype=bool)
    mask[np.argsort(-entropy, kind="stable")[:kept]] = True
    return mask


def otsu_threshold(entropy: np.ndarray, bins: int = 100) -> float:
    """τ = the centre of the last bin below the split that maximises w₀·w₁·(μ₀ − μ₁)². S = {H ≥ τ}."""
    lowest, span = float(entropy.min()), float(np.ptp(entropy))
    if span == 0:
        return lowest
    counts, _ = np.histogram((entropy.astype(float) - lowest) / span, bins, range=(0, 1 + 1e-6))
    centres = (np.arange(bins) + 0.5) / bins
    below, moment = np.cumsum(counts)[:-1], np.cumsum(counts * centres)
    above = len(entropy) - below
    gap = moment[:-1] / below - (moment[-1] - moment[:-1]) / above
    return lowest + span * float(centres[np.argmax(below * above * gap**2)])


def quantile_band(entropy: np.ndarray, low: float = 0.1, high: float = 0.5) -> tuple[float, float]:
    """(H_low, H_high) = two linearly interpolated quantiles over S."""
    bottom, top = np.quantile(entropy, [low, high])
    return float(bottom), float(top)


def mad_band(entropy: np.ndarray) -> tuple[float, float]:
    """H_high = the median over S, and H_low = max(0, median − max(1.4826 · MAD, 10⁻⁶))."""
    median = float(np.median(entropy))
    spread = max(1.4826 * float(np.median(np.abs(entropy - median))), 1e-6)
    return max(0.0, median - spread), median


def forking_mask(entropy: np.ndarray, settings: ForkingSettings, seed: int = 0) -> np.ndarray:
    if settings.selection == "random":
        return top_fraction(np.random.default_rng(seed).random(len(entropy)), settings.top_fraction)
    if settings.selection == "top_fraction":
        return top_fraction(entropy, settings.top_fraction)
    if settings.selection == "otsu":
        return entropy >= otsu_threshold(entropy, settings.otsu_bins)
    return np.ones(len(entropy), dtype=bool)


def unforced(sample: Sample) -> np.ndarray:
    """The tokens that S is chosen from. One that a grammar forced has no alternative, and so an entropy of 0."""
    free = np.ones(sample.length, dtype=bool)
    for start, length, _ in sample.confined:
        free[start : start + length] = sample.values["entropy"][start : start + length] > 0
    return free


def band_of(selected: np.ndarray, settings: ForkingSettings) -> tuple[float, float]:
    if not len(selected):
        return 0.0, 0.0
    if settings.band == "mad":
        return mad_band(selected)
    return quantile_band(selected, settings.band_low_quantile, settings.band_high_quantile)


def _mask(sample: Sample) -> np.ndarray:
    """m_t. A sample that gets no advantage, such as a supervised target, has no forking tokens."""
    return sample.values[FORKING] if sample.compared else np.zeros(sample.length, dtype=bool)


def band_term(settings: ForkingSettings, share: Share) -> Term:
    """L_band. The gradient flows through H_t alone.

    The band is recomputed from this forward pass. An edge often equals one token's entropy, so with edges from an
    earlier pass, rounding would decide whether that token is penalised.
    """

    def value(scores: Scores) -> "Tensor":
        entropy, lengths = scores.extras["entropy"], [sample.length for sample in scores.samples]
        responses = np.split(entropy.detach().cpu().numpy(), np.cumsum(lengths)[:-1])
        bands = [
            band_of(response[_mask(sample)], settings) if sample.compared else (0, 0)
            for sample, response in zip(scores.samples, responses, strict=True)
        ]
        low, high = entropy.new_tensor(np.repeat(bands, lengths, axis=0)).unbind(1)
        return settings.band_low_weight * (low - entropy).relu() + settings.band_high_weight * (entropy - high).relu()

    enabled = settings.band != "off" and settings.band_low_weight + settings.band_high_weight > 0
    selected = only(lambda sample: sample.compared, masked(share, _mask))
    return Term("band", value, selected, float(enabled), needs=("entropy",), role=Role.REGULARISER)


def anchor_term(weight: float) -> Term:
    """L_kl, with the KL divergence summed over the whole vocabulary."""
    return Term(
        "kl",
        lambda scores: scores.extras["divergence"],
        lambda sample: (_mask(sample).astype(float), float(_mask(sample).sum())),
        weight,
        needs=("divergence",),
        role=Role.ANCHOR,
    )


class Forking(Method[Any, P]):
    """Token selection and the entropy band, around any method. `--with spine` adds it."""

    part_settings = ForkingSettings

    def rollout(self, problems: Sequence[P], sampler: Sampler, step: Step[P]) -> list[Group]:
        groups = super().rollout(problems, sampler, step)
        for sample in (sample for group in groups for sample in group.members):
            sample.prescore |= self.settings.reads_entropy
        return groups

    def credit(self, group: Group) -> None:
        """Also store each response's mask, and its band for the transcript and the log."""
        super().credit(group)
        settings = self.settings
        for sample in group.members if settings.reads_entropy else ():
            entropy, seed = sample.values["entropy"], derive(settings.seed, sample.prompt.ids, sample.ids)
            mask = sample.values[FORKING] = unforced(sample)
            if mask.any():
                mask[mask.copy()] = forking_mask(entropy[mask], settings, seed)
            if settings.band != "off":
                sample.info["band"] = list(band_of(entropy[mask], settings))

    def loss(self, step: Step[P]) -> list[Term]:
        """L_pg is the wrapped method's policy term times m_t, and L_kl replaces its KL term."""

        def on_forking_tokens(term: Term) -> Term:
            if term.role is Role.POLICY and self.settings.policy_tokens == "forking":
                return replace(term, share=masked(term.share, lambda sample: _mask(sample) | (not sample.compared)))
            return anchor_term(term.weight) if term.role is Role.ANCHOR else term

        terms, band = super().loss(step), band_term(self.settings, averaged(self.settings))
        return [*(terms if self.settings.selection == "off" else map(on_forking_tokens, terms)), band]

    def observe(self, groups: list[Group], tally: Tally) -> None:
        super().observe(groups, tally)
        for sample in (sample for group in groups for sample in group.members):
            if FORKING not in sample.values:
                tally.add("selected_share", sample.length, sample.length)
                continue
            selected = sample.values["entropy"][sample.values[FORKING]]
            tally.add("selected_share", len(selected), sample.length)
            tally.add("forking_entropy", selected.sum(), len(selected))
            if band := sample.info.get("band"):
                tally.add("band/below", (selected < band[0]).sum(), len(selected))
                tally.add("band/above", (selected > band[1]).sum(), len(selected))
