"""Log-probabilities and entropies of a pack's generated tokens: the fast path and its plain reference."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

from ..samples import Sample
from .activations import lean_activations
from .attention import PackLayout, Span
from .network import Network, as_input, padded_inputs, vision_parameters
from .packing import Pack, by_prompt
from .vocabulary import project


class Scored(NamedTuple):
    logprobs: Tensor
    entropy: Tensor | None = None
    divergence: Tensor | None = None
    """KL(this model ‖ the one scored `against`) over the whole vocabulary."""
    distribution: tuple[Tensor | None, ...] = ()
    """What another model needs to measure its divergence from this one."""


def score(
    network: Network, pack: Pack, entropy: bool = False, keep: bool = False, against: Scored | None = None
) -> Scored:
    """Score at the pack's temperature. `keep` asks for `distribution`."""

    def forward() -> tuple:
        scored = (_score_shared if network.shares else _score_plain)(network, pack, entropy, against)
        logprobs = scored.logprobs
        if network.sharded and network.trains_vision:
            # Processes must reduce the same gradients, whether or not their pack has an image.
            logprobs = logprobs + 0 * sum(p.flatten()[0] for p in vision_parameters(network.base))
        kept = tuple(x if x is None else x.detach().clone() for x in scored.distribution) if keep else ()
        return logprobs, scored.entropy, scored.divergence, kept

    return Scored(*network.run(forward))


def _targets(pack: Pack, device: torch.device) -> Tensor:
    return torch.tensor([token for sample in pack for token in sample.generated], device=device)


def _score_shared(network: Network, pack: Pack, entropy: bool, against: Scored | None) -> Scored:
    """Each prompt once, then its samples' tokens; the vocabulary only where a token is trained."""
    ids: list[int] = []
    spans: list[Span] = []
    positions: list[Tensor] = []
    readers: dict[Sample, list[int]] = {}
    blocks = by_prompt(pack)
    for prompt, samples in blocks.items():
        prefix = range(len(ids), len(ids) + len(prompt.ids))
        ids += prompt.ids
        spans.append((prefix, range(0)))
        positions.append(own := network.positions(prompt))
        following = torch.arange(max(len(s.ids) for s in samples)).expand(*own.shape[:-1], -1) + own.max() + 1
        for sample in samples:
            suffix = range(len(ids), len(ids) + len(sample.ids) - 1)
            ids += as_input(network.chat, sample.ids[:-1])
            spans.append((suffix, prefix))
            positions.append(following[..., : len(suffix)])
            readers[sample] = [i for i, trained in zip([prefix[-1], *suffix], sample.mask, strict=True) if trained]

    device = network.device
    with lean_activations(device):
        embeddings = network.embed(ids, list(blocks))
        hidden = network.hidden(embeddings, torch.cat(positions, dim=-1).to(device), PackLayout(spans, device))
    hidden = hidden.index_select(0, torch.tensor([i for s in pack for i in readers[s]], device=device))

    head = network.base.get_output_embeddings()
    weight, bias = (x.full_tensor() if isinstance(x, DTensor) else x for x in (head.weight, head.bias))
    temperature = pack[0].temperature
    logprobs, entropies = project(hidden, weight, bias, _targets(pack, device), temperature, entropy)
    divergence = None
    if against is not None:
        divergence, _ = ChunkedDivergenceFunction.apply(hidden, weight, bias, *against.distribution, 1.0, temperature)
    return Scored(logprobs, entropies, divergence, (hidden, weight, bias))


def _score_plain(network: Network, pack: Pack, entropy: bool, against: Scored | None) -> Scored:
    """One padded row per sample, through the model's own forward pass."""
    inputs = padded_inputs(network.base, network.chat, [(sample.prompt, sample.ids) for sample in pack])
    logits = network.base(**{k: v.to(network.device) for k, v in inputs.items()}, use_cache=False).logits
    trained = torch.zeros(logits.shape[:2], dtype=torch.bool)
    for row, sample in enumerate(pack):
        start = len(sample.prompt.ids) - 1
        trained[row, start : start + len(sample.ids)] = torch.tensor(sample.mask)
    every = (logits[trained.to(logits.device)].float() / pack[0].temperature).log_softmax(-1)
    return Scored(
        every.gather(1, _targets(pack, every.device)[:, None])[:, 0],
        -(every.exp() * every).sum(-1) if entropy else None,
        None if against is None else (every.exp() * (every - against.distribution[0])).sum(-1),
        (every,),
    )
