"""Reject missing, misshapen or non-finite tensors when loading weights.

Left alone, transformers and PEFT fill in what a file lacks with random numbers.
"""

import copy
import re
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.distributed.tensor import DTensor

from ..system.errors import UserError, first_line, some
from .locating import check_files, local_folder, name_and_revision, unknown_model
from .quantizing import is_quantized

ENCODER_UNUSED = ("pooler.",)
"""Many encoders are published without this head, and nothing here reads it."""
LOADING = threading.RLock()
"""transformers and PEFT swap torch's globals while they load, so two threads at once would never put them back."""
_RESTORE = "Restore it from a copy, or use another."


def load_verified(loader: Any, source: str, unused: tuple[str, ...] = (), **options: Any) -> Any:
    """`loader.from_pretrained`, with every tensor checked. Those whose names start as in `unused` may be absent."""
    name, revision = name_and_revision(source)
    try:
        with LOADING:
            model, report = loader.from_pretrained(
                name,
                revision=revision,
                use_safetensors=True,
                use_kernels=False,  # Newer releases would fetch code from the Hub and swap layers for it.
                ignore_mismatched_sizes=True,  # They are reported, where otherwise the error would name none.
                output_loading_info=True,
                **options,
            )
    except (OSError, ValueError, SafetensorError) as error:
        check_files(local_folder(source))
        raise unknown_model(source, first_line(error)) from error
    except RuntimeError as error:
        if "conversion of the weights" not in str(error):  # As when some of a layer's experts are missing.
            raise
        raise _damaged(source, "has tensors that do not add up to its layers") from error
    extra = sorted(report["unexpected_keys"])
    _check_present(source, [key for key in report["missing_keys"] if not key.startswith(unused)], extra)
    mismatched = _misshapen(model) if is_quantized(model) else sorted(report["mismatched_keys"])
    if shapes := [f"{key} is {list(held)}, not {list(expected)}" for key, held, expected in mismatched]:
        raise _damaged(source, f"has tensors in other shapes than its config.json gives: {some(shapes, 3)}")
    if dropped := [key for key in extra if _is_dropped(model, key)]:
        raise _damaged(source, f"has tensors that its config.json has no place for: {some(dropped)}")
    check_finite(model, f"The model '{source}'")
    if "quantization_config" in options:  # Rounding may turn what is not finite into a number.
        check_finite(_stored(local_folder(source)), f"The model '{source}'")
    model.hub_revision = revision
    return model


def check_loaded(model: Any, source: str, unused: tuple[str, ...] = ENCODER_UNUSED) -> None:
    """Check a model that another library loaded through transformers, which marks each weight that it read."""
    unread = [name for name, weight in model.named_parameters() if not getattr(weight, "_is_hf_initialized", False)]
    _check_present(source, [name for name in unread if not name.startswith(unused)], [])
    check_finite(model, f"The model '{source}'")


def load_adapter(model: Any, folder: str | Path, name: str = "default", trainable: bool = False) -> Any:
    """Load the adapter in `folder` into `model` as `name`, replacing any of that name."""
    from peft import PeftModel

    if not any(Path(folder).glob("adapter_model.*")):
        raise UserError(f"The adapter {folder} has no adapter_model.safetensors. {_RESTORE}")
    check_files(Path(folder))
    options = {"is_trainable": trainable, "torch_device": "cpu", "strict_adapter_check": "error"}
    try:
        with LOADING:
            if isinstance(model, PeftModel):
                model.load_adapter(str(folder), name, **options)
            else:
                model = PeftModel.from_pretrained(model, str(folder), name, **options)
    except (RuntimeError, ValueError, KeyError) as error:
        reason = " ".join(str(error).split()).rpartition("Error(s) in loading ")[2][:400]
        raise UserError(
            f"The adapter {folder} is incomplete, or not made for its base ({reason}). {_RESTORE}"
        ) from error
    weights = [(path, weight) for path, weight in model.named_parameters() if name in path.split(".")]
    check_finite(weights, f"The adapter {folder}")
    return model


def not_finite(weights: torch.nn.Module | Iterable[tuple[str, Tensor]]) -> list[str]:
    """The tensors that hold a NaN or an infinity. A buffer may hold an infinity: some are bounds to clip at."""
    if isinstance(weights, torch.nn.Module):
        buffers = (name for name, buffer in weights.named_buffers() if buffer.isnan().any())
        return [*not_finite(weights.named_parameters()), *buffers]
    ends = {}
    for name, weight in weights:
        local = (weight.to_local() if isinstance(weight, DTensor) else weight).detach()
        if local.is_floating_point() and local.numel():  # The extremes show both, and need no copy.
            ends[name] = torch.stack((local if local.itemsize > 1 else local.float()).aminmax()).isfinite().all()
    return [name for name, finite in ends.items() if not finite]


def check_finite(weights: torch.nn.Module | Iterable[tuple[str, Tensor]], what: str, fix: str = _RESTORE) -> None:
    if names := not_finite(weights):
        raise UserError(f"{what} holds numbers that are not finite, in {some(names)}. {fix}")


def _stored(folder: Path | None) -> Iterator[tuple[str, Tensor]]:
    for file in sorted(folder.glob("model*.safetensors")) if folder else ():
        with safe_open(file, "pt") as held:
            yield from ((name, held.get_tensor(name)) for name in held.keys() if name.endswith("weight"))  # noqa: SIM118


def _misshapen(model: Any) -> list[tuple[str, torch.Size, torch.Size]]:
    """transformers compares no shapes when it quantises."""
    with LOADING, torch.device("meta"):
        wanted = {key: weight.shape for key, weight in type(model)(copy.deepcopy(model.config)).named_parameters()}
    held = {key: (getattr(weight, "quant_state", None) or weight).shape for key, weight in model.named_parameters()}
    return [
        (key, got, wanted[key]) for key, got in held.items() if key in wanted and sorted(got) != sorted(wanted[key])
    ]


def _check_present(source: str, missing: list[str], extra: list[str]) -> None:
    if missing:
        instead = f". It holds others in their place, such as {extra[0]}" if extra else ""
        compiled = any("_orig_mod." in key for key in extra)
        advice = ", because it was saved from torch.compile: save its `_orig_mod`" if compiled else ""
        raise _damaged(source, f"lacks {len(missing):,} of its tensors: {some(sorted(missing))}{instead}{advice}")


def _is_dropped(model: Any, key: str) -> bool:
    """Whether a tensor that was not loaded belongs to the model's own layers, and not to a head for another task."""
    if getattr(model.config.get_text_config(), "num_nextn_predict_layers", 0):
        return False  # Layers past the last one draft tokens for a server.
    modules = dict(model.named_modules())
    if isinstance(modules.get(key.rpartition(".")[0]), torch.nn.Linear):
        return True
    layer = re.match(r"(.+?)\.(\d+)\.", key)
    return layer is not None and layer[1] in modules and f"{layer[1]}.{layer[2]}" not in modules


def _damaged(source: str, fault: str) -> UserError:
    return UserError(f"The model '{source}' {fault}. {_RESTORE}")
