"""The policies of a run: one model, an adapter for each on one base, or a full model for each."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from ..scoring.frozen import FrozenScorer
from ..scoring.network import Network
from ..settings import Settings
from ..system import world
from ..system.errors import UserError
from ..system.files import write_json
from ..text.chat import Chat
from ..weights.integrity import load_adapter
from ..weights.loading import (
    device,
    load_base,
    load_chat,
    load_model,
    load_reference,
    lora_config,
    shard_frozen,
    uses_bfloat16,
)
from ..weights.locating import ADAPTER_CONFIG, BASE_MARK, is_adapter, policy_folders
from ..weights.quantizing import is_quantized
from .probe import enable_sharing
from .probe_cache import probe_once

PROBED_LAYERS = 4


class Policies:
    def __init__(self, networks: dict[str, Network], trained: list[str]) -> None:
        self.networks, self.trained = networks, trained
        self.first = next(iter(networks.values()))
        self.adapters = self.first.module is not self.first.base
        self.reference_network: Network | None = None
        """The frozen starting model, when all weights are trained. With adapters the base model serves."""
        self.load_reference: Callable[[], Any] | None = None
        self.teacher: FrozenScorer | None = None
        for name in networks:
            if name not in trained:
                for parameter in self._parameters_of(name):
                    parameter.requires_grad_(False)
        self._unfreeze()

    @classmethod
    def load(
        cls,
        source: str,
        chat: Chat,
        settings: Settings,
        wanted: dict[str, bool],
        training: bool = False,
        host: bool = False,
    ) -> "Policies":
        """The `wanted` policies, each from its own subfolder of `source` if there is one.

        `host` keeps them off the GPU, for an engine that has its own copy.
        """
        folders = policy_folders(source)
        if folders and (missing := [name for name in wanted if name not in folders]):
            raise UserError(
                f"{source} holds the policies {', '.join(folders)}, but these settings need {', '.join(missing)}. "
                "Use the settings that it was trained with, or name one subfolder as the model."
            )
        sources = {name: str(folders.get(name, source)) for name in wanted}
        first, *others = wanted
        if training and settings.lora_rank:
            if folders:
                raise UserError(f"{source} holds several policies. Set lora_rank=0, or name one subfolder.")
            from peft import get_peft_model

            base = load_model(source, settings, frozen=True)
            torch.manual_seed(settings.seed)
            config = lora_config(base, settings.lora_rank, settings.lora_alpha, settings.lora_experts)
            model = get_peft_model(base, config, first)
            for name in others:
                model.add_adapter(name, copy.deepcopy(model.peft_config[first]))
            modules = dict.fromkeys(wanted, model)
        elif not training and is_adapter(sources[first]):
            model = load_base(sources[first], settings)
            for name in wanted:
                model = load_adapter(model, sources[name], name)
            modules = dict.fromkeys(wanted, model)
        elif training or folders:
            modules = {name: load_model(path, settings, not training, host) for name, path in sources.items()}
        else:
            modules = dict.fromkeys(wanted, load_model(source, settings, frozen=True, host=host))

        for module in () if host or (training and world.sharded()) else modules.values():
            module.to(device())
        networks = {module: Network(module, chat, uses_bfloat16(settings)) for module in modules.values()}
        for network in networks.values() if settings.fast and not host else ():
            probe_once(network, training, probe_trained if training else enable_sharing)
        trained = [name for name, trains in wanted.items() if trains and training]
        policies = cls({name: networks[module] for name, module in modules.items()}, trained)
        policies.load_reference = lambda: load_reference(sources[first], settings)
        return policies

    @property
    def distinct(self) -> list[Network]:
        return list(dict.fromkeys(self.networks.values()))

    def use(self, name: str) -> Network:
        """The policy's network. Its adapter stays active until the next call, so also through backward."""
        network = self.networks[name]
        if self.adapters and network.module.active_adapter != name:
            network.module.set_adapter(name)
            self._unfreeze()
        return network

    @contextmanager
    def reference(self) -> Iterator[Network]:
        """The model that the stage started from. A full one is loaded when a loss term first needs it."""
        if self.reference_network is None and not self.adapters and self.load_reference:
            self.set_reference(self.load_reference())
        if self.reference_network is not None:
            yield self.reference_network
        else:
            with self.first.module.disable_adapter():
                self._unfreeze()  # FSDP notes in its first pass which weights are trained, and this may be that pass.
                yield self.first
            self._unfreeze()

    def set_reference(self, module: Any) -> None:
        self.reference_network = self.first.twin(module.requires_grad_(False))

    def parameters(self, name: str) -> list[torch.nn.Parameter]:
        """What the optimiser changes for one policy."""
        return [parameter for parameter in self._parameters_of(name) if parameter.requires_grad]

    def _parameters_of(self, name: str) -> list[torch.nn.Parameter]:
        named = self.networks[name].module.named_parameters()
        return [p for path, p in named if not self.adapters or ("lora_" in path and f".{name}." in path)]

    def _unfreeze(self) -> None:
        """PEFT makes the active adapter the only trainable one. Here that is decided by `trained`."""
        for name in self.networks if self.adapters else ():
            for parameter in self._parameters_of(name):
                parameter.requires_grad_(name in self.trained)

    def save(self, folder: Path) -> None:
        """Save each policy in a subfolder."""
        if self.adapters:
            self.first.module.save_pretrained(folder)
        else:
            for name, network in self.networks.items():
                network.module.save_pretrained(folder / name)
                network.chat.processor.save_pretrained(folder / name)

    def mark_base(self, folder: Path) -> None:
        """Note beside each saved adapter that it goes on 4-bit weights, if it does."""
        for config in folder.rglob(ADAPTER_CONFIG) if is_quantized(self.first.base) else ():
            write_json(config.with_name(BASE_MARK), {"quantize": "4bit"})

    def restore(self, folder: Path, settings: Settings) -> None:
        """Read what `save` wrote back into the same parameters."""
        for name, network in self.networks.items():
            if self.adapters:
                load_adapter(network.module, folder / name, name, trainable=True)
            else:
                network.module.load_state_dict(load_model(str(folder / name), settings, host=True).state_dict())
        self._unfreeze()

    def copy(self) -> "Policies":
        """An independent copy to sample from. Must be made before the weights are sharded."""
        twins = {n: n.twin(copy.deepcopy(n.module).to(device())) for n in self.distinct}
        return Policies({name: twins[network] for name, network in self.networks.items()}, self.trained)

    @torch.no_grad()
    def copy_weights_from(self, source: "Policies") -> None:
        for network, other in zip(self.distinct, source.distinct, strict=True):
            for target, weight in zip(network.module.parameters(), other.module.parameters(), strict=True):
                target.copy_(weight.full_tensor() if isinstance(weight, DTensor) else weight)
            network.weights_changed()


