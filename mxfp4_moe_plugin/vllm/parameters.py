"""A layer's weights as vLLM parameters: plain while they load, then packed."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.utils import set_weight_attrs

from mxfp4_moe_plugin.layer import Packed, Weights
from mxfp4_moe_plugin.layouts.base import Layout

# vLLM finds a checkpoint tensor's parameter by these names. The keys are the fields of `Weights`.
NAMES = {
    "w13": "w13_weight",
    "w13_scale": "w13_weight_scale",
    "w2": "w2_weight",
    "w2_scale": "w2_weight_scale",
}


def register_plain(layer: torch.nn.Module, weights: Weights, loader: Callable[..., Any]) -> None:
    for field, tensor in weights._asdict().items():
        parameter = torch.nn.Parameter(tensor, requires_grad=False)
        attributes = {"weight_loader": loader, "is_mxfp4_scale": field.endswith("_scale")}
        set_weight_attrs(parameter, attributes)
        layer.register_parameter(NAMES[field], parameter)


def replace_plain(layer: torch.nn.Module, weights: Weights) -> None:
    for field, tensor in weights._asdict().items():
        getattr(layer, NAMES[field]).data = tensor


def plain_weights(layer: torch.nn.Module) -> Weights:
    return Weights(*(getattr(layer, NAMES[field]).data for field in Weights._fields))


def store_packed(layer: torch.nn.Module, layout: Layout, packed: Packed) -> None:
    """Point the parameters at `packed`, and empty those that the layout has absorbed.

    The parameter objects stay, and so does their storage if it was packed in place: vLLM's
    direct reload views it as plain tensors again.
    """
    _refuse_if_rearranged(layer)
    replacements = dict(zip(layout.tensor_names, packed, strict=True))
    storages = {tensor.untyped_storage().data_ptr() for tensor in packed}
    for field, name in NAMES.items():
        parameter = getattr(layer, name)
        if field in replacements:
            parameter.data = replacements[field]
        elif parameter.untyped_storage().data_ptr() in storages:
            parameter.data = parameter.data[:0]
        else:  # even an empty view would keep the plain copy alive
            parameter.data = torch.empty_like(parameter.data[:0])


def packed_weights(layer: torch.nn.Module, layout: Layout) -> Packed:
    return tuple(getattr(layer, NAMES[field]) for field in layout.tensor_names)


def _refuse_if_rearranged(layer: torch.nn.Module) -> None:
    """vLLM reloads each expert into its first place, but goes on routing to its present one."""
    moe: Any = layer.moe_config
    if not moe.moe_parallel_config.enable_eplb:
        return
    runner = get_current_vllm_config().compilation_config.static_forward_context[layer.layer_name]
    places = runner.eplb_state.logical_to_physical_map  # of each expert's copies, or -1
    if places is None:  # the first load
        return
    experts = torch.arange(len(places), device=places.device)[:, None]
    if ((places >= 0) & (places % moe.num_logical_experts != experts)).any():
        raise ValueError(
            f"{layer.layer_name}: weights cannot be reloaded once load balancing has moved "
            "experts. Restart the server with the new weights, or run it without --enable-eplb."
        )
