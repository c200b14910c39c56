"""A transformers model as the samplers and scorers use it."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method

from ..data.images import Picture
from ..samples import Prompt
from .chat import Chat

T = TypeVar("T")
FEATURE_CACHE_VALUES = 2**28


def vision_parameters(model: Any) -> list[torch.nn.Parameter]:
    """The vision tower and its connector: all that is neither the text decoder nor the head."""
    text = {id(p) for part in (model.get_decoder(), model.get_output_embeddings()) for p in part.parameters()}
    return [parameter for parameter in model.parameters() if id(parameter) not in text]


def padded_inputs(
    model: Any, chat: Chat, rows: Sequence[tuple[Prompt, list[int]]], left: bool = False
) -> dict[str, Any]:
    """An ordinary batch for the model's own `forward`: each row a prompt and what follows it."""
    sequences = [[*prompt.ids, *as_input(chat, ids)] for prompt, ids in rows]
    ids = torch.full((len(rows), max(map(len, sequences))), chat.pad_id)
    mask = torch.zeros_like(ids)
    for row, sequence in enumerate(sequences):
        span = slice(-len(sequence), None) if left else slice(len(sequence))
        ids[row, span], mask[row, span] = torch.tensor(sequence), 1
    inputs = {"input_ids": ids, "attention_mask": mask}
    if any(prompt.pictures for prompt, _ in rows):
        inputs |= chat.pixels([prompt.pictures for prompt, _ in rows])
        for name in {"mm_token_type_ids", "token_type_ids"} & set(inspect.signature(model.forward).parameters):
            inputs[name] = (ids == model.config.image_token_id).long()
    return inputs


def as_input(chat: Chat, ids: list[int]) -> list[int]:
    """Generated ids as the model reads them back. A placeholder with no image behind it reads as padding."""
    return [chat.pad_id if token in chat.visual_ids else token for token in ids] if chat.visual_ids else ids


def _patches(config: Any) -> int:
    vision = getattr(config, "vision_config", None)
    side, patch = getattr(vision, "image_size", None), getattr(vision, "patch_size", None)
    return (side // patch) ** 2 if side and patch else 1024


class Network:
    def __init__(self, module: Any, chat: Chat, bfloat16: bool = False) -> None:
        self.module, self.chat, self.bfloat16 = module, chat, bfloat16
        self.base = module.get_base_model() if hasattr(module, "get_base_model") else module
        self.decoder = self.base.get_decoder()
        self.shares = False
        """Whether prompts are computed once. `probe.enable_sharing` decides."""
        self.trains_vision = any(p.requires_grad for p in vision_parameters(self.base))
        self.image_cost = _patches(self.base.config) if self.trains_vision else 0
        """What an image adds to a pack, in tokens: a trained tower keeps activations for every patch."""
        self._features: dict[Picture, tuple[Tensor, Tensor | None]] = {}

    @property
    def device(self) -> torch.device:
        return self.base.device

    @property
    def sharded(self) -> bool:
        return isinstance(self.module, FSDPModule)

    def autocast(self) -> AbstractContextManager:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16)

    def run(self, forward: Callable[[], T]) -> T:
        """Run `forward` as the model's own forward pass, which is where FSDP gathers its weights."""
        with self.autocast():
            if not self.sharded:
                return forward()
            if not hasattr(self.module, "run_inside"):
                self.module.run_inside = MethodType(lambda _, function: function(), self.module)
                register_fsdp_forward_method(self.module, "run_inside")
            result = self.module.run_inside(forward)
        if not torch.is_grad_enabled():  # Some units stay gathered for a backward pass that will not come.
            for module in self.module.modules():
                if isinstance(module, FSDPModule):
                    module.reshard()
        return result

    def hidden(self, embeddings: Tensor, positions: Tensor, shared_prefix: Any) -> Tensor:
        """The decoder's output for one unpadded row of tokens."""
        return self.decoder(
            inputs_embeds=embeddings[None],
            position_ids=positions[..., None, :],
            attention_mask=embeddings.new_empty(1, 1, 0, 0),  # A 4-D mask stops the model building one.
            use_cache=False,
            shared_prefix=shared_prefix,
        ).last_hidden_state[0]

    def embed(self, ids: list[int], prompts: Sequence[Prompt] = ()) -> Tensor:
        """Token embeddings, with the images of `prompts` in their placeholders."""
        tokens = torch.tensor(ids, device=self.device)
        embeddings = self.base.get_input_embeddings()(tokens)
        if pictures := [picture for prompt in prompts for picture in prompt.pictures]:
            encoded = {picture: self._encode(picture)[0] for picture in dict.fromkeys(pictures)}
            features = torch.cat([encoded[picture] for picture in pictures]).to(embeddings.dtype)
            places = (tokens == self.base.config.image_token_id).nonzero()[:, 0]
            embeddings = embeddings.index_copy(0, places, features)
        return embeddings

    def positions(self, prompt: Prompt) -> Tensor:
        """Rotary positions: [length], or [3, length] for models that place image tokens on a grid."""
        plain = torch.arange(len(prompt.ids))
        if not hasattr(self.base.base_model, "get_rope_index"):
            return plain
        if not prompt.pictures:
            return plain.expand(3, -1)
        ids = torch.tensor([prompt.ids])
        grids = [self._grid(picture) for picture in prompt.pictures]
        kinds = (ids == self.base.config.image_token_id).int()
        return self.base.base_model.get_rope_index(ids, kinds, image_grid_thw=torch.cat(grids))[0][:, 0]

    def weights_changed(self) -> None:
        if self.trains_vision:
            self._features.clear()

    def _grid(self, picture: Picture) -> Tensor:
        grid = self._features.get(picture, (None, None))[1]
        return self.chat.pixels([[picture]])["image_grid_thw"] if grid is None else grid

    def _encode(self, picture: Picture) -> tuple[Tensor, Tensor | None]:
        needs_graph = self.trains_vision and torch.is_grad_enabled()
        if picture in self._features and not needs_graph:
            return self._features[picture]
        pixels = self.chat.pixels([[picture]])
        with torch.set_grad_enabled(needs_graph):
            output = self.base.get_image_features(**{k: v.to(self.device) for k, v in pixels.items()})
        features = torch.cat([part.flatten(0, -2) for part in output.pooler_output])
        encoded = features, pixels.get("image_grid_thw")
        if not needs_graph:
            self._features[picture] = encoded
            while len(self._features) > max(1, min(4096, FEATURE_CACHE_VALUES // features.numel())):
                del self._features[next(iter(self._features))]
        return encoded
