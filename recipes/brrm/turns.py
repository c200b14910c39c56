"""Sampling one turn: within the trace's token budget, and without stopping at a verdict inside a thinking block."""

from collections.abc import Sequence
from dataclasses import replace

from ...common.grammar import Grammar
from ...common.model_interface import Sampler
from ...common.samples import Prompt, Sample
from .config import BrrmSettings
from .protocol import TURNS

BUCKETS = 4
"""A sampler call has one token limit, so prompts with similar limits share a call, in at most this many buckets."""
END_OF_THOUGHT = "</think>"


def most_generated(settings: BrrmSettings) -> int:
    """The most tokens generated after a prompt, including those that bucketing samples and then cuts off."""
    turns, per_turn, budget = len(TURNS[settings.procedure]), settings.max_new_tokens, settings.max_trace_tokens
    evaluated = settings.eval.max_new_tokens or 0
    kept = max(min(turns * per_turn, budget or turns * per_turn), turns * evaluated)
    uneven = budget or (settings.stop_at_verdict and not settings.stop_in_thinking)
    return kept + (max(per_turn, evaluated) // BUCKETS if uneven else 0)


def _draw(
    prompts: Sequence[Prompt],
    limits: Sequence[int],
    stop: tuple[str, ...],
    sampler: Sampler,
    grammar: Grammar | None = None,
) -> list[Sample]:
    """One sample per prompt, cut at that prompt's limit. A limit below 1 gives an empty, truncated sample."""
    width = sampler.sampling.max_new_tokens // BUCKETS + 1
    samples = [Sample(prompt, [], [], truncated=True) for prompt in prompts]
    for bucket in sorted({limit // width for limit in limits if limit > 0}):
        indices = [i for i, limit in enumerate(limits) if limit > 0 and limit // width == bucket]
        batch, most = [prompts[i] for i in indices], max(limits[i] for i in indices)
        drawn = sampler.sample(batch, grammars=[grammar] * len(batch), stop=stop, max_new_tokens=most)
        for i, (sample,) in zip(indices, drawn, strict=True):
            if len(sample.ids) > (limit := limits[i]):
                sample.ids, sample.mask, sample.truncated = sample.ids[:limit], sample.mask[:limit], True
                sample.text = sampler.chat.decode(sample.ids)
                if sample.sampler_logprobs is not None:
                    sample.sampler_logprobs = sample.sampler_logprobs[:limit]
                if sample.sampler_entropy is not None:
                    sample.sampler_entropy = sample.sampler_entropy[:limit]
                sample.confined = [(0, limit, enforced) for _, _, enforced in sample.confined]
            samples[i] = sample
    return samples


def sample_turns(
    prompts: Sequence[Prompt],
    sampler: Sampler,
    settings: BrrmSettings,
    budget: int | None,
    has_verdict: bool,
    grammar: Grammar | None = None,
) -> list[Sample]:
    """A turn for each prompt. `budget` counts the prompt too, and `has_verdict` marks the last turn."""
    chat, max_tokens = sampler.chat, sampler.sampling.max_new_tokens
    limits = [min(max_tokens, budget - len(prompt.ids)) if budget else max_tokens for prompt in prompts]
    closing = settings.markers.verdict[1]
    stop = (closing,) if has_verdict and settings.stop_at_verdict else ()
    resumable = getattr(chat, "has_ids", True) and not (grammar and sampler.sampling.confine)
    if not (settings.stop_in_thinking or resumable):
        stop = ()  # Neither a remote server nor a grammar can resume a reply after a stop string.
    samples = _draw(prompts, limits, stop, sampler, grammar)

    def stopped_at(sample: Sample, marker: str) -> bool:
        """Whether generation stopped because the last token completed `marker`."""
        return not sample.truncated and sample.text.count(marker) > chat.decode(sample.ids[:-1]).count(marker)

    def thinking(sample: Sample) -> bool:
        text = "<think>" * chat.opens_thinking() + sample.text
        return text.rfind("<think>") > text.rfind(END_OF_THOUGHT)

    def resume(indices: list[int], until: tuple[str, ...]) -> None:
        left = [limits[i] - len(samples[i].ids) for i in indices]
        contexts = [samples[i].context([]) for i in indices]
        for i, rest in zip(indices, _draw(contexts, left, until, sampler), strict=True):
            whole = samples[i].then([], rest) if rest.ids else replace(samples[i], truncated=True)
            samples[i] = replace(whole, text=chat.decode(whole.ids))

    early = list(range(len(samples))) if stop and not settings.stop_in_thinking else []
    while early := [i for i in early if stopped_at(samples[i], closing) and thinking(samples[i])]:
        resume(early, (END_OF_THOUGHT,))
        resume([i for i in early if stopped_at(samples[i], END_OF_THOUGHT)], stop)
    return samples
