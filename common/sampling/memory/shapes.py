"""A model's dimensions, from its configuration alone."""

from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from ...stages import TinyModel
from ...system.errors import UserError
from ...system.files import read_json
from ...weights.locating import model_files


@dataclass(frozen=True)
class Shape:
    hidden: int
    inner: int
    """The width of the feed-forward part that one token passes through."""
    layers: int
    queries: int
    """Attention heads × their size."""
    keys: int
    vocabulary: int
    tied: bool
    vision: int = 0
    """Parameters of the vision tower."""
    idle: int = 0
    """The total width of the experts that a token is not routed to."""

    @property
    def layer(self) -> int:
        return self.hidden * (2 * self.queries + 2 * self.keys + 3 * (self.inner + self.idle))

    @property
    def linear(self) -> int:
        """Parameters of the decoder's linear layers, which stacked experts are not."""
        return self.layers * (2 * self.hidden * (self.queries + self.keys) if self.idle else self.layer)

    @property
    def embeddings(self) -> int:
        return self.vocabulary * self.hidden * (1 if self.tied else 2)

    @property
    def parameters(self) -> int:
        return self.layers * self.layer + self.embeddings + self.vision

    @property
    def cache(self) -> int:
        """The number of values per token in the KV cache."""
        return 2 * self.layers * self.keys

    def adapter(self, rank: int) -> int:
        return self.layers * rank * (7 * self.hidden + 2 * self.queries + 2 * self.keys + 3 * self.inner)


def shape_of(config: dict[str, Any]) -> Shape | None:
    """None for a configuration that names its dimensions in another way than Llama's does."""
    text = config | (config.get("text_config") or {})
    try:
        heads, hidden = text["num_attention_heads"], text["hidden_size"]
        size = text.get("head_dim") or hidden // heads
        width = text.get("moe_intermediate_size") or text["intermediate_size"]
        experts = text.get("num_local_experts") or text.get("num_experts") or text.get("n_routed_experts") or 1
        active = min(experts, text.get("num_experts_per_tok") or 1)
        return Shape(
            hidden,
            int(width * active),
            text["num_hidden_layers"],
            heads * size,
            (text.get("num_key_value_heads") or heads) * size,
            text["vocab_size"],
            bool(text.get("tie_word_embeddings", True)),
            _tower(config.get("vision_config") or {}),
            width * (experts - active),
        )
    except (KeyError, TypeError):
        return None


def _tower(vision: dict[str, Any]) -> int:
    hidden, depth = vision.get("hidden_size", 0), vision.get("depth") or vision.get("num_hidden_layers", 0)
    matrices = 3 if vision.get("hidden_act") == "silu" else 2
    return depth * hidden * (4 * hidden + matrices * vision.get("intermediate_size", 4 * hidden))


def known_shape(model: str, folder: Path | None = None) -> Shape | None:
    """Read from the model's folder or from the `folder` of its downloaded files, or else from `PUBLISHED`."""
    file = (folder or Path(model)) / "config.json"
    return shape_of(read_json(file)) if model and file.is_file() else PUBLISHED.get(model.partition("@")[0])


def teacher_shape(model: str) -> Shape | None:
    """Of a Hub id, a folder, an adapter or a run."""
    files = model_files if Path(model).is_absolute() else _hub_files
    with suppress(UserError):  # A finished run no longer needs its teacher.
        return None if model == "tiny" else known_shape(model, files(model))
    return None


_hub_files = lru_cache(maxsize=8)(model_files)


def tiny_shape(spec: TinyModel) -> Shape:
    return Shape(spec.hidden, spec.hidden * 8 // 3, spec.layers, spec.hidden, spec.hidden, spec.vocabulary, True)


_QWEN_TOWER = 670_000_000
PUBLISHED = {
    "deepseek-ai/deepseek-math-7b-instruct": Shape(4096, 11008, 30, 4096, 4096, 102400, False),
    "HuggingFaceTB/SmolLM2-135M-Instruct": Shape(576, 1536, 30, 576, 192, 49152, True),
    "Qwen/Qwen2.5-0.5B-Instruct": Shape(896, 4864, 24, 896, 128, 151936, True),
    "Qwen/Qwen2.5-1.5B-Instruct": Shape(1536, 8960, 28, 1536, 256, 151936, True),
    "Qwen/Qwen2.5-Math-1.5B": Shape(1536, 8960, 28, 1536, 256, 151936, True),
    "Qwen/Qwen2.5-3B-Instruct": Shape(2048, 11008, 36, 2048, 256, 151936, True),
    "Qwen/Qwen2.5-7B-Instruct": Shape(3584, 18944, 28, 3584, 512, 152064, False),
    "Qwen/Qwen2.5-VL-3B-Instruct": Shape(2048, 11008, 36, 2048, 256, 151936, True, _QWEN_TOWER),
    "Qwen/Qwen2.5-VL-7B-Instruct": Shape(3584, 18944, 28, 3584, 512, 152064, False, _QWEN_TOWER),
    "Qwen/Qwen3-1.7B": Shape(2048, 6144, 28, 2048, 1024, 151936, True),
    "Qwen/Qwen3-4B-Instruct-2507": Shape(2560, 9728, 36, 4096, 1024, 151936, True),
    "Qwen/Qwen3-8B": Shape(4096, 12288, 36, 4096, 1024, 151936, False),
    "Qwen/Qwen3-14B": Shape(5120, 17408, 40, 5120, 1024, 151936, False),
}
"""The presets' models, for a dry run that cannot reach the Hub."""