def load_teacher(source: str, student: Chat, settings: Settings, policies: Iterable[str]) -> FrozenScorer:
    """A frozen teacher for each policy: the same one for all, unless `source` holds several. It is never quantised."""
    settings, chat = settings.model_copy(update={"quantize": None}), load_chat(source, settings)
    if not world.sharded():
        teachers = Policies.load(source, chat, settings, dict.fromkeys(policies, False))
        return FrozenScorer(lambda name: nullcontext(teachers.use(name)), student)
    network = Network(load_model(source, settings, frozen=True).requires_grad_(False), chat, uses_bfloat16(settings))
    if settings.fast:
        probe_trained(network)
    shard_frozen(network.module, network.decoder.layers, network.bfloat16)  # Only now: the probe needs whole layers.
    return FrozenScorer(lambda _: nullcontext(network), student)


def probe_trained(network: Network) -> None:
    """`enable_sharing` for a model that will be trained. Under FSDP, only its first layers visit the GPU for it."""
    if not world.sharded():
        enable_sharing(network, training=True)
        return
    layers = network.decoder.layers
    network.decoder.layers = layers[:PROBED_LAYERS]
    short = copy.deepcopy(network.module)
    network.decoder.layers = layers
    twin = Network(short.to(device()), network.chat, network.bfloat16)
    enable_sharing(twin, training=True)
    network.shares, network.shares_images = twin.shares, twin.shares_images
