"""Gives the Hopper kernel the top-k of SGLang's plain routers. Its blocks keep their gates.

The kernel goes in as a custom routing function. So padding, load balancing, capture and
all-to-alls stay SGLang's.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from sglang.srt.eplb.expert_distribution import get_global_expert_distribution_recorder
from sglang.srt.layers.moe import topk
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import TopKConfig
from sglang.srt.layers.moe.utils import has_per_rank_fused_shared_slots
from sglang.srt.runtime_context import get_exec, get_parallel

from mxfp4_moe_plugin.adapter.router_check import choose_alike
from mxfp4_moe_plugin.backends.hopper.backend import HopperBackend
from mxfp4_moe_plugin.backends.hopper.router import TopK
from mxfp4_moe_plugin.core.routing import Routing, RoutingRule
from mxfp4_moe_plugin.sglang import internals
from mxfp4_moe_plugin.sglang.block_check import Block
from mxfp4_moe_plugin.sglang.method import rank_logger

_top_k = functools.cache(TopK)  # once for all equal layers


def take_routers(blocks: list[Block]) -> None:
    """Each is compared with SGLang's own first, on its real bias."""
    for outcome in dict.fromkeys(_take(*block) for block in blocks):
        rank_logger().info("mxfp4_moe router: %s", outcome)


def rule_of(config: TopKConfig, experts: int) -> RoutingRule | None:
    """None unless the logits and a float32 bias alone decide, by a softmax or a sigmoid."""
    bias, shared = config.correction_bias, config.num_shared_topk_slots
    # With groups and a bias, SGLang takes the sigmoid whatever `scoring_func` says.
    is_forced = config.use_grouped_topk and bias is not None
    scoring: Any = "sigmoid" if is_forced else config.scoring_func
    if config.custom_routing_function or scoring not in ("softmax", "sigmoid"):
        return None
    if bias is not None and not (
        bias.dtype == torch.float32 and bias.shape == (experts,) and bias.is_contiguous()
    ):
        return None
    has_shared_slot = shared > 0 and not has_per_rank_fused_shared_slots(shared)  # else it follows
    if has_shared_slot and (shared > 1 or scoring != "sigmoid"):
        return None
    factor, applies = config.routed_scaling_factor, config.apply_routed_scaling_factor_on_output
    weight = topk.fused_shared_expert_weight(routed_scaling_factor=factor, fused_in_topk=applies)
    is_grouped = config.use_grouped_topk and config.topk_group < config.num_expert_group
    return RoutingRule(
        experts,
        config.top_k - shared,
        scoring,
        config.renormalize,
        factor if applies and factor is not None else 1.0,
        bias is not None,
        groups=config.num_expert_group if is_grouped else 1,
        kept_groups=config.topk_group if is_grouped else 1,
        shared_weight=weight if has_shared_slot else None,
    )


def _take(block: Any, experts: FusedMoE) -> str:
    method = experts.quant_method
    layer, routers = method.dispatcher.layer, [m for m in block.children() if type(m) is topk.TopK]
    if not isinstance(method.dispatcher.backend, HopperBackend):
        return "SGLang's (ours is for the hopper backend)"
    if topk.routing_simulation_enabled() or get_exec().moe.ep_dispatch_algorithm == "fake":
        return "SGLang's (it simulates the routing)"
    if layer.batch_invariant:  # compiled batch sizes would keep SGLang's, which rounds otherwise
        return "SGLang's (inference is deterministic)"
    if len(routers) != 1 or internals.fuses_its_router(block):
        return f"SGLang's ({type(block).__name__} routes in its own way)"
    config = routers[0].topk_config
    if not (rule := rule_of(config, method.loader.routed_experts)):
        return "SGLang's (ours lacks its kind of scoring, bias or fused shared experts)"
    if reason := TopK.why_not(rule):
        return f"SGLang's ({reason})"
    if rule.scoring == "sigmoid" and get_parallel().attn_dp_size > 1 and not method.exchange:
        return "SGLang's (it masks DP attention's padding in the same launch)"

    top_k = _top_k(rule, layer.gpu, method.settings.cache_dir)
    if not routes_alike(top_k, config, torch.empty(0).to(layer.device, experts.params_dtype)):
        rank_logger().warning("mxfp4_moe: our top-k differs from SGLang's; please report this")
        return "SGLang's (ours failed its check)"
    config.mxfp4_moe_top_k = top_k
    return "our top-k"


def routes_alike(top_k: TopK, config: TopKConfig, like: torch.Tensor) -> bool:
    """Each goes through all that SGLang does to a top-k's result.

    A gate's logits are float32 or `like` the model's tensors, and we have a kernel for each.
    """

    def route(config: TopKConfig, logits: torch.Tensor) -> Routing:
        return Routing(*topk.select_experts(logits, logits, config, layer_id=config.layer_id)[:2])

    def theirs(logits: torch.Tensor) -> Routing:
        return route(config, logits.float())  # it would compile a kernel for each type

    config = replace(config, allow_routed_experts_capture=False)
    ours = functools.partial(route, _using(top_k, config))
    with get_global_expert_distribution_recorder().disable_this_region():  # this is no load
        return all(
            choose_alike(ours, theirs, top_k.rule, config.correction_bias, each)
            for each in (like.float(), like)
        )


def select_experts(
    select: Callable[..., Any],
    hidden_states: torch.Tensor,
    router_logits: torch.Tensor,
    topk_config: TopKConfig,
    **options: Any,
) -> Any:
    """Around SGLang's. The kernel has the rule compiled in, whereas SGLang reads it each time."""
    top_k = None if torch.compiler.is_compiling() else getattr(topk_config, "mxfp4_moe_top_k", None)
    if top_k and options.get("dynamic_expert_bias") is None:
        if rule_of(topk_config, router_logits.shape[-1]) == top_k.rule:
            topk_config = _using(top_k, topk_config)
        else:
            _warn_of_changed_rule()
    return select(hidden_states, router_logits, topk_config, **options)


def _using(top_k: TopK, config: TopKConfig) -> TopKConfig:
    def route(gating_output: torch.Tensor, **unused: Any) -> Routing:
        return top_k(gating_output, config.correction_bias)

    # SGLang would scale a custom function's weights again.
    is_scaled = config.apply_routed_scaling_factor_on_output
    factor = None if is_scaled else config.routed_scaling_factor
    return replace(
        config, use_grouped_topk=False, custom_routing_function=route, routed_scaling_factor=factor
    )


@functools.cache  # so that it warns once
def _warn_of_changed_rule() -> None:
    rank_logger().warning("mxfp4_moe router: SGLang's, where the rule has changed since start-up")
