"""The local engine: compute each distinct token once, and drop rows as they finish."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from ...samples import Prompt, user
from ...scoring.network import Network, padded_inputs
from ...scoring.tree.layout import TokenPath
from ...scoring.tree.switch import temporarily
from ...system.allocator import keeping_freed_memory
from ...system.errors import log
from ..generation import Completion, Engine, Request, Sampling, Stream
from .draws import Draws
from .eager import WORTH_PREPARING, EagerDecoder
from .loop import Decoder, Waiting, decode, take
from .prefix_cache import PREFILL_TOKENS_PER_ROW

LARGEST_GAP = 0.25
"""A `sampler_gap` that rounding does not explain."""


def decode_plain(network: Network, rows: list[int], draws: Draws) -> None:
    """The model's own `generate`, with every token chosen by `draws`."""
    inputs = padded_inputs(network.base, network.chat, [(draws.requests[row].prompt, []) for row in rows], left=True)

    def choose(ids: Tensor, logits: Tensor) -> Tensor:
        logit_rows = [index for index, row in enumerate(rows) if not draws.finished[row]]
        running = [rows[index] for index in logit_rows]
        draws.append(running, draws.from_logits(logits, running, logit_rows))
        tokens = torch.tensor([draws.completions[row].ids[-1] for row in rows], device=logits.device)
        return torch.full_like(logits, -torch.inf).scatter(1, tokens[:, None], 0.0)

    def finished(ids: Tensor, *_: Any, **__: Any) -> Tensor:
        return torch.full((len(ids),), all(draws.finished[row] for row in rows)).to(ids.device)

    config = GenerationConfig(
        max_new_tokens=draws.sampling.max_new_tokens, pad_token_id=network.chat.pad_id, use_cache=True
    )
    inputs = {name: value.to(network.device) for name, value in inputs.items()}
    with temporarily(network.base, "generation_config", config), network.autocast():
        network.base.generate(**inputs, logits_processor=[choose], stopping_criteria=[finished])


def generate(
    network: Network, requests: list[Request], sampling: Sampling, rows: int, decoder: Decoder | None = None
) -> list[Completion]:
    """At most `rows` sequences at a time. A `decoder` keeps its prefix cache for the next call."""
    _decode(network, draws := Draws(requests, sampling, network.chat, network.suppressed), rows, decoder)
    return draws.completions


@torch.no_grad()
def _decode(network: Network, draws: Draws, rows: int, decoder: Decoder | None) -> None:
    training = network.module.training
    network.module.eval()
    rows_of: dict[Prompt, list[int]] = {}
    for row, request in enumerate(draws.requests):
        rows_of.setdefault(request.prompt, []).append(row)
    try:
        if network.uses_tree(rows_of):
            _decode_on_tree(network, decoder or EagerDecoder(network, rows), draws)
        else:
            paths = [(TokenPath(np.array(p.ids), np.arange(len(p.ids))), members) for p, members in rows_of.items()]
            waiting = _queue(paths, rows, len)
            while waiting:
                taken = take(waiting, rows, lambda batch: 2 * sum(map(len, batch)) > rows * PREFILL_TOKENS_PER_ROW)
                decode_plain(network, [row for _, members in taken for row in members], draws)
    finally:
        network.module.train(training)


def _decode_on_tree(network: Network, decoder: Decoder, draws: Draws) -> None:
    rows, path_of = list(range(len(draws.requests))), cache(network.vision.path)
    draws.append_forced(rows)
    with decoder.batch(draws) as batch:
        while rows := [row for row in rows if not draws.finished[row]]:
            rows_of: dict[tuple[Prompt, tuple[int, ...]], list[int]] = {}
            for row in rows:
                rows_of.setdefault((draws.requests[row].prompt, tuple(draws.completions[row].ids)), []).append(row)
            paths = [(path_of(prompt).extended(ids), members) for (prompt, ids), members in rows_of.items()]
            decode(batch, _queue(paths, decoder.rows, lambda path: path.key_bytes), draws)
            if draws.should_pause():
                return


def _queue(paths: list[tuple[TokenPath, list[int]]], rows: int, order: Callable[[TokenPath], Any]) -> Waiting:
    paths = sorted(paths, key=lambda entry: order(entry[0]))
    return deque((path, members[i : i + rows]) for path, members in paths for i in range(0, len(members), rows))


class LocalEngine(Engine):
    """Samples from the weights being trained, or under FSDP from an unsharded copy that each session refreshes.

    The prefix cache lasts for a session, so a later turn prefills only its new tokens.
    """

    def __init__(
        self,
        policies: Any,
        rows: int,
        copy: bool = False,
        choose: Callable[[Network], type[Decoder]] | None = None,
    ) -> None:
        """`policies` is a `Policies`, which is built on this module. `choose` gives each network's kind of decoder."""
        self.trained, self.rows = policies, rows
        self.policies = policies.copy() if copy else policies
        self._in_session = False
        self._open_decoders(choose)

    def _open_decoders(self, choose: Callable[[Network], type[Decoder]] | None = None) -> None:
        kinds = {network: choose(network) if choose else EagerDecoder for network in self.policies.distinct}
        networks = self.policies.networks
        self.decoders = {name: kinds[network](network, self.rows, len(networks)) for name, network in networks.items()}

    @contextmanager
    def session(self) -> Iterator[None]:
        if self.policies is not self.trained:
            self.policies.copy_weights_from(self.trained)
        for network in self.policies.distinct:
            network.weights_changed()
        with keeping_freed_memory(not torch.cuda.is_available()), self._caching():
            yield

    @contextmanager
    def _caching(self) -> Iterator[None]:
        self._in_session = True
        try:
            yield
        finally:
            self._in_session = False
            for decoder in self.decoders.values():
                decoder.reset()

    def warm_up(self) -> None:
        for policy, network in self.policies.networks.items():
            self.generate([Request(network.chat.prompt([user("Hello.")]), 0)], Sampling(WORTH_PREPARING), policy)

    def check_gap(self, gap: float) -> None:
        if gap > LARGEST_GAP and not all(isinstance(decoder, EagerDecoder) for decoder in self.decoders.values()):
            log.warning(f"sampler_gap is {gap:.2f} under CUDA graphs. Going on with engine=local, which is slower.")
            self._open_decoders()

    def generate(self, requests: list[Request], sampling: Sampling, policy: str) -> list[Completion]:
        with nullcontext() if self._in_session else self._caching():
            return generate(self.policies.use(policy), requests, sampling, self.rows, self.decoders[policy])

    def advance(self, streams: list[Stream], policy: str, should_pause: Callable[[], bool]) -> None:
        """Only decoding on the token tree can pause."""
        network, requests = self.policies.use(policy), [stream.request for stream in streams]
        widest = replace(
            streams[0].sampling,
            max_new_tokens=max(stream.sampling.max_new_tokens for stream in streams),
            top_logprobs=max(stream.sampling.top_logprobs for stream in streams),
        )
        draws = Draws(requests, widest, network.chat, network.suppressed, streams, should_pause)
        with nullcontext() if self._in_session else self._caching():
            _decode(network, draws, self.rows, self.decoders[policy])

    @property
    def gives_top_logprobs(self) -> bool:
        return all(isinstance(decoder, EagerDecoder) for decoder in self.decoders.values())
