"""TRL's padded batches as samples, and their scores as padded batches again."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers.image_utils import load_image

from ...samples import Picture, Prompt, Sample
from ...scoring.network import Network
from ...scoring.packing import Pack, each_pack, make_packs
from ...scoring.score import Scored, balance_loss, score

Batch = dict[str, Any]
"""One of TRL's padded batches."""
Pictures = list[tuple[Picture, ...]]


class Values(NamedTuple):
    """A padded batch's scores: two of [rows, completion length], and one number."""

    logprobs: Tensor
    entropy: Tensor
    router_loss: Tensor | None


def pictures_of(images: Sequence[Sequence[Any] | None] | None, rows: int) -> Pictures:
    def picture(given: Any) -> Picture:
        image = load_image(given) if isinstance(given, str) else given
        pixels = image.convert("RGBA") if getattr(image, "mode", "") == "P" else image  # The palette counts too.
        array = np.asarray(pixels)
        return Picture(f"{array.shape}{hashlib.sha256(array.tobytes()).hexdigest()}", lambda: image)

    return [tuple(map(picture, row or ())) for row in images or [None] * rows]


class PaddedRows:
    """A padded batch as samples. A row whose completion is masked out has none, unless a router's loss counts it."""

    def __init__(
        self,
        ids: Tensor,
        mask: Tensor,
        length: int,
        pictures: Pictures | None,
        temperature: float,
        routing: bool,
        support: Tensor | None,
    ) -> None:
        self.mask, self.tokens, self.routing = mask[:, -length:].bool(), ids.shape[1], routing
        self.samples: dict[Sample, int] = {}
        for row, (tokens, real) in enumerate(zip(ids.cpu(), mask.cpu().bool(), strict=True)):
            if (completion := tokens[-length:][real[-length:]].tolist()) or routing:
                prompt = Prompt(tuple(tokens[:-length][real[:-length]].tolist()), pictures[row] if pictures else ())
                self.samples[Sample(prompt, completion, [True] * len(completion), temperature=temperature)] = row
        self.support = {} if support is None else {s: support[row][self.mask[row]] for s, row in self.samples.items()}
        """The tokens that vLLM drew each one from, under `top_k`, `top_p` or `min_p`."""

    @classmethod
    def of(cls, batch: Batch, temperature: float, routing: bool) -> "PaddedRows":
        ids, mask = (torch.cat([batch[f"prompt_{name}"], batch[f"completion_{name}"]], 1) for name in ("ids", "mask"))
        length = batch["completion_ids"].shape[1]
        return cls(ids, mask, length, batch.get("pictures"), temperature, routing, batch.get("sampling_mask"))

    def padded(self, scored: dict[Sample, Scored], every: dict[Sample, Scored]) -> Values:
        """The values of those samples that are in `scored`, and zeros elsewhere. `every` has the routing of all."""
        present = [sample for sample in self.samples if sample in scored]
        zeros = torch.zeros_like(self.mask, dtype=torch.float32)
        if not present:
            return Values(zeros, zeros, zeros.new_zeros(()))
        places = torch.zeros_like(self.mask)
        rows = [self.samples[sample] for sample in present]
        places[rows] = self.mask[rows]
        logprobs, entropy = (zeros.masked_scatter(places, joined(scored, present, name)) for name in Values._fields[:2])
        if not self.routing:
            return Values(logprobs, entropy, zeros.new_zeros(()))
        whole, part = joined(every, list(self.samples), "routing"), joined(scored, present, "routing")
        return Values(logprobs, entropy, balance_loss(whole, part))


def has_router(model: Any) -> bool:
    """TRL turns a router's loss on by the model's class, which may also serve models without experts."""
    return any("expert" in name or "router" in name for name, _ in model.named_parameters())


def joined(scored: dict[Sample, Scored], samples: list[Sample], name: str) -> Tensor:
    return torch.cat([getattr(scored[sample], name) for sample in samples]).float()


def by_sample(samples: Sequence[Sample], scored: Scored) -> dict[Sample, Scored]:
    if not samples:
        return {}
    lengths = [sample.length for sample in samples]
    entropy = torch.zeros_like(scored.logprobs) if scored.entropy is None else scored.entropy
    routing = [None] * len(samples) if scored.routing is None else scored.routing.split(1)
    parts = zip(samples, scored.logprobs.split(lengths), entropy.split(lengths), routing, strict=True)
    return {sample: Scored(logprobs, entropy, routing=routes) for sample, logprobs, entropy, routes in parts}


@torch.no_grad()
def score_only(
    network: Network, samples: list[Sample], budget: int, entropy: bool, routing: bool, support: dict[Sample, Tensor]
) -> dict[Sample, Scored]:
    found: dict[Sample, Scored] = {}

    def forward(pack: Pack) -> None:
        found.update(by_sample(pack.samples, score(network, pack, entropy, routing=routing, support=support)))

    if network.trains_vision:  # The reference may be the same tower with its adapters off.
        network.weights_changed()
    each_pack(make_packs(network, samples, budget, routing=routing), forward)
    if network.trains_vision:
        network.weights_changed()
    return found
