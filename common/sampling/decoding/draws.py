"""Sampling tokens from logits."""

from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...text.chat import Chat
from ..generation import Completion, Request, Sampling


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
) -> tuple[Tensor, Tensor, Tensor]:
    """Sample from [rows, vocabulary] logits, once for each of [rows, draws] `uniforms` in (0, 1]. None is greedy.

    Returns the tokens, their log-probabilities and each row's entropy. It reads nothing back from the device.
    """
    logprobs = (logits.float() / temperature).log_softmax(-1)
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


class Draws:
    """The sampling state of a list of requests, one row each: its tokens, its random generator, and whether it ended.

    A row's randomness comes from its request's seed alone, so batching does not change what is sampled.
    """

    def __init__(self, requests: list[Request], sampling: Sampling, chat: Chat, suppressed: set[int]) -> None:
        self.requests, self.sampling, self.chat = requests, sampling, chat
        self.completions = [Completion([], []) for _ in requests]
        self.finished = [False] * len(requests)
        self._banned = frozenset(chat.visual_ids | suppressed)
        self._banned_early = self._banned | chat.stop_ids
        self._generators = [np.random.default_rng(request.seed) for request in requests]
        self._tail = max((len(text.encode()) for text in sampling.stop), default=0) + 1

    def banned(self, row: int) -> frozenset[int]:
        """The tokens that the row may not sample next."""
        return self._banned_early if len(self.completions[row].ids) < self.sampling.min_new_tokens else self._banned

    def uniforms(self, rows: list[int]) -> list[float]:
        """Each row's next random number, in (0, 1]."""
        return [1 - self._generators[row].random() for row in rows]

    def from_logits(self, logits: Tensor, rows: list[int], logit_rows: list[int]) -> list[Drawn]:
        """Sample for rows of equal length. `logit_rows` maps each to a row of `logits`, which several may share."""
        sampling, uniforms, allowed, columns = self.sampling, None, None, [0] * len(rows)
        if sampling.temperature:
            counters = [count() for _ in range(len(logits))]
            columns = [next(counters[index]) for index in logit_rows]
            grid = np.zeros((len(logits), max(columns) + 1))
            grid[logit_rows, columns] = self.uniforms(rows)
            uniforms = logits.new_tensor(grid, dtype=torch.float32)
        if banned := self.banned(rows[0]):
            allowed = logits.new_ones(logits.shape[1], dtype=torch.bool)
            allowed[list(banned)] = False
        top_p = sampling.top_p if sampling.top_p < 1 else None
        found = draw(logits, uniforms, sampling.temperature or 1.0, sampling.top_k, top_p, allowed)
        tokens, logprobs, entropies = (part.tolist() for part in found)
        return [Drawn(tokens[i][j], logprobs[i][j], entropies[i]) for i, j in zip(logit_rows, columns, strict=True)]

    def append(self, rows: list[int], drawn: list[Drawn]) -> None:
        for row, (token, logprob, entropy) in zip(rows, drawn, strict=True):
            completion = self.completions[row]
            completion.ids.append(token)
            completion.logprobs.append(logprob)
            completion.entropies.append(entropy)
            stopped = token in self.chat.stop_ids
            if self.sampling.stop and not stopped:
                tail = self.chat.decode(completion.ids[-self._tail :])
                stopped = any(text in tail for text in self.sampling.stop)
            completion.truncated = not stopped and len(completion.ids) == self.sampling.max_new_tokens
            self.finished[row] = stopped or completion.truncated
