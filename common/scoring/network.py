"""A transformers model as the samplers and scorers use it."""

import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import MethodType
from typing import Any, TypeVar

import numpy as np
import psutil
import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method

from ..kernels import matmul
from ..kernels.vocabulary import Finish
from ..samples import Prompt, Sample
from ..text.chat import Chat
from .fused import Frozen, fused_layers, standard_layers
from .reuse import Recall, Reuse
from .tree.layout import Path, Tree
from .tree.recurrent import mixers_of
from .tree.switch import cover_recomputation, on_tree, replaced
from .vision import Vision, patches

T = TypeVar("T")
REUSED_BYTES, REUSED_SHARE = 2**31, 1 / 8
"""The most that a CPU keeps of a rollout's products for the update, and the most as a share of its memory."""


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


class Network:
    def __init__(self, module: Any, chat: Chat, bfloat16: bool = False) -> None:
        self.module, self.chat, self.bfloat16 = module, chat, bfloat16
        self.base = module.get_base_model() if hasattr(module, "get_base_model") else module
        self.decoder = self.base.get_decoder()
        self.shares = False
        """Whether it runs on the token tree. `probe.enable_sharing` decides."""
        self.shares_images = True
        """Whether prompts with images do too."""
        self.suppressed: set[int] = set()
        """Tokens that are never drawn, besides the visual ones."""
        self.finish = Finish.of(self.base.config.get_text_config())
        self.reuse: Reuse | None = None
        self.frozen_products: Frozen = {}
        self.mixers = mixers_of(self.decoder)
        cover_recomputation(self.decoder)
        for part in self.base.modules():
            # Outside training, bitsandbytes would repack a 4-bit weight into a form that has no backward pass.
            if hasattr(part, "support_avx512bf16_for_cpu"):
                part.support_avx512bf16_for_cpu = False
        self.vision = Vision(self.base, chat)
        self.trains_vision = self.vision.trained
        self.image_cost = patches(self.base.config) if self.trains_vision else 0
        """What an image adds to a pack, in tokens: a trained tower keeps activations for every patch."""

    def twin(self, module: Any) -> "Network":
        """A network for another model of the same kind, on the path that this one takes."""
        twin = Network(module, self.chat, self.bfloat16)
        twin.shares, twin.shares_images = self.shares, self.shares_images
        return twin

    def takes(self, prompts: Iterable[Prompt]) -> bool:
        """Whether these run on the token tree."""
        return self.shares and (self.shares_images or not any(prompt.pictures for prompt in prompts))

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

    def on_tree(self, shared_prefix: Any) -> AbstractContextManager:
        return on_tree(self.decoder.config, self.mixers, shared_prefix)

    def decode(self, positions: Tensor, shared_prefix: Any, **inputs: Any) -> Any:
        """The decoder's output for one unpadded row of tokens. Runs inside `on_tree`."""
        return self.decoder(
            position_ids=positions[..., None, :],
            attention_mask=positions.new_empty(1, 1, 0, 0),  # A 4-D mask stops the model building one.
            use_cache=False,
            shared_prefix=shared_prefix,
            **inputs,
        )

    def logits(self, hidden: Tensor) -> Tensor:
        return self.finish(self.base.get_output_embeddings()(hidden).float())

    def paths(self, samples: Sequence[Sample], last: bool = False) -> list[Path]:
        """What the decoder reads to predict each sample: all but its last token, unless `last`."""
        prompts = {prompt: self.vision.path(prompt) for prompt in {sample.prompt for sample in samples}}
        return [prompts[s.prompt].extended(as_input(self.chat, s.ids if last else s.ids[:-1])) for s in samples]

    def read(self, tree: Tree, attention: Any, **options: Any) -> Any:
        """The decoder's output for the new places of the tree."""
        keys = np.concatenate([run.path.keys[run.start :] for run in tree.runs])
        positions = np.concatenate([run.path.positions[..., run.start :] for run in tree.runs], axis=-1)
        visual = keys < 0
        ids = torch.from_numpy(np.where(visual, self.chat.pad_id, keys)).to(self.device)
        inputs: dict[str, Any] = {"input_ids": ids[None]}
        if visual.any():
            embeddings = self.base.get_input_embeddings()(ids)
            features, *deeper = self._features(tree).to(embeddings.dtype).unbind(1)
            places = torch.from_numpy(np.flatnonzero(visual)).to(self.device)
            inputs = {"inputs_embeds": embeddings.index_copy(0, places, features)[None]}
            if deeper:
                inputs |= {"visual_pos_masks": torch.from_numpy(visual)[None], "deepstack_visual_embeds": deeper}
        reuse = self.reuse if torch.is_grad_enabled() else None
        recall = Recall(reuse, tree) if reuse and reuse.owner == self.weights_mark() else None
        with self.on_tree(attention), replaced({} if self.sharded else fused_layers(self.decoder, recall)):
            return self.decode(torch.from_numpy(positions).to(self.device), attention, **inputs, **options)

    def weights_mark(self) -> Hashable:
        """Differs under another adapter, and after an optimiser's step, even one that `weights_changed` missed."""
        adapters = tuple(
            id(own.adapter[0]) for layer in standard_layers(self.decoder).values() for own in layer if own.adapter
        )
        return adapters, torch.cat(
            [p.detach().flatten()[:16].float() for p in self.module.parameters()]
        ).numpy().tobytes()

    def weights_changed(self) -> None:
        self.vision.features.clear()
        self.vision.graphs.clear()
        self.reuse = None

    @contextmanager
    def before_update(self, pack_tokens: int) -> Iterator[None]:
        """Wraps a rollout. A CPU keeps of its forward pass what the update would compute again.

        That is the decoder's products, and in float32 a trained tower's activations for as many images as a pack holds.
        """
        spares_memory = self.sharded or self.base.is_gradient_checkpointing
        keeps = self.device.type == "cpu" and not spares_memory
        weights = [own.weight for layer in standard_layers(self.decoder).values() for own in layer] if keeps else []
        if weights and weights[-1].numel() >= matmul.SMALLEST:
            room = min(REUSED_BYTES, psutil.virtual_memory().total * REUSED_SHARE)
            self.reuse = Reuse(int(room / sum(len(weight) * weight.itemsize for weight in weights)))
        with self.vision.keeping(
            pack_tokens // self.image_cost if keeps and self.trains_vision and not self.bfloat16 else 0
        ):
            yield

    def _features(self, tree: Tree) -> Tensor:
        """Those of the tree's new image tokens, in order."""
        wanted = [
            (picture, len(places), slice(*np.searchsorted(places, (run.start, len(run.path)))))
            for run in tree.runs
            for picture, places in run.path.images
            if places[-1] >= run.start
        ]
        encoded = self.vision.encode({picture: tokens for picture, tokens, _ in wanted})
        return torch.cat([encoded[picture][part] for picture, _, part in wanted])
