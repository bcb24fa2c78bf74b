"""Our top-k inside SGLang's routing. Off a GPU, each rule's reading in Python stands in for it."""

import functools
import os
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from unittest import mock

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from mxfp4_moe_plugin.backends.reference import ReferenceBackend
from mxfp4_moe_plugin.core.routing import Routing, RoutingRule
from tests.backends.hopper.test_router import RULES, by_hand, random_inputs, top_k_of
from tests.sglang.blocks import assert_block_matches, inputs, moe_block
from tests.sglang.checkpoints import Checkpoint
from tests.sglang.engines import FUSE, load_model, logged, own_folder, rank, start
from tests.sglang.test_scaling import PLATFORMS, pretend
from tests.sglang.worker import in_sglang

MODELS = ("deepseek-v3", "deepseek-v3-fused", "kimi-k3", "gpt-oss", "qwen2")


@dataclass
class TopKInPython:
    rule: RoutingRule
    calls: int = 0

    def __call__(self, logits, bias):
        self.calls += 1
        biases = None if bias is None else bias.tolist()
        rows = [by_hand(self.rule, row, biases) for row in logits.tolist()]
        ids = torch.tensor([list(row) for row in rows], dtype=torch.int32)
        return Routing(torch.tensor([list(row.values()) for row in rows]), ids)


def stock_config(rule, bias, **changes):
    from sglang.srt.configs.shared_experts import SharedExpertsConfig
    from sglang.srt.layers.moe.topk import TopKConfig

    shared = SharedExpertsConfig(num_fused_shared_experts=rule.slots - rule.top_k)
    config = TopKConfig(rule.slots, renormalize=rule.renormalize, shared_experts=shared, layer_id=1)
    if bias is not None:  # as DeepSeek's block has it on CUDA
        config.use_grouped_topk, config.correction_bias = True, bias
        config.num_expert_group, config.topk_group = rule.groups, rule.kept_groups
        config.routed_scaling_factor = rule.scale
        config.apply_routed_scaling_factor_on_output = True
    return replace(config, **changes)


@contextmanager
def taken_block(folder, *flags, platform="cuda", kernel=TopKInPython):
    """Yields DeepSeek's block, its weights, and what was logged as its router was taken."""
    checkpoint = Checkpoint()
    config = start(checkpoint.write(folder), *flags)
    from mxfp4_moe_plugin.sglang import router

    with ExitStack() as stack, torch.no_grad():
        pretend(stack, **PLATFORMS[platform])
        block = moe_block(load_model(config))
        stand_ins = {"HopperBackend": ReferenceBackend, "_top_k": lambda rule, *_: kernel(rule)}
        with mock.patch.multiple(router, **stand_ins), logged() as log:
            router.take_routers([(block, block.experts)])
        yield block, checkpoint.decoded, log.text


@in_sglang
def test_only_plain_routers_have_a_rule(tmp_path):
    start(Checkpoint().write_config(tmp_path))
    from mxfp4_moe_plugin.sglang.router import rule_of

    for rule in (RULES[name] for name in MODELS):
        assert rule_of(stock_config(rule, random_inputs(rule, 1)[1]), rule.experts) == rule
    rule = RULES["deepseek-v3"]
    bias = random_inputs(rule, 1)[1]
    others = [
        stock_config(rule, bias, use_grouped_topk=False, scoring_func="sqrtsoftplus"),
        stock_config(rule, bias, custom_routing_function=torch.topk),
        stock_config(rule, bias.bfloat16()),
        stock_config(rule, bias[1:]),
        stock_config(replace(rule, shared_weight=1.0), None),  # a softmax
    ]
    assert [rule_of(config, rule.experts) for config in others] == [None] * 5


@pytest.mark.parametrize("flags", [(), (FUSE,)], ids=["separate", "fused"])
@pytest.mark.parametrize("platform", ["cuda", "cpu"], ids=["router scales", "model scales"])
@in_sglang
def test_the_block_gives_the_same_output_on_our_top_k(tmp_path, platform, flags):
    with taken_block(tmp_path, *flags, platform=platform) as (block, weights, log):
        assert "mxfp4_moe router: our top-k" in log
        ours = block.topk.topk_config.mxfp4_moe_top_k
        ours.calls = 0
        assert_block_matches(block, weights)
        assert ours.calls == 2  # the block's, and the reference's choice of experts


@in_sglang(ranks=2)
def test_expert_parallel_ranks_add_the_fused_shared_expert_once(tmp_path):
    flags = "--tp-size=2", "--ep-size=2", FUSE
    with taken_block(own_folder(tmp_path), *flags) as (block, weights, _):
        assert block.topk.topk_config.mxfp4_moe_top_k.rule.shared_weight == 1
        assert_block_matches(block, weights)


@pytest.mark.parametrize("fault", [{"scale": 2.0}, {"kept_groups": 1}, {"shared_weight": 0.4}])
@in_sglang
def test_a_top_k_that_differs_from_sglangs_is_not_taken(tmp_path, fault):
    def faulty(rule):
        return mock.Mock(rule=rule, side_effect=TopKInPython(replace(rule, **fault)))

    with taken_block(tmp_path, FUSE, kernel=faulty) as (block, weights, log):
        assert "differs from SGLang's" in log and "ours failed its check" in log
        assert not hasattr(block.topk.topk_config, "mxfp4_moe_top_k")
        assert_block_matches(block, weights)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@in_sglang
