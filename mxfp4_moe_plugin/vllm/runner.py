"""vLLM's MoE runner, relieved of the shared expert and of scaling where that changes nothing."""

from collections.abc import Iterator
from typing import Any

import torch
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers.fused_moe import MoERunner, RoutedExperts
from vllm.model_executor.layers.fused_moe.config import RoutedScaleMode
from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter
from vllm.model_executor.layers.fused_moe.router.routing_simulator_router import (
    RoutingSimulatorRouter,
)

from mxfp4_moe_plugin.vllm import shared
from mxfp4_moe_plugin.vllm.method import Mxfp4MoeMethod

Arguments = dict[str, Any]  # of `MoERunner`, which vLLM's factory passes by name


def claim_next_runner() -> None:
    """Have the layer that is being built use our runner, unless another plugin has its own."""
    if MoERunner.__name__ not in op_registry_oot:
        MoERunner.register_oot(Mxfp4MoeRunner)


class Mxfp4MoeRunner(MoERunner):
    """Changes only what vLLM's runner is built from, so its ops, streams and sums stay vLLM's."""

    def __init__(self, *args: Any, **arguments: Any) -> None:
        # The registry is process-wide, and later layers, drafts and engines may not be ours.
        op_registry_oot.pop(MoERunner.__name__, None)
        experts = arguments.get("routed_experts")
        if experts is not None and isinstance(experts.quant_method, Mxfp4MoeMethod):
            arguments = _simplified(arguments, experts)
        super().__init__(*args, **arguments)


def _simplified(arguments: Arguments, experts: RoutedExperts) -> Arguments:
    method, mlp = experts.quant_method, arguments["shared_experts"]
    if mlp is None:
        method.settle(experts, "no shared expert")
        return arguments
    if reason := next(_unknown_parts(arguments), None):
        method.settle(experts, f"shared expert separate ({reason})")
        return arguments

    factor = arguments["routed_scaling_factor"]  # 1 if the router applies it already
    # Under this guard the block yields `routed + shared / factor`, and the model makes up for it.
    is_guarded = (
        arguments["routed_scale_mode"] is RoutedScaleMode.OUTPUT_FP16_GUARD
        and experts.moe_config.in_dtype == torch.float16
    )
    if factor != 1 and not is_guarded and _hand_to_router(arguments["router"], factor):
        factor = 1.0
        arguments = arguments | {"routed_scaling_factor": factor}

    reasons = (*shared.obstacles(mlp, experts.moe_config), *method.obstacles_to_one_more(experts))
    if reasons:
        method.settle(experts, f"shared expert separate ({reasons[0]})")
        return arguments
    method.add_shared_expert(experts, shared.redirect(mlp, experts), weight=1 / factor)
    method.settle(experts, "shared expert fused")
    output_scale = 1.0 if is_guarded else factor
    return arguments | {"shared_experts": None, "routed_scaling_factor": output_scale}


def _unknown_parts(arguments: Arguments) -> Iterator[str]:
    """What keeps the block from being `factor * routed(x) + mlp(x)`, as far as we can tell."""
    if not shared.is_plain_mlp(arguments["shared_experts"]):
        yield f"{type(arguments['shared_experts']).__name__} is not known to be a plain MLP"
    if arguments["shared_expert_gate"] is not None:
        yield "it has a gate"
    if any(arguments[f"routed_{side}_transform"] is not None for side in ("input", "output")):
        yield "the routed experts' input or output is transformed"


def _hand_to_router(router: Any, factor: float) -> bool:
    """Have `router` scale its weights, as in vLLM's ROUTER mode, if it can. It saves a kernel."""
    if type(router) is RoutingSimulatorRouter:
        return True  # its weights are made up, and ROUTER mode leaves them as they are too
    if type(router) is CPURouter:
        can_scale = bool(router.use_grouped_topk)
    else:  # without a bias, some of these routers' paths ignore the factor
        is_known = type(router) in (GroupedTopKRouter, FusedTopKBiasRouter)
        can_scale = is_known and router.e_score_correction_bias is not None
    if can_scale:
        router.routed_scaling_factor *= factor
    return can_scale
