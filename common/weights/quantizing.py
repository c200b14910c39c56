"""Frozen weights in 4 bits (bitsandbytes' NF4), for adapters to be trained on."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import BitsAndBytesConfig

from ..system.errors import require

_LEFT_ALONE = [r"(?!.*\.\d+\.)", r".*(vision|visual|audio|projector|connector)"]
"""Not quantised: modules outside the numbered layers, such as the head, and the vision and audio towers."""
Updates = dict[str, tuple[Tensor, Tensor]]
"""A layer's name → the factors A (rank × in) and B (out × rank) of an update B·A."""


def four_bits(device: torch.device) -> dict[str, Any]:
    """Options for `from_pretrained`, which rounds each tensor as it reads it.

    Always from float32, so that the bits do not depend on the arithmetic.
    """
    require("bitsandbytes", "quantize", "quantize=4bit")
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", llm_int8_skip_modules=_LEFT_ALONE)
    return {"dtype": torch.float32, "quantization_config": config, "device_map": {"": device}}


def is_quantized(model: Any) -> bool:
    return getattr(model, "is_loaded_in_4bit", False)


def _layers(model: Any) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if type(module).__name__ == "Linear4bit"}


def set_compute_dtype(model: Any, dtype: torch.dtype) -> None:
    """Make a model that was loaded in 4 bits compute in `dtype`."""
    for weight in model.parameters():
        if weight.is_floating_point():
            weight.data = weight.data.to(dtype)
    for layer in _layers(model).values():
        layer.compute_dtype = layer.weight.quant_state.dtype = dtype
    model.config.dtype = dtype


def dequantized(model: Any) -> Any:
    """The model with its 4-bit weights converted to float32, on the host."""
    if not is_quantized(model):
        return model
    updates = frozen_updates(model)
    model = model.to("cpu").dequantize(torch.float32).float()
    model.is_loaded_in_4bit = False
    for name, (a, b) in updates.items():
        model.get_submodule(name).weight.data.addmm_(b, a)
    return model.requires_grad_(True)


# Rounding merged weights anew would lose an adapter's update, so later stages hold it beside the same 4 bits.


def frozen_updates(model: Any) -> Updates:
    """What each 4-bit layer adds to its weight. Its rank is 0 if no adapter was merged into it."""

    def factors(layer: Any) -> tuple[Tensor, Tensor]:
        if hasattr(layer, "update_a"):
            return layer.update_a.float().cpu(), layer.update_b.float().cpu()
        return torch.zeros(0, layer.in_features), torch.zeros(layer.out_features, 0)

    return {name: factors(layer) for name, layer in _layers(model).items()}


def with_adapter(updates: Updates, adapted: Any) -> Updates:
    """`updates` with the adapter of a PEFT model added. Empty for one that is no plain low-rank sum, such as DoRA."""
    from peft.tuners import lora

    found = {}
    for name, (a, b) in updates.items():
        layer = adapted.get_base_model().get_submodule(name)
        if isinstance(layer, lora.Linear) and not layer.lora_variant:
            down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight * layer.scaling["default"]
            a, b = torch.cat([a, down.detach().float()]), torch.cat([b, up.detach().float()], dim=1)
        elif type(layer) is not torch.nn.Linear:
            return {}
        found[name] = a, b
    return found


def save_four_bits(merged: Any, updates: Updates, file: Path) -> None:
    """Without their updates the merged weights lie on NF4's grid, so this rounding loses nothing."""
    from bitsandbytes.functional import quantize_4bit

    tensors: dict[str, torch.Tensor] = {}
    for name, (a, b) in updates.items():
        packed, state = quantize_4bit(merged.get_submodule(name).weight.data - b @ a, blocksize=64, quant_type="nf4")
        tensors |= {f"{name}.packed": packed, f"{name}.absmax": state.absmax, f"{name}.a": a, f"{name}.b": b}
    save_file(tensors, file)


def restore_four_bits(model: Any, file: Path) -> None:
    """Give merged weights that were loaded in 4 bits their exact values back."""
    tensors = load_file(file)
    for name, layer in _layers(model).items():
        if f"{name}.packed" in tensors:
            layer.weight.data.copy_(tensors[f"{name}.packed"].view(layer.weight.shape))
            layer.weight.quant_state.absmax.copy_(tensors[f"{name}.absmax"])
            for factor in "ab":
                held = tensors[f"{name}.{factor}"].to(layer.weight.device)
                layer.register_buffer(f"update_{factor}", held, persistent=False)
            layer.register_forward_hook(_add_update)


def _add_update(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return output + (inputs[0].to(layer.update_a.dtype) @ layer.update_a.T @ layer.update_b.T).to(output.dtype)
