"""llama.cpp as the sampler's peer: its batched benchmark on a shape's rows, with random weights of the model's size."""

import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from transformers import AutoConfig

from .shapes import Shape

FLAGS = ("-fa on", "-fa off", "-fa off -kvu")
"""With flash attention or without, and with one cache that holds the shared prompt once."""


def write_model(config: Any, file: Path) -> None:
    """A Llama in float32 with tied embeddings and made-up tokens."""
    width, inner, heads = config.hidden_size, config.intermediate_size, config.num_attention_heads
    keys = width // heads * config.num_key_value_heads
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(inner)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("llama")
    writer.add_token_list([f"<0x{n:02X}>" if n < 256 else f"t{n}" for n in range(config.vocab_size)])
    layer = {"attn_norm": (width,), "attn_q": (width, width), "attn_k": (keys, width), "attn_v": (keys, width)}
    layer |= {"attn_output": (width, width), "ffn_norm": (width,), "ffn_down": (width, inner)}
    layer |= {"ffn_gate": (inner, width), "ffn_up": (inner, width)}
    sizes = {f"blk.{i}.{name}": size for i in range(config.num_hidden_layers) for name, size in layer.items()}
    generator = np.random.default_rng(0)
    for name, size in ({"token_embd": (config.vocab_size, width), "output_norm": (width,)} | sizes).items():
        writer.add_tensor(f"{name}.weight", 0.02 * generator.standard_normal(size, dtype=np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def time_rollout(program: str, shape: Shape) -> dict[str, float]:
    """Seconds for one problem's prompt and rows under each of `FLAGS`. It chooses no tokens, which ours does."""
    context = shape.group_size * (shape.prompt_tokens + shape.completion_tokens)
    work = f"-npp {shape.prompt_tokens} -ntg {shape.completion_tokens} -npl {shape.group_size} -pps -c {context}"
    seconds = {}
    with tempfile.TemporaryDirectory() as folder:
        write_model(AutoConfig.from_pretrained(shape.model), file := Path(folder) / "model.gguf")
        for flags in FLAGS:
            options = f"{work} {flags} -t {torch.get_num_threads()} --output-format jsonl".split()
            done = subprocess.run([program, "-m", file, *options], capture_output=True, text=True, check=True)
            seconds[flags] = round(json.loads(done.stdout[done.stdout.index("{") :])["t"], 2)
    return seconds
