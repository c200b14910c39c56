"""Random weights with the dimensions of the benchmark's models, for a machine that cannot download them."""

from typing import Any

import torch
import transformers
from grpo_recipes.common.scoring import tiny_model as tiny
from grpo_recipes.common.stages import TinyModel
from grpo_recipes.common.system.files import cache_folder, replacing_folder

from .shapes import GRANITE, RECURRENT, SLIDING, WORDS

_NAMES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
DIMENSIONS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("llama", (576, 1536, 30, 9, 3), 49152),
    "Qwen/Qwen2.5-1.5B-Instruct": ("qwen2", (1536, 8960, 28, 12, 2), 151936),
    "HuggingFaceTB/SmolVLM-256M-Instruct": ("idefics3", (576, 1536, 30, 9, 3), 49280),
    GRANITE: ("granite", (1024, 2048, 28, 16, 4), 100352),
    SLIDING: ("gemma3_text", (576, 1536, 8, 9, 3), 49152),
    RECURRENT: ("qwen3_5_text", (576, 1536, 8, 9, 3), 49152),
}
"""Each model's family, its decoder's sizes and its vocabulary."""
_HEADS = {
    "linear_num_key_heads": 9,
    "linear_num_value_heads": 9,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}
LAYERS: dict[str, dict[str, Any]] = {
    SLIDING: {"head_dim": 64, "query_pre_attn_scalar": 64, "sliding_window": 256},
    RECURRENT: {"head_dim": 64, "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 2} | _HEADS,
}
VISION = dict(zip(_NAMES, (768, 3072, 12, 12), strict=False)) | {"image_size": 512, "patch_size": 16}


def _build(name: str) -> tuple[Any, Any]:
    family, sizes, vocabulary = DIMENSIONS[name]
    processor = tokenizer = tiny.build_processor(
        [f"{word} {word}" for word in WORDS], TinyModel(lambda _: [], 0, vocabulary=512)
    )
    text: dict[str, Any] = dict(zip(_NAMES, sizes, strict=True)) | {
        "vocab_size": vocabulary,
        "max_position_embeddings": 8192,
    }
    text |= {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    torch.manual_seed(0)
    if family != "idefics3":
        config = transformers.AutoConfig.for_model(family, **text, **LAYERS.get(name, {}), tie_word_embeddings=True)
        return processor, transformers.AutoModelForCausalLM.from_config(config)
    images = transformers.Idefics3ImageProcessorPil(max_image_size={"longest_edge": 512})
    processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=64, chat_template=tiny.TEMPLATE)
    config = transformers.Idefics3Config(
        text_config=text,
        vision_config=VISION,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        scale_factor=4,
        pad_token_id=tokenizer.pad_token_id,
    )
    return processor, transformers.Idefics3ForConditionalGeneration(config)


def random_model(name: str) -> str:
    """The folder of a stand-in for the model, built on first use."""
    if name not in DIMENSIONS:
        raise SystemExit(f"--random-weights knows the dimensions of {', '.join(DIMENSIONS)}, but not of {name}.")
    folder = cache_folder() / "random" / name.replace("/", "--")
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with replacing_folder(folder) as partial:
            for part in _build(name):
                part.save_pretrained(partial)
    return str(folder)
