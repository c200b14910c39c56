"""A small random model of each family that is tested."""

import torch
import transformers as tf
from grpo_recipes.common.scoring import tiny_model as tiny
from grpo_recipes.common.stages import TinyModel

ARCHITECTURES = ("llama", "qwen2", "qwen3", "idefics3", "qwen2_5_vl", "qwen3_vl", "llava")
_SLIDING = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.5}
_DELTA = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA |= {"linear_key_head_dim": 8, "linear_value_head_dim": 12}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_n_groups": 2, "mamba_d_state": 12, "mamba_chunk_size": 16}
SPECIAL = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 6},
    "granite": {"logits_scaling": 4.0, "embedding_multiplier": 3.0},
    "cohere": {"logit_scale": 0.25},
    "gemma2": _SLIDING
    | {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 0.5, "attn_implementation": "eager"},
    "gemma3_text": _SLIDING | {"query_pre_attn_scalar": 16},
    "gemma4_text": {"sliding_window": 5, "layer_types": _SLIDING["layer_types"] * 2, "num_hidden_layers": 4}
    | {"num_kv_shared_layers": 2, "global_head_dim": 64, "final_logit_softcapping": 2.0}
    | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 300},
    "olmo3": _SLIDING,
    "gpt_oss": _SLIDING | _EXPERTS | {"num_local_experts": 4},
    "qwen3_moe": _EXPERTS | {"num_experts": 4, "moe_intermediate_size": 16},
    "qwen3_5_text": _DELTA,
    "qwen3_5_moe_text": _DELTA | _EXPERTS | {"num_experts": 4, "moe_intermediate_size": 16},
    "qwen3_next": _DELTA | {"mlp_only_layers": [0, 1]},
    "granitemoehybrid": _MAMBA
    | {"layer_types": ["linear_attention", "full_attention"], "num_local_experts": 0, "shared_intermediate_size": 64},
    "bamba": _MAMBA | {"attn_layer_indices": [1], "time_step_limit": (0.5, 2.0)},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 128, "ssm_in_multiplier": 1.5, "ssm_multipliers": [0.5, 2.0, 1.5, 3.0, 0.7]},
    "nemotron_h": {"layers_block_type": ["linear_attention", "mlp", "full_attention"], "num_hidden_layers": 3}
    | {"mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 12, "chunk_size": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1, "num_experts": 4}
    | {"num_experts_per_tok": 2, "moe_intermediate_size": 16},
}
"""What sets a text family apart, made large or small enough to show on a few tokens."""
TEXT = ["The answer is the sum of the numbers.\nStep by step (1999)\nthen give the final result"] * 3
SPEC = TinyModel(list, 0, hidden=32, layers=2, vocabulary=290)


def build_tokenizer():
    return tiny.build_processor(TEXT, SPEC)


class QwenProcessor(tf.Qwen2_5_VLProcessor):
    """Qwen's processor without its video part, which needs torchvision."""

    def __init__(self, image_processor=None, tokenizer=None, chat_template=None, **kwargs):
        self.image_token, self.video_token = "<image>", "<video>"
        self.image_token_id = tokenizer.convert_tokens_to_ids("<image>")
        self.video_token_id = -1
        tf.ProcessorMixin.__init__(self, image_processor, tokenizer, chat_template=chat_template)


def build(name, **changes):
    """A processor and a random model whose weights are large enough for mistakes to show."""
    tokenizer = processor = build_tokenizer()
    torch.manual_seed(0)
    if name == "idefics3":
        images = tf.Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
        processor = tf.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=tiny.TEMPLATE)
    image = tokenizer.convert_tokens_to_ids("<image>")
    text = {
        "vocab_size": len(tokenizer),
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "initializer_range": 0.1,
        "max_position_embeddings": 16384,
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
    }
    vision = {"hidden_size": 16, "intermediate_size": 16, "initializer_range": 0.3}
    if name == "llava":
        processor = tiny.build_processor(
            TEXT, spec := TinyModel(list, 0, vocabulary=290, hidden=64, layers=2, image_size=32)
        )
        model = tiny.build_model(processor, spec)
    elif name == "idefics3":
        vision |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
        config = tf.Idefics3Config(
            text_config=text, vision_config=vision, image_token_id=image, scale_factor=2, pad_token_id=0
        )
        model = tf.Idefics3ForConditionalGeneration(config)
    elif name == "qwen2_5_vl":
        images = tf.Qwen2VLImageProcessorPil(min_pixels=56 * 56, max_pixels=112 * 112)
        processor = QwenProcessor(images, tokenizer, tiny.TEMPLATE.replace("<image>", "<|system|><image><|system|>"))
        vision |= {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "fullatt_block_indexes": [0]}
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 6, 6]}
        config = tf.Qwen2_5_VLConfig(
            text_config=text | {"rope_parameters": rope}, vision_config=vision, image_token_id=image
        )
        model = tf.Qwen2_5_VLForConditionalGeneration(config)
    elif name in ("qwen3_vl", "qwen3_5"):
        images = tf.Qwen2VLImageProcessorPil(min_pixels=56 * 56, max_pixels=112 * 112)
        processor = QwenProcessor(images, tokenizer, tiny.TEMPLATE.replace("<image>", "<|system|><image><|system|>"))
        vision |= {"depth": 2, "num_heads": 2, "out_hidden_size": 64, "patch_size": 14, "num_position_embeddings": 16}
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}
        if name == "qwen3_vl":
            vision |= {"deepstack_visual_indexes": [0]}
        else:
            text, rope = text | _DELTA, rope | {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}
        config = tf.AutoConfig.for_model(
            name, text_config=text | {"rope_parameters": rope}, vision_config=vision, image_token_id=image
        )
        model = tf.AutoModelForImageTextToText.from_config(config)
    else:
        config = tf.AutoConfig.for_model(name, **text | SPECIAL.get(name, {}) | changes)
        model = tf.AutoModelForCausalLM.from_config(config)
    return processor, model.eval()