def test_the_kernel_for_each_type_of_logits_is_compared(tmp_path, dtype):
    def faulty(rule):
        right, wrong = TopKInPython(rule), TopKInPython(replace(rule, scale=2.0))

        def top_k(logits, bias):
            return (wrong if logits.dtype == dtype else right)(logits, bias)

        return mock.Mock(rule=rule, side_effect=top_k)

    with taken_block(tmp_path, kernel=faulty) as (_, _, log):
        assert "ours failed its check" in log


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--ep-dispatch-algorithm=fake", "it simulates the routing"),
        ("--enable-deterministic-inference --attention-backend=triton", "is deterministic"),
    ],
)
@in_sglang
def test_some_modes_keep_sglangs(tmp_path, flags, reason):
    with taken_block(tmp_path, *flags.split()) as (block, _, log):
        assert reason in log
        assert not hasattr(block.topk.topk_config, "mxfp4_moe_top_k")


@in_sglang(ranks=2)
def test_gathered_dp_attention_keeps_sglangs(tmp_path):
    with taken_block(own_folder(tmp_path), "--tp-size=2", "--attn-dp-size=2") as (block, _, log):
        assert rank() > 0 or "it masks DP attention's padding" in log
        assert not hasattr(block.topk.topk_config, "mxfp4_moe_top_k")


@in_sglang
def test_calls_that_our_kernel_was_not_made_for_are_sglangs(tmp_path):
    with taken_block(tmp_path) as (block, _, _), logged() as log:
        from sglang.srt.layers.moe import topk

        x, config = inputs(), block.topk.topk_config
        logits, ours = block.gate(x), config.mxfp4_moe_top_k
        select, ours.calls = functools.partial(topk.select_experts, x, logits, config), 0
        select(dynamic_expert_bias=config.correction_bias.expand_as(logits))
        with mock.patch.object(config, "top_k", 1):
            assert select().topk_ids.shape == (len(x), 1)
        assert ours.calls == 0
        select()
        assert ours.calls == 1
    assert log.text.count("the rule has changed since start-up") == 1


@in_sglang
def test_compiled_code_traces_sglangs_whole(tmp_path):
    with taken_block(tmp_path, FUSE, platform="cpu") as (block, _, _):
        x, ours, compiled = inputs(), block.topk.topk_config.mxfp4_moe_top_k, CompileCounter()
        logits = block.gate(x)
        expected, ours.calls = Routing(*block.topk.forward_native(x, logits)[:2]), 0
        del os.environ["TORCHDYNAMO_DISABLE"]  # this process is the test's own
        with torch._dynamo.config.patch(disable=False):
            route = torch.compile(block.topk.forward_native, fullgraph=True, backend=compiled)
            got = Routing(*route(x, logits)[:2])
        assert (compiled.frame_count, ours.calls) == (1, 0)
        ids = ours.rule.experts + 1
        torch.testing.assert_close(got.dense(ids), expected.dense(ids), rtol=2**-6, atol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("model", MODELS)
@in_sglang
def test_it_picks_sglangs_experts(tmp_path, model, device):
    start(Checkpoint().write_config(tmp_path), device=device)
    from sglang.srt.layers.moe import topk

    from mxfp4_moe_plugin.sglang import guards
    from mxfp4_moe_plugin.sglang.router import routes_alike

    guards.install()  # as loading a model would
    rule, tokens, real = RULES[model], 512, 500
    kernel = top_k_of if device == "cuda" else TopKInPython
    logits, bias = random_inputs(rule, tokens, torch.float32)
    config, top_k = stock_config(rule, bias, torch_native=device == "cpu"), kernel(rule)
    assert routes_alike(top_k, config, logits.bfloat16())
    assert not routes_alike(kernel(replace(rule, scale=1.1 * rule.scale)), config, logits)

    def route(logits, config):
        count = logits.new_tensor(real, dtype=torch.int32)
        chosen = topk.select_experts(logits, logits, config, layer_id=1, num_token_non_padded=count)
        return Routing(*chosen[:2])

    hooked = replace(config)
    hooked.mxfp4_moe_top_k = spy = mock.Mock(rule=rule, side_effect=top_k)
    for typed in (logits, logits.bfloat16()):
        is_clear = rule.is_clear(typed, bias)
        spoilt = typed.clone()
        spoilt[0] = spoilt[-1] = torch.nan
        is_clear[0] = is_clear[real:] = False
        ours, theirs = route(spoilt, hooked), route(spoilt, config)

        assert is_clear.any()
        assert torch.equal(ours.ids[real:], theirs.ids[real:])
        assert len(ours.ids[0].unique()) == rule.slots
        dense = (routing.dense(rule.experts + 1)[is_clear] for routing in (ours, theirs))
        torch.testing.assert_close(*dense, rtol=2**-7, atol=0)
    assert spy.call_count == 2
