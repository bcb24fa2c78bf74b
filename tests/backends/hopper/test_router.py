"""The router's kernels, against a reading of each rule in plain Python."""

import math
import re

import pytest
import torch

from mxfp4_moe_plugin.backends.cuda import nvrtc
from mxfp4_moe_plugin.backends.hopper.router import GATE_MAX_TOKENS, Gate, TopK
from mxfp4_moe_plugin.core.hardware import Gpu
from mxfp4_moe_plugin.core.routing import RoutingRule
from mxfp4_moe_plugin.core.settings import Settings
from mxfp4_moe_plugin.tools.tuner.poison import Poisoned
from tests.backends.kernels.harness import DEVICE

RULES = {
    "deepseek-v3": RoutingRule(256, 8, "sigmoid", True, 2.5, True, groups=8, kept_groups=4),
    "ragged-groups": RoutingRule(40, 6, "sigmoid", False, 1.0, True, groups=4, kept_groups=2),
    "kimi-k3": RoutingRule(896, 16, "sigmoid", has_bias=True),
    "gpt-oss": RoutingRule(128, 4),
    "qwen2": RoutingRule(60, 4, renormalize=False),
    "all-chosen": RoutingRule(2, 2, "sigmoid"),
}
EACH_RULE = pytest.mark.parametrize("rule", RULES.values(), ids=RULES)


def by_hand(rule, logits, bias):
    """One token's weight for each of its experts, best first."""
    if rule.scoring == "sigmoid":
        scores = [1 / (1 + math.exp(-logit)) for logit in logits]
    else:
        total = sum(map(math.exp, logits))
        scores = [math.exp(logit) / total for logit in logits]
    biased = [score + (bias[i] if bias else 0) for i, score in enumerate(scores)]
    size = rule.experts // rule.groups
    groups = [range(first, first + size) for first in range(0, rule.experts, size)]
    groups.sort(key=lambda group: -sum(sorted(biased[i] for i in group)[-2:]))
    rivals = sorted(i for group in groups[: rule.kept_groups] for i in group)
    winners = sorted(rivals, key=lambda i: -biased[i])[: rule.top_k]
    total = sum(scores[i] for i in winners) if rule.renormalize else 1
    return {i: rule.scale * scores[i] / total for i in winners}


def random_inputs(rule, tokens, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(tokens, rule.experts, generator=generator).to(DEVICE, dtype)
    bias = torch.randn(rule.experts, generator=generator).mul(0.1).to(DEVICE)
    return logits, bias if rule.has_bias else None


def top_k_of(rule):
    return TopK(rule, Gpu.of(DEVICE), Settings.from_env().cache_dir)


@pytest.mark.gpu
@EACH_RULE
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_the_top_k(rule, dtype):
    logits, bias = random_inputs(rule, 67, dtype)
    logits = torch.cat([logits, torch.full_like(logits, torch.nan)], 1)[:, : rule.experts]
    with Poisoned():
        weights, ids = top_k_of(rule)(logits, bias)
    for row, own_weights, own_ids in zip(logits, weights.tolist(), ids.tolist(), strict=True):
        expected = by_hand(rule, row.tolist(), None if bias is None else bias.tolist())
        assert own_ids == list(expected)
        assert own_weights == pytest.approx(list(expected.values()), rel=1e-5)


@pytest.mark.gpu
@EACH_RULE
def test_every_row_gets_distinct_experts_unless_it_is_padding(rule):
    logits, bias = random_inputs(rule, 7)
    top_k = top_k_of(rule)
    clean = top_k(logits, bias)
    for row, value in enumerate([torch.nan, torch.nan, torch.inf, -torch.inf, 0]):
        logits[row] = value
    logits[5, ::2] = torch.nan
    weights, ids = top_k(logits, bias, torch.arange(7, device=DEVICE) == 0)

    assert (ids[0] == -1).all()
    assert (weights[0] == 0).all()
    assert all(len(set(row) & set(range(rule.experts))) == rule.top_k for row in ids[1:].tolist())
    assert weights[1].isnan().all()
    assert torch.equal(weights[6], clean.weights[6])
    assert top_k(logits[:0], bias).ids.shape == (0, rule.top_k)


@pytest.mark.gpu
@pytest.mark.parametrize(("experts", "hidden"), [(256, 7168), (5, 8), (60, 2888), (24, 16384)])
def test_the_gate(experts, hidden):
    gate = Gate(experts, hidden, Gpu.of(DEVICE), Settings.from_env().cache_dir)
    generator = torch.Generator(DEVICE).manual_seed(0)
    weights, x = (
        torch.randn(rows, hidden, generator=generator, device=DEVICE).bfloat16()
        for rows in (experts, GATE_MAX_TOKENS)
    )
    expected = x.double() @ weights.double().T
    with Poisoned():
        whole = gate(x, weights)
        assert all(torch.equal(gate(x[:rows], weights), whole[:rows]) for rows in (1, 9, 17))
    torch.testing.assert_close(whole.double(), expected, rtol=2**-8, atol=1e-5 * hidden**0.5)


@EACH_RULE
def test_rounding_never_changes_a_clear_choice(rule):
    logits, bias = random_inputs(rule, 64)
    is_clear = rule.is_clear(logits, bias)
    noise = torch.rand(rule.experts, generator=torch.Generator().manual_seed(1)).sub(0.5) / 128
    biases = [None] * 2 if bias is None else [bias.tolist(), (bias.cpu() + noise).tolist()]
    assert is_clear.any()
    for row in logits[is_clear].tolist():
        exact, rounded = (set(by_hand(rule, row, each)) for each in biases)
        assert exact == rounded


@pytest.mark.slow
def test_the_largest_compile_without_spills():
    widest = RoutingRule(1024, 32, "sigmoid", has_bias=True, groups=32, kept_groups=2)
    assert TopK.why_not(widest) is None
    for source in (TopK.source(widest), Gate.source(1024, 16384)):
        report = nvrtc.compile_source(source).log
        assert set(re.findall(r"(\d+) bytes stack frame", report)) == {"0"}, report


@pytest.mark.parametrize(
    ("rule", "reason"),
    [
        (RoutingRule(2048, 8), "over 1024 experts"),
        (RoutingRule(160, 6, groups=8, kept_groups=3), "softmax with a bias or with groups"),
        (RoutingRule(96, 6, "sigmoid", has_bias=True, groups=3), "3 groups of 96"),
        (RoutingRule(64, 6, "sigmoid", groups=8), "best expert alone"),
    ],
)
def test_other_rules_are_declined(rule, reason):
    assert reason in TopK.why_not(rule)
