"""Sampling tokens from logits."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import count
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from ...text.chat import Chat
from ...text.matching import Matcher, TokenSet
from ..generation import Request, Sampling, Stream

Restriction = TokenSet | frozenset[int]
"""What a row may sample next: the tokens that its grammar allows, or without one, all but these."""


def mask_of(restriction: Restriction, vocabulary: int) -> np.ndarray:
    if isinstance(restriction, TokenSet):
        return restriction.mask(vocabulary)
    mask = np.ones(vocabulary, dtype=bool)
    mask[list(restriction)] = False
    return mask


class Drawn(NamedTuple):
    """One row's next token, with its log-probability and the entropy of the distribution that it came from."""

    token: int
    logprob: float
    entropy: float


def draw(
    logits: Tensor,
    uniforms: Tensor | None,
    temperature: Tensor | float,
    top_k: int,
    top_p: Tensor | float | None,
    allowed: Tensor | None,
    confined: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Sample from [rows, vocabulary] logits, once for each of [rows, draws] `uniforms` in (0, 1]. None is greedy.

    Returns the tokens, their log-probabilities and each row's entropy, which for rows that are `confined` are those
    of the `allowed` tokens alone. It reads nothing back from the device.
    """
    logits = logits.float() / temperature
    if allowed is not None and confined is not None:
        logits = logits.masked_fill(confined & ~allowed, -torch.inf)
    logprobs = logits.log_softmax(-1)
    weights, order = logprobs.exp(), None
    entropies = -(weights * logprobs).nansum(-1)
    if allowed is not None:
        weights *= allowed
    if uniforms is None:
        tokens = weights.argmax(-1, keepdim=True)
    else:
        if top_k or top_p is not None:
            weights, order = weights.topk(min(top_k or weights.shape[1], weights.shape[1]))
            before = weights.cumsum(-1) - weights
            weights = weights * (before < (1.0 if top_p is None else top_p) * weights.sum(-1, keepdim=True))
        cumulative = weights.cumsum(-1)
        tokens = torch.searchsorted(cumulative, uniforms * cumulative[:, -1:]).clamp(max=weights.shape[1] - 1)
        tokens = tokens if order is None else order.gather(1, tokens)
    return tokens, logprobs.gather(1, tokens), entropies


def _likeliest(
    logits: Tensor, count: int, allowed: Tensor | None, confined: Tensor | None
) -> list[list[tuple[int, float]]]:
    if allowed is not None and confined is not None:
        logits = logits.masked_fill(confined & ~allowed, -torch.inf)
    logprobs, tokens = (part.tolist() for part in logits.log_softmax(-1).topk(count))
    rows = (zip(*row, strict=True) for row in zip(tokens, logprobs, strict=True))
    return [[(token, logprob) for token, logprob in row if logprob > -torch.inf] for row in rows]


class Draws:
    """The sampling state of a list of requests, one row each: its tokens, its random generator, and whether it ended.

    A row's randomness comes from its request's seed alone, so batching does not change what is sampled.
    """

    def __init__(
        self,
        requests: list[Request],
        sampling: Sampling,
        chat: Chat,
        suppressed: set[int],
        streams: Sequence[Stream] = (),
        should_pause: Callable[[], bool] = lambda: False,
    ) -> None:
        """`streams` of these requests are resumed, each with its token limit and stop strings."""
        self.requests, self.sampling, self.chat, self.should_pause = requests, sampling, chat, should_pause
        self._streams = streams or [Stream(request, sampling) for request in requests]
        self.completions = [stream.completion for stream in self._streams]
        self.finished = [False] * len(requests)
        self._banned = frozenset(chat.visual_ids | suppressed)
        self._banned_early = self._banned | chat.stop_ids
        self._generators: list[np.random.Generator] = []
        self._matchers: dict[int, Matcher] = {}
        self._forced: dict[int, deque[TokenSet]] = {}
        """The coming tokens that have no alternative. The row's matcher is already past them."""
        self._top_logprobs: dict[int, list[tuple[int, float]]] = {}
        for row, (request, stream) in enumerate(zip(requests, self._streams, strict=True)):
            if stream.state is None:
                matcher = request.grammar and chat.grammars.matcher(request.grammar)
                stream.state = np.random.default_rng(request.seed), matcher, deque()
            self._generators.append(stream.state[0])
            if request.grammar:
                _, self._matchers[row], self._forced[row] = stream.state
                self._look_ahead(row)

    def restriction(self, row: int) -> Restriction:
        if row in self._matchers:
            return self._forced[row][0] if self._forced[row] else self._matchers[row].allowed
        return self._banned_early if len(self.completions[row].ids) < self.sampling.min_new_tokens else self._banned

    def is_forced(self, row: int) -> bool:
        return bool(self._forced.get(row))

    def is_decided(self, row: int) -> bool:
        """Whether the row is finished, or only forced tokens are left of it."""
        if self.finished[row] or not (forced := self._forced.get(row)):
            return self.finished[row]
        length = len(self.completions[row].ids) + len(forced)
        return forced[-1].only in self.chat.stop_ids or length == self._streams[row].sampling.max_new_tokens

    def append_forced(self, rows: Iterable[int]) -> None:
        for row in rows:
            while self.is_forced(row) and not self.finished[row]:
                self.append([row], [Drawn(cast(int, self._forced[row][0].only), 0.0, 0.0)])

    def _look_ahead(self, row: int) -> None:
        matcher, forced = self._matchers[row], self._forced[row]
        while not self.is_decided(row) and (token := matcher.allowed.only) is not None:
            forced.append(matcher.allowed)
            matcher.consume(token)

    def uniforms(self, rows: list[int]) -> list[float]:
        """Each row's next random number, in (0, 1]. A forced token uses none, whether or not it is in a step."""
        return [1.0 if self.is_forced(row) else 1 - self._generators[row].random() for row in rows]

    def from_logits(self, logits: Tensor, rows: list[int], logit_rows: list[int]) -> list[Drawn]:
        """`logit_rows` maps each row to one of `logits`, which several may share."""
        sampling, uniforms, allowed, confined, columns = self.sampling, None, None, None, [0] * len(rows)
        if any(restrictions := [self.restriction(row) for row in rows]):
            pairs = list(zip(logit_rows, restrictions, strict=True))
            distinct = {pair: number for number, pair in enumerate(dict.fromkeys(pairs))}
            logits, logit_rows = logits[[index for index, _ in distinct]], [distinct[pair] for pair in pairs]
            masks = {restriction: mask_of(restriction, logits.shape[1]) for restriction in set(restrictions)}
            allowed = torch.from_numpy(np.stack([masks[restriction] for _, restriction in distinct])).to(logits.device)
            confined = allowed.new_tensor([[isinstance(restriction, TokenSet)] for _, restriction in distinct])
        if sampling.temperature:
            counters = [count() for _ in range(len(logits))]
            columns = [next(counters[index]) for index in logit_rows]
            grid = np.zeros((len(logits), max(columns) + 1))
            grid[logit_rows, columns] = self.uniforms(rows)
            uniforms = logits.new_tensor(grid, dtype=torch.float32)
        top_p = sampling.top_p if sampling.top_p < 1 else None
        found = draw(logits, uniforms, sampling.temperature or 1.0, sampling.top_k, top_p, allowed, confined)
        if sampling.top_logprobs:
            top = _likeliest(logits.float() / (sampling.temperature or 1.0), sampling.top_logprobs, allowed, confined)
            self._top_logprobs = {row: top[index] for row, index in zip(rows, logit_rows, strict=True)}
        tokens, logprobs, entropies = (part.tolist() for part in found)
        return [Drawn(tokens[i][j], logprobs[i][j], entropies[i]) for i, j in zip(logit_rows, columns, strict=True)]

    def append(self, rows: list[int], drawn: list[Drawn]) -> None:
        for row, (token, logprob, entropy) in zip(rows, drawn, strict=True):
            stream = self._streams[row]
            completion, sampling = stream.completion, stream.sampling
            completion.ids.append(token)
            completion.logprobs.append(logprob)
            completion.entropies.append(entropy)
            if sampling.top_logprobs:
                top = self._top_logprobs.pop(row, [(token, logprob)])
                completion.top_logprobs.append(top[: sampling.top_logprobs])
            stopped = token in self.chat.stop_ids
            if sampling.stop and not stopped:
                tail = self.chat.decode(completion.ids[-max(len(text.encode()) for text in sampling.stop) - 1 :])
                stopped = any(text in tail for text in sampling.stop)
            completion.truncated = not stopped and len(completion.ids) == sampling.max_new_tokens
            self.finished[row] = stream.finished = stopped or completion.truncated
            if self.is_forced(row):
                self._forced[row].popleft()
            elif row in self._matchers and not self.finished[row]:
                self._matchers[row].consume(token)
                self._look_ahead(row)
            if stream.on_token:
                stream.on_token(stream)
