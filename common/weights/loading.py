"""Loading tokenizers and weights from a Hub id, a model folder, or an adapter that a run saved."""

from pathlib import Path
from typing import Any

import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoProcessor,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedTokenizerFast,
)

from ..settings import Settings
from ..system import world
from ..system.errors import UserError, first_line, log
from ..system.files import FOUR_BITS, link
from ..text.chat import Chat
from .integrity import check_finite, load_adapter, load_verified
from .locating import (
    base_mark,
    check_files,
    full_model,
    is_adapter,
    local_folder,
    name_and_revision,
    trained_base,
    unknown_model,
)
from .quantizing import (
    dequantized,
    four_bits,
    frozen_updates,
    is_quantized,
    restore_four_bits,
    save_four_bits,
    set_compute_dtype,
    with_adapter,
)

_ROUND_TRIP = "we need to add 9 and 6"


def device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def vision_parameters(model: Any) -> list[torch.nn.Parameter]:
    """The vision tower and its connector: all that is neither the text decoder nor the head."""
    text = {id(p) for part in (model.get_decoder(), model.get_output_embeddings()) for p in part.parameters()}
    return [parameter for parameter in model.parameters() if id(parameter) not in text]


def uses_bfloat16(settings: Settings) -> bool:
    if settings.dtype == "auto":
        return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    return settings.dtype == "bfloat16"


def _read(loader: Any, source: str, trust_remote_code: bool) -> Any:
    name, revision = name_and_revision(source)
    try:
        return loader.from_pretrained(name, revision=revision, trust_remote_code=trust_remote_code)
    except Exception as error:  # The errors of the Hub's client and of tokenizers share no base class.
        raise unknown_model(source, first_line(error)) from error


def _checked_tokenizer(tokenizer: Any, source: str) -> Any:
    """transformers rebuilds a tokenizer from its class name. If that garbles text, load tokenizer.json as it is."""

    def garbled(candidate: Any) -> str | None:
        ids = candidate.encode(_ROUND_TRIP, add_special_tokens=False)
        text = candidate.decode(ids)
        return None if text.split() == _ROUND_TRIP.split() or candidate.unk_token_id in ids else text

    if garbled(tokenizer) is not None:
        tokenizer = _read(PreTrainedTokenizerFast, source, False)
    if (text := garbled(tokenizer)) is not None:
        raise UserError(
            f"The tokenizer of '{source}' turns '{_ROUND_TRIP}' into '{text}'. "
            "Replace its tokenizer files with those of the model that it came from."
        )
    return tokenizer


