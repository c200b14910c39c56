"""Log-probabilities and entropies of a pack's generated tokens, on the token tree or in a padded batch."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..kernels.activations import lean_activations
from ..kernels.vocabulary import project
from ..samples import Prompt, Sample
from ..weights.loading import vision_parameters
from .confined import allowed_sets, confine
from .divergence import Distribution, Head, divergence
from .network import Network, padded_inputs
from .packing import Pack
from .tree.attention import PastStates, TreeAttention


class Scored(NamedTuple):
    """One value for each trained token, sample after sample."""

    logprobs: Tensor
    entropy: Tensor | None = None
    divergences: tuple[Tensor, ...] = ()
    """KL(this model ‖ each one scored `against`), over the whole vocabulary or the tokens that a grammar allowed."""
    distribution: Distribution | None = None
    """What another model needs to measure its divergence from this one."""
    likeliest: Tensor | None = None
    """Whether the token is the model's first choice."""
    routing: Tensor | None = None
    """For each sample, [2, experts]: how often its tokens chose each expert, and the probability that they gave it.

    Both are means over layers and sums over all its tokens, the prompt's too.
    """
    allowed_mass: Tensor | None = None
    """log π(A), for the tokens A that a grammar allowed. None if no sample was confined."""
    allowed_mean: Tensor | None = None
    """The mean of log π_A over A, where A has few tokens."""


def score(
    network: Network,
    pack: Pack | Sequence[Sample],
    entropy: bool = False,
    keep: bool = False,
    against: Sequence[Scored] = (),
    *,
    whole: bool = False,
    routing: bool = False,
    support: Mapping[Sample, Tensor] | None = None,
) -> Scored:
    """Score samples of one temperature in one forward pass.

    `keep` asks for `distribution`. `whole` scores the prompts too, except the first token and image tokens.
    `routing` and `support` need the token tree. `support` has, for each trained token, the ids that it was sampled
    from, padded with -1.
    """
    batch = pack if isinstance(pack, Pack) else Pack(list(pack))
    kept: Distribution | None = None

    def forward() -> tuple:
        nonlocal kept
        if network.uses_tree(sample.prompt for sample in batch.samples):
            scored = _score_tree(network, batch, entropy, whole, routing, support)
        else:
            scored = _score_plain(network, batch.samples or [_filler(network)], entropy, whole)
        logprobs = scored.logprobs
        if network.sharded and network.trains_vision:
            # Processes must reduce the same gradients, whether or not their pack has an image.
            logprobs = logprobs + 0 * sum(p.flatten()[0] for p in vision_parameters(network.base))
        if scored.routing is not None:  # The backward pass must reach a prefix pack's routing, which has no loss.
            logprobs = logprobs + 0 * scored.routing.sum()
        divergences: tuple[Tensor, ...] = ()
        if ours := scored.distribution:
            kept = _detached(ours, copy=network.sharded) if keep else None
            sets = allowed_sets(network.chat, batch.samples) if against else {}
            divergences = tuple(divergence(ours, other.distribution, sets) for other in against if other.distribution)
        allowed = scored.allowed_mass, scored.allowed_mean
        return logprobs, scored.entropy, divergences, None, scored.likeliest, scored.routing, *allowed

    scored = Scored(*network.run(forward))._replace(distribution=kept)
    return scored if batch.samples else scored._replace(logprobs=scored.logprobs[:0])


def _detached(distribution: Distribution, copy: bool) -> Distribution:
    """With a `copy` of the head under FSDP, which frees the gathered weights after the pass."""
    if head := distribution.head:
        weight, bias = (x if x is None else x.detach().clone() if copy else x.detach() for x in head[:2])
        head = Head(weight, bias, head.transform)  # type: ignore[arg-type]
    return replace(distribution, states=distribution.states.detach(), head=head)


def _filler(network: Network) -> Sample:
    return Sample(Prompt((network.chat.end_id,)), [network.chat.end_id], [True])


