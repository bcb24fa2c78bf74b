"""vLLM's own choice of batched experts, their buffers and their calls, on the CPU trial platform.

Their kernels need a GPU. Stand-ins ask of their arguments what the kernels' launchers do.
"""

import json
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import silu

from mxfp4_moe_plugin.core.masked import FP8, quantize_groups
from mxfp4_moe_plugin.core.mxfp4 import dequantize
from mxfp4_moe_plugin.tools.harness import peers
from mxfp4_moe_plugin.tools.harness.implementations import PEERS
from mxfp4_moe_plugin.tools.harness.workloads import Geometry, choose_batched_workloads
from mxfp4_moe_plugin.tools.layer_bench.batched_trial import BatchedTrial
from tests.tools.harness.helpers import CPU, outcomes_of
from tests.vllm.worker import on_fresh_cpu

GEOMETRY = Geometry("tiny-ep4", experts=8, hidden=384, intermediate=128, top_k=2, ranks=4)
WORKLOADS = choose_batched_workloads([GEOMETRY], [2, 40])
H200 = SimpleNamespace(
    index=0,
    name="NVIDIA H200",
    is_ppu=False,
    sm_version=90,
    sm_count=132,
    l2_cache_size=50 << 20,
    max_smem_size=227 << 10,
    max_registers_per_sm=65536,
)


def multiply(x, counts, codes, scales, out):
    """Each expert's first rows, in 2D buffers."""
    assert counts.dtype == torch.int32 and x.is_contiguous() and out.is_contiguous()
    weights = dequantize(codes.view(torch.uint8), scales.view(torch.uint8))
    assert len(x) == len(out) == len(counts) * WORKLOADS[0].capacity
    parts = (each.chunk(len(counts)) for each in (x, out))
    for rows, results, count, matrix in zip(*parts, counts, weights, strict=True):
        results[:count] = rows[:count].float() @ matrix.T
    return out


def stand_in_for_marlin():
    from vllm.model_executor.layers.fused_moe.experts import marlin_moe

    def run(hidden_states, expert_num_tokens, w1, w2, w1_scale, w2_scale, output, **others):
        assert hidden_states.dtype == torch.bfloat16 and hidden_states.shape == output.shape
        assert output.shape[2] == 512  # it pads
        x = hidden_states.view(-1, 512)
        both = multiply(x, expert_num_tokens, w1, w1_scale, torch.empty(len(x), w1.shape[1]))
        gate, up = both.chunk(2, 1)
        multiply(silu(gate) * up, expert_num_tokens, w2, w2_scale, output.view(x.shape))

    marlin_moe.batched_fused_marlin_moe = run
    marlin_moe.MarlinExpertsBase._supports_current_device = lambda: True
    marlin_moe.MarlinExpertsBase.prepare_mxfp4_weights = lambda layer, *tensors: tensors[:6]


def stand_in_for_humming():
    from humming import device, ops, transform, tune
    from vllm.model_executor.layers.fused_moe.experts import fused_humming_moe
    from vllm.platforms import current_platform
    from vllm.platforms.interface import DeviceCapability

    def process_input(inputs, *, outputs, quant_mode, activation_type, layout, **others):
        assert layout == "grouped_mask" and inputs.ndim == 2
        assert quant_mode == "dynamic_group" and activation_type != "none"  # x came rounded
        gate, up = inputs.float().chunk(2, 1)
        values, scales = quantize_groups(silu(gate) * up)
        return outputs.copy_(values), scales, None

    def gemm(inputs, input_scale, expert_layout, weight, weight_scale, outputs, **others):
        assert json.loads(others["compute_config"])["gemm_type"] == "grouped_masked"
        rows, kernels = others["valid_shape_m"], json.loads(others["tuning_config"])
        assert rows in [workload.expected_rows for workload in WORKLOADS]
        assert any(a < rows <= b for a, b, _ in kernels)
        assert inputs.dtype == FP8
        assert input_scale.is_contiguous() and input_scale.dtype == torch.float32
        inputs = inputs.float() * input_scale.repeat_interleave(128, 1)
        return multiply(inputs, expert_layout, weight, weight_scale, outputs)

    h200 = device.current_device
    h200._value = H200
    device.DeviceInfo.__new__ = lambda *_: h200
    tune.get_device_index, torch.cuda.device = lambda _: 0, nullcontext
    transform.transform_humming_tensors = lambda config, tensors, **options: tensors
    ops.process_input, ops.humming_gemm = process_input, gemm
    current_platform.get_device_capability = lambda *_: DeviceCapability(9, 0)
    fused_humming_moe.create_humming_locks = lambda device: None
    fused_humming_moe.HummingExpertsBase._supports_current_device = lambda: True


class TrialWithoutKernels(BatchedTrial):
    def __call__(self, lock):
        peers.import_engine(self.implementation)
        stand_in_for_marlin() if self.implementation.name == "marlin" else stand_in_for_humming()
        return super().__call__(lock)


@pytest.mark.parametrize(
    ("peer", "kernel", "errors"),
    [
        ("marlin", "BatchedMarlinExperts", (0, 0.005)),
        ("humming_fp8_g128", "BatchedHummingGroupedExperts", (0.02, 0.06)),
    ],
)
@on_fresh_cpu
def test_vllms_batched_experts_get_the_rows_as_they_need_them(peer, kernel, errors):
    trial = TrialWithoutKernels(CPU, PEERS[peer], GEOMETRY, WORKLOADS, copies=2)
    (outcome,) = outcomes_of([trial], jobs=1, gpu_bytes=0, timeout=600)
    assert outcome.failure is None, outcome.log
    assert [each.plan for each in outcome.results] == [kernel] * 2
    assert all(errors[0] < each.error < errors[1] for each in outcome.results)
