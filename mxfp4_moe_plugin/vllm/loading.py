"""Leads the tensors that vLLM's models hand over to a layer's `ExpertLoader`."""

from types import MethodType

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.utils import set_weight_attrs

from mxfp4_moe_plugin.checkpoint.encoding import FP8, Encoding
from mxfp4_moe_plugin.checkpoint.loading import ExpertLoader, Part, StoredLayer
from mxfp4_moe_plugin.layer import Weights
from mxfp4_moe_plugin.vllm import parameters

_PROJECTION_OF_SHARD = {"w1": "gate", "w3": "up", "w2": "down"}


def stored_intermediate(moe: FusedMoEConfig) -> int:
    """The intermediate size in the checkpoint, which some models pad."""
    return int(moe.intermediate_size_per_partition_unpadded * moe.tp_size)


def make_loader(
    layer: RoutedExperts, encoding: Encoding, layout: str, shared_prefix: str | None = None
) -> ExpertLoader:
    """`shared_prefix` names a shared expert that we fuse. On ROCm, vLLM may have fused its own."""
    moe = layer.moe_config
    names = {
        "gate": layer.ckpt_gate_proj_name,
        "up": layer.ckpt_up_proj_name,
        "down": layer.ckpt_down_proj_name,
    }
    sizes = moe.hidden_dim_unpadded, stored_intermediate(moe)
    stored = StoredLayer(layer.layer_name, names, *sizes, layout, encoding)
    slots = map(layer.expert_map_manager.map_global_to_local, range(moe.num_experts))
    # Redundant experts, for load balancing, start as copies of the first ones.
    experts = {slot: id_ % moe.num_logical_experts for id_, slot in enumerate(slots) if slot >= 0}
    if fused := layer.expert_map_manager.num_fused_shared_experts:
        shared_prefix = moe.shared_expert_prefix or f"{layer.layer_name}.shared"
    return ExpertLoader(stored, experts, moe.tp_rank, moe.tp_size, shared_prefix, fused or 1)


def register_parameters(layer: RoutedExperts, weights: Weights, encoding: Encoding) -> None:
    """Models look a tensor's parameter up by its suffix, so other suffixes get empty ones."""
    # vLLM's reload records can drop their reference to a layer only from a bound method.
    load = MethodType(_load, layer)
    parameters.register_plain(layer, weights, load)
    receivers = {}
    if encoding.weight_suffix != "weight":
        receivers[encoding.weight_suffix] = load
    if encoding.kind == FP8:  # whatever the checkpoint calls them, models use one of two names
        receivers["weight_scale_inv"] = load
    if encoding.has_input_scale:
        receivers["input_scale"] = _discard
    for suffix, loader in receivers.items():
        for matrix in ("w13", "w2"):
            receiver = torch.nn.Parameter(weights.w13.new_empty(0), requires_grad=False)
            attributes = {"weight_loader": loader, "is_mxfp4_scale": "scale" in suffix}
            set_weight_attrs(receiver, attributes)
            layer.register_parameter(f"{matrix}_{suffix}", receiver)


def _load(
    layer: RoutedExperts,
    param: torch.nn.Parameter,
    loaded_weight: torch.Tensor,
    weight_name: str,
    shard_id: str,
    expert_id: int,
    return_success: bool = False,
) -> bool:
    """Stands in for vLLM's weight loader, under its argument names. False: not this rank's."""
    slot = layer.expert_map_manager.map_global_to_local(expert_id)
    if slot < 0:
        return False
    part = Part(slot, _PROJECTION_OF_SHARD[shard_id], vars(param)["is_mxfp4_scale"])
    layer.quant_method.loader.load(part, loaded_weight, parameters.plain_weights(layer))
    return True


def _discard(
    param: torch.nn.Parameter,
    loaded_weight: torch.Tensor,
    weight_name: str,
    shard_id: str,
    expert_id: int,
    return_success: bool = False,
) -> bool:
    """For an FP8 release's static activation scales: our kernels scale inputs as they come."""
    return True
