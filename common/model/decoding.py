"""The local engine: prefill each prompt once, share its cache, and drop rows as they finish."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from ..samples import Prompt
from .attention import SharedCache
from .chat import Chat
from .network import Network, padded_inputs
from .sampler import Completion, Engine, Request, Sampling

if TYPE_CHECKING:
    from .policies import Policies

PREFILL_TOKENS_PER_ROW = 128
"""With `sample_rows`, bounds the distinct prompt tokens that one batch holds."""


class Draws:
    """Chooses the next token of each row, and knows which rows are finished.

    A row's randomness comes from its request's seed alone, so batching does not change what is sampled.
    """

    def __init__(self, requests: list[Request], sampling: Sampling, chat: Chat) -> None:
        self.sampling, self.chat = sampling, chat
        self.completions = [Completion([], []) for _ in requests]
        self.finished = [False] * len(requests)
        self._uniform = np.stack([np.random.default_rng(r.seed).random(sampling.max_new_tokens) for r in requests])
        self._tail = max((len(text.encode()) for text in sampling.stop), default=0) + 1

    def next(self, logits: Tensor, rows: list[int]) -> list[int]:
        logprobs = (logits.float() / (self.sampling.temperature or 1.0)).log_softmax(-1)
        weights = logprobs.exp()
        if self.chat.visual_ids:
            weights[:, list(self.chat.visual_ids)] = 0
        tokens = self._draw(weights, rows) if self.sampling.temperature else weights.argmax(-1, keepdim=True)
        chosen = tokens[:, 0].tolist()
        for row, token, logprob in zip(rows, chosen, logprobs.gather(1, tokens)[:, 0].tolist(), strict=True):
            if not self.finished[row]:
                self._append(row, token, logprob)
        return chosen

    def _draw(self, weights: Tensor, rows: list[int]) -> Tensor:
        top_k, top_p, order = self.sampling.top_k, self.sampling.top_p, None
        if top_k or top_p < 1:
            weights, order = weights.topk(min(top_k or weights.shape[1], weights.shape[1]))
            before = weights.cumsum(-1) - weights
            weights = weights * (before < top_p * weights.sum(-1, keepdim=True))
        cumulative = weights.cumsum(-1)
        step = max(len(self.completions[row].ids) for row in rows)
        uniform = cumulative.new_tensor(1 - self._uniform[rows, step])[:, None]
        places = torch.searchsorted(cumulative, uniform * cumulative[:, -1:]).clamp(max=weights.shape[1] - 1)
        return places if order is None else order.gather(1, places)

    def _append(self, row: int, token: int, logprob: float) -> None:
        completion = self.completions[row]
        completion.ids.append(token)
        completion.logprobs.append(logprob)
        stopped = token in self.chat.stop_ids
        if self.sampling.stop and not stopped:
            tail = self.chat.decode(completion.ids[-self._tail :])
            stopped = any(text in tail for text in self.sampling.stop)
        completion.truncated = not stopped and len(completion.ids) == self.sampling.max_new_tokens
        self.finished[row] = stopped or completion.truncated


def decode_shared(network: Network, requests: list[Request], draws: Draws) -> None:
    numbers = {prompt: i for i, prompt in enumerate(dict.fromkeys(r.prompt for r in requests))}
    ends = np.cumsum([len(prompt.ids) for prompt in numbers]).tolist()
    owners = [numbers[request.prompt] for request in requests]
    device, head = network.device, network.base.get_output_embeddings()
    cache = SharedCache([range(a, b) for a, b in zip([0, *ends], ends, strict=False)], owners, device)

    embeddings = network.embed([token for prompt in numbers for token in prompt.ids], list(numbers))
    own = [network.positions(prompt) for prompt in numbers]
    hidden = network.hidden(embeddings, torch.cat(own, dim=-1).to(device), cache)
    logits = head(hidden[[end - 1 for end in ends]])[owners]
    last = torch.stack([positions.max() for positions in own])[owners].to(device)

    rows = list(range(len(requests)))
    with _thin_products(network):
        while True:
            tokens = draws.next(logits, rows)
            if not (kept := _compact([not draws.finished[row] for row in rows])):
                return
            rows = [rows[i] for i in kept]
            cache.advance(kept)
            positions = (last[rows] + cache.length).expand(*own[0].shape[:-1], -1)
            logits = head(network.hidden(network.embed([tokens[i] for i in kept]), positions, cache))


def _compact(alive: list[bool]) -> list[int]:
    """The living rows, with those at the end moved into the gaps, so that little of the cache is copied."""
    count = sum(alive)
    spare = (i for i in range(count, len(alive)) if alive[i])
    return [i if alive[i] else next(spare) for i in range(count)]


def _thin_product(layer: torch.nn.Linear, x: Tensor) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    if not 8 <= len(rows) <= 48:
        return torch.nn.functional.linear(x, layer.weight, layer.bias)
    product = torch.mm(layer.weight, rows.T).T.contiguous().view(*x.shape[:-1], -1)
    return product if layer.bias is None else product + layer.bias


@contextmanager
def _thin_products(network: Network) -> Iterator[None]:
    """For a few dozen rows, CPU BLAS computes W·xᵀ up to twice as fast as x·Wᵀ, which repacks W each call."""
    layers = [
        layer
        for layer in network.base.modules()
        if type(layer) is torch.nn.Linear and layer.weight.is_cpu and layer.weight.numel() >= 2**16
    ]
    for layer in layers:
        vars(layer)["forward"] = partial(_thin_product, layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


def decode_plain(network: Network, requests: list[Request], draws: Draws) -> None:
    """The model's own `generate`, with every token chosen by `draws`."""
    rows = list(range(len(requests)))
    inputs = padded_inputs(network.base, network.chat, [(request.prompt, []) for request in requests], left=True)

    def choose(ids: Tensor, logits: Tensor) -> Tensor:
        tokens = torch.tensor(draws.next(logits, rows), device=logits.device)
        return torch.full_like(logits, -torch.inf).scatter(1, tokens[:, None], 0.0)

    defaults = network.base.generation_config
    network.base.generation_config = GenerationConfig(
        max_new_tokens=draws.sampling.max_new_tokens, pad_token_id=network.chat.pad_id, use_cache=True
    )
    try:
        network.base.generate(
            **{name: value.to(network.device) for name, value in inputs.items()},
            logits_processor=[choose],
            stopping_criteria=[lambda ids, *_, **__: torch.full((len(ids),), all(draws.finished)).to(ids.device)],
        )
    finally:
        network.base.generation_config = defaults


