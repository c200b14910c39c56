"""Models that score the policy's samples and are never trained: the KL reference, and a teacher."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import numpy as np
import torch

from ..samples import Sample
from ..system import world
from ..text.chat import Chat
from .confined import allowed_sets
from .divergence import chunks
from .network import Network
from .packing import Pack, each_pack, in_order, make_packs
from .rerendering import rerendered, swapped
from .score import Scored, score
from .tree.switch import temporarily

KEPT_VALUES = 2**27
"""About the most values of hidden states that wait for the policy's passes."""


@dataclass(frozen=True)
class FrozenScorer:
    network: Callable[[str], AbstractContextManager[Network]]
    """Gives the network that scores a policy's samples."""
    student: Chat | None = None
    """Set for a teacher, which reads each sample under its own prompt and chat template: the policy's template."""

    def scores(self, policy: str, packs: list[Pack], budget: int, keep: bool) -> Iterator[Scored | None]:
        """Its scores for each pack, in the order of `each_pack`, with their distribution if `keep`.

        Many packs are scored together, on a tree of their own, so that a long prompt is read once for all of them.
        """
        waiting = list(in_order(packs))
        while waiting:
            with torch.no_grad(), self.network(policy) as network:
                on_tree = network.uses_tree(sample.prompt for pack in waiting for sample in pack.samples)
                # Off the tree, a distribution is as wide as the vocabulary.
                count = max(1, on_tree * KEPT_VALUES // (network.decoder.config.hidden_size * budget))
                batch, waiting = (waiting[:count], waiting[count:]) if keep else (waiting, [])
                with temporarily(network, "shares", on_tree if keep else network.shares):
                    found = self._score(network, batch, budget, keep)
                if not any(weight.requires_grad for weight in network.module.parameters()):
                    network.vision.features.clear()  # They round by their batch, and a resumed run must match.
            yield from found

    def _score(self, network: Network, packs: list[Pack], budget: int, keep: bool) -> list[Scored | None]:
        student, chat = self.student, network.chat
        read = {s: rerendered(s, student, chat) if student else s for pack in packs for s in pack.samples}
        parts: list[Scored] = []
        order: list[Sample] = []

        def forward(pack: Pack) -> None:
            scored = score(network, pack, keep=keep)
            if pack.samples:
                if parts and scored.distribution and parts[0].distribution:  # One copy of a sharded head is enough.
                    scored = scored._replace(distribution=replace(scored.distribution, head=parts[0].distribution.head))
                parts.append(scored)
                order.extend(pack.samples)

        each_pack(make_packs(network, list(read.values()), budget), forward)
        if not parts:
            return [None] * len(packs)
        ends = np.cumsum([sample.length for sample in order])
        places = {sample: np.arange(end - sample.length, end) for sample, end in zip(order, ends, strict=True)}
        logprobs, kept = torch.cat([part.logprobs for part in parts]), [d for p in parts if (d := p.distribution)]
        whole = None
        if kept:
            starts = np.cumsum([0, *(len(part.states) for part in kept)])
            rows = np.concatenate([part.rows + start for part, start in zip(kept, starts, strict=False)])
            whole = replace(kept[0], states=torch.cat([part.states for part in kept]), rows=rows)
            if student and student.end_id != chat.end_id:  # Ending a turn is one event, whichever token spells it.
                whole = whole.columns(torch.tensor(swapped(range(whole.size), student, chat), device=network.device))

        def of(samples: list[Sample]) -> Scored:
            at = np.concatenate([places[read[sample]] for sample in samples])
            distribution = whole and replace(whole, rows=whole.rows[at], temperature=samples[0].temperature)
            return Scored(logprobs[torch.from_numpy(at).to(logprobs.device)], distribution=distribution)

        return [of(pack.samples) if pack.samples else None for pack in packs]

    @torch.no_grad()
    def choices(self, policy: str, samples: Sequence[Sample], budget: int) -> dict[Sample, np.ndarray]:
        """For each sample, [2, tokens]: whether a token is this teacher's first choice, and its log-probability.

        Both are among the tokens that a grammar allowed, and forced tokens are left out.
        """
        assert self.student
        found, count = {}, max(world.gather(len(samples)))  # Sharded processes must make the same passes.
        batches = [Pack(list(samples[number : number + 1])) for number in range(count)]
        for pack, scored in zip(batches, self.scores(policy, batches, budget, keep=True), strict=True):
            if not (scored and (distribution := scored.distribution)):
                continue
            sets, device = allowed_sets(self.student, pack.samples), distribution.states.device
            drawn = torch.tensor(pack.samples[0].generated, device=device)
            values = np.full((2, len(drawn)), np.nan)
            for chunk, masks, tokens in chunks([sets.get(at) for at in range(len(drawn))], distribution.size):
                tokens = None if tokens is None else tokens.to(device)
                logits = distribution.logits(torch.from_numpy(distribution.rows[chunk]).to(device), tokens)
                logprobs = logits.masked_fill(~masks.to(device), -torch.inf).log_softmax(-1)
                columns = drawn[chunk] if tokens is None else torch.searchsorted(tokens, drawn[chunk])
                chosen = logprobs.gather(1, columns.clamp(max=logprobs.shape[1] - 1)[:, None])[:, 0]
                values[:, chunk] = torch.stack([(chosen == logprobs.amax(1)).float(), chosen]).cpu().numpy()
            found[pack.samples[0]] = values[:, ~np.isnan(values[0])]
        return found
