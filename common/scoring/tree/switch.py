"""Running a transformers decoder on the token tree for the duration of a forward pass.

Such a pass has its tokens in one unpadded row, and a `shared_prefix=` argument that knows each token's ancestors.
At all other times the model runs as it was loaded.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.modeling_layers import GradientCheckpointingLayer

from .attention import IMPLEMENTATION, attention_type
from .interface import AttentionOptions, SharedPrefix
from .parts import faster_parts
from .recurrent import find_recurrent_layers, recurrent_forward

CAPPED = f"{IMPLEMENTATION}_capped"
"""Stands in for the implementations that soft-cap attention scores, which are all but SDPA."""
Forwards = Mapping[torch.nn.Module, Callable[..., Tensor]]


def _attention(
    caps: bool, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    tokens_first = (x.squeeze(0).transpose(0, 1).to(attention_type(value)) for x in (query, key, value))
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    options = AttentionOptions(
        scale, kwargs.get("sliding_window"), kwargs.get("s_aux"), kwargs.get("softcap") if caps else None
    )
    with torch.autocast(value.device.type, enabled=False):
        return kwargs["shared_prefix"].attend(module, *tokens_first, options).to(value.dtype)[None], None


AttentionInterface.register(IMPLEMENTATION, partial(_attention, False))
AttentionInterface.register(CAPPED, partial(_attention, True))


@contextmanager
def temporarily(owner: Any, name: str, value: Any) -> Iterator[None]:
    usual = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, usual)


@contextmanager
def replaced(forwards: Forwards) -> Iterator[None]:
    """Temporarily override the modules' `forward`, except where it is overridden already."""
    modules = [module for module in forwards if "forward" not in vars(module)]
    for module in modules:
        vars(module)["forward"] = forwards[module]
    try:
        yield
    finally:
        for module in modules:
            del vars(module)["forward"]


@contextmanager
def on_tree(config: Any, recurrent_layers: list[torch.nn.Module], shared: SharedPrefix) -> Iterator[None]:
    name = IMPLEMENTATION if config._attn_implementation in ("sdpa", IMPLEMENTATION) else CAPPED
    forwards = {layer: recurrent_forward(layer, shared) for layer in recurrent_layers}
    with temporarily(config, "_attn_implementation", name), replaced(forwards):
        yield


def decoder_layers(decoder: Any) -> list[Any]:
    return [layer for layer in decoder.modules() if isinstance(layer, GradientCheckpointingLayer)]


def support_checkpointing(decoder: Any) -> None:
    """Add hooks that set each layer up for the tree, in the same way when activation checkpointing recomputes it."""
    for layer in decoder_layers(decoder):
        if not hasattr(layer, "back_on_tree"):
            vars(layer)["back_on_tree"] = []
            layer.register_forward_pre_hook(partial(_enter, decoder.config), with_kwargs=True)
            layer.register_forward_hook(_leave, always_call=True)


def _enter(config: Any, layer: Any, args: tuple, kwargs: dict[str, Any]) -> None:
    if "shared_prefix" not in kwargs or "forward" in vars(layer):  # It has been set up already.
        return
    layer.back_on_tree.append(stack := ExitStack())
    if config._attn_implementation not in (IMPLEMENTATION, CAPPED):
        stack.enter_context(on_tree(config, find_recurrent_layers(layer), kwargs["shared_prefix"]))
    if args and args[0].is_cpu:
        stack.enter_context(replaced(faster_parts(layer)))


def _leave(layer: Any, args: tuple, output: Any) -> None:
    if layer.back_on_tree:
        layer.back_on_tree.pop().close()
