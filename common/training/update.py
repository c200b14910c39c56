"""Packs → scores → loss → gradient, for one optimiser step.

Denominators are summed over all processes before any backward pass, so the gradient does not depend on
packing or on the number of processes.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from ..loss import Need, Scores, Term
from ..metrics import Tally
from ..samples import Sample
from ..sampling.policies import Policies
from ..scoring.frozen import FrozenScorer
from ..scoring.network import Network
from ..scoring.packing import Pack, each_pack, make_packs
from ..scoring.score import Scored, score
from ..settings import Settings
from ..system import world
from ..system.errors import Diverged

FrozenScores = dict[Need, Iterator[Scored | None]]
"""For each need that a frozen model meets, its scores of the packs in turn."""


class Updater:
    def __init__(self, policies: Policies, settings: Settings, correct_sampler: bool = False) -> None:
        self.policies, self.settings = policies, settings
        self.correct_sampler = correct_sampler and settings.trl.vllm_importance_sampling_correction
        self.value_names: set[str] = set()

    def is_scored(self, sample: Sample, terms: list[Term]) -> bool:
        """False when every term is zero on the sample, as in a tied group without KL."""
        return sample.policy in self.policies.trained and any(
            term.weight and term.share(sample)[0].any() for term in terms
        )

    def fill_from_sampler(self, samples: list[Sample]) -> list[Sample]:
        """Right after a rollout, take what `prescore` would compute from the sampler. Returns the other samples."""
        if self.settings.steps_per_rollout > 1:  # A ratio's two sides must round alike.
            return samples
        others = []
        for sample in samples:
            logprobs, entropy = sample.sampler_logprobs, sample.sampler_entropy
            if logprobs is not None and entropy is not None and len(logprobs) == len(entropy) == sample.length:
                sample.values |= {"logprobs": logprobs.astype(np.float32), "entropy": entropy.astype(np.float32)}
            else:
                others.append(sample)
        return others

    @torch.no_grad()
    def prescore(self, samples: list[Sample], entropy: bool = False) -> None:
        """Fill `values["logprobs"]`, and `values["entropy"]` if asked, under the current weights."""

        def fill(policy: str, pack: Pack) -> None:
            scored = score(self.policies.use(policy), pack, entropy=entropy)
            ends = np.cumsum([sample.length for sample in pack.samples])[:-1]
            for name, values in (("logprobs", scored.logprobs), ("entropy", scored.entropy)):
                if values is not None and pack.samples:
                    for sample, part in zip(pack.samples, np.split(values.cpu().numpy(), ends), strict=True):
                        sample.values[name] = part

        for policy in self.policies.networks:
            each_pack(self._packs([sample for sample in samples if sample.policy == policy]), partial(fill, policy))

    def backward(self, samples: list[Sample], terms: list[Term], tally: Tally) -> tuple[float, float]:
        """Leave the step's clipped gradient on the weights. Returns the global loss and gradient norm."""
        terms = [term for term in terms if term.weight]
        self.value_names.update(*world.gather({name for sample in samples for name in sample.values}))
        losses, norms = [0.0], [0.0]

        def forward(policy: str, denominators: list[float], frozen: FrozenScores, pack: Pack) -> Tensor:
            others = {need: scored for need, scores in frozen.items() if (scored := next(scores))}
            loss = self._loss(policy, pack, terms, denominators, others, tally)
            losses.append(loss.item())
            return loss * gradient_scale(self.policies.first)

        for policy in self.policies.trained:
            of_policy = [sample for sample in samples if sample.policy == policy]
            counts = [len(of_policy), *(sum(term.share(sample)[1] for sample in of_policy) for term in terms)]
            present, *denominators = np.sum(world.gather(counts), axis=0).tolist()
            if not present:
                continue  # No gradient at all, so that neither momentum nor decay moves this policy.
            packs = self._packs([sample for sample in of_policy if self.is_scored(sample, terms)])
            each_pack(packs, partial(forward, policy, denominators, self._frozen_scores(policy, packs, terms)))
            norms.append(self._reduce_and_clip(policy))
        total, norm = sum(world.gather(sum(losses))), float(np.linalg.norm(norms))
        if not np.isfinite([total, norm]).all():
            raise Diverged(
                f"The loss ({total}) or its gradient norm ({norm}) is not finite, so the step was not taken and "
                "the last checkpoint is unharmed. Check the rewards, or start again with a lower learning_rate."
            )
        for network in self.policies.distinct:
            network.weights_changed()
        return total, norm

    def _packs(self, samples: list[Sample]) -> list[Pack]:
        return make_packs(self.policies.first, samples, self.settings.pack_tokens)

    def _frozen_scores(self, policy: str, packs: list[Pack], terms: list[Term]) -> FrozenScores:
        needs, budget = {need for term in terms for need in term.needs}, self.settings.pack_tokens
        reference, found = FrozenScorer(lambda _: self.policies.reference()), FrozenScores()
        if needs & {"reference", "divergence"}:
            found["divergence"] = reference.scores(policy, packs, budget, keep="divergence" in needs)
        if "teacher" in needs:
            assert self.policies.teacher, "the RL stage loads it"
            found["teacher"] = self.policies.teacher.scores(policy, packs, budget, keep=True)
        return found

    def _loss(
        self,
        policy: str,
        pack: Pack,
        terms: list[Term],
        denominators: list[float],
        frozen: dict[Need, Scored],
        tally: Tally,
    ) -> Tensor:
        needs = {need for term in terms for need in term.needs}
        if tokens := pack.tokens:
            tally.add("tokens/trained", tokens, None)
        against = {need: other for need, other in frozen.items() if need in needs}
        scored = score(self.policies.use(policy), pack, entropy="entropy" in needs, against=[*against.values()])
        loss = 0 * scored.logprobs.sum()
        if not pack.samples:
            return loss
        extras: dict[Need, Any] = {"entropy": scored.entropy, "allowed_mass": scored.allowed_mass}
        extras["allowed_mean"] = scored.allowed_mean
        extras |= zip(against, scored.divergences, strict=True)
        if "reference" in needs:
            extras["reference"] = frozen["divergence"].logprobs
        scores = self._scores(pack.samples, scored, {need: extras[need] for need in needs}, tally)
        for term, denominator in zip(terms, denominators, strict=True):
            weights = scores.gather(lambda sample, term=term: term.share(sample)[0])  # type: ignore[misc]
            if weights.any():
                part = (term.value(scores).where(weights != 0, 0.0) * weights).sum() / denominator
                tally.add(f"loss/{term.name}", part.item(), None)
                loss = loss + term.weight * part
        return loss

    def _scores(self, samples: list[Sample], scored: Scored, extras: dict[Need, Tensor], tally: Tally) -> Scores:
        scores = Scores(samples, scored.logprobs, scored.logprobs.detach(), 1.0, extras, tally)
        scores.known = self.value_names
        if self.settings.steps_per_rollout > 1:
            scores.old_logprobs = scores["logprobs"]

        drawn = scores.gather(lambda s: None if s.sampler_logprobs is None else np.ones(s.length)).bool()
        gap = (scores.old_logprobs - scores.gather(lambda sample: sample.sampler_logprobs)).where(drawn, 0.0)
        scores.track("sampler_gap", gap[drawn].abs())
        if self.correct_sampler:
            cap = self.settings.trl.vllm_importance_sampling_clip_max
            scores.correction = gap.exp().clamp(max=cap)
            scores.track("sampler_capped", gap[drawn].exp() > cap)
        return scores

    def _reduce_and_clip(self, policy: str) -> float:
        network = self.policies.networks[policy]
        parameters = self.policies.parameters(policy)
        sum_gradients(network, parameters)
        norm = torch.nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
        total = (norm.full_tensor() if isinstance(norm, DTensor) else norm).item()
        if 0 < self.settings.trl.max_grad_norm < total:
            torch.nn.utils.clip_grads_with_norm_(parameters, self.settings.trl.max_grad_norm, norm)
        return total


def gradient_scale(network: Network) -> int:
    """FSDP averages gradients over processes, where `sum_gradients` adds them."""
    return world.size() if network.sharded else 1


def sum_gradients(network: Network, parameters: list[torch.nn.Parameter]) -> None:
    for parameter in parameters:
        if parameter.grad is None:  # A tied step still advances AdamW, as it does in TRL.
            parameter.grad = torch.zeros_like(parameter)
    if world.size() > 1 and not network.sharded:
        for request in [dist.all_reduce(parameter.grad, async_op=True) for parameter in parameters]:
            request.wait()
