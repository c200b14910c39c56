"""Texts → vectors of unit length, for Remap."""

import re
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

import numpy as np

from ...common.system.errors import UserError, first_line, require
from ...common.system.progress import counting
from .config import DemonstrationSettings

Embed = Callable[[Sequence[str]], np.ndarray]
NGRAMS = "builtin:ngrams"
DIMENSIONS = 1024
_CHUNK = 2048
_NEEDS = ("sentence_transformers", "embeddings", f"demonstrations.embedder, unless it is {NGRAMS},")


def ngram_vectors(texts: Sequence[str]) -> np.ndarray:
    """Hashed sets of four-letter pieces of words. Texts are close when they share words or stems."""
    vectors = np.zeros((len(texts), DIMENSIONS), np.float32)
    for vector, text in zip(vectors, texts, strict=True):
        words = [f" {word} " for word in re.findall(r"\w+", text.casefold())]
        for piece in {word[i : i + 4] for word in words for i in range(max(1, len(word) - 3))}:
            code = zlib.crc32(piece.encode())
            vector[code % DIMENSIONS] += 1 if code >> 31 else -1
        vector /= np.linalg.norm(vector) or 1
    return vectors


def check_embedder(settings: DemonstrationSettings) -> None:
    if settings.embedder != NGRAMS and find_spec(_NEEDS[0]) is None:
        require(*_NEEDS)


def as_gte(name: str) -> dict[str, Any]:
    """The config entries under which transformers' GTE runs a model of the type `new`, such as the paper's.

    That type's own code needs xformers. Its NTK scaling by f is linear scaling by f^(2/d), over f times the base.
    This is tested on a small random model of that layout, and not on the real weights.
    """
    from transformers import PreTrainedConfig

    config: dict[str, Any] = {}
    with suppress(OSError):  # sentence-transformers also takes names that transformers does not.
        config = PreTrainedConfig.get_config_dict(name)[0]
    if config.get("model_type") != "new":
        return {}
    scale = (config.get("rope_scaling") or {}).get("factor", 1.0)
    head = config["hidden_size"] / config["num_attention_heads"]
    rope = {"rope_type": "linear", "rope_theta": float(config["rope_theta"] * scale), "factor": scale ** (2 / head)}
    return {"model_type": "gte", "rope_parameters": rope}


def load_embedder(settings: DemonstrationSettings) -> Embed:
    if settings.embedder == NGRAMS:
        return ngram_vectors
    library = require(*_NEEDS)
    from transformers import PreTrainedModel

    from ...common.weights.integrity import check_finite, check_loaded
    from ...common.weights.locating import check_files, local_folder

    check_files(local_folder(settings.embedder))
    try:
        model = library.SentenceTransformer(
            settings.embedder,
            trust_remote_code=settings.embedder_remote_code,
            model_kwargs={"use_safetensors": True},
            config_kwargs={} if settings.embedder_remote_code else as_gte(settings.embedder),
        )
    except Exception as error:  # The Hub client's errors share no base class.
        raise UserError(
            f"Cannot load the embedder '{settings.embedder}' ({first_line(error)}). Set demonstrations.embedder "
            f"to a sentence-transformers model with safetensors that you can reach, or to {NGRAMS}."
        ) from error
    if encoder := next((part for part in model.modules() if isinstance(part, PreTrainedModel)), None):
        check_loaded(encoder, settings.embedder)
    check_finite(model, f"The embedder '{settings.embedder}'")

    def embed(texts: Sequence[str]) -> np.ndarray:
        places = {text: i for i, text in enumerate(dict.fromkeys(texts))}
        distinct, parts = list(places), []
        with counting("embedding", len(distinct)) as advance:
            for start in range(0, len(distinct), _CHUNK):
                chunk = distinct[start : start + _CHUNK]
                parts.append(model.encode(chunk, normalize_embeddings=True, show_progress_bar=False))
                advance(_CHUNK)
        return np.concatenate(parts, dtype=np.float32)[[places[text] for text in texts]]

    return embed