def load_chat(source: str, settings: Settings) -> Chat:
    """Everything about a model but its weights."""
    source, trusted = full_model(source), settings.trl.trust_remote_code
    config = _read(AutoConfig, source, trusted)
    processor = _read(AutoProcessor if hasattr(config, "vision_config") else AutoTokenizer, source, trusted)
    if hasattr(processor, "tokenizer"):
        processor.tokenizer = _checked_tokenizer(processor.tokenizer, source)
    else:
        processor = _checked_tokenizer(processor, source)
    if not processor.chat_template:
        raise UserError(f"'{source}' has no chat template. Give --model an instruction-tuned model.")
    images = getattr(processor, "image_processor", None)
    if settings.tile_size and images is not None and hasattr(config, "scale_factor"):
        images.max_image_size = {"longest_edge": settings.tile_size}
        processor.image_seq_len = (settings.tile_size // config.vision_config.patch_size // config.scale_factor) ** 2
    if (settings.image_size or settings.tile_size) and images is not None and hasattr(images, "do_image_splitting"):
        images.do_image_splitting, images.size = False, dict(images.max_image_size)
    name, revision = name_and_revision(source)
    try:
        stops = GenerationConfig.from_pretrained(name, revision=revision).eos_token_id or []
    except OSError as error:
        if (folder := local_folder(source)) and (folder / "generation_config.json").exists():
            raise unknown_model(source, first_line(error)) from error  # Without its stop tokens, replies would run on.
        stops = []
    return Chat(
        processor,
        stop_ids=[stops] if isinstance(stops, int) else stops,
        template_kwargs=settings.chat_template_kwargs,
        image_size=settings.image_size,
        positions=getattr(config.get_text_config(), "max_position_embeddings", None),
    )


def load_model(source: str, settings: Settings, frozen: bool = False, host: bool = False) -> Any:
    """Full weights, with a saved adapter merged in.

    Weights that will be trained or merged stay in float32, because bfloat16 rounds small updates away, and only
    frozen ones are quantised. They stay on the host if asked, and under FSDP, which moves only each process's shard.
    """
    trusted = settings.trl.trust_remote_code
    if is_adapter(source):
        model = load_adapter(dequantized(load_base(source, settings, frozen=False)), source).merge_and_unload()
        check_finite(model.requires_grad_(True), f"Merged with its base, the adapter {source}")
    else:
        config = _read(AutoConfig, source, trusted)
        if not Path(source).exists():
            log.info(f"Loading {source}, which is downloaded on first use.")
        loader = AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM
        dtype = torch.bfloat16 if frozen and uses_bfloat16(settings) else torch.float32
        options = four_bits(device()) if frozen and settings.quantize else {"dtype": dtype}
        model = load_verified(loader, source, trust_remote_code=trusted, **options)
        if is_quantized(model):
            set_compute_dtype(model, dtype)
            if (Path(source) / FOUR_BITS).is_file():
                restore_four_bits(model, Path(source) / FOUR_BITS)
        model = model if frozen else dequantized(model)  # One that was published in 4 bits.
    for parameter in () if settings.train_vision else vision_parameters(model):
        parameter.requires_grad_(False)
    # cuDNN's attention builds a plan for every new shape, and sampled lengths never repeat. The switch is for the
    # whole process, because activation checkpointing must meet the same kernel again in the backward pass.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return model if host or world.sharded() else model.to(device())


def load_base(adapter: str | Path, settings: Settings, frozen: bool = True) -> Any:
    """The base model of a saved adapter: in 4 bits if it was trained on those, whatever the settings say."""
    if quantize := base_mark(adapter).get("quantize"):
        exact = {} if frozen else {"dtype": "float32"}
        settings, frozen = settings.model_copy(update={"quantize": quantize, **exact}), True
    return load_model(trained_base(adapter), settings, frozen, host=True)


def load_reference(source: str, settings: Settings) -> Any:
    """A frozen model to compare with. Under FSDP it is sharded by layer: TRL's own would be gathered all at once."""
    model = load_model(source, settings, frozen=world.sharded()).requires_grad_(False).eval()
    if world.sharded():
        shard_frozen(model, model.get_decoder().layers, uses_bfloat16(settings))
    return model


def shard_frozen(model: Any, layers: Any, bfloat16: bool) -> None:
    precision = MixedPrecisionPolicy(torch.bfloat16 if bfloat16 else None)
    for unit in (*layers, model):
        fully_shard(unit, mp_policy=precision, reshard_after_forward=True)


def load_reward_model(source: str, trust_remote_code: bool = False) -> tuple[Any, Any]:
    """A frozen sequence classifier on the device, and its tokenizer."""
    base = trained_base(source) if is_adapter(source) else source
    tokenizer = _checked_tokenizer(_read(AutoTokenizer, base, trust_remote_code), base)
    dtype = torch.bfloat16 if uses_bfloat16(Settings()) else torch.float32
    options: dict[str, Any] = {"dtype": dtype, "trust_remote_code": trust_remote_code}
    if is_adapter(source):  # As TRL's `RewardTrainer` saves it: one score, from a head that the adapter holds.
        model = load_verified(AutoModelForSequenceClassification, base, _saved_heads(source), num_labels=1, **options)
        model = load_adapter(model, source)
    else:
        model = load_verified(AutoModelForSequenceClassification, source, **options)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    model.config.get_text_config().pad_token_id = tokenizer.pad_token_id  # By which it finds a row's last token.
    return model.requires_grad_(False).eval().to(device()), tokenizer


def _saved_heads(adapter: str) -> tuple[str, ...]:
    from peft import PeftConfig

    return tuple(f"{name}." for name in PeftConfig.from_pretrained(adapter).modules_to_save or ())


def restore(model: Any, checkpoint: Path, settings: Settings) -> None:
    """Read a checkpoint into the model that is being trained.

    transformers' trainer would pass over missing tensors in silence, and over the older names that it saves some under.
    """
    check_files(checkpoint, state=True)
    if is_adapter(checkpoint):
        load_adapter(model, checkpoint, trainable=True)
    elif (checkpoint / "config.json").exists():
        model.load_state_dict(load_model(str(checkpoint), settings, host=True).state_dict())


def lora_config(model: Any, rank: int, alpha: float | None, experts: bool = False) -> Any:
    """PEFT's configuration of adapters on every linear layer of the text decoder and, if asked, its routed experts."""
    from peft import LoraConfig

    decoder = model.get_decoder()
    prefix = next(name for name, module in model.named_modules() if module is decoder)
    kinds = {
        name.rpartition(".")[2]
        for name, module in decoder.named_modules()
        if type(module).__name__ in ("Linear", "Linear4bit", "Conv1D")
    }
    if model.config.model_type in ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"):
        kinds.discard("out_proj")  # PEFT refuses it in these, whose GPU kernels would go around the adapter.
    targets = rf"{prefix}\..*\.({'|'.join(sorted(kinds))})"
    # transformers stacks a layer's experts into one parameter, which is no linear layer.
    stacked = {name: p for name, p in decoder.named_parameters() if ".experts." in name and p.ndim == 3}
    if stacked and not experts:
        share = sum(p.numel() for p in stacked.values()) / sum(p.numel() for p in decoder.parameters())
        log.warning(
            f"The routed experts, {share:.0%} of this model's weights, get no adapters. "
            "To train them too, set lora_experts=true and engine=local, or lora_rank=0."
        )
    names = sorted({name[name.index("experts.") :] for name in stacked if experts})
    return LoraConfig(
        r=rank,
        lora_alpha=alpha or 2 * rank,
        target_modules=targets,
        target_parameters=names or None,
        task_type="CAUSAL_LM",
        revision=getattr(model, "hub_revision", None),
    )


def save_for_next_stage(source: str, settings: Settings, chat: Chat, folder: Path) -> None:
    """Write `source` as merged weights. With `quantize`, an adapter goes onto the 4 bits, and is kept beside them."""
    if not (settings.quantize and is_adapter(source)):
        save_merged(load_model(source, settings, host=True), chat, folder)
        if (Path(source) / FOUR_BITS).is_file():
            link(Path(source) / FOUR_BITS, folder / FOUR_BITS)
        return
    base = load_base(source, settings.model_copy(update={"dtype": "float32"}))
    updates = frozen_updates(base)
    adapted = load_adapter(dequantized(base), source)
    updates = with_adapter(updates, adapted)
    model = adapted.merge_and_unload()
    check_finite(model, f"Merged with its base, the adapter {source}")
    save_merged(model, chat, folder)
    if updates:
        save_four_bits(model, updates, folder / FOUR_BITS)


def save_merged(model: Any, chat: Chat, folder: Path) -> None:
    """Save a model from `load_model`, so that transformers and vLLM load it without PEFT."""
    model.config.get_text_config().use_cache = True
    model.save_pretrained(folder)
    chat.processor.save_pretrained(folder)
