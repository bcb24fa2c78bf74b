"""vLLM's real layer on the CPU trial platform. Its kernels need a GPU, so ours stand in."""

from contextlib import nullcontext
from unittest.mock import Mock, patch

import pytest
import torch

from mxfp4_moe_plugin import Activation, Experts
from mxfp4_moe_plugin.tools.harness.implementations import PEERS
from mxfp4_moe_plugin.tools.harness.peers import autotune_flashinfer
from mxfp4_moe_plugin.tools.harness.workloads import Geometry, choose_workloads
from mxfp4_moe_plugin.tools.layer_bench import benchmark
from mxfp4_moe_plugin.tools.layer_bench.trial import Trial
from tests.tools.harness.helpers import CPU, TINY, TINY_RANK, outcomes_of
from tests.vllm.worker import on_fresh_cpu


class TrialWithoutKernels(Trial):
    def __call__(self, lock):
        from vllm.model_executor.layers.quantization import mxfp4

        def apply(method, layer, x, topk_weights, topk_ids, shared_experts, shared_input):
            assert x.shape[1] == 256 and layer.moe_config.moe_backend == "marlin"
            w13, w2 = (
                (layer.w13_weight, layer.w13_weight_scale),
                (layer.w2_weight, layer.w2_weight_scale),
            )
            return Experts(*w13, *w2, expert_map=layer.expert_map)(x, topk_weights, topk_ids)

        marlin = (mxfp4.Mxfp4MoeBackend.MARLIN, Mock())  # which pads both of the layer's sizes
        mxfp4.select_deepseek_v4_mxfp4_moe_backend = lambda config: marlin
        mxfp4.Mxfp4MoEMethod.process_weights_after_loading = Mock()
        mxfp4.Mxfp4MoEMethod.is_monolithic = False
        mxfp4.Mxfp4MoEMethod.apply = apply
        return super().__call__(lock)


class GptOssTrialWithoutKernels(Trial):
    def __call__(self, lock):
        from vllm.model_executor.layers.quantization import mxfp4

        def apply_monolithic(method, layer, x, logits):
            w13, w13_scale, w13_bias = (
                torch.cat([rows[:, 0::2], rows[:, 1::2]], 1)
                for rows in (layer.w13_weight, layer.w13_weight_scale, layer.w13_bias)
            )
            experts = Experts(
                *(w13, w13_scale, layer.w2_weight, layer.w2_weight_scale),
                w13_bias=w13_bias,
                w2_bias=layer.w2_bias,
                activation=Activation("swiglu_oai"),
            )
            chosen, ids = logits.float().topk(layer.top_k)
            return experts(x, chosen.softmax(-1), ids)

        mxfp4.select_mxfp4_moe_backend = lambda config: (mxfp4.Mxfp4MoeBackend.MARLIN, Mock())
        mxfp4.GptOssMxfp4MoEMethod.process_weights_after_loading = Mock()
        mxfp4.GptOssMxfp4MoEMethod.is_monolithic = True
        mxfp4.GptOssMxfp4MoEMethod.apply_monolithic = apply_monolithic
        return super().__call__(lock)


@on_fresh_cpu
def test_vllms_layer_gets_our_weights_padded_and_our_shard_of_the_experts():
    workloads = choose_workloads([TINY_RANK], [1, 20])
    trial = TrialWithoutKernels(CPU, PEERS["marlin"], TINY_RANK, workloads, copies=2)
    (outcome,) = outcomes_of([trial], jobs=1, gpu_bytes=0, timeout=600)
    assert outcome.failure is None, outcome.log
    assert [0 < measurement.error < 0.005 for measurement in outcome.results] == [True, True]


@on_fresh_cpu
def test_gpt_osss_layer_gets_alternating_rows_biases_and_logits():
    geometry = Geometry("tiny", 8, 96, 160, 4, is_gpt_oss=True)
    workloads = choose_workloads([geometry], [20])
    trial = GptOssTrialWithoutKernels(CPU, PEERS["triton"], geometry, workloads, 1, with_top_k=True)
    (outcome,) = outcomes_of([trial], jobs=1, gpu_bytes=0, timeout=600)
    assert outcome.failure is None, outcome.log
    assert 0 < outcome.results[0].error < 0.005


@pytest.mark.slow
def test_a_peer_that_cannot_run_here_gives_vllms_reason(monkeypatch):
    """This one imports vLLM from nothing."""
    monkeypatch.setenv("MXFP4_MOE_CPU_TRIAL", "1")
    monkeypatch.setenv("VLLM_NO_USAGE_STATS", "1")
    messages = []
    workloads, peers = choose_workloads([TINY], [1]), [PEERS["marlin"]]
    (result,) = benchmark.run(CPU, workloads, peers, jobs=1, timeout=600, progress=messages.append)
    assert result.us is None and "MARLIN" in result.failure and "support" in result.failure
    assert "Traceback" in messages[-1]


@pytest.mark.parametrize("working", [set(), {1}], ids=["none works", "one works"])
@on_fresh_cpu
def test_flashinfer_is_timed_only_if_its_autotuner_could_time_a_tactic(working):
    from flashinfer import autotuner

    class Gemm(autotuner.TunableRunner):
        def get_valid_tactics(self, inputs, profile):
            return [0, 1]

        def forward(self, inputs, tactic=-1, **_):
            return None

    def time_tactic(tuner, runner, inputs, tactic, *args, **options):
        if tactic not in working:
            raise RuntimeError("nvcc failed")
        return 1.0

    def call():
        config, x = autotuner.TuningConfig(), torch.zeros(4, 8)
        chosen.append(autotuner.AutoTuner.get().choose_one("gemm", [Gemm()], config, [x])[1])

    chosen = []
    with (
        patch("vllm.utils.flashinfer.autotune", autotuner.autotune),  # a no-op without nvcc
        patch("torch.cuda.is_current_stream_capturing", return_value=False),
        patch.object(autotuner.AutoTuner, "_profile_single_kernel", time_tactic),  # needs a GPU
        nullcontext() if working else pytest.raises(RuntimeError, match="could time no tactic"),
    ):
        autotune_flashinfer(call, [4])
    assert chosen == [1 if working else -1]
