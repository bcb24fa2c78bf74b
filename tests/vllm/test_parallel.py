"""Real `vllm serve` with two ranks on the CPU."""

from dataclasses import replace

import pytest

from mxfp4_moe_plugin.demo.model import TinyModel
from mxfp4_moe_plugin.demo.run import run_demo
from mxfp4_moe_plugin.demo.target import CPU_TRIAL


@pytest.mark.parametrize(
    ("flags", "share", "shared"),
    [
        pytest.param(["-tp=2"], "17 experts, hidden 256, intermediate 96", "fused", id="tensor"),
        pytest.param(
            ["-dp=2", "--enable-expert-parallel", "--api-server-count=1"],
            "8 experts, hidden 256, intermediate 192",
            "separate (the layer is not purely tensor-parallel)",
            id="data-and-expert",  # the one that runs the modular kernel
        ),
    ],
)
def test_two_ranks_serve_a_shuffled_checkpoint(flags, share, shared):
    target = replace(CPU_TRIAL, flags=(*CPU_TRIAL.flags, *flags))
    report = []
    agreement = run_demo(TinyModel(intermediate=192), target, report.append)
    print(agreement)
    assert f"backend reference, precision bf16, {share}" in "\n".join(report)
    assert f"shared expert {shared}" in "\n".join(report)
    assert agreement.holds
