"""A transformers model as the samplers and scorers use it."""

import inspect
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import chain
from types import MethodType
from typing import Any, TypeVar

import numpy as np
import psutil
import torch
import xxhash
from torch import Tensor

from ..kernels import matmul
from ..kernels.linear import Product
from ..kernels.vocabulary import LogitTransform
from ..samples import Prompt, Sample
from ..text.chat import Chat
from .fused import fused_layers
from .projection_cache import CachedProjections, ProjectionCache
from .projections import Projection, other_linears, standard_layers
from .tree.interface import SharedPrefix
from .tree.layout import TokenPath, TokenTree
from .tree.recurrent import find_recurrent_layers
from .tree.switch import on_tree, replaced, support_checkpointing, temporarily
from .vision import Vision, patches

T = TypeVar("T")
CACHE_BYTES, CACHE_SHARE = 2**31, 1 / 8
"""Limits on the `ProjectionCache`: in bytes, and as a share of the machine's memory."""


def padded_inputs(
    model: Any, chat: Chat, rows: Sequence[tuple[Prompt, list[int]]], left: bool = False
) -> dict[str, Any]:
    """A padded batch for the model's stock `forward`. Each row is a prompt and the ids that follow it."""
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
    """Generated ids as model input. An image placeholder that has no image is replaced by padding."""
    return [chat.pad_id if token in chat.visual_ids else token for token in ids] if chat.visual_ids else ids


