"""Putting a transformers decoder on the token tree for the length of a forward pass.

Such a pass is given `shared_prefix=` and holds its tokens in one unpadded row. That object has `attend` and `scan`,
which know who comes after whom. At all other times the model runs as it was loaded.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.modeling_layers import GradientCheckpointingLayer

from .attention import IMPLEMENTATION, Rule, attention_type
from .recurrent import MIXERS, mixers_of

CAPPED = f"{IMPLEMENTATION}_capped"
"""SDPA ignores a model's cap on attention scores. The tree applies it in the place of any other implementation."""
Forwards = Mapping[torch.nn.Module, Callable[..., Tensor]]


def _attention(
    caps: bool, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    tokens_first = (x.squeeze(0).transpose(0, 1).to(attention_type(value)) for x in (query, key, value))
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    rule = Rule(scale, kwargs.get("sliding_window"), kwargs.get("s_aux"), kwargs.get("softcap") if caps else None)
    with torch.autocast(value.device.type, enabled=False):
        return kwargs["shared_prefix"].attend(module, *tokens_first, rule).to(value.dtype)[None], None


AttentionInterface.register(IMPLEMENTATION, partial(_attention, False))
AttentionInterface.register(CAPPED, partial(_attention, True))


@contextmanager
def replaced(forwards: Forwards) -> Iterator[None]:
    """Give modules another forward pass for a while, unless they already have one."""
    modules = [module for module in forwards if "forward" not in vars(module)]
    for module in modules:
        vars(module)["forward"] = forwards[module]
    try:
        yield
    finally:
        for module in modules:
            del vars(module)["forward"]


@contextmanager
def on_tree(config: Any, mixers: list[torch.nn.Module], shared: Any) -> Iterator[None]:
    own = config._attn_implementation
    config._attn_implementation = IMPLEMENTATION if own in ("sdpa", IMPLEMENTATION) else CAPPED
    try:
        with replaced({mixer: partial(MIXERS[type(mixer).__name__], mixer, shared) for mixer in mixers}):
            yield
    finally:
        config._attn_implementation = own


def cover_recomputation(decoder: Any) -> None:
    """Activation checkpointing runs a layer again in the backward pass, which must find it on the tree as well."""
    for layer in decoder.modules():
        if isinstance(layer, GradientCheckpointingLayer) and not hasattr(layer, "back_on_tree"):
            vars(layer)["back_on_tree"] = []
            layer.register_forward_pre_hook(partial(_enter, decoder.config), with_kwargs=True)
            layer.register_forward_hook(_leave, always_call=True)


def _enter(config: Any, layer: Any, args: tuple, kwargs: dict[str, Any]) -> None:
    if "shared_prefix" in kwargs and config._attn_implementation not in (IMPLEMENTATION, CAPPED):
        layer.back_on_tree.append(stack := ExitStack())
        stack.enter_context(on_tree(config, mixers_of(layer), kwargs["shared_prefix"]))


def _leave(layer: Any, args: tuple, output: Any) -> None:
    if layer.back_on_tree:
        layer.back_on_tree.pop().close()
