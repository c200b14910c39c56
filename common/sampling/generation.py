"""The sampler that recipes see, and what an engine behind it must do."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..grammar import Grammar
from ..samples import DEFAULT_POLICY, Prompt, Sample
from ..settings import Settings
from ..system.errors import Diverged
from ..system.seeds import derive
from ..text.chat import Chat
from .closing import closing_tokens


@dataclass(frozen=True)
class Sampling:
    """Sampling parameters. A checkpoint's `generation_config` defaults never apply."""

    max_new_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    stop: tuple[str, ...] = ()
    """Text that ends a turn and stays part of it."""
    min_new_tokens: int = 0
    """No stop token is drawn before this many others."""
    confine: bool = True
    """Off: grammars are ignored."""
    top_logprobs: int = 0
    """How many of the likeliest tokens to report at each position."""

    @classmethod
    def for_training(cls, settings: Settings) -> "Sampling":
        return cls(settings.max_new_tokens, settings.temperature, settings.top_p, settings.top_k)

    @classmethod
    def for_evaluation(cls, settings: Settings) -> "Sampling":
        options = settings.eval
        return cls(options.max_new_tokens or settings.max_new_tokens, options.temperature, options.top_p)


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    seed: int
    grammar: Grammar | None = None


@dataclass
class Completion:
    ids: list[int]
    """Including the stop token."""
    logprobs: list[float]
    truncated: bool = False
    entropies: list[float] = field(default_factory=list)
    """The entropy of the full distribution at each token. Only an exact engine gives them."""
    top_logprobs: list[list[tuple[int, float]]] = field(default_factory=list)
    """At each position, the likeliest tokens with their log-probabilities."""


@dataclass(eq=False)
class Stream:
    """A request whose decoding can be watched, paused and resumed."""

    request: Request
    sampling: Sampling
    on_token: Callable[["Stream"], None] | None = None
    """Called when the completion has grown."""
    completion: Completion = field(default_factory=lambda: Completion([], []))
    finished: bool = False
    state: Any = None
    """What the engine needs to resume it."""


class Engine(ABC):
    exact = True
    """Whether it computes what the trainer computes, so that no correction is needed."""

    @abstractmethod
    def generate(self, requests: list[Request], sampling: Sampling, policy: str) -> list[Completion]: ...

    def advance(self, streams: list[Stream], policy: str, should_pause: Callable[[], bool]) -> None:
        """Decode streams of one temperature, top-p and top-k. An engine that cannot pause finishes them."""
        for sampling in dict.fromkeys(stream.sampling for stream in streams):
            alike = [stream for stream in streams if stream.sampling == sampling]
            completions = self.generate([stream.request for stream in alike], sampling, policy)
            for stream, completion in zip(alike, completions, strict=True):
                stream.completion, stream.finished = completion, True
                if stream.on_token:
                    stream.on_token(stream)

    @property
    def gives_top_logprobs(self) -> bool:
        return False

    @contextmanager
    def session(self) -> Iterator[None]:
        """Make the current weights ready for sampling. All processes enter together, then sample independently."""
        yield

    def warm_up(self) -> None:  # noqa: B027
        """Within a session, do now what would otherwise delay its first request."""

    def enforced(self, grammar: Grammar) -> Grammar:
        """As much of the grammar as it holds replies to. vLLM cannot rule out a repeated line."""
        return grammar if self.exact else replace(grammar, unique_lines="")

    def check_gap(self, gap: float) -> None:  # noqa: B027
        """Called after each step with the mean difference between its log-probabilities and the trainer's."""


class Sampler:
    """Draws samples. Each gets its own seed, from the sampler's seed and a running count."""

    def __init__(self, engine: Engine, chat: Chat, sampling: Sampling, seed: int = 0) -> None:
        self.engine, self.chat, self.sampling, self.seed = engine, chat, sampling, seed
        self.drawn = 0
        self.tokens = 0

    @contextmanager
    def using(self, **changes: Any) -> Iterator[None]:
        usual, self.sampling = self.sampling, replace(self.sampling, **changes)
        try:
            yield
        finally:
            self.sampling = usual

    def seeds(self, count: int) -> list[int]:
        self.drawn += count
        return [derive(self.seed, number) for number in range(self.drawn - count, self.drawn)]

    def closing(self, sample: Sample) -> list[int]:
        """The tokens that complete a confined reply that was cut off. Empty if none are found."""
        if not (sample.confined and getattr(self.chat, "has_ids", True)):
            return []
        return closing_tokens(self.chat, sample.confined[0][2], sample.ids)

    def sample(
        self,
        prompts: Sequence[Prompt],
        n: int = 1,
        policy: str = DEFAULT_POLICY,
        seeds: Sequence[int] = (),
        grammars: Sequence[Grammar | None] = (),
        **changes: Any,
    ) -> list[list[Sample]]:
        """`n` samples of each prompt. `changes` replaces fields of `Sampling` for this call."""
        sampling = replace(self.sampling, **changes)
        repeated = [prompt for prompt in prompts for _ in range(n)]
        enforced = [self.engine.enforced(grammar) if grammar and sampling.confine else None for grammar in grammars]
        each = [grammar for grammar in enforced or [None] * len(prompts) for _ in range(n)]
        requests = list(map(Request, repeated, seeds or self.seeds(len(repeated)), each))
        completions = self.engine.generate(requests, sampling, policy) if requests else []
        if getattr(self.chat, "has_ids", True) and any(
            np.isnan(completion.logprobs).any() for completion in completions
        ):
            raise Diverged("The model's outputs are not finite: its weights overflow. Use others, or dtype=float32.")
        samples = [
            Sample(
                prompt,
                completion.ids,
                [True] * len(completion.ids),
                self.chat.decode(completion.ids),
                completion.truncated,
                policy,
                sampling.temperature or 1.0,
                np.array(completion.logprobs),
                sampler_entropy=np.array(completion.entropies) if completion.entropies else None,
                confined=[(0, len(completion.ids), grammar)] if grammar else (),
            )
            for prompt, grammar, completion in zip(repeated, each, completions, strict=True)
        ]
        self.tokens += sum(len(sample.ids) for sample in samples)
        return [samples[i * n : (i + 1) * n] for i in range(len(prompts))]
