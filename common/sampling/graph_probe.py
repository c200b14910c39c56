"""Deciding at start-up whether a model can decode under CUDA graphs."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from ..samples import Prompt, Sample, user
from ..scoring.network import Network
from ..scoring.score import score
from ..scoring.tree.switch import temporarily
from ..system.errors import first_line, log
from .decoding.eager import EagerDecoder
from .decoding.engine import generate
from .decoding.loop import Decoder
from .generation import Request, Sampling
from .probe import PICTURE, TEXTS, WINDOW, logprob_reason, narrowed, state_gap, state_reason

NOISE = 0.05
"""What the probe adds to trained weights, as a standard deviation."""


def graph_decoder(network: Network) -> type[Decoder]:
    """`GraphDecoder` if its replays match the model's forward pass. Otherwise `EagerDecoder`, with a warning."""
    if reason := _missing(network) or _numeric_reason(network):
        log.warning(f"This model cannot decode under CUDA graphs ({reason}). Using engine=local, which is slower.")
        return EagerDecoder
    from .decoding.graphs import GraphDecoder

    return GraphDecoder


def _missing(network: Network) -> str | None:
    if not network.shares:
        return "it is not on the token tree"
    if not find_spec("triton"):
        return "Triton is not installed"
    from ..kernels.gpu import INTERPRETED

    return None if network.device.type == "cuda" or INTERPRETED else "it is not on a CUDA GPU"


@torch.no_grad()
def _numeric_reason(network: Network) -> str | None:
    """Compare replays with the model's own forward pass, and then the same graphs under other weights."""
    from .decoding.graphs import GraphDecoder

    rough = network.bfloat16 or any(weight.dtype != torch.float32 for weight in network.module.parameters())
    conversations = [[user(text)] for text in TEXTS]
    conversations += [[user(PICTURE, "What is it?")]] * (network.chat.sees_images and network.shares_images)
    prompts = sorted(map(network.chat.prompt, conversations), key=lambda prompt: network.vision.path(prompt).key_bytes)
    try:
        with narrowed(network):
            decoder = GraphDecoder(network, len(prompts) + 1, check_sync=True)
            samples, sampled, states = _replayed(network, decoder, prompts)
            logprobs, expected = _plain(network, samples)
            noise = state_gap(states, expected, rough)
            if reason := state_reason("decoded tokens", noise, rough) or logprob_reason(sampled, logprobs, rough):
                return reason
            with _other_weights(network) as any_changed:
                if not any_changed:
                    return None
                samples, _, states = _replayed(network, decoder, prompts)
                after = _plain(network, samples)[1]
            change, gap = state_gap(_plain(network, samples)[1], after, rough), state_gap(states, after, rough)
    except Exception as error:  # Triton's, CUDA's and a model's own have no common base.
        if isinstance(error, torch.OutOfMemoryError):
            raise
        return first_line(error)
    return None if gap <= max(change / 2, 2 * noise) else "a replay does not follow a change of the weights"


def _replayed(network: Network, decoder: Any, prompts: list[Prompt]) -> tuple[list[Sample], Tensor, Tensor]:
    """A sample of each sorted prompt, the log-probabilities of their tokens, and the last hidden state of each."""
    decoder.reset()
    requests = [Request(prompt, seed) for seed, prompt in enumerate(prompts)]
    completions = generate(network, requests, Sampling(WINDOW, min_new_tokens=WINDOW), decoder.rows, decoder)
    samples = [Sample(prompt, c.ids, [True] * WINDOW) for prompt, c in zip(prompts, completions, strict=True)]
    logprobs = torch.tensor([logprob for completion in completions for logprob in completion.logprobs])
    return samples, logprobs, decoder.hidden[: len(prompts)].float().cpu().clone()


def _plain(network: Network, samples: list[Sample]) -> tuple[Tensor, Tensor]:
    """The log-probabilities and last hidden states from the model's stock forward pass."""
    states: list[Tensor] = []
    hook = network.decoder.register_forward_hook(lambda _, __, output: states.append(output[0][0, -1].float().cpu()))
    with hook, temporarily(network, "shares", False):
        logprobs = torch.cat([score(network, [sample]).logprobs for sample in samples]).cpu()
    return logprobs, torch.stack(states)


@contextmanager
def _other_weights(network: Network) -> Iterator[bool]:
    """Change the trained matrices of the first and the last layer in place, and restore them exactly."""
    layers = getattr(network.decoder, "layers", [network.decoder])
    weights = {p for layer in (layers[0], layers[-1]) for p in layer.parameters() if p.requires_grad and p.ndim == 2}
    kept = {weight: weight.detach().clone() for weight in weights}
    try:
        for weight in weights:
            noise = torch.randn(weight.shape, generator=torch.Generator().manual_seed(weight.numel()))
            weight.data.add_(noise.to(weight), alpha=NOISE)
        yield bool(weights)
    finally:
        for weight, values in kept.items():
            weight.data.copy_(values)
