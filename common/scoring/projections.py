"""A decoder's linear layers as plain tensors, for `fused.py` and for the samplers."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels import matmul
from ..kernels.linear import Lookup, Product, joined, project
from ..kernels.matmul import adapted, prepared

LAYERS = {
    *("LlamaDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer", "Qwen3VLTextDecoderLayer"),
    *("GraniteDecoderLayer", "GraniteMoeHybridDecoderLayer"),
}
"""These compute Llama's layer, at most with norms on queries and keys, or a factor on the residual branches."""


class Linear(NamedTuple):
    """x·Wᵀ + bias + scale · x·Aᵀ·Bᵀ."""

    weight: Tensor
    bias: Tensor | None
    adapter: tuple[Tensor, Tensor, float] | None = None


class Projection:
    """Linear layers that share an input, as one whose output is theirs side by side."""

    def __init__(self, *linears: Linear) -> None:
        self.linears, self.weights = linears, [linear.weight for linear in linears]
        self.adapters = [linear.adapter for linear in linears if linear.adapter]
        self.width = sum(map(len, self.weights))

    def __call__(self, x: Tensor, first: Any = None, lookup: Lookup | None = None) -> Tensor:
        return project(x, self.weights, self.bias(), (self.a(), self.b()) if self.adapters else None, first, lookup)

    def bias(self) -> Tensor | None:
        biases = [linear.bias for linear in self.linears if linear.bias is not None]
        return joined(biases) if biases else None

    def a(self) -> Tensor:
        """With `b`, the adapters as one adapter of scale 1."""
        return joined([a for a, _, _ in self.adapters])

    def b(self) -> Tensor:
        return torch.block_diag(
            *(adapter[1] * adapter[2] if adapter else weight[:, :0].float() for weight, _, adapter in self.linears)
        )

    def packed(self, dtype: torch.dtype, frozen: dict[Any, Product]) -> Product:
        """For decoding on a CPU. The copy of weights that are not trained is kept in `frozen`, for later rollouts.

        Adapters stay apart, since merging them would spoil that copy, and bfloat16 would round them away.
        """
        key, bias = (id(self.weights[0]), dtype), self.bias()
        product = frozen.get(key) or prepared(joined(self.weights), bias, dtype)
        if not any(x is not None and x.requires_grad for linear in self.linears for x in linear[:2]):
            frozen[key] = product
        return adapted(product, self.a(), self.b()) if self.adapters else product


def plain_linear(module: Any) -> Linear | None:
    """The tensors of a linear layer that has no adapter, or one plain LoRA adapter."""
    if type(module) is torch.nn.Linear:
        return Linear(module.weight, module.bias)
    is_lora = (type(module).__module__, type(module).__name__) == ("peft.tuners.lora.layer", "Linear")  # No import.
    if not is_lora or module.merged or not (base := plain_linear(module.base_layer)):
        return None
    names = [] if module.disable_adapters else [name for name in module.active_adapters if name in module.lora_A]
    if not names:
        return base
    a, b, dropout = (part[names[0]] for part in (module.lora_A, module.lora_B, module.lora_dropout))
    if len(names) > 1 or module.lora_variant or b.bias is not None or (dropout.training and getattr(dropout, "p", 0)):
        return None
    return base._replace(adapter=(a.weight, b.weight, module.scaling[names[0]]))


def _modules(layer: Any) -> list[list[Any]]:
    attention = [[getattr(layer.self_attn, f"{name}_proj") for name in names] for names in ("qkv", "o")]
    if hasattr(layer, "shared_mlp"):
        return [*attention, [layer.shared_mlp.input_linear], [layer.shared_mlp.output_linear]]
    return [*attention, [layer.mlp.gate_proj, layer.mlp.up_proj], [layer.mlp.down_proj]]


def standard_layers(decoder: Any) -> dict[Any, list[Projection]]:
    """The layers that can be fused, each with four projections: query, key and value; output; gate and up; down."""
    layers = {}
    for layer in getattr(decoder, "layers", ()):
        if type(layer).__name__ not in LAYERS or decoder.config.hidden_act != "silu" or decoder.rotary_emb is None:
            continue
        checkpointed = layer.gradient_checkpointing and layer.training
        if layer.self_attn is None or getattr(layer, "has_experts", False) or checkpointed:
            continue
        groups: list[list[Any]] = [[plain_linear(module) for module in group] for group in _modules(layer)]
        if all(map(all, groups)):
            layers[layer] = [Projection(*group) for group in groups]
    return layers


def other_linears(decoder: Any, standard: dict[Any, list[Projection]]) -> dict[Any, Projection]:
    """The large linear layers outside the `standard` layers."""
    found, done = {}, {module for layer in standard for module in layer.modules()}
    for module in decoder.modules():
        linear = None if module in done else plain_linear(module)
        if linear and linear.weight.numel() >= matmul.SMALLEST:
            found[module] = Projection(linear)
            done.update(module.modules())
    return found
