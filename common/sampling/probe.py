"""Deciding at start-up whether a model can run on the token tree: by its architecture, then by a numerical check."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import repeat
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from ..samples import Picture, Prompt, Sample, user
from ..scoring.delta_kernel import check_delta_kernel
from ..scoring.network import Network
from ..scoring.score import score
from ..scoring.tree.attention import TreeAttention
from ..scoring.tree.layout import TokenTree
from ..scoring.tree.recurrent import find_recurrent_layers
from ..scoring.tree.switch import temporarily
from ..system import world
from ..system.errors import first_line, log
from .decoding.eager import WORTH_PREPARING
from .decoding.engine import generate
from .generation import Request, Sampling

TEXTS = ("Count to three, then add up those numbers.", "Count to three, then name the largest of those numbers.")
PICTURE = Picture("probe", lambda: Image.linear_gradient("L").resize((84, 56)).convert("RGB"))
WINDOW = 8
"""Sliding windows are narrowed to this, so that a short prompt exceeds them."""
LARGE_LOGIT = 300
"""The largest logit is scaled up to this, so that soft-capping has a visible effect."""
STATELESS = {"full_attention", "sliding_attention", "mlp", "moe"}
RECURRENT = {"linear_attention", "conv", "hybrid"}
"""The `layer_types` that the tree takes. Those that carry a state must also be of a kind that it knows."""


def enable_sharing(network: Network, training: bool = False) -> None:
    """Turn prefix sharing on if it matches the model's stock forward pass. Otherwise warn, with the reason."""
    chat = network.chat
    check_delta_kernel(network, training)
    reason = _structural_reason(network) or _numeric_reason(network, [chat.prompt([user(text)]) for text in TEXTS])
    with_images = None
    if chat.sees_images and not reason:
        with_images = _image_reason(network) or _numeric_reason(network, [chat.prompt([user(PICTURE, "What is it?")])])
        reason = with_images if world.sharded() else None  # Sharded processes must all take one path.
    network.shares, network.shares_images = not reason, not with_images
    if reason:
        log.warning(f"This model cannot share prompts ({reason}). Using padded batches, which are slower.")
    elif with_images:
        log.info(f"Prompts with images use padded batches, which are slower ({with_images}).")


def _structural_reason(network: Network) -> str | None:
    """An unsupported feature that a short numerical check would miss, if the model has one."""
    config = network.decoder.config
    kinds = getattr(config, "layer_types", None) or ()
    if other := set(kinds) - STATELESS - RECURRENT:
        return f"it has {', '.join(sorted(other))} layers"
    layers = zip(kinds, getattr(network.decoder, "layers", repeat(network.decoder)), strict=False)
    # `_is_stateful` says what a class may hold, so it counts only where the configuration does not list the layers.
    unlisted = [network.decoder] if network.base._is_stateful and not kinds else []
    if not all(map(find_recurrent_layers, unlisted or [layer for kind, layer in layers if kind in RECURRENT])):
        return "it has recurrent layers of an unknown kind"
    rope = getattr(config, "rope_parameters", None) or {}
    for kind in (entry.get("rope_type", "") for entry in (rope, *rope.values()) if isinstance(entry, dict)):
        if kind == "longrope" or "dynamic" in kind:
            return f"its {kind} positions depend on the longest row of a batch"
    return None


def _image_reason(network: Network) -> str | None:
    """The tree's attention is causal, and its decoder is given an image's features without token ids."""
    config = network.decoder.config
    marks_images = "token_type_ids" in inspect.signature(network.base.forward).parameters
    if marks_images or getattr(config, "use_bidirectional_attention", None):
        return "an image's tokens attend to later ones"
    return "its layers look up each token's id" if getattr(config, "hidden_size_per_layer_input", None) else None


@contextmanager
def narrowed(network: Network) -> Iterator[None]:
    """Set the model up for probing: no dropout, narrow windows, and an attention that runs on any device."""
    config = network.decoder.config
    with ExitStack() as stack:
        stack.callback(network.module.train, network.module.training)
        network.module.eval()
        for part in (config, *network.decoder.modules()):
            if getattr(part, "sliding_window", None):
                stack.enter_context(temporarily(part, "sliding_window", WINDOW))
        if config._attn_implementation != "sdpa":
            stack.enter_context(temporarily(config, "_attn_implementation", "eager"))
        yield


def state_gap(actual: Tensor, expected: Tensor, rough: bool) -> float:
    """The average relative error of [tokens, hidden] states. `rough` says that they were rounded to 16 bits."""
    gaps = (actual - expected).norm(dim=1) / expected.norm(dim=1)
    return (gaps.median() if rough else gaps.mean()).item()


