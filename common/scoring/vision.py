"""Images as decoder input: the positions of their tokens, and their features."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..kernels.activations import lean_activations
from ..kernels.linear import linear_forwards
from ..samples import Picture, Prompt, user
from ..text.chat import Chat
from ..weights.loading import vision_parameters
from .tree.layout import TokenPath, picture_key
from .tree.switch import replaced

FEATURE_CACHE_VALUES = 2**28
CPU_BATCH_TOKENS, GPU_BATCH_TOKENS = 512, 4096
"""The most image tokens in one no-grad pass of the vision tower."""


def patches(config: Any) -> int:
    vision = getattr(config, "vision_config", None)
    side, patch = getattr(vision, "image_size", None), getattr(vision, "patch_size", None)
    return (side // patch) ** 2 if side and patch else 1024


class Vision:
    def __init__(self, model: Any, chat: Chat) -> None:
        self.model, self.chat = model, chat
        self.trained = any(p.requires_grad for p in vision_parameters(model))
        self.on_grid = hasattr(model.base_model, "get_rope_index")
        """Whether a position has three coordinates, by which image tokens are placed on a grid."""
        self.features: dict[Picture, Tensor] = {}
        """Cached within a step only: rounding depends on an image's batch, and a resumed run must match."""
        self.graphs: dict[Picture, Tensor] = {}
        """Features computed during sampling with their autograd graph, each good for one backward pass."""
        self.graphs_wanted = 0
        """How many more images to encode as training would, so that the update need not encode them again."""
        self._pixels = lru_cache(maxsize=2)(lambda pictures: chat.pixels([pictures]))
        self._grid = lru_cache(maxsize=4096)(lambda picture: chat.pixels([[picture]])["image_grid_thw"])
        self._tokens = lru_cache(maxsize=4096)(
            lambda picture: chat.prompt([user(picture)]).ids.count(model.config.image_token_id)
        )

    def path(self, prompt: Prompt) -> TokenPath:
        keys, positions = np.array(prompt.ids, dtype=np.int64), np.arange(len(prompt.ids))
        if not prompt.pictures:
            return TokenPath(keys, np.tile(positions, (3, 1)) if self.on_grid else positions)
        visual = keys == self.model.config.image_token_id
        if self.on_grid:
            ids, kinds = torch.tensor(keys)[None], torch.tensor(visual)[None].int()
            grids = torch.cat([self._grid(picture) for picture in prompt.pictures])
            positions = self.model.base_model.get_rope_index(ids, kinds, image_grid_thw=grids)[0][:, 0].numpy()
        ends = np.cumsum([self._tokens(picture) for picture in prompt.pictures[:-1]], dtype=np.int64)
        images = tuple(zip(prompt.pictures, np.split(np.flatnonzero(visual), ends), strict=True))
        for picture, indices in images:
            keys[indices] = picture_key(picture)
        return TokenPath(keys, positions, images)

    def encode(self, tokens: dict[Picture, int]) -> dict[Picture, Tensor]:
        """Each image's features as [tokens, depths, hidden], given its number of tokens.

        Depth 0 replaces the placeholders. A model such as Qwen3-VL adds the others after its first layers.
        """
        pictures = sorted(tokens, key=lambda picture: picture.key)
        if self.trained and torch.is_grad_enabled():
            found = {picture: self.graphs.pop(picture) for picture in pictures if picture in self.graphs}
            rest = [picture for picture in pictures if picture not in found]
            return found | (self._run(rest, tokens) if rest else {})
        for picture in [picture for picture in pictures if picture not in self.features][: self.graphs_wanted]:
            self.graphs_wanted -= 1
            with torch.inference_mode(False), torch.enable_grad(), lean_activations(self.model.device):
                self.graphs |= self._run([picture], tokens)
                self.features[picture] = self.graphs[picture].detach()
        found = {picture: self.features[picture] for picture in pictures if picture in self.features}
        with torch.inference_mode(False), torch.no_grad():  # A backward pass may meet these features later.
            for batch in self._batches([picture for picture in pictures if picture not in found], tokens):
                found |= self._run(batch, tokens)
        self.features |= found
        excess = sum(x.numel() for x in self.features.values()) - FEATURE_CACHE_VALUES
        while excess > 0:
            excess -= self.features.pop(next(iter(self.features))).numel()
        return found

    def _batches(self, pictures: list[Picture], tokens: dict[Picture, int]) -> Iterator[list[Picture]]:
        most = CPU_BATCH_TOKENS if self.model.device.type == "cpu" else GPU_BATCH_TOKENS
        size = max(1, most // max(tokens.values()))
        return (pictures[start : start + size] for start in range(0, len(pictures), size))

    def _run(self, pictures: list[Picture], tokens: dict[Picture, int]) -> dict[Picture, Tensor]:
        pixels = {name: x.to(self.model.device) for name, x in self._pixels(tuple(pictures)).items()}
        recomputed = self.model.training and self.model.is_gradient_checkpointing  # Outside the block below.
        with replaced({} if recomputed else linear_forwards(list(self.model.modules()))):
            output = self.model.get_image_features(**pixels)
        depths = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        features = torch.stack([torch.cat([part.reshape(-1, part.shape[-1]) for part in parts]) for parts in depths], 1)
        return dict(zip(pictures, features.split([tokens[picture] for picture in pictures]), strict=True))
