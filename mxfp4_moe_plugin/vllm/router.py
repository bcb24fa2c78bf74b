"""Gives the Hopper kernels the top-k of vLLM's plain routers, and the gate's GEMM for a few tokens.

Only the arithmetic changes hands. Load balancing, capture and all-to-alls stay vLLM's.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import MoERunner
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter

from mxfp4_moe_plugin.adapter.block_check import trial_input
from mxfp4_moe_plugin.backends.hopper.backend import HopperBackend
from mxfp4_moe_plugin.backends.hopper.router import GATE_MAX_TOKENS, Gate, TopK
from mxfp4_moe_plugin.core.routing import Routing, RoutingRule
from mxfp4_moe_plugin.vllm import internals
from mxfp4_moe_plugin.vllm.runner import Mxfp4MoeRunner

logger = init_logger("vllm.mxfp4_moe")

_TRIAL_TOKENS = 1024  # among DeepSeek-V3's experts, only about a fifth have no near tie
_TOLERANCE = 0.02  # of a row's relative L2 error: a few roundings to bf16

_top_k, _gate = functools.cache(TopK), functools.cache(Gate)  # once for all equal layers


def take_routers(runners: list[MoERunner], may_change: bool) -> None:
    """Each is compared with vLLM's own first, on its real bias and weights."""
    for outcome in dict.fromkeys(_take(runner, may_change) for runner in runners):
        logger.info("mxfp4_moe router: %s", outcome)


def rule_of(router: Any, experts: int) -> RoutingRule | None:
    """None unless the logits and a float32 bias alone decide, by a softmax or a sigmoid."""
    if type(router) not in (FusedTopKRouter, FusedTopKBiasRouter, GroupedTopKRouter):
        return None
    bias = _bias(router)
    if router.scoring_func not in ("softmax", "sigmoid") or internals.routes_by_token(router):
        return None
    if bias is not None and not (bias.dtype == torch.float32 and bias.is_contiguous()):
        return None
    is_grouped = type(router) is GroupedTopKRouter and router.topk_group < router.num_expert_group
    return RoutingRule(
        experts,
        router.top_k,
        router.scoring_func,
        router.renormalize,
        1.0 if type(router) is FusedTopKRouter else router.routed_scaling_factor,
        bias is not None,
        *((router.num_expert_group, router.topk_group) if is_grouped else ()),
    )


def _take(runner: MoERunner, may_change: bool) -> str:
    method, router = runner.routed_experts.quant_method, runner.router
    layer, cache = method.dispatcher.layer, method.settings.cache_dir
    if not isinstance(method.dispatcher.backend, HopperBackend):
        return "vLLM's (ours is for the hopper backend)"
    if not (may_change and isinstance(runner, Mxfp4MoeRunner)):
        return "vLLM's (the MoE block is left as the model made it)"
    if not (rule := rule_of(router, runner.moe_config.num_logical_experts)):
        return f"vLLM's (this {type(router).__name__} is not a plain softmax or sigmoid)"
    if reason := TopK.why_not(rule):
        return f"vLLM's ({reason})"

    like = torch.empty(0, dtype=runner.moe_config.in_dtype, device=layer.device)
    top_k = _top_k(rule, layer.gpu, cache)
    if not routes_alike(top_k, router, like):
        logger.warning_once("mxfp4_moe: our top-k differs from vLLM's; please report this")
        return "vLLM's (ours failed its check)"
    use_top_k(router, top_k)
    if layer.batch_invariant or not _is_plain_gate(runner.gate, like):
        return "our top-k"

    gate, weights = _gate(*runner.gate.weight.shape, layer.gpu, cache), runner.gate.weight
    x = trial_input(GATE_MAX_TOKENS - 1, weights.shape[1], like)
    if not _are_close(gate(x, weights), runner.gate(x)[0]):
        logger.warning_once("mxfp4_moe: our gate differs from vLLM's; please report this")
        return "our top-k"
    use_gate(runner.gate, gate)
    return f"our top-k, and our gate up to {GATE_MAX_TOKENS} tokens"


def use_top_k(router: Any, top_k: TopK) -> None:
    internals.replace_routing(router, functools.partial(_route, top_k, router))


def use_gate(module: GateLinear, gate: Gate) -> None:
    module.forward = functools.partial(_logits, gate, module, module.forward)


def routes_alike(top_k: TopK, router: Any, like: torch.Tensor) -> bool:
    rule, bias = top_k.rule, _bias(router)
    logits = trial_input(_TRIAL_TOKENS, rule.experts, like)
    theirs = Routing(*internals.compute_routing(router, logits))
    if theirs.ids.shape[1] != rule.top_k:  # a further slot may name no routed expert
        return False
    is_clear = rule.is_clear(logits, bias)
    dense = [each.dense(rule.experts)[is_clear] for each in (top_k(logits, bias), theirs)]
    return bool(is_clear.any()) and _are_close(*dense)


def _are_close(got: torch.Tensor, expected: torch.Tensor) -> bool:
    errors = (got.float() - expected).norm(dim=1)
    return bool((errors <= _TOLERANCE * expected.float().norm(dim=1)).all())


def _bias(router: Any) -> torch.Tensor | None:
    return None if type(router) is FusedTopKRouter else router.e_score_correction_bias


def _is_plain_gate(gate: Any, like: torch.Tensor) -> bool:
    """For logits in float32, vLLM has kernels of its own for a few tokens."""
    return (
        type(gate) is GateLinear
        and gate.is_unquantized
        and gate.bias is None
        and gate.return_bias
        and gate.out_dtype in (None, like.dtype)
        and like.dtype == gate.weight.dtype
        and like.device.type == gate.weight.device.type
        and Gate.takes(gate.weight)
    )


def _route(top_k: TopK, router: Any, logits: torch.Tensor) -> Routing | None:
    """The kernel has the rule compiled in, whereas vLLM reads the router at each call."""
    if torch.compiler.is_compiling():
        return None
    if rule_of(router, logits.shape[-1]) != top_k.rule:
        logger.warning_once("mxfp4_moe router: vLLM's, where the rule has changed since start-up")
        return None
    return top_k(logits, _bias(router), get_moe_padding_mask(len(logits)))


def _logits(gate: Gate, module: Any, stock: Callable[..., Any], x: torch.Tensor) -> Any:
    """A model may call its gate itself, with any input that vLLM's takes."""
    if torch.compiler.is_compiling() or not (
        0 < len(x) <= GATE_MAX_TOKENS
        and x.shape[1:] == module.weight.shape[1:]
        and _is_plain_gate(module, x)
    ):
        return stock(x)
    return gate(x, module.weight), None