def trained_tokens(network: Network, sample: Sample, whole: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """The positions that predict a trained token, and those tokens."""
    if whole:
        following = np.array([*sample.prompt.ids[1:], *sample.ids])
        positions = np.flatnonzero(~np.isin(following, list(network.chat.visual_ids)))
        return positions, following[positions]
    trained = np.flatnonzero(sample.mask)
    return trained + len(sample.prompt.ids) - 1, np.array(sample.ids, dtype=np.int64)[trained]


class _PrefixStates(PastStates):
    """Share a prefix pack's KV cache with its child packs, and accumulate their gradients into it."""

    def __init__(self, pack: Pack) -> None:
        self.pack, self.training = pack, torch.is_grad_enabled()

    def continued(self, name: Any, new: Tensor) -> Tensor:
        """Prepend the parent pack's values to those of the new tokens, and share the result with the children."""
        if length := self.pack.prefix_length:
            new = torch.cat([self.pack.parent_states[name][:length], new])
        return self._share(name, new)

    def _share(self, name: Any, states: Tensor) -> Tensor:
        if self.pack.children:
            # With activation checkpointing this runs again in the backward pass, and must find the same leaf.
            leaf = self.pack.shared_states.setdefault(name, states.detach().requires_grad_(self.training))
            if states.requires_grad:
                states.register_hook(lambda gradient: gradient if leaf.grad is None else gradient + leaf.grad)
        return states

    def update(self, module: Any, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        return self.continued((module, 0), key), self.continued((module, 1), value)

    def state(self, module: Any, slot: int) -> Tensor:
        return self.pack.parent_states[module]

    def save_states(self, module: Any, states: dict[int, Tensor], output: Tensor) -> Tensor:
        """Share the final state. The prefix's output does not depend on it, so it is added with weight zero."""
        if not self.pack.children:
            return output
        return output + 0 * self._share(module, states[max(states)]).sum().to(output.dtype)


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
    whole: bool,
    routing: bool,
    support: Mapping[Sample, Tensor] | None,
) -> Scored:
    """Run the decoder once for each distinct token, and the output head once for each distinct trained one."""
    pack.paths = pack.paths or network.paths(pack.samples or [_filler(network)], last=routing)
    tree, device, past = pack.tree(), network.device, _PrefixStates(pack)
    options = {"output_router_logits": True} if routing else {}
    with lean_activations(device):
        output = network.forward_tree(tree, TreeAttention(tree, past), **options)
        hidden = past.continued("hidden", output.last_hidden_state[0])
    routes = None
    if routing:
        routes = past.continued("routes", _routes(network, output.router_logits))
        routes = torch.stack([routes[torch.from_numpy(slots).to(device)].sum(0) for slots in tree.slots])
    if not pack.samples and not network.sharded:  # Under FSDP, every pass must reach the head.
        return Scored(hidden[:1, 0].float(), routing=routes)

    head = network.base.get_output_embeddings()
    weight, bias = (x.full_tensor() if hasattr(x, "full_tensor") else x for x in (head.weight, head.bias))
    samples = pack.samples or [_filler(network)]
    trained = [trained_tokens(network, sample, whole) for sample in samples]
    pairs = np.concatenate([at[i] * len(weight) + ids for at, (i, ids) in zip(tree.slots, trained, strict=True)])
    if not len(pairs):
        return Scored(hidden[:0, 0].float(), hidden[:0, 0].float(), routing=routes)
    # Equal tokens need not have been drawn from equal sets.
    rows = (pairs, np.arange(len(pairs))) if support else np.unique(pairs, return_inverse=True)
    distinct, back = (torch.from_numpy(x).to(device) for x in rows)
    hidden, temperature = hidden.index_select(0, distinct // len(weight)), samples[0].temperature
    targets, transform = distinct % len(weight), network.logit_transform
    allowed = torch.cat([support[sample] for sample in samples]) if support else None
    logprobs, entropies, likeliest = project(hidden, weight, bias, targets, temperature, entropy, transform, allowed)
    logprobs = logprobs.index_select(0, back)
    entropies = None if entropies is None else entropies.index_select(0, back)
    distribution = Distribution(hidden, rows[1], temperature, Head(weight, bias, transform))
    of_grammar: list[Tensor] = []
    if sets := allowed_sets(network.chat, samples):
        logprobs, entropies, *of_grammar = confine(
            logprobs, entropies, sets, rows[1], pairs % len(weight), distribution.logits, len(weight)
        )
    return Scored(logprobs, entropies, (), distribution, likeliest[back], routes, *of_grammar)


def _score_plain(network: Network, samples: list[Sample], entropy: bool, whole: bool) -> Scored:
    """One padded row per sample, through the model's own forward pass."""
    inputs = padded_inputs(network.base, network.chat, [(sample.prompt, sample.ids) for sample in samples])
    logits = network.base(**{k: v.to(network.device) for k, v in inputs.items()}, use_cache=False).logits
    positions, ids = zip(*(trained_tokens(network, sample, whole) for sample in samples), strict=True)
    indices = np.concatenate([row * logits.shape[1] + at for row, at in enumerate(positions)])
    chosen, targets = (torch.from_numpy(x).to(logits.device) for x in (indices, np.concatenate(ids)))
    every = (logits.flatten(0, 1)[chosen].float() / samples[0].temperature).log_softmax(-1)
    logprobs = every.gather(1, targets[:, None])[:, 0]
    entropies = -(every.exp() * every).sum(-1) if entropy else None
    distribution = Distribution(every, np.arange(len(every)), samples[0].temperature)
    of_grammar: list[Tensor] = []
    if sets := allowed_sets(network.chat, samples):
        logprobs, entropies, *of_grammar = confine(
            logprobs, entropies, sets, distribution.rows, np.concatenate(ids), distribution.logits, every.shape[1]
        )
    return Scored(logprobs, entropies, (), distribution, every.argmax(-1) == targets, None, *of_grammar)
