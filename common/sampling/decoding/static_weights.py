"""The weights that a CUDA graph reads. They stay at fixed addresses, and `refresh` updates them in place."""

from collections.abc import Callable
from functools import partial
from itertools import chain

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.gpu import rowwise
from ...kernels.linear import Product
from ...scoring.fused import PackedLayer
from ...scoring.network import Network
from ...scoring.projections import Linear, Projection, standard_layers


class StaticWeights:
    """The weights of the policy that is active during `refresh`.

    A weight that is stored in the compute dtype is read in place, and any other from a copy in that dtype.
    Adapters stay separate, since merging them into bfloat16 would round a small update away.
    """

    def __init__(self, network: Network) -> None:
        self.network = network
        self.dtype = torch.bfloat16 if network.bfloat16 else network.base.get_output_embeddings().weight.dtype
        self.forwards: dict[torch.nn.Module, Callable[..., Tensor]] = {}
        self._copies: list[tuple[Tensor, Callable[[], Tensor]]] = []
        self._addresses: list[int] = []

    def refresh(self) -> bool:
        """Returns whether anything has moved, as after `model.to`, so that the graphs must be captured again."""
        module = self.network.module
        addresses = [tensor.data_ptr() for tensor in chain(module.parameters(), module.buffers())]
        moved, self._addresses = addresses != self._addresses, addresses
        if moved:
            self._build()
        else:
            for copy, source in self._copies:
                copy.copy_(source())
        return moved

    def _build(self) -> None:
        decoder, self.forwards, self._copies = self.network.decoder, {}, []
        fused = standard_layers(decoder)
        for layer, projections in fused.items():
            products = [self._product(projection) for projection in projections]
            self.forwards[layer] = PackedLayer(layer, projections, products, rowwise)
            for name in ("q_norm", "k_norm"):
                if norm := getattr(layer.self_attn, name, None):
                    self.forwards[norm] = partial(rowwise.norm, gain=norm.weight, epsilon=norm.variance_epsilon)
        done = {module for layer in fused for module in layer.modules()}
        for linear in (self.network.base.get_output_embeddings(), *decoder.modules()):
            if type(linear) is torch.nn.Linear and linear not in done and linear.weight.dtype != self.dtype:
                self.forwards[linear] = self._product(Projection(Linear(linear.weight, linear.bias)))

    def _copy(self, source: Callable[[], Tensor]) -> Tensor:
        self._copies.append((copy := source().to(self.dtype), source))
        return copy

    def _product(self, projection: Projection) -> Product:
        dtype, parts = self.dtype, [(linear.weight, linear.bias) for linear in projection.linears]
        if projection.weights[0].dtype != dtype:
            biases = [bias for _, bias in parts if bias is not None]
            weight = self._copy(partial(torch.cat, projection.weights))
            parts = [(weight, self._copy(partial(torch.cat, biases)) if biases else None)]
        adapter = [self._copy(projection.a), self._copy(projection.b)] if projection.adapters else []

        def product(x: Tensor) -> Tensor:
            rows = x.to(dtype).flatten(0, -2)
            outputs = [F.linear(rows, weight, bias) for weight, bias in parts]
            y = torch.cat(outputs, 1) if outputs[1:] else outputs[0]
            if adapter:
                y.addmm_(F.linear(rows, adapter[0]), adapter[1].T)
            return y.unflatten(0, x.shape[:-1])

        return product
