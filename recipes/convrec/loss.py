"""Rank-GRPO: a reward and an advantage for each rank, and a loss in which ranks weigh equally.

A sample's segments are its ranks 0 … N − 1, then N for all that follows item N, then N + 1 for the token that
ends a list of at most N items. The core's `ratio: segment` is the geometric mean over each of them.
"""

import numpy as np

from ...common import credit
from ...common.loss import Share, by_segment, segments_of
from ...common.samples import Group, Sample
from .config import ConvRecSettings


def discounts(length: int) -> np.ndarray:
    """1 / log2(k + 1) for k = 1 … length."""
    return 1 / np.log2(np.arange(length) + 2)


def dcg(relevance: np.ndarray) -> float:
    """Σ_k rel_k / log2(k + 1): plain GRPO's reward for the whole list."""
    return float(relevance @ discounts(len(relevance)))


def log_decay(relevance: np.ndarray) -> np.ndarray:
    """r_k = Σ_{j ≥ k} rel_j / log2(j + 1), the paper's DCG@k:N."""
    return np.cumsum((relevance * discounts(len(relevance)))[::-1])[::-1]


def exp_decay(relevance: np.ndarray, decay: float) -> np.ndarray:
    """r_k = Σ_{j ≥ k} rel_j / Γ^(j − k). Its limit for Γ → ∞ is `exp_inf`: r_k = rel_k."""
    weights = (1 / decay) ** np.arange(len(relevance))
    return np.array([relevance[k:] @ weights[: len(relevance) - k] for k in range(len(relevance))])


def rank_rewards(relevance: np.ndarray, settings: ConvRecSettings) -> np.ndarray:
    if settings.reward == "exp_inf":
        return relevance
    return log_decay(relevance) if settings.reward == "log_decay" else exp_decay(relevance, settings.decay)


def rank_advantages(rewards: np.ndarray, kind: str = "standard", epsilon: float = 1e-4) -> np.ndarray:
    """A_ik = (r_ik − mean_k) / (std_k + ε), over the G lists at each rank k. Both arrays are [G, N]."""
    return np.stack([credit.estimate(column, kind, epsilon) for column in rewards.T], axis=1)


def length_advantages(items: int, settings: ConvRecSettings) -> tuple[float, float]:
    """The advantages of the overflow and of the end token. They are not normalised."""
    return -settings.length_penalty, settings.stop_bonus if items == settings.list_length else -settings.length_penalty


def segment_rewards(relevance: np.ndarray, items: int, segments: np.ndarray, settings: ConvRecSettings) -> np.ndarray:
    """One for each rank, then the length advantages of the overflow and the end token, or 0 where a list has none."""
    length = len(relevance)
    ranks = rank_rewards(relevance, settings) if settings.credit == "rank" else np.full(length, dcg(relevance))
    return np.append(ranks, np.isin([length, length + 1], segments) * length_advantages(items, settings))


def assign(group: Group, settings: ConvRecSettings) -> None:
    """Copy each rank's advantage to its tokens."""
    samples, length = group.members, settings.list_length
    if settings.credit == "list" and not (settings.length_penalty or settings.stop_bonus):
        credit.assign(group, settings.advantage, settings.advantage_epsilon)
        return
    rewards = np.array([sample.rewards for sample in samples])
    by_list = rank_advantages(rewards[:, :length], settings.advantage, settings.advantage_epsilon)
    for sample, own, advantages in zip(samples, rewards, by_list, strict=True):
        segments = segments_of(sample)
        sample.advantages = np.append(advantages, own[length:])[segments]
        if settings.credit == "rank":
            sample.values["rank_reward"] = np.append(own[:length], (0, 0))[segments]


def by_rank(length: int) -> Share:
    """1/(GN) · Σ_i Σ_k: each segment weighs 1 whatever its tokens, and each list counts N whatever its items."""

    def share(sample: Sample) -> tuple[np.ndarray, float]:
        return by_segment(sample)[0], length

    return share
