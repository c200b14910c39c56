"""Rewards → advantages, within one group."""

from collections.abc import Sequence

import numpy as np

from .samples import Group, Sample, is_constant


def standard(rewards: np.ndarray, epsilon: float = 1e-4) -> np.ndarray:
    """A = (r − mean) / (sample std + ε)."""
    if is_constant(rewards):
        return np.zeros(len(rewards))
    return (rewards - rewards.mean()) / (rewards.std(ddof=1) + epsilon)


def centered(rewards: np.ndarray) -> np.ndarray:
    """A = r − mean."""
    return np.zeros(len(rewards)) if is_constant(rewards) else rewards - rewards.mean()


def by_mean(rewards: np.ndarray) -> np.ndarray:
    """A = (r − mean) / (mean − min). With rewards of 0 and 1, a rare success weighs as much as a common one."""
    return np.zeros(len(rewards)) if is_constant(rewards) else centered(rewards) / (rewards.mean() - rewards.min())


def leave_one_out(rewards: np.ndarray) -> np.ndarray:
    """A_i = (r_i − m_i) / s_i over the other rewards, with the population std; undivided when s_i = 0."""
    advantages = np.zeros(len(rewards))
    if not is_constant(rewards):
        for i, reward in enumerate(rewards):
            others = np.delete(rewards, i)
            advantages[i] = (reward - others.mean()) / (1.0 if is_constant(others) else others.std())
    return advantages


def estimate(rewards: np.ndarray, kind: str, epsilon: float = 1e-4) -> np.ndarray:
    """Advantages by the estimator that the `advantage` setting names."""
    if kind == "standard":
        return standard(rewards, epsilon)
    return {"centered": centered, "by_mean": by_mean, "leave_one_out": leave_one_out}[kind](rewards)


def _attempt(sample: Sample) -> object:
    return sample if sample.episode is None else sample.episode


def assign(group: Group, kind: str, epsilon: float = 1e-4) -> None:
    """Plain GRPO: every generated token gets its attempt's advantage, and each attempt counts once."""
    rewards = {_attempt(sample): sample.reward for sample in group.members if sample.reward is not None}
    advantages = dict(zip(rewards, estimate(np.array([*rewards.values()], dtype=float), kind, epsilon), strict=True))
    for sample in group.members:
        sample.advantages = np.full(sample.length, advantages.get(_attempt(sample), 0.0))


def penalise_truncated(samples: Sequence[Sample], share: float) -> None:
    """Among samples that are compared, an attempt that was cut off loses a share of its reward's size.

    A reward of 0 stays, so that a wrong reply gains nothing by being short, unless others are negative.
    """
    lowest = min((sample.reward for sample in samples if sample.reward is not None), default=0.0)
    cut = {_attempt(sample) for sample in samples if sample.truncated}
    for sample in samples:
        if share and sample.reward is not None and _attempt(sample) in cut:
            sample.reward -= share * (abs(sample.reward) or -lowest)