def state_reason(name: str, gap: float, rough: bool) -> str | None:
    return None if gap < (0.2 if rough else 0.005) else f"the states of {name} differ by {gap:.1%}"


def logprob_reason(actual: Tensor, expected: Tensor, rough: bool) -> str | None:
    gap = (actual - expected).abs().mean().item()
    return None if gap < (0.15 if rough else 2e-3) else f"log-probabilities differ by {gap:.2g}"


@torch.no_grad()
def _numeric_reason(network: Network, prompts: list[Prompt]) -> str | None:
    """Compare in the precision that runs will use, and also in float32 where the weights allow it."""
    exact = all(parameter.dtype == torch.float32 for parameter in network.module.parameters())
    if network.bfloat16 and network.recurrent_layers and network.device.type == "cuda":
        exact = False  # The recurrent layers' GPU kernels refuse float32.
    with narrowed(network):
        network.shares = network.shares_images = True
        try:
            reason = _window_reason(network, prompts[0])
            for bfloat16 in sorted({network.bfloat16, network.bfloat16 and not exact}):
                with temporarily(network, "bfloat16", bfloat16):
                    reason = reason or _difference(network, prompts, rough=bfloat16 or not exact)
            return reason or _head_reason(network, prompts[0])
        except (TypeError, AttributeError, ValueError, LookupError, RuntimeError, StopIteration) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            return first_line(error)


def _window_reason(network: Network, prompt: Prompt) -> str | None:
    """Some families have their window in the mask alone, which the tree does not build."""
    config = network.decoder.config
    kinds = getattr(config, "layer_types", None)
    if prompt.pictures or not ("sliding_attention" in kinds if kinds else getattr(config, "sliding_window", None)):
        return None
    tree = TokenTree([network.vision.path(prompt.extended([prompt.ids[-1]] * WINDOW))])
    attention = TreeAttention(tree)
    network.run(lambda: network.forward_tree(tree, attention))
    return None if attention.window_applied else "its attention is not told its sliding window"


def _difference(network: Network, prompts: list[Prompt], rough: bool) -> str | None:
    """Sample and score on the fast path, and compare both with the model's own forward pass.

    The decoder's output shows faults that log-probabilities hide, which are nearly flat in an untrained model.
    """
    prompts = sorted(prompts, key=lambda prompt: network.vision.path(prompt).key_bytes)  # The order of decoding.
    requests, length = [Request(prompt, seed) for seed, prompt in enumerate(prompts)], WORTH_PREPARING
    states: list[Tensor] = []
    with network.decoder.register_forward_hook(lambda _, __, output: states.append(output[0][0].float().cpu())):
        completions = generate(network, requests, Sampling(length, min_new_tokens=length), rows=16)
        decoded = torch.stack(states[1 - length :], 1).flatten(0, 1)
        pack = [Sample(prompt, c.ids, [True] * length) for prompt, c in zip(prompts, completions, strict=True)]
        fast, on_tree = score(network, pack).logprobs.cpu(), states[-1]
        with temporarily(network, "shares", False):
            plain = torch.cat([score(network, [sample]).logprobs for sample in pack]).cpu()
    stock = [x[:-1] for x in states[-len(pack) :]]
    slots = TokenTree(network.paths(pack)).slots
    pairs = {"decoded tokens": (decoded, torch.cat([x[1 - length :] for x in stock]))}
    pairs["scored tokens"] = torch.cat([on_tree[at] for at in slots]), torch.cat(stock)
    if prompts[0].pictures:  # Features that miss a layer can leave the other tokens within rounding.
        visual = [i for i, token in enumerate(prompts[0].ids) if token == network.base.config.image_token_id]
        pairs["an image's tokens"] = on_tree[slots[0][visual]], stock[0][visual]
    for name, (actual, expected) in pairs.items():
        if reason := state_reason(name, state_gap(actual, expected, rough), rough):
            return reason
    sampled = torch.tensor([logprob for completion in completions for logprob in completion.logprobs])
    return logprob_reason(fast, plain, rough) or logprob_reason(sampled, plain, rough)


def _head_reason(network: Network, prompt: Prompt) -> str | None:
    """Compare logits from identical hidden states, so that a missed scale or cap shows in any precision."""
    head, states = network.base.get_output_embeddings(), []

    def stretch(_: Any, __: Any, output: Any) -> None:
        states.append(output[0].mul_(LARGE_LOGIT / head(output[0]).abs().max()))

    if prompt.pictures:
        return None
    with network.decoder.register_forward_hook(stretch), network.autocast():
        expected = network.base(torch.tensor([prompt.ids[-4:]], device=network.device), use_cache=False).logits.float()
        gap = ((network.logits(states[0]) - expected).norm() / expected.norm()).item()
    return None if gap < 0.02 else f"its logits differ by {gap:.0%} from those of its head"
