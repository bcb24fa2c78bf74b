"""A layer's weights as an engine's parameters: plain while they load, then packed."""

import threading

import torch

from mxfp4_moe_plugin.dispatch import Dispatcher
from mxfp4_moe_plugin.layer import Packed, Weights

# Engines find a checkpoint tensor's parameter by these names. The keys are the fields of `Weights`.
NAMES = {
    "w13": "w13_weight",
    "w13_scale": "w13_weight_scale",
    "w2": "w2_weight",
    "w2_scale": "w2_weight_scale",
}

_EXPERTS_AT_A_TIME = 4
_ONE_LAYER_AT_A_TIME = threading.Lock()  # unpacking holds a second copy of the layer


class ExpertParameters:
    """Registers the parameters on `module`. Once packed they never move, so graphs stay valid."""

    def __init__(self, module: torch.nn.Module, dispatcher: Dispatcher) -> None:
        self._dispatcher, self._layout = dispatcher, dispatcher.backend.layout
        self._plain = dispatcher.allocate()
        self._parameters = {
            field: torch.nn.Parameter(tensor, requires_grad=False)
            for field, tensor in self._plain._asdict().items()
        }
        for field, parameter in self._parameters.items():
            module.register_parameter(NAMES[field], parameter)
        self.is_packed = self._has_settled = False

    @property
    def packed(self) -> Packed:
        return tuple(self._parameters[field] for field in self._layout.tensor_names)

    def open(self) -> Weights:
        """The plain tensors, to write into from any thread. `pack` must follow before a call."""
        with _ONE_LAYER_AT_A_TIME:
            if self.is_packed:
                self._unpack()
                self.is_packed = False
        return self._plain

    def pack(self) -> None:
        packed = self._dispatcher.load(self.open())
        if not self._has_settled:
            self._settle(packed)
        for target, source in zip(self.packed, packed, strict=True):
            if target.data_ptr() != source.data_ptr():
                target.data.copy_(source)
        self.is_packed = self._has_settled = True

    def _settle(self, packed: Packed) -> None:
        """Point the parameters at `packed`, and let the plain tensors live in the same memory."""
        by_field = dict(zip(self._layout.tensor_names, packed, strict=True))
        plain = self._plain._asdict()
        for field, parameter in self._parameters.items():
            if field in by_field:
                parameter.data, size = by_field[field], plain[field].shape
                plain[field] = by_field[field].flatten()[: size.numel()].view(size)
            else:  # the layout has absorbed it, and `allocate` has placed it accordingly
                parameter.data = parameter.data[:0]
        self._plain = Weights(**plain)

    def _unpack(self) -> None:
        shape, unpacked = self._dispatcher.layer.shape, self._dispatcher.allocate()
        for first in range(0, shape.experts, _EXPERTS_AT_A_TIME):
            some = slice(first, first + _EXPERTS_AT_A_TIME)
            tensors = self._layout.unpack(tuple(tensor[some] for tensor in self.packed), shape)
            for target, source in zip(unpacked, tensors, strict=True):
                target[some] = source
        for target, source in zip(self._plain, unpacked, strict=True):
            target.copy_(source)
