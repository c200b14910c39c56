"""Weights that leave the run folder: merged for transformers and vLLM, or an adapter for PEFT."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from ..settings import Settings
from ..system.errors import UserError, log
from ..system.files import FOUR_BITS, read_json, write_json, write_text
from ..text.tool_format import is_plain
from ..weights.integrity import check_finite, load_adapter
from ..weights.loading import load_base, load_chat, load_model, save_merged
from ..weights.locating import (
    ADAPTER_CONFIG,
    BASE_MARK,
    base_mark,
    content_of,
    is_adapter,
    name_and_revision,
    policy_folders,
    trained_base,
)
from ..weights.quantizing import dequantized
from .bundle import needs_bundle, write_bundle
from .card import Contents, model_card
from .folder import RunFolder
from .rounding import Update, check_export
from .weights import Checkpoint

_ADAPTER_WEIGHTS = "adapter_model.safetensors"
_TOO_LARGE = "They are too large for it: export with --dtype float32."


def export(
    run: RunFolder, found: Checkpoint, settings: Settings, folder: Path, out: Path, dtype: str, adapter: bool
) -> None:
    """Write the export into `folder`, which is later renamed to `out`. Several policies get a subfolder each."""
    sources = policy_folders(str(found.path)) or {"": found.path}
    chat = load_chat(str(found.path), settings)
    template, stored = next(iter(sources.values())) / "chat_template.jinja", run.settings()
    if stored.get("tools") or (template.is_file() and is_plain(template.read_text(encoding="utf-8"))):
        chat.use_tools()
    contents = Contents(chat, dtype, list(filter(None, sources)))
    if adapter:
        contents = _write_adapters(sources, run, settings, contents, folder, out)
    else:
        for name, source in sources.items():
            check_export(run, source, settings, dtype)
            _write_merged(str(source), settings, contents, folder / name)
    if needs_bundle(stored):
        contents = replace(contents, bundle=write_bundle(run, folder))
    write_text(folder / "README.md", model_card(run, found, contents))


def _write_merged(source: str, settings: Settings, contents: Contents, folder: Path) -> None:
    """Adapters are merged before any rounding, and weights that were scored in 4 bits keep those values."""
    rounded = bool(settings.quantize) and not is_adapter(source)
    model = dequantized(load_model(source, settings, rounded, host=True)).to(getattr(torch, contents.dtype))
    check_finite(model, f"In {contents.dtype}, {source}", _TOO_LARGE)
    model.generation_config.eos_token_id = sorted(contents.chat.stop_ids)
    save_merged(model, contents.chat, folder)


def _write_adapters(
    sources: dict[str, Path], run: RunFolder, settings: Settings, contents: Contents, folder: Path, out: Path
) -> Contents:
    """A base that only the run holds, such as a supervised stage's model, goes into `base/`."""
    first = next(iter(sources.values()))
    base, loaded = trained_base(first), load_base(first, settings)
    for number, adapter in enumerate(sources.values()):  # Only its base can tell whether an adapter is whole.
        loaded = load_adapter(loaded, adapter, f"policy{number}")
    name, revision = _public_name(base)
    mark = {"sha256": content_of(Path(base))} if Path(name).is_dir() else {}
    arguments = repr(name) + (f", revision={revision!r}" if revision else "")
    if bundled := bool(mark) and run.owns(Path(name)):
        shutil.copytree(base, folder / "base")
        name = str(out / "base")  # For PEFT, which would read a relative path from the current folder.
        arguments = 'folder + "/base"'
        log.info(f"The adapter was trained on a model that only the run holds, so that is in {name}.")
    elif mark:
        log.info(f"The adapter needs the model in {name}. For others to use it, publish that too, or export merged.")
    for policy, adapter in sources.items():
        target, named = folder / policy, {"base_model_name_or_path": name, "revision": revision}
        write_json(target / ADAPTER_CONFIG, read_json(adapter / ADAPTER_CONFIG) | named)
        within = {"folder": os.path.relpath(folder / "base", target)} if bundled else {}
        write_json(target / BASE_MARK, base_mark(adapter) | mark | within)
        tensors = load_file(adapter / _ADAPTER_WEIGHTS)
        cast = {key: tensor.to(getattr(torch, contents.dtype)) for key, tensor in tensors.items()}
        check_finite(cast.items(), f"In {contents.dtype}, {adapter}", _TOO_LARGE)
        learned = {key: tensor.float() for key, tensor in tensors.items() if "lora_B" in key}  # They began at zero.
        if loss := Update(dict.fromkeys(learned, torch.zeros(())), learned).lost_in(cast):
            raise UserError(f"Rounding to {contents.dtype} {loss} in {adapter}. Export with --dtype float32.")
        save_file(cast, target / _ADAPTER_WEIGHTS, {"format": "pt"})
        contents.chat.processor.save_pretrained(target)
    # A base with that file already holds the values that were trained on, and others must not round it again.
    four_bits = "quantize" in base_mark(first) and not (Path(base) / FOUR_BITS).exists()
    return replace(contents, base=arguments, four_bits=four_bits)


def _public_name(base: str) -> tuple[str, str | None]:
    """The Hub id and revision of a base model, also when it is given as a folder in the Hub's cache."""
    path = Path(base)
    if path.parent.name == "snapshots" and (repository := path.parent.parent.name).startswith("models--"):
        return repository.removeprefix("models--").replace("--", "/"), path.name
    return name_and_revision(base)
