"""Log-probabilities and entropies of a pack's generated tokens: on the token tree, and its plain reference."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

from ..kernels.activations import lean_activations
from ..kernels.vocabulary import project
from ..samples import Prompt, Sample
from ..weights.loading import vision_parameters
from .network import Network, padded_inputs
from .packing import Pack
from .tree.attention import Past, TreeAttention


class Scored(NamedTuple):
    """One value for each trained token, sample after sample."""

    logprobs: Tensor
    entropy: Tensor | None = None
    divergence: Tensor | None = None
    """KL(this model ‖ the one scored `against`) over the whole vocabulary."""
    distribution: tuple[Tensor | None, ...] = ()
    """What another model needs to measure its divergence from this one."""
    likeliest: Tensor | None = None
    """Whether the token is the model's first choice."""
    routing: Tensor | None = None
    """For each sample, [2, experts]: how often its tokens chose each expert, and the probability that they gave it.

    Both are means over layers and sums over all its tokens, the prompt's too.
    """


def score(
    network: Network,
    pack: Pack | Sequence[Sample],
    entropy: bool = False,
    keep: bool = False,
    against: Scored | None = None,
    *,
    whole: bool = False,
    role: str = "policy",
    routing: bool = False,
    support: Mapping[Sample, Tensor] | None = None,
) -> Scored:
    """Score samples of one temperature in one pass.

    `keep` asks for `distribution`. `whole` scores every token but the first and the visual ones, prompts included.
    `role` tells apart the models that go over the same trunks. Only the tree takes `routing` and `support`, which
    has for each trained token the ids, padded with -1, that it was drawn from.
    """
    own = pack if isinstance(pack, Pack) else Pack(list(pack))

    def forward() -> tuple:
        if network.takes(sample.prompt for sample in own.samples):
            scored = _score_tree(network, own, entropy, against, whole, role, routing, support)
        else:
            scored = _score_plain(network, own.samples or [_filler(network)], entropy, against, whole)
        logprobs = scored.logprobs
        if network.sharded and network.trains_vision:
            # Processes must reduce the same gradients, whether or not their pack has an image.
            logprobs = logprobs + 0 * sum(p.flatten()[0] for p in vision_parameters(network.base))
        if scored.routing is not None:  # The backward pass must reach a trunk's, which no loss of its own reads.
            logprobs = logprobs + 0 * scored.routing.sum()
        kept = tuple(x if x is None else x.detach().clone() for x in scored.distribution) if keep else ()
        return logprobs, scored.entropy, scored.divergence, kept, scored.likeliest, scored.routing

    scored = Scored(*network.run(forward))
    return scored if own.samples else scored._replace(logprobs=scored.logprobs[:0])


def _filler(network: Network) -> Sample:
    return Sample(Prompt((network.chat.end_id,)), [network.chat.end_id], [True])


