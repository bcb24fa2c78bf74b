"""Our top-k and gate against vLLM's own."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.nn.functional import pad

from mxfp4_moe_plugin.core.routing import Routing
from tests.backends.hopper.test_router import RULES, random_inputs, top_k_of
from tests.vllm import layers
from tests.vllm.worker import on_cpu, on_gpu

MODELS = ("deepseek-v3", "kimi-k3", "gpt-oss", "qwen2")


def stock_router(rule, bias, **options):
    from mxfp4_moe_plugin.vllm import router

    options = {"scoring_func": rule.scoring, "renormalize": rule.renormalize} | options
    if bias is None:
        return router.FusedTopKRouter(rule.top_k, rule.experts, **options)
    options |= {"e_score_correction_bias": bias, "routed_scaling_factor": rule.scale}
    if rule.groups == 1:
        return router.FusedTopKBiasRouter(rule.top_k, rule.experts, **options)
    groups = rule.groups, rule.kept_groups
    return router.GroupedTopKRouter(rule.top_k, rule.experts, *groups, **options)


@on_cpu
def test_only_plain_routers_have_a_rule():
    from mxfp4_moe_plugin.vllm.router import rule_of

    with layers.engine_context():
        for rule in (RULES[name] for name in MODELS):
            assert rule_of(stock_router(rule, random_inputs(rule, 1)[1]), rule.experts) == rule
        rule = RULES["kimi-k3"]
        bias = random_inputs(rule, 1)[1]
        others = [
            stock_router(rule, bias, scoring_func="sqrtsoftplus"),
            stock_router(rule, bias, hash_indices_table=torch.zeros(9, rule.top_k)),
            stock_router(rule, bias, bias_vl=bias),
            stock_router(rule, bias.bfloat16()),
        ]
        assert [rule_of(router, rule.experts) for router in others] == [None] * 4


@on_cpu
def test_a_router_that_has_changed_since_start_up_is_vllms_again():
    from mxfp4_moe_plugin.vllm.router import use_top_k

    rule = RULES["deepseek-v3"]
    logits, bias = random_inputs(rule, 5)
    changes = {
        "top_k": 4,
        "renormalize": False,
        "routed_scaling_factor": 1.0,
        "e_score_correction_bias": bias.bfloat16(),
    }
    with layers.engine_context(), torch.compiler.set_stance("force_eager"):
        router, stock = stock_router(rule, bias), stock_router(rule, bias)
        ours = Routing(torch.ones(5, rule.top_k), torch.zeros(5, rule.top_k, dtype=torch.int32))
        use_top_k(router, mock.Mock(rule=rule, return_value=ours))  # the kernel needs a GPU
        for name, value in changes.items():
            assert router.select_experts(logits, logits)[0] is ours.weights
            with mock.patch.object(router, name, value), mock.patch.object(stock, name, value):
                got, expected = (each.select_experts(logits, logits) for each in (router, stock))
            torch.testing.assert_close(got, expected, rtol=0, atol=0)


@on_cpu
def test_a_router_that_adds_a_slot_is_not_alike():
    from mxfp4_moe_plugin.vllm import internals
    from mxfp4_moe_plugin.vllm.router import routes_alike

    def route(router, logits):
        weights, ids = logits.softmax(1).topk(rule.top_k)
        return pad(weights, (0, 1), value=1), pad(ids.int(), (0, 1), value=rule.experts)

    rule = RULES["gpt-oss"]
    with layers.engine_context(), mock.patch.object(internals, "compute_routing", route):
        assert not routes_alike(mock.Mock(rule=rule), stock_router(rule, None), torch.empty(0))


@on_cpu
def test_our_gate_gets_only_the_calls_that_its_kernel_can_read():
    from mxfp4_moe_plugin.vllm.router import GateLinear, use_gate

    x, ours = torch.randn(33, 64).bfloat16(), torch.zeros(4, 8).bfloat16()
    with layers.engine_context():
        module = GateLinear(64, 8, params_dtype=torch.bfloat16, out_dtype=torch.bfloat16)
        weights = module.weight.normal_().clone()
        module.quant_method.process_weights_after_loading(module)
        stock = module.forward
        use_gate(module, mock.Mock(return_value=ours))  # the kernel needs a GPU
        assert module(x[:4])[0] is ours
        for other in (x, x[:0], x[:4].view(2, 2, 64), x[:4].float(), x[:4].half()):
            torch.testing.assert_close(module(other)[0], stock(other)[0], rtol=0, atol=0)
        with pytest.raises(RuntimeError):
            module(x[:4, :32])
        traced = torch.compile(module, fullgraph=True, backend="eager")
        torch.testing.assert_close(traced(x[:4])[0], x[:4] @ weights.T)
        for name, value in (("out_dtype", torch.float32), ("return_bias", False)):
            with mock.patch.object(module, name, value):
                torch.testing.assert_close(module(x[:4]), stock(x[:4]), rtol=0, atol=0)


@pytest.mark.parametrize("model", MODELS)
@on_gpu
def test_it_picks_vllms_experts(model):
    from vllm.forward_context import get_forward_context, set_forward_context

    from mxfp4_moe_plugin.vllm.router import routes_alike

    rule, tokens = RULES[model], 512
    logits, bias = random_inputs(rule, tokens)
    is_clear, is_padding = rule.is_clear(logits, bias), torch.arange(tokens).cuda() % 5 == 4
    logits[0] = logits[4] = torch.nan
    with layers.engine_context() as config:
        router, top_k = stock_router(rule, bias), top_k_of(rule)
        assert routes_alike(top_k, router, logits)
        assert not routes_alike(top_k_of(replace(rule, scale=1.1 * rule.scale)), router, logits)
        with set_forward_context(None, config, num_tokens=tokens):
            get_forward_context().is_padding = is_padding
            theirs = Routing(*router.select_experts(logits, logits))
    ours = top_k(logits, bias, is_padding)

    is_same = (ours.ids.sort().values == theirs.ids.sort().values).all(1)
    print(f"{model}: {is_same.sum()} of {tokens} rows; NaN gives {theirs.ids[0]}, {ours.ids[0]}")
    assert is_same[is_padding].all()
    assert is_same[1:][is_clear[1:]].all()
    assert all(len(routing.ids[0].unique()) == rule.top_k for routing in (ours, theirs))
    is_same[0] = is_same[4] = False
    dense = (routing.dense(rule.experts)[is_same] for routing in (ours, theirs))
    torch.testing.assert_close(*dense, rtol=2**-7, atol=0)
