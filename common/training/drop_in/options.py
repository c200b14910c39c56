"""The options of TRL's trainer that the drop-in leaves to stock code. Each function names those that are in use."""

from typing import Any

from transformers import GenerationConfig
from trl import GRPOTrainer

from ...scoring.tree.recurrent import find_recurrent_layers

_SAMPLED = {"max_new_tokens", "min_new_tokens", "temperature", "top_p", "top_k", "eos_token_id", "suppress_tokens"}
_NO_EFFECT = {"pad_token_id", "bos_token_id", "max_length", "use_cache", "disable_compile", "transformers_version"}
_NEUTRAL = {"do_sample": True, "min_p": 0.0, "cache_implementation": "hybrid"}
_OWN_FORWARD = ("XLORA", "POLY", "SHADOW")
"""Adapters that act in PEFT's own forward pass, which the tree goes around."""
_PER_PASS = ("training_step", "_prepare_inputs", "compute_loss", "_compute_loss", "_get_per_token_logps_and_entropies")


def _named(options: dict[str, Any]) -> list[str]:
    return [name for name, used in options.items() if used]


def against_everything(trainer: GRPOTrainer) -> list[str]:
    args, model = trainer.args, trainer.model
    adapters = getattr(model, "peft_config", {}).values()
    return _named(
        {
            "deepspeed": trainer.is_deepspeed_enabled,
            "fsdp": trainer.is_fsdp_enabled,
            "parallelism_config": args.parallelism_config,
            "fp16": args.fp16 or str(model.dtype) == "torch.float16",
            "torch_compile": args.torch_compile,
            "use_liger_kernel": args.use_liger_kernel,
            "cast_lm_head_to_fp32": args.cast_lm_head_to_fp32,
            "neftune_noise_alpha": args.neftune_noise_alpha,
            "use_transformers_continuous_batching": args.use_transformers_continuous_batching,
            "quantization_config": getattr(model, "is_quantized", False)
            and not getattr(model, "is_loaded_in_4bit", False),
            "a device_map with several devices": len({parameter.device for parameter in model.parameters()}) > 1,
            f"the device {model.device.type}": model.device.type not in ("cpu", "cuda"),
            "a peft_config that learns a prompt": any(config.is_prompt_learning for config in adapters),
            "alora_invocation_tokens": any(getattr(config, "alora_invocation_tokens", None) for config in adapters),
            **{f"{kind} adapters": any(config.peft_type == kind for config in adapters) for kind in _OWN_FORWARD},
            "a processor with no chat template": trainer._is_vlm and not trainer.processing_class.chat_template,
            "rollout_func with a vision model": trainer._is_vlm and trainer.rollout_func,
        }
    )


def generation_settings(trainer: GRPOTrainer) -> dict[str, Any]:
    """What stock's `generate` would go by: the trainer's settings, and the model's own where those leave a gap."""
    configs = (trainer.model.generation_config, trainer.generation_config)
    return {name: value for config in configs for name, value in vars(config).items() if value is not None}


def against_sampling(trainer: GRPOTrainer) -> list[str]:
    if trainer.use_vllm or trainer.rollout_func:
        return _named({"use_vllm": trainer.use_vllm, "rollout_func": trainer.rollout_func})
    neutral = GenerationConfig._get_default_generation_params() | _NEUTRAL
    given = {name: value for name, value in generation_settings(trainer).items() if name not in _SAMPLED | _NO_EFFECT}
    return [name for name, value in given.items() if name[0] != "_" and value != neutral.get(name, False)]


def against_scoring(trainer: GRPOTrainer) -> list[str]:
    args, text = trainer.args, trainer.model.config.get_text_config()
    dropout = getattr(text, "attention_dropout", 0) or (getattr(text, "attn_pdrop", 0) and not args.disable_dropout)
    return _named(
        {
            "use_reentrant": args.gradient_checkpointing
            and (args.gradient_checkpointing_kwargs or {}).get("use_reentrant"),
            f"optim={args.optim.value}": "lomo" in args.optim.value or "layerwise" in args.optim.value,
            "dropout on attention weights": dropout,
            # Stock counts left padding as positions, which only rotary ones do not notice. Recurrent layers need none.
            "positions that are not rotary": not getattr(text, "rope_parameters", None)
            and not find_recurrent_layers(trainer.model),
        }
    )


def against_whole_steps(trainer: GRPOTrainer, ours: type) -> list[str]:
    """The options and overrides that make a row's gradient depend on the other rows of its micro-batch."""
    replaced = [f"your own {name}" for name in _PER_PASS if getattr(type(trainer), name) is not getattr(ours, name)]
    return _named({"top_entropy_quantile": trainer.top_entropy_quantile < 1}) + replaced