def trained_tokens(network: Network, sample: Sample, whole: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """The positions that predict a trained token, and those tokens."""
    if whole:
        following = np.array([*sample.prompt.ids[1:], *sample.ids])
        positions = np.flatnonzero(~np.isin(following, list(network.chat.visual_ids)))
        return positions, following[positions]
    own = np.flatnonzero(sample.mask)
    return own + len(sample.prompt.ids) - 1, np.array(sample.ids, dtype=np.int64)[own]


class _Trunks(Past):
    """A pack starts from the states of the trunk above. A trunk lends its own on, and takes back their gradient."""

    def __init__(self, pack: Pack, role: str) -> None:
        self.pack, self.role, self.training = pack, role, torch.is_grad_enabled()

    def continued(self, name: Any, new: Tensor) -> Tensor:
        """From something that each new place has, that of all places."""
        pack = self.pack
        return self._lend(name, torch.cat([pack.borrowed[self.role, name][: pack.held], new]) if pack.held else new)

    def _lend(self, name: Any, states: Tensor) -> Tensor:
        if self.pack.children:
            # With activation checkpointing this runs again in the backward pass, and must find the same loan.
            loan = self.pack.lent.setdefault((self.role, name), states.detach().requires_grad_(self.training))
            if states.requires_grad:
                states.register_hook(lambda gradient: gradient if loan.grad is None else gradient + loan.grad)
        return states

    def join(self, module: Any, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        return self.continued((module, 0), key), self.continued((module, 1), value)

    def state(self, module: Any, place: int) -> Tensor:
        return self.pack.borrowed[self.role, module]

    def keep(self, module: Any, states: dict[int, Tensor], output: Tensor) -> Tensor:
        """Nothing in a trunk reads its last state, so the backward pass is led there."""
        if not self.pack.children:
            return output
        return output + 0 * self._lend(module, states[max(states)]).sum().to(output.dtype)


def _routes(network: Network, router_logits: Sequence[Tensor]) -> Tensor:
    """[tokens, 2, experts], as in `Scored.routing`."""
    chosen = network.base.config.get_text_config().num_experts_per_tok
    chances = (logits.flatten(0, -2).softmax(-1) for logits in router_logits)
    layers = [torch.stack([torch.zeros_like(p).scatter_(1, p.topk(chosen).indices, 1), p], 1) for p in chances]
    return torch.stack(layers).float().mean(0)


def balance_loss(whole: Tensor, part: Tensor) -> Tensor:
    """What the samples in `part` add to the router's auxiliary loss over those in `whole`, given each one's routing.

    It is the Switch Transformer's, as transformers computes it. Counts have no gradient, so the parts add up.
    """
    counts, chances = whole.detach().sum(0)
    return len(counts) * (counts * part[:, 1]).sum() / chances.sum() ** 2


def _score_tree(
    network: Network,
    pack: Pack,
    entropy: bool,
    against: Scored | None,
    whole: bool,
    role: str,
    routing: bool,
    support: Mapping[Sample, Tensor] | None,
) -> Scored:
    """Each distinct token once; the vocabulary once for each distinct token that is trained."""
    pack.paths = pack.paths or network.paths(pack.samples or [_filler(network)], last=routing)
    tree, device, past = pack.tree(), network.device, _Trunks(pack, role)
    with lean_activations(device):
        output = network.read(tree, TreeAttention(tree, past), **({"output_router_logits": True} if routing else {}))
        hidden = past.continued("hidden", output.last_hidden_state[0])
    routes = None
    if routing:
        routes = past.continued("routes", _routes(network, output.router_logits))
        routes = torch.stack([routes[torch.from_numpy(places).to(device)].sum(0) for places in tree.places])
    if not pack.samples and not network.sharded:  # Under FSDP, every pass must reach the head.
        return Scored(hidden[:1, 0].float(), routing=routes)

    head = network.base.get_output_embeddings()
    weight, bias = (x.full_tensor() if isinstance(x, DTensor) else x for x in (head.weight, head.bias))
    samples = pack.samples or [_filler(network)]
    trained = [trained_tokens(network, sample, whole) for sample in samples]
    pairs = np.concatenate([at[own] * len(weight) + ids for at, (own, ids) in zip(tree.places, trained, strict=True)])
    if not len(pairs):
        return Scored(hidden[:0, 0].float(), hidden[:0, 0].float(), routing=routes)
    # Equal tokens need not have been drawn from equal sets.
    rows = (pairs, np.arange(len(pairs))) if support else np.unique(pairs, return_inverse=True)
    distinct, back = (torch.from_numpy(x).to(device) for x in rows)
    hidden, temperature = hidden.index_select(0, distinct // len(weight)), samples[0].temperature
    targets, finish = distinct % len(weight), network.finish
    allowed = torch.cat([support[sample] for sample in samples]) if support else None
    logprobs, entropies, likeliest = project(hidden, weight, bias, targets, temperature, entropy, finish, allowed)
    divergence = None
    if against is not None:
        both = (hidden, weight, bias, *against.distribution)
        divergence, _ = ChunkedDivergenceFunction.apply(*both, 1.0, temperature, *finish, *finish)
    entropies, divergence = (x if x is None else x.index_select(0, back) for x in (entropies, divergence))
    distribution = hidden, weight, bias
    return Scored(logprobs.index_select(0, back), entropies, divergence, distribution, likeliest[back], routes)


def _score_plain(network: Network, samples: list[Sample], entropy: bool, against: Scored | None, whole: bool) -> Scored:
    """One padded row per sample, through the model's own forward pass."""
    inputs = padded_inputs(network.base, network.chat, [(sample.prompt, sample.ids) for sample in samples])
    logits = network.base(**{k: v.to(network.device) for k, v in inputs.items()}, use_cache=False).logits
    positions, ids = zip(*(trained_tokens(network, sample, whole) for sample in samples), strict=True)
    places = np.concatenate([row * logits.shape[1] + own for row, own in enumerate(positions)])
    chosen, targets = (torch.from_numpy(x).to(logits.device) for x in (places, np.concatenate(ids)))
    every = (logits.flatten(0, 1)[chosen].float() / samples[0].temperature).log_softmax(-1)
    return Scored(
        every.gather(1, targets[:, None])[:, 0],
        -(every.exp() * every).sum(-1) if entropy else None,
        None if against is None else (every.exp() * (every - against.distribution[0])).sum(-1),
        (every,),
        every.argmax(-1) == targets,
    )
