"""Routes the tensors that SGLang's models hand to a layer to the checked loader."""

import functools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from sglang.srt.eplb.expert_location import get_global_expert_location_metadata
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.quantization.fp8 import Fp8Config

from mxfp4_moe_plugin.adapter.parameters import ExpertParameters, attach_loader
from mxfp4_moe_plugin.adapter.reloading import NamedTensors
from mxfp4_moe_plugin.checkpoint import gpt_oss
from mxfp4_moe_plugin.checkpoint.encoding import Encoding
from mxfp4_moe_plugin.checkpoint.gpt_oss import Piece, Receiver, take_experts
from mxfp4_moe_plugin.checkpoint.loading import (
    PROJECTION_OF_SHARD,
    PROJECTIONS,
    ExpertLoader,
    Kind,
    Part,
    StoredLayer,
    kind_of,
)
from mxfp4_moe_plugin.checkpoint.requantize import ErrorMeter
from mxfp4_moe_plugin.sglang import internals

_PROJECTION_NAMES = {projection: f"{projection}_proj" for projection in PROJECTIONS}


def take_over_gpt_oss(model: Any, layers: list[FusedMoE]) -> None:
    """Leads its experts to our loader, around SGLang's, which slice them and write past it."""
    load = model.load_weights
    receivers = {layer.layer_name: layer.quant_method.loader.receiver for layer in layers}

    @functools.wraps(load)
    def load_weights(weights: NamedTensors, *args: Any, **kwargs: Any) -> None:
        # One at a time: it would gather all first, and streaming loaders reuse their buffers.
        for named in take_experts(weights, receivers):
            load([named], *args, **kwargs)

    model.load_weights = load_weights


def filter_weights(model: Any, see: Callable[[NamedTensors], NamedTensors]) -> None:
    """Has the model's own loader get what `see` makes of the tensors."""
    load = model.load_weights

    @functools.wraps(load)
    def load_weights(weights: NamedTensors, *args: Any, **kwargs: Any) -> None:
        load(see(weights), *args, **kwargs)

    model.load_weights = load_weights


def keep_mimos_scales(model: Any) -> None:
    """Its loader turns scales that are typed as bytes into float32, which our checks refuse."""

    def typed(name: str, tensor: torch.Tensor) -> tuple[str, torch.Tensor]:
        is_scale = ".mlp.experts." in name and name.endswith(".weight_scale")
        is_bytes = is_scale and tensor.dtype == torch.uint8
        return name, tensor.view(torch.float8_e8m0fnu) if is_bytes else tensor

    filter_weights(model, lambda weights: (typed(*named) for named in weights))


def stored_layer(
    layer: FusedMoE, hidden: int, intermediate: int, layout: str, encoding: Encoding
) -> StoredLayer:
    if layer.with_bias:  # `options` refuses all other models that have any
        return gpt_oss.stored_layer(layer.layer_name, hidden, intermediate, encoding)
    return StoredLayer(layer.layer_name, _PROJECTION_NAMES, hidden, intermediate, layout, encoding)


def receive_tensors(layer: FusedMoE, encoding: Encoding, take: Callable[[Piece], object]) -> None:
    """Gives the layer a parameter for each name that models look for, all leading to `take`."""

    def load(
        kind: Kind,
        param: torch.nn.Parameter,
        loaded_weight: torch.Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
    ) -> None:
        """Stands in for SGLang's weight loader, under its argument names."""
        take(Piece(expert_id, PROJECTION_OF_SHARD[shard_id], kind, loaded_weight))

    suffixes = {"weight", encoding.weight_suffix, "weight_scale"}
    # Models with that config use this name, or rename to it.
    if isinstance(layer.quant_config, Fp8Config) or hasattr(layer, "w13_weight_scale_inv"):
        suffixes.add("weight_scale_inv")
    for matrix in ("w13", "w2"):
        for suffix in sorted(suffixes):
            attach_loader(layer, f"{matrix}_{suffix}", functools.partial(load, kind_of(suffix)))
        if encoding.has_input_scale:  # the kernels scale inputs as they come
            attach_loader(layer, f"{matrix}_input_scale", lambda *args, **kwargs: None)


class Arrivals(ABC):
    """The first load must bring every expert. An update may bring any of them, each one whole.

    SGLang loads from many threads, so each expert has a loader and a lock of its own.
    """

    def __init__(self, layer: FusedMoE, stored: StoredLayer) -> None:
        self._layer, self._stored = layer, stored
        self._locks = [threading.Lock() for _ in range(layer.num_local_experts)]
        self._begun: dict[int, ExpertLoader] = {}
        self.needs_all = True

    @abstractmethod
    def take(self, piece: Piece) -> object: ...

    @contextmanager
    def loader_of(self, local: int, expert_id: int) -> Iterator[ExpertLoader]:
        with self._locks[local]:
            if local not in self._begun:
                self._begun[local] = self._make_loader(expert_id)
            yield self._begun[local]

    @property
    def receiver(self) -> Receiver:
        return Receiver(self._stored, self._routed_experts, self.take)

    def abandon(self) -> None:
        """Forget whatever a failed update has left."""
        self._begun = {}

    def finish(self) -> ErrorMeter:
        """Raise if a tensor is missing. Returns the error that quantising has added, if any."""
        begun, self._begun = self._begun, {}
        if self.needs_all:
            begun = {local: self._make_loader(id_) for id_, local in self._places()} | begun
        meter = ErrorMeter()
        for loader in begun.values():
            meter.add(loader.finish())
        self.needs_all = False
        return meter

    def _places(self) -> Iterator[tuple[int, int]]:
        """Each of this rank's experts, as its id in the checkpoint and its local index."""
        for expert_id in range(self._routed_experts + self._layer.num_fused_shared_experts):
            yield from (
                (expert_id, local) for local in internals.local_experts_of(self._layer, expert_id)
            )

    def _make_loader(self, expert_id: int) -> ExpertLoader:
        stored, shard = self._stored, (self._layer.moe_tp_rank, self._layer.moe_tp_size)
        if expert_id < self._routed_experts:
            return ExpertLoader(stored, {0: expert_id}, *shard)
        shared_prefix = stored.prefix.removesuffix("experts") + "shared_experts"
        return ExpertLoader(stored, {}, *shard, shared_prefix)

    @property
    def _routed_experts(self) -> int:
        """In the checkpoint. Models give a fused shared expert the next id."""
        placement = self._layer.uses_expert_location and get_global_expert_location_metadata()
        return int(
            placement.num_logical_experts if placement else self._layer.num_global_routed_experts
        )


class LayerLoader(Arrivals):
    """Stores them for our kernels."""

    def __init__(self, layer: FusedMoE, stored: StoredLayer, parameters: ExpertParameters) -> None:
        super().__init__(layer, stored)
        self._parameters = parameters
        receive_tensors(layer, stored.encoding, self.take)

    def take(self, piece: Piece) -> None:
        for local in internals.local_experts_of(self._layer, piece.expert):
            expert = self._parameters.open().select(slice(local, local + 1))
            with self.loader_of(local, piece.expert) as loader:
                loader.load(Part(0, piece.projection, piece.kind), piece.tensor, expert)
