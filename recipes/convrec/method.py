"""Rank-GRPO: a reward and an advantage for each rank, and a loss in which ranks weigh equally.

A sample's segments are its ranks 0 … N − 1, then N for all that follows item N, then N + 1 for the token that
ends a list of at most N items. The core's `ratio: segment` is w = exp(mean of log π − log π_old) over each.
`hits` is the paper's rel_1 … rel_N. The stage before RL (Remap, Reflect, Adjust) has its equations in grounding.py.
"""

from collections.abc import Sequence

import numpy as np

from ...common import credit
from ...common.loss import Term, by_segment, grpo_terms, segments_of
from ...common.method import Method
from ...common.metrics import Tally
from ...common.model_interface import Chat, Sampler
from ...common.samples import Group, Sample
from ...common.stages import Preference, Reinforcement, Stage, in_place_of_rl
from ...common.system.seeds import rng
from ...common.task import Purpose, Step
from . import demonstrations
from .config import ConvRecSettings
from .data import Dialogue
from .lists import Lines, dcg, discounts, judge, list_rates, relevance
from .task import RankingTask


def log_decay(hits: np.ndarray) -> np.ndarray:
    """r_k = Σ_{j ≥ k} rel_j / log2(j + 1), the paper's DCG@k:N."""
    return np.cumsum((hits * discounts(len(hits)))[::-1])[::-1]


def exp_decay(hits: np.ndarray, decay: float) -> np.ndarray:
    """r_k = Σ_{j ≥ k} rel_j / Γ^(j − k). Its limit for Γ → ∞ is `exp_inf`: r_k = rel_k."""
    weights = (1 / decay) ** np.arange(len(hits))
    return np.array([hits[k:] @ weights[: len(hits) - k] for k in range(len(hits))])


def rank_rewards(hits: np.ndarray, settings: ConvRecSettings) -> np.ndarray:
    if settings.reward == "exp_inf":
        return hits
    return log_decay(hits) if settings.reward == "log_decay" else exp_decay(hits, settings.decay)


def rank_advantages(rewards: np.ndarray, kind: str = "standard", epsilon: float = 1e-4) -> np.ndarray:
    """A_ik = (r_ik − mean_k) / (std_k + ε), over the G lists at each rank k. Both arrays are [G, N]."""
    return np.stack([credit.estimate(column, kind, epsilon) for column in rewards.T], axis=1)


def length_advantages(items: int, settings: ConvRecSettings) -> tuple[float, float]:
    """The advantages of the overflow and of the end token. They are not normalised."""
    return -settings.length_penalty, settings.stop_bonus if items == settings.list_length else -settings.length_penalty


def segment_rewards(hits: np.ndarray, items: int, segments: np.ndarray, settings: ConvRecSettings) -> np.ndarray:
    """One for each rank, then the length advantages of the overflow and the end token, or 0 where a list has none."""
    length = len(hits)
    ranks = rank_rewards(hits, settings) if settings.credit == "rank" else np.full(length, dcg(hits))
    return np.append(ranks, np.isin([length, length + 1], segments) * length_advantages(items, settings))


def segments(sample: Sample, lines: Lines, chat: Chat, length: int, fixed_length: bool = False) -> np.ndarray:
    """Each token's segment. The end token is a separate one, so that it shares no item's ratio.

    Where a grammar fixes the length, ending can only choose the last item (`Heat`, not `Heat 2`), so it has that rank.
    """
    ranks = np.minimum(lines.token_ranks([chat.piece(token) for token in sample.ids]), length)
    if not (sample.truncated or fixed_length) and len(lines.items) <= length:
        ranks[-1] = length + 1
    return ranks