class Network:
    def __init__(self, module: Any, chat: Chat, bfloat16: bool = False) -> None:
        self.module, self.chat, self.bfloat16 = module, chat, bfloat16
        self.base = module.get_base_model() if hasattr(module, "get_base_model") else module
        self.decoder = self.base.get_decoder()
        self.shares = False
        """Whether it shares prefixes by running on the token tree. `probe.enable_sharing` decides."""
        self.shares_images = True
        """Whether prompts with images do too."""
        self.suppressed: set[int] = set()
        """Tokens that are never sampled, besides the image tokens."""
        self.logit_transform = LogitTransform.of(self.base.config.get_text_config())
        self.proj_cache: ProjectionCache | None = None
        self.frozen_products: dict[Hashable, dict[Any, Product]] = {}
        """The sampler's repacked copies of frozen weights, under those weights' checksum."""
        self.recurrent_layers = find_recurrent_layers(self.decoder)
        support_checkpointing(self.decoder)
        for part in self.base.modules():
            # Outside training, bitsandbytes would repack a 4-bit weight into a form that has no backward pass.
            if hasattr(part, "support_avx512bf16_for_cpu"):
                part.support_avx512bf16_for_cpu = False
        self.vision = Vision(self.base, chat)
        self.trains_vision = self.vision.trained
        self.image_cost = patches(self.base.config) if self.trains_vision else 0
        """An image's cost in a pack, in tokens: a trained vision tower saves activations for every patch."""

    def twin(self, module: Any) -> "Network":
        """Wrap another model of the same architecture, with this one's prefix-sharing flags."""
        twin = Network(module, self.chat, self.bfloat16)
        twin.shares, twin.shares_images = self.shares, self.shares_images
        return twin

    def uses_tree(self, prompts: Iterable[Prompt]) -> bool:
        """Whether these prompts run on the token tree."""
        return self.shares and (self.shares_images or not any(prompt.pictures for prompt in prompts))

    @property
    def device(self) -> torch.device:
        return self.base.device

    @property
    def sharded(self) -> bool:
        return hasattr(self.module, "reshard")  # As an `FSDPModule` has, which is slow to import.

    def autocast(self) -> AbstractContextManager:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16)

    def run(self, forward: Callable[[], T]) -> T:
        """Run `forward` as the model's own forward pass, which is where FSDP gathers its weights."""
        if not self.sharded:
            with self.autocast():
                return forward()
        from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method

        with self.autocast():
            if not hasattr(self.module, "run_inside"):
                self.module.run_inside = MethodType(lambda _, function: function(), self.module)
                register_fsdp_forward_method(self.module, "run_inside")
            result = self.module.run_inside(forward)
        if not torch.is_grad_enabled():  # Some units stay gathered for a backward pass that will not come.
            for module in self.module.modules():
                if isinstance(module, FSDPModule):
                    module.reshard()
        return result

    def on_tree(self, shared_prefix: SharedPrefix) -> AbstractContextManager:
        return on_tree(self.decoder.config, self.recurrent_layers, shared_prefix)

    def decode(self, positions: Tensor, shared_prefix: SharedPrefix, **inputs: Any) -> Any:
        """The decoder's output for one unpadded row of tokens. Runs inside `on_tree`."""
        return self.decoder(
            position_ids=positions[..., None, :],
            attention_mask=positions.new_empty(1, 1, 0, 0),  # A 4-D mask stops the model building one.
            use_cache=False,
            shared_prefix=shared_prefix,
            **inputs,
        )

    def logits(self, hidden: Tensor) -> Tensor:
        return self.logit_transform(self.base.get_output_embeddings()(hidden).float())

    def paths(self, samples: Sequence[Sample], last: bool = False) -> list[TokenPath]:
        """The decoder's input for each sample: all but its last token, unless `last`."""
        prompts = {prompt: self.vision.path(prompt) for prompt in {sample.prompt for sample in samples}}
        return [prompts[s.prompt].extended(as_input(self.chat, s.ids if last else s.ids[:-1])) for s in samples]

    def forward_tree(self, tree: TokenTree, attention: SharedPrefix, **options: Any) -> Any:
        """The decoder's output for the tree's new tokens."""
        keys = np.concatenate([run.path.keys[run.start :] for run in tree.runs])
        positions = np.concatenate([run.path.positions[..., run.start :] for run in tree.runs], axis=-1)
        visual = keys < 0
        ids = torch.from_numpy(np.where(visual, self.chat.pad_id, keys)).to(self.device)
        inputs: dict[str, Any] = {"input_ids": ids[None]}
        if visual.any():
            embeddings = self.base.get_input_embeddings()(ids)
            features, *deeper = self._features(tree).to(embeddings.dtype).unbind(1)
            indices = torch.from_numpy(np.flatnonzero(visual)).to(self.device)
            inputs = {"inputs_embeds": embeddings.index_copy(0, indices, features)[None]}
            if deeper:
                inputs |= {"visual_pos_masks": torch.from_numpy(visual)[None], "deepstack_visual_embeds": deeper}
        cache = self.proj_cache if torch.is_grad_enabled() else None
        cached = CachedProjections(cache, tree) if cache and cache.weights == self.weights_version() else None
        with self.on_tree(attention), replaced({} if self.sharded else fused_layers(self.decoder, cached)):
            return self.decode(torch.from_numpy(positions).to(self.device), attention, **inputs, **options)

    def _projections(self) -> list[Projection]:
        layers = standard_layers(self.decoder)
        return [*chain.from_iterable(layers.values()), *other_linears(self.decoder, layers).values()]

    def _has_noise(self) -> bool:
        """Whether training adds dropout or other noise, which sampling does not."""
        rates = [rate for name, rate in vars(self.decoder.config).items() if re.search("drop|jitter", name)]
        return any(rates) or any(part.p for part in self.decoder.modules() if isinstance(part, torch.nn.Dropout))

    def _checksum(self, trained: bool) -> int:
        """Of every byte of the trained weights, or of the frozen ones. It takes as long as two decoding steps."""
        checksum = xxhash.xxh3_128()
        for parameter in (p for p in self.module.parameters() if p.requires_grad == trained):
            checksum.update(parameter.detach().reshape(-1).view(torch.uint8).numpy())
        return checksum.intdigest()

    def weights_version(self) -> tuple[Hashable, ...]:
        """The checksums of the frozen and the trained weights, and the active adapters with their scales."""
        adapters = tuple((id(a), scale) for projection in self._projections() for a, _, scale in projection.adapters)
        return self._checksum(trained=False), self._checksum(trained=True), adapters

    def caches_for_sampling(self) -> tuple[dict[Any, Product], ProjectionCache | None]:
        """What a sampler of the present weights may use and fill. The projection cache goes to the first that asks."""
        cache = self.proj_cache if self.proj_cache and not self.proj_cache.weights else None
        if cache:
            cache.weights = self.weights_version()
        frozen = cache.weights[0] if cache else self._checksum(trained=False)
        self.frozen_products = {frozen: self.frozen_products.get(frozen, {})}
        return self.frozen_products[frozen], cache

    def weights_changed(self) -> None:
        self.vision.features.clear()
        self.vision.graphs.clear()
        self.proj_cache = None

    @contextmanager
    def before_update(self, pack_tokens: int) -> Iterator[None]:
        """Wrap a rollout, so that a CPU caches the results that the update's forward pass would recompute.

        Those are the projections' outputs and, in float32, a trained vision tower's activations for one pack's images.
        """
        spares_memory = self.sharded or self.base.is_gradient_checkpointing
        keeps = self.device.type == "cpu" and not spares_memory
        projections = self._projections() if keeps and not self._has_noise() else []
        if any(weight.numel() >= matmul.SMALLEST for projection in projections for weight in projection.weights):
            room = min(CACHE_BYTES, psutil.virtual_memory().total * CACHE_SHARE)
            self.proj_cache = ProjectionCache(int(room / sum(4 * projection.width for projection in projections)))
        images = pack_tokens // self.image_cost if keeps and self.trains_vision and not self.bfloat16 else 0
        with temporarily(self.vision, "graphs_wanted", images):
            yield

    def _features(self, tree: TokenTree) -> Tensor:
        """The vision features of the tree's new image tokens, in order."""
        wanted = [
            (picture, len(indices), slice(*np.searchsorted(indices, (run.start, len(run.path)))))
            for run in tree.runs
            for picture, indices in run.path.images
            if indices[-1] >= run.start
        ]
        encoded = self.vision.encode({picture: tokens for picture, tokens, _ in wanted})
        return torch.cat([encoded[picture][part] for picture, _, part in wanted])
