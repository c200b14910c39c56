"""What the benchmarks of whole commands share: rows, small models, and a stopwatch."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from grpo_recipes.common.system.files import write_jsonl

from .shapes import WORDS, text_of

COMMAND = (sys.executable, "-m", "grpo_recipes.cli")
PROMPT_TOKENS, REPLY_TOKENS = 74, 16
PLAIN: dict[str, Any] = {
    "prompt": "{question}",
    "answer_format": "any",
    "max_new_tokens": REPLY_TOKENS,
    "near_copies": False,
}
ONE_STEP: dict[str, Any] = {"steps": 1, "problems": 1, "group_size": 2, "lora_rank": 16, "learning_rate": 1e-4}


def seconds(work: Callable[..., Any], *values: Any, **named: Any) -> float:
    start = time.perf_counter()
    work(*values, **named)
    return time.perf_counter() - start


def execute(*words: object) -> float:
    """Run a program to its end, and return its peak memory in megabytes."""
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(list(map(str, words)), stdout=log, stderr=log)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        if process.returncode:
            log.seek(0)
            raise SystemExit(f"{words} failed:\n{log.read().decode(errors='replace')}")
    return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def flags(settings: dict[str, Any]) -> list[str]:
    return [word for name, value in settings.items() for word in ("--set", f"{name}={value}")]


def saved(path: Path, rows: Iterable[dict[str, Any]]) -> str:
    write_jsonl(path, rows)
    return str(path)


def questions(numbers: Iterable[int], words: int) -> list[dict[str, Any]]:
    return [{"question": text_of(number, words), "answer": "7"} for number in numbers]


def small_model(folder: Path, width: int, layers: int, tokenizer: str | None = None, window: int | None = None) -> str:
    """A random Qwen2, which takes the same fast paths as SmolLM2. Without `tokenizer` it has a vocabulary of 512."""
    import torch
    import transformers
    from grpo_recipes.common.scoring.tiny_model import build_processor
    from grpo_recipes.common.stages import TinyModel

    if tokenizer:
        processor = transformers.AutoTokenizer.from_pretrained(tokenizer)
    else:
        processor = build_processor([f"{word} {word}" for word in WORDS], TinyModel(lambda _: [], 0, vocabulary=512))
    config = transformers.Qwen2Config(
        vocab_size=len(processor),
        hidden_size=width,
        intermediate_size=width * 8 // 3,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        num_key_value_heads=width // 192,
        tie_word_embeddings=True,
        use_sliding_window=bool(window),
        sliding_window=window,
        max_window_layers=0,
        eos_token_id=processor.eos_token_id,
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)