class RankGRPO(Method[ConvRecSettings, Dialogue]):
    """SFT on grounded demonstrations, then GRPO with a reward, an advantage and a ratio for each rank."""

    task: RankingTask

    def check(self, purpose: Purpose) -> None:
        if purpose == "train" and self.settings.sft.enabled:
            demonstrations.check(self.task.row_stats, self.settings)

    def stages(self, problems: list[Dialogue]) -> list[Stage]:
        settings = self.settings
        sft = demonstrations.stages(problems, self.task) if settings.sft.enabled else []
        return [*sft, Reinforcement() if settings.last_stage == "rl" else self._dpo_stage(problems)]

    def rollout(self, problems: Sequence[Dialogue], sampler: Sampler, step: Step[Dialogue]) -> list[Group]:
        groups = []
        for problem, samples in zip(problems, self.task.draw(problems, sampler, self.settings.group_size), strict=True):
            for sample in samples:
                self.grade(sample, problem, sampler.chat, step.tally)
            info = {"targets": [item.label for item in problem.targets], "seen": [item.label for item in problem.seen]}
            groups.append(Group(problem.id, samples, info=info))
        return groups

    def grade(self, sample: Sample, problem: Dialogue, chat: Chat, tally: Tally) -> None:
        """Set a list's segments and their rewards. `sample.reward` is the DCG of the whole list."""
        settings, length = self.settings, self.settings.list_length
        lines = Lines.of(sample.text, settings.constrain)
        judged = judge(lines.items[:length], problem, self.task.catalog, settings.exclude_seen, settings.exact_rewards)
        hits, items = relevance(judged, length), len(lines.items)
        sample.reward = dcg(hits)
        sample.segments = segments(sample, lines, chat, length, settings.confines_to_catalog)
        sample.rewards = segment_rewards(hits, items, sample.segments, settings)
        sample.label = f"{hits.sum():.0f} of {len(problem.targets)} targets"
        sample.info = {"items": items, "relevance": hits.astype(int).tolist(), "verdicts": [j.verdict for j in judged]}
        for name, rate in list_rates(judged).items():
            tally.add(f"list/{name}", rate)
        tally.add("list/recall", hits.sum() / len(problem.targets))
        tally.add("list/items", items)
        tally.add("list/right_length", items == length and not sample.truncated)

    def credit(self, group: Group) -> None:
        """Copy each rank's advantage to its tokens."""
        settings, samples, length = self.settings, group.members, self.settings.list_length
        if settings.credit == "list" and not (settings.length_penalty or settings.stop_bonus):
            credit.assign(group, settings.advantage, settings.advantage_epsilon)
            return
        rewards = np.array([sample.rewards for sample in samples])
        by_list = rank_advantages(rewards[:, :length], settings.advantage, settings.advantage_epsilon)
        for sample, list_rewards, advantages in zip(samples, rewards, by_list, strict=True):
            sample.advantages = np.append(advantages, list_rewards[length:])[segments_of(sample)]
            if settings.credit == "rank":
                sample.values["rank_reward"] = np.append(list_rewards[:length], (0, 0))[segments_of(sample)]

    def loss(self, step: Step[Dialogue]) -> list[Term]:
        """1/(GN) · Σ_i Σ_k min(w·A, clip(w)·A), less the KL penalty."""
        return grpo_terms(self.settings, self._by_rank if self.settings.average == "segment" else None)

    def _by_rank(self, sample: Sample) -> tuple[np.ndarray, float]:
        """Each segment weighs 1 however many tokens it has, and each list counts as N however many items it has."""
        return by_segment(sample)[0], self.settings.list_length

    def _dpo_stage(self, problems: list[Dialogue]) -> Stage:
        """The DPO baseline, which takes the place of RL."""
        settings = self.settings
        stage = in_place_of_rl(settings, len(problems), settings.sft)
        count = min(len(problems), stage.step_count(len(problems)) * stage.batch_size)
        chosen = rng(settings.seed, "dpo").sample(problems, count)
        return Preference("dpo", stage, count, chosen, self._dpo_pairs, settings.dpo_beta)

    def _dpo_pairs(self, problems: Sequence[Dialogue], sampler: Sampler) -> list[tuple[Sample, Sample]]:
        """Of each dialogue's G lists, those with the highest and the lowest DCG, unless they tie."""
        groups = self.rollout(problems, sampler, Step())
        ranked = [sorted(group.samples, key=lambda sample: sample.reward or 0.0) for group in groups]
        return [(lists[-1], lists[0]) for lists in ranked if lists[-1].reward != lists[0].reward]