@torch.no_grad()
def generate(network: Network, requests: list[Request], sampling: Sampling, rows: int) -> list[Completion]:
    """At most `rows` sequences at a time, with prompts of like length together."""
    training = network.module.training
    network.module.eval()
    completions: dict[int, Completion] = {}
    for batch in _batches(requests, rows):
        chosen = [requests[i] for i in batch]
        draws = Draws(chosen, sampling, network.chat)
        with network.autocast():
            (decode_shared if network.shares else decode_plain)(network, chosen, draws)
        completions.update(zip(batch, draws.completions, strict=True))
    network.module.train(training)
    return [completions[i] for i in range(len(requests))]


def _batches(requests: list[Request], rows: int) -> list[list[int]]:
    same: dict[Prompt, list[int]] = {}
    for i, request in enumerate(requests):
        same.setdefault(request.prompt, []).append(i)
    batches: list[list[int]] = []
    tokens = 0
    for prompt in sorted(same, key=lambda prompt: len(prompt.ids)):
        for start in range(0, len(same[prompt]), rows):
            piece = same[prompt][start : start + rows]
            tokens += len(prompt.ids)
            if not batches or len(batches[-1]) + len(piece) > rows or tokens > rows * PREFILL_TOKENS_PER_ROW:
                batches.append([])
                tokens = len(prompt.ids)
            batches[-1] += piece
    return batches


class LocalEngine(Engine):
    """Samples from the weights being trained, or under FSDP from a whole copy that each session refreshes."""

    def __init__(self, policies: "Policies", rows: int, copy: bool = False) -> None:
        self.trained, self.rows = policies, rows
        self.policies = policies.copy() if copy else policies

    @contextmanager
    def session(self) -> Iterator[None]:
        if self.policies is not self.trained:
            self.policies.copy_weights_from(self.trained)
        yield

    def generate(self, requests: list[Request], sampling: Sampling, policy: str) -> list[Completion]:
        return generate(self.policies.use(policy), requests, sampling, self.rows)
