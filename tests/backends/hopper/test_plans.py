"""Plans, and that their kernels compile well for sm_90a. Needs no GPU."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from mxfp4_moe_plugin import Activation
from mxfp4_moe_plugin.backends.cuda import nvrtc
from mxfp4_moe_plugin.backends.hopper.backend import HopperBackend
from mxfp4_moe_plugin.backends.hopper.defaults import Defaults
from mxfp4_moe_plugin.backends.hopper.gemv import GemvPlan
from mxfp4_moe_plugin.core.hardware import Gpu
from mxfp4_moe_plugin.core.settings import Settings
from mxfp4_moe_plugin.core.spec import LayerSpec, Shape
from mxfp4_moe_plugin.dispatch.plan_file import builtin_files, parse

H200 = Gpu("H200", "sm_90", 132)
DEEPSEEK_V3 = Shape(257, 7168, 256)
SORTED = {"kernel": "sorted", "block_rows": 64, "warp_tiles": 1, "step_lines": 2, "down_bands": 4}


def compiler_reports(layer, plans):
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda plan: nvrtc.compile_source(plan.source(layer)).log, plans))


@pytest.mark.slow
def test_default_plans_compile_with_overlapping_wgmmas(precision):
    layer = LayerSpec(DEEPSEEK_V3, 257, H200, precision)
    batched = replace(layer, shape=Shape(8, 7168, 2048), batched=True)
    reports = compiler_reports(layer, Defaults(layer).all())
    gpt_oss = LayerSpec(
        Shape(128, 2880, 1440, True), 128, H200, precision, Activation("swiglu_oai")
    )
    reports += compiler_reports(gpt_oss, [Defaults(gpt_oss).choose(2048, 4)])
    for report in reports + compiler_reports(batched, [Defaults(batched).choose(256, 1)]):
        assert "sm_90a" in report
        assert not re.search("warning|Performance Loss|setmaxnreg", report), report
        # A few dozen spilled words, in a loop, cost FP8 a fifth of its speed.
        assert max(map(int, re.findall(r"(\d+) bytes spill stores", report))) <= 16, report
        # Accumulators indexed at run time take thousands of bytes, and do not count as spills.
        assert max(map(int, re.findall(r"(\d+) bytes stack frame", report))) <= 256, report


@pytest.mark.slow
@pytest.mark.parametrize(
    "activation",
    [Activation("swiglu_oai"), Activation("situ", linear_beta=25), Activation("swiglu_step")],
)
def test_ragged_shapes_and_other_activations_compile(precision, activation):
    layer = LayerSpec(Shape(1024, 2912, 32), 1024, H200, precision, activation)
    for report in compiler_reports(layer, Defaults(layer).all()[:-2]):
        assert not re.search("warning|Performance Loss", report), report


@pytest.mark.parametrize("global_experts", [257, 2056])
def test_every_call_gets_a_plan_that_was_compiled_at_start_up(precision, global_experts):
    defaults = Defaults(LayerSpec(DEEPSEEK_V3, global_experts, H200, precision))
    calls = [
        (tokens, top_k) for tokens in (0, *(1 << n for n in range(18))) for top_k in (1, 9, 32)
    ]
    assert {defaults.choose(*call) for call in calls} == set(defaults.all())
    assert all(defaults.candidates(*call)[0] == defaults.choose(*call) for call in calls)


@pytest.mark.slow
@pytest.mark.parametrize("sms", [32, 132])
def test_the_widest_layer_fits_the_gemv_plans_shared_memory(precision, sms):
    gpu = replace(H200, multiprocessors=sms)
    layer = LayerSpec(Shape(8, 8192, 8192, has_bias=True), 8, gpu, precision)
    (report,) = compiler_reports(layer, [GemvPlan(precision=precision)])
    assert not re.search("warning|Performance Loss", report), report


@pytest.mark.parametrize(("intermediate", "sms"), [(14336, 132), (256, 16)])
def test_what_the_gemv_plan_cannot_hold_takes_another(intermediate, sms):
    layer = LayerSpec(Shape(8, 4096, intermediate), 8, replace(H200, multiprocessors=sms))
    backend, plan = HopperBackend(layer, Settings.from_env()), GemvPlan(precision="bf16")
    assert plan not in [*backend.default_plans(), *backend.candidate_plans(1, 2)]
    assert "the gemv kernel" in backend.why_not_plan(plan)


@pytest.mark.parametrize(
    ("precision", "tokens", "kernel"),
    [("bf16", 2, "gemv"), ("fp8", 1, "gemv"), ("fp8", 2, "sorted")],
)
def test_fp8_leaves_the_gemv_plan_sooner(precision, tokens, kernel):
    gpt_oss = LayerSpec(Shape(128, 2880, 2880, has_bias=True), 128, H200, precision)
    assert Defaults(gpt_oss).choose(tokens, top_k=4).choices["kernel"] == kernel


def test_a_batched_row_too_short_to_stage_fp8_in_is_refused():
    layer = LayerSpec(Shape(4, 32, 64), 4, H200, "fp8", batched=True)
    with pytest.raises(ValueError, match="hidden size of at least 64; use bf16"):
        Defaults(layer).choose(8, 1).source(layer)


def test_a_plan_survives_a_plan_file():
    for plan in Defaults(LayerSpec(DEEPSEEK_V3, 257, H200)).all():
        assert HopperBackend.make_plan("bf16", plan.choices) == plan


def test_shipped_plans_are_for_these_kernels():
    entries = [entry for path in builtin_files() for entry in parse(path.read_bytes(), path)]
    entries = [entry for entry in entries if entry.backend == HopperBackend.name]
    assert {entry.revision for entry in entries} == {HopperBackend.revision}
    for entry in entries:
        assert HopperBackend.make_plan(entry.precision, entry.plan).choices == entry.plan


@pytest.mark.parametrize(
    ("precision", "choices", "message"),
    [
        ("bf16", {}, "kernel must be one of gemv, direct, sorted"),
        ("bf16", SORTED | {"tile": 3}, "has the keys kernel, block_rows"),
        ("bf16", SORTED | {"block_rows": 60}, "block_rows must be one of"),
        ("bf16", SORTED | {"warp_tiles": True}, "warp_tiles must be one of"),
        ("bf16", SORTED | {"block_rows": 96}, "need warp_tiles 2"),
        ("bf16", SORTED | {"block_rows": 160, "warp_tiles": 2}, "need fewer step_lines"),
        ("bf16", SORTED | {"step_lines": 4}, "above 48 need fewer step_lines"),
        ("fp8", SORTED | {"step_lines": 3}, "step_lines is 1 or 2"),
        ("fp8", SORTED | {"kernel": "batched"}, "scales each line apart"),
        ("fp8", {"kernel": "direct", "gate_up_tiles": 1, "down_tiles": 2}, "use sorted"),
    ],
)
def test_bad_plans_are_refused(precision, choices, message):
    with pytest.raises(ValueError, match=message):
        HopperBackend.make_plan(precision, choices)
