"""TRL's supervised and preference trainers, with their losses computed on the token tree.

TRL keeps the order of the data, the optimiser, clipping and checkpoints. `test_tree_trainers.py` holds the weights
and the logged values to those of its own trainers.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from trl import SFTTrainer

from ..samples import Sample
from ..scoring.network import Network
from ..scoring.packing import Pack, each_pack, make_packs
from ..scoring.score import Scored, balance_loss, score, trained_tokens
from ..system import world
from .drop_in.batches import has_router, joined, score_only
from .trainer import TokenisedDPOTrainer
from .update import gradient_scale, sum_gradients


def _all_reduce_gradients(network: Network) -> None:
    """Our backward passes bypass Accelerate's wrapper, so their gradients are summed over processes here."""
    sum_gradients(network, [parameter for parameter in network.module.parameters() if parameter.requires_grad])
    network.weights_changed()


def _token_sums(scored: Scored, tokens: slice = slice(None)) -> np.ndarray:
    """The tokens, their entropy, and how many are the model's first choice."""
    assert scored.entropy is not None and scored.likeliest is not None
    return np.array(
        [len(scored.logprobs[tokens]), scored.entropy[tokens].sum().item(), scored.likeliest[tokens].sum().item()]
    )


class TreeSFTTrainer(SFTTrainer):
    """Takes `{"samples": [...]}` from its collator, and puts a whole step's samples on one tree."""

    def __init__(self, *, like: Network, pack_tokens: int, whole: bool, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.routing = self.aux_loss_enabled and has_router(self.model)
        self.network, self.pack_tokens, self.whole = like.twin(self.model), pack_tokens, whole
        self.waiting: list[list[Sample]] = []

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        self.waiting.append(inputs["samples"])
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        model.train()
        network, routing, batches, self.waiting = self.network, self.routing, self.waiting, []
        samples = [sample for batch in batches for sample in batch]
        count = sum(world.gather(sum(len(trained_tokens(network, sample, self.whole)[1]) for sample in samples)))
        padded = self.args.per_device_train_batch_size * max(len(s.prompt.ids) + len(s.ids) for s in samples)
        images = self.args.per_device_train_batch_size * max(len(s.prompt.pictures) for s in samples)
        budget = min(self.pack_tokens, padded + images * network.image_cost)
        # A router's loss on one sample needs the experts that the rest of its micro-batch chose.
        routed = score_only(network, samples, budget, False, routing, {}) if routing else {}
        losses, sums, router_losses = [], [np.zeros(3)], [0.0]

        def forward(pack: Pack) -> Tensor:
            scored = score(network, pack, entropy=True, whole=self.whole, routing=routing)
            loss = -scored.logprobs.sum() / max(1, count)
            if pack.samples:
                sums.append(_token_sums(scored))
            for batch in batches if scored.routing is not None else ():
                if members := [i for i, sample in enumerate(pack.samples) if sample in batch]:
                    assert scored.routing is not None
                    part = balance_loss(joined(routed, batch, "routing"), scored.routing[members])
                    router_losses.append((part := part / len(batches) / world.size()).item())
                    loss = loss + self.router_aux_loss_coef * part
            losses.append(loss)
            return loss * gradient_scale(network)

        each_pack(make_packs(network, samples, budget, routing=routing), forward)
        if self.aux_loss_enabled:
            self._metrics["train"]["aux_loss"].append(sum(world.gather(sum(router_losses))))
        _all_reduce_gradients(network)
        tokens, entropy, likeliest = np.sum(world.gather(np.sum(sums, axis=0)), axis=0)
        for name, total in (("entropy", entropy), ("mean_token_accuracy", likeliest)):
            self._metrics["train"][name].append(total / max(1, tokens))
        return torch.stack(losses).detach().sum() * world.size()  # The log takes the mean over processes.


class TreeDPOTrainer(TokenisedDPOTrainer):
    """Takes `{"samples": chosen + rejected}`. A pair's loss needs both replies, so a micro-batch is one pass."""

    def __init__(self, *, like: Network, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.routing = self.aux_loss_enabled and has_router(self.model)
        self.network = like.twin(self.model)
        self.reference = None if self.ref_model is None else like.twin(self.ref_model)

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        model.train()
        network, samples = self.network, inputs["samples"]
        lengths = [sample.length for sample in samples]
        before = self._reference_scores(samples)
        scored = score(network, samples, entropy=True, routing=self.routing)
        logps, reference = (
            torch.stack([x.sum() for x in s.logprobs.split(lengths)]).view(2, -1) for s in (scored, before)
        )
        rewards = self.beta * (logps - reference)
        margins = rewards[0] - rewards[1]
        loss, means = -torch.nn.functional.logsigmoid(margins).mean(), {}
        if self.aux_loss_enabled:
            means["aux_loss"] = loss.new_zeros(1)
        if scored.routing is not None:
            means["aux_loss"] = balance_loss(scored.routing, scored.routing)[None]
            loss = loss + self.router_aux_loss_coef * means["aux_loss"][0]
        loss = loss / self.current_gradient_accumulation_steps
        (loss * gradient_scale(network) / world.size()).backward()
        if self.accelerator.sync_gradients:
            _all_reduce_gradients(network)

        means |= {"rewards/margins": margins, "rewards/accuracies": (margins > 0).float()}
        for row, side in enumerate(("chosen", "rejected")):
            means |= {f"rewards/{side}": rewards[row], f"logps/{side}": logps[row]}
        totals = {name: (values.sum().item(), len(values)) for name, values in means.items()}
        every, chosen = _token_sums(scored), _token_sums(scored, slice(sum(lengths[: len(margins)])))
        totals |= {"entropy": (every[1], every[0]), "mean_token_accuracy": (chosen[2], chosen[0])}
        for name, (total, count) in zip(totals, np.sum(world.gather(list(totals.values())), axis=0), strict=True):
            self._metrics["train"][name].append(total / count)
        return loss.detach()

    @torch.no_grad()
    def _reference_scores(self, samples: list[Sample]) -> Scored:
        if self.reference:
            return score(self.reference, samples)
        trained = [parameter for parameter in self.network.module.parameters() if parameter.requires_grad]
        with self.network.module.disable_adapter():
            for parameter in trained:  # FSDP notes in its first pass which weights are trained, and this is that pass.
                parameter.requires_grad_(True)
            return score(self.network, samples)
