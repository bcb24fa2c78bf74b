"""A layer's packed weights as an `nn.Module`: moving, saving, loading and copying them."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import torch

from mxfp4_moe_plugin.core.activation import Activation
from mxfp4_moe_plugin.core.errors import UsageError
from mxfp4_moe_plugin.core.hardware import Gpu
from mxfp4_moe_plugin.core.mxfp4 import SCALE_BIAS, check_scales
from mxfp4_moe_plugin.core.settings import Settings
from mxfp4_moe_plugin.core.spec import LayerSpec, Shape
from mxfp4_moe_plugin.core.weights import ROLES, Packed, Role, Weights, roles_of
from mxfp4_moe_plugin.dispatch import op
from mxfp4_moe_plugin.dispatch.dispatcher import Dispatcher
from mxfp4_moe_plugin.layouts import aiter

_CPU = torch.device("cpu")
_BUFFERS = {role.name: f"packed_{role.name}" for role in ROLES}
_UNPACKED_AT_A_TIME = 64 << 20  # bytes; unpacking needs several times this in temporaries


class PackedModule(torch.nn.Module):
    """Its buffers are in its backend's layout. Its `state_dict` and its pickles are plain."""

    expert_map: torch.Tensor | None

    def __init__(self, shape: Shape, precision: str, activation: Activation, backend: str) -> None:
        """It has no weights until `_settle`."""
        super().__init__()
        self._shape, self._precision, self._activation = shape, precision, activation
        self._backend = backend
        self._is_loading_strictly = False

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _BUFFERS:  # as `torch.func.functional_call` does; no call would read it
            raise UsageError(f"{name} is held packed, and cannot be set; use load_state_dict")
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        return (
            f"{self._shape}, precision {self._precision}, backend {self._dispatcher.backend.name}"
        )

    # ---- The weights, and the device that they are on

    @property
    def _device(self) -> torch.device:
        return self._dispatcher.layer.device

    def _packed(self) -> Packed:
        """Made for each call, since PyTorch's tools replace buffers without a word."""
        buffers: dict[str, Any] = self._buffers
        by_role = {role: buffers[name] for role, name in _BUFFERS.items()}
        return Packed(layout=self._dispatcher.layout.name, **by_role)

    def _plain(self, device: torch.device) -> Weights:
        """A copy of the weights."""
        shape, packed = self._shape, self._packed()
        plain = Weights.empty(shape, device)
        if device.type != "meta":
            count = max(1, _UNPACKED_AT_A_TIME // packed.w13[0].nbytes)
            for first in range(0, shape.experts, count):
                some = slice(first, first + count)
                plain.select(some).copy_(self._dispatcher.layout.unpack(packed.select(some), shape))
        return plain

    def _settle(
        self,
        given: Weights,
        expert_map: torch.Tensor | None,
        device: torch.device,
        layout: str = "plain",
    ) -> None:
        """Choose a backend for `device`, and start it on `given`. A failure changes nothing."""
        shape, is_meta, settings = self._shape, device.type == "meta", Settings.from_env()
        if is_meta or self._backend != "auto":
            settings = replace(settings, backend="reference" if is_meta else self._backend)
        global_experts = shape.experts if expert_map is None else len(expert_map)
        layer = LayerSpec(shape, global_experts, Gpu.of(device), self._precision, self._activation)
        dispatcher = Dispatcher(layer, settings)

        packed = dispatcher.layout.allocate(shape, device)
        if not is_meta:
            weights = dispatcher.layout.plain_view(packed, shape).copy_(given)
            if layout == "aiter":
                for codes in (*weights.w13, *weights.w2):  # an expert at a time bounds the memory
                    codes.copy_(aiter.unshuffle_weight(codes))
            packed = dispatcher.load(weights, packed)

        self._dispatcher, self._key = dispatcher, op.register(dispatcher, settings)
        for role, name in _BUFFERS.items():
            self.register_buffer(name, getattr(packed, role), persistent=False)
        expert_map = None if expert_map is None else expert_map.to(device, copy=True)
        self.register_buffer("expert_map", expert_map)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Behind `to`, `cuda`, `half`, `type`, `to_empty` and their like."""
        device = fn(torch.empty(0, dtype=torch.uint8, device=self._device)).device
        if device == self._device:
            super()._apply(lambda t: fn(t) if fn(t.new_empty(0)).dtype == t.dtype else t, recurse)
        elif self._device.type == "meta":  # only `to_empty` leads from there
            expert_map = self.expert_map
            if expert_map is not None:
                expert_map = torch.full_like(expert_map, -1, device=device)
            # On uninitialised weights, the start-up check would mean nothing.
            weights = Weights.empty(self._shape, device).random_((SCALE_BIAS - 10, SCALE_BIAS - 4))
            self._settle(weights, expert_map, device)
        else:  # by way of the host, so that no GPU holds the weights twice
            self._settle(
                self._plain(device if device.type == "meta" else _CPU), self.expert_map, device
            )
        return self

    # ---- Saving, loading and copying

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for role, tensor in self._plain(self._device).items():
            destination[prefix + role.name] = tensor
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """As `nn.Module`'s, but a refused load changes nothing."""
        self._is_loading_strictly = strict  # PyTorch tells `_load_from_state_dict` True regardless
        try:
            return super().load_state_dict(state_dict, strict, assign)
        finally:
            self._is_loading_strictly = False

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        lists = missing_keys, unexpected_keys, error_msgs
        for hook in self._load_state_dict_pre_hooks.values():
            hook(state_dict, prefix, local_metadata, strict, *lists)
        names = [role.name for role in roles_of(self._shape)]
        names += [] if self.expert_map is None else ["expert_map"]
        own = {
            key.removeprefix(prefix): value
            for key, value in state_dict.items()
            if key.startswith(prefix)
        }
        missing_keys += [prefix + name for name in names if name not in own]
        unexpected_keys += [prefix + name for name in own if name not in names]
        state = {name: own[name] for name in names if name in own}
        if state and not (self._is_loading_strictly and any(lists)):
            try:
                self._load(state, assign=local_metadata.get("assign_to_params_buffers", False))
            except UsageError as error:
                error_msgs.append(f"{prefix}{error}")

    def _load(self, state: dict[str, Any], *, assign: bool) -> None:
        """Check all of `state` before a byte is overwritten. Each message starts with a name."""
        shape, expert_map = self._shape, self.expert_map
        given = {
            role.name: checked_tensor(role, state[role.name], shape)
            for role in ROLES
            if role.name in state
        }
        if expert_map is not None and "expert_map" in state:
            expert_map = checked_map(state["expert_map"], shape.experts)
            if expert_map is None or len(expert_map) != self._dispatcher.layer.global_experts:
                raise UsageError(
                    f"expert_map must have {self._dispatcher.layer.global_experts} entries"
                )
        device = next(iter(given.values())).device if assign and given else self._device
        if self._device.type == "meta" and (
            device.type == "meta" or len(state) < len(self.state_dict())
        ):
            raise UsageError(
                f"{next(iter(state))} cannot be loaded into a layer on the meta device; call "
                "to_empty(device=...) first, or pass its whole state with assign=True"
            )
        if len(given) < len(roles_of(shape)):
            given = vars(self._plain(self._device)) | given
        if device != self._device:
            self._settle(Weights(**given), expert_map, device)
            return
        packed = self._packed()
        self._dispatcher.load(
            self._dispatcher.layout.plain_view(packed, shape).copy_(Weights(**given)), packed
        )
        if self.expert_map is not None and expert_map is not None:
            self.expert_map.copy_(expert_map)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds plain weights and no kernels, so that it opens on any device."""
        plain, state = self._plain(self._device), super().__getstate__()
        del state["_dispatcher"], state["_key"]
        state["_buffers"] = {
            name: buffer for name, buffer in self._buffers.items() if name not in _BUFFERS.values()
        }
        return state | {"weights": vars(plain), "checksum": _checksum(plain)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        weights, checksum = Weights(**state.pop("weights")), state.pop("checksum")
        if not weights.w13.is_meta and _checksum(weights) != checksum:
            raise UsageError(
                "the weights of a pickled Experts are damaged, or not read yet, as in torch.save's "
                "legacy format; save it in the default format, or save its state_dict()"
            )
        super().__setstate__(state)
        self._settle(weights, self.expert_map, weights.w13.device)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The copy shares the kernels, and clones the weights as they are packed."""
        memo[id(self._dispatcher)] = self._dispatcher
        clone = memo[id(self)] = type(self).__new__(type(self))
        vars(clone).update(copy.deepcopy(super().__getstate__(), memo))
        return clone


def _checksum(weights: Weights) -> list[int]:
    return [
        int(tensor.view(torch.uint8).sum(dtype=torch.uint8))
        for tensor in weights.tensors()
        if not tensor.is_meta
    ]


def checked_tensor(role: Role, tensor: torch.Tensor, shape: Shape) -> torch.Tensor:
    tensor = role.as_held(tensor)
    if tensor.is_meta:
        raise UsageError(
            f"{role.name} is a meta tensor, which has no values; load the weights first"
        )
    if tensor.shape != role.size(shape):
        raise UsageError(
            f"{role.name} must have the shape {list(role.size(shape))} for {shape}, "
            f"not {list(tensor.shape)}"
        )
    if role.is_scale:
        check_scales(role.name, tensor)
    if role.is_bias and not tensor.isfinite().all():
        raise UsageError(f"{role.name} holds a NaN or an infinity; the weights are damaged")
    return tensor


def checked_map(
    expert_map: torch.Tensor | Sequence[int] | None, experts: int
) -> torch.Tensor | None:
    if expert_map is None:
        return None
    if getattr(expert_map, "is_meta", False):
        raise UsageError("expert_map is a meta tensor, which has no values")
    entries = expert_map.tolist() if hasattr(expert_map, "tolist") else expert_map
    if not isinstance(entries, Sequence) or not entries:
        raise UsageError("expert_map must be a 1-D tensor or a list, with an entry per global id")
    for global_id, index in enumerate(entries):
        if type(index) is not int or not -1 <= index < experts:
            raise UsageError(
                f"expert_map[{global_id}] is {index!r}; it must be -1 or the index of one of "
                f"the {experts} local experts"
            )
    # AITER's mask would pass for a map that sends every token to experts 0 and 1.
    if set(entries) <= {0, 1} and sum(entries) == experts:
        raise UsageError(
            "expert_map looks like a 0/1 mask; it must hold each global id's local index or -1, "
            "such as torch.where(mask == 1, mask.cumsum(0) - 1, -1)"
        )
    return torch.tensor(entries, dtype=torch.int32, device=_CPU)
