"""Decoding that is paused, so that other requests can join, draws what it would have drawn anyway."""

from itertools import count

import pytest
from grpo_recipes.common.grammar import pattern_grammar
from grpo_recipes.common.samples import user
from grpo_recipes.common.sampling.decoding.engine import LocalEngine
from grpo_recipes.common.sampling.generation import Request, Sampling, Stream


def check_pausing(policies, decoder):
    chat, engine = policies.first.chat, LocalEngine(policies, 4, choose=lambda network: decoder)
    grammars = [None, pattern_grammar(r"[a-z]{2}, then [0-9]{3}!"), None]
    requests = [Request(chat.prompt([user("The sum " * (n + 1))]), n, grammar) for n, grammar in enumerate(grammars)]
    streams = [Stream(request, Sampling(limit)) for request, limit in zip(requests, (9, 20, 4), strict=True)]
    with engine.session():
        for joined in count(1):
            if not (running := [stream for stream in streams[:joined] if not stream.finished]):
                break
            checks = count()
            engine.advance(running, "default", lambda checks=checks, steps=joined: next(checks) >= steps)
    assert joined > 3
    for stream in streams:
        (whole,) = LocalEngine(policies, 4).generate([stream.request], stream.sampling, "default")
        assert (stream.completion.ids, stream.completion.truncated) == (whole.ids, whole.truncated)
        assert stream.completion.logprobs == pytest.approx(whole.logprobs, abs=5e-4)
