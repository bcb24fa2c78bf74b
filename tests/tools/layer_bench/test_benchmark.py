import math
from dataclasses import replace
from unittest.mock import Mock

import pytest

from mxfp4_moe_plugin.dispatch import selection
from mxfp4_moe_plugin.tools.harness import peers
from mxfp4_moe_plugin.tools.harness.implementations import (
    choose_batched_implementations,
    choose_implementations,
)
from mxfp4_moe_plugin.tools.harness.pool import Outcome
from mxfp4_moe_plugin.tools.harness.workloads import (
    GEOMETRIES,
    choose_batched_workloads,
    choose_workloads,
)
from mxfp4_moe_plugin.tools.layer_bench import benchmark
from mxfp4_moe_plugin.tools.layer_bench.trial import Measurement
from tests.samples import TiledBackend
from tests.tools.harness.helpers import CPU, TINY, TINY_RANK

H100_SIZED = replace(CPU, l2_bytes=50 << 20)


def trial_of(geometry, tokens, rig=CPU):
    workloads = choose_workloads([geometry], tokens)
    (trial,) = benchmark.plan_trials(rig, workloads, choose_implementations("bf16", ["none"]))
    return trial


@pytest.mark.slow
def test_a_run_measures_ours_and_reports_a_missing_engine(monkeypatch):
    monkeypatch.setattr(peers, "find_spec", lambda name: None)
    workloads = choose_workloads([TINY, TINY_RANK], [1, 20])
    implementations = choose_implementations("bf16", ["marlin"])
    results = benchmark.run(CPU, workloads, implementations, jobs=None, timeout=600, progress=print)

    assert [(each.workload, each.implementation) for each in results] == [
        (workload, implementation) for workload in workloads for implementation in implementations
    ]
    for ours, marlin in zip(results[::2], results[1::2], strict=True):
        assert ours.us > 0 and 0 < ours.error < 0.005 and ours.plan == "reference bf16"
        assert marlin.us is None and "vLLM is not installed" in marlin.failure


def test_calls_rotate_through_the_copies_and_are_timed_alone():
    lock = Mock()

    def count_layers(calls):
        assert [name for name, *_ in lock.method_calls] == ["shared", "exclusive"]
        assert calls[0].func is not calls[1].func
        return len({id(call.func) for call in calls})

    trial = trial_of(TINY, [1], replace(CPU, timer=count_layers))
    assert [measurement.us for measurement in trial(lock)] == [trial.copies] == [3]


def test_the_smallest_batch_decides_the_number_of_copies():
    assert trial_of(GEOMETRIES["e257_i256"], [16, 512], H100_SIZED).copies == 1
    assert trial_of(GEOMETRIES["e257_i256"], [1, 512], H100_SIZED).copies == 4


def test_small_calls_are_timed_before_large_ones_of_any_routing():
    workloads = choose_workloads([TINY], [20, 1], ["uniform", "skewed"])
    (trial,) = benchmark.plan_trials(CPU, workloads, choose_implementations("bf16", ["none"]))
    assert [measurement.workload.tokens for measurement in trial(Mock())] == [1, 1, 20, 20]


def test_the_default_run_fits_an_h100_at_once():
    trials = benchmark.plan_trials(H100_SIZED, choose_workloads(), choose_implementations("bf16"))
    assert len(trials) == 12
    assert sum(trial.gpu_bytes for trial in trials) < 75 << 30


def test_a_crash_fails_only_what_was_not_yet_measured():
    trial = trial_of(TINY, [1, 2])
    outcome = Outcome([Measurement(trial.workloads[0], 5.0, 0.003, None)], "crashed", "")
    results = benchmark.results_of(trial, outcome)
    assert [(each.us, each.failure) for each in results] == [(5.0, None), (None, "crashed")]


@pytest.mark.parametrize("error", [0.05, math.nan, math.inf])
def test_a_wrong_output_gets_no_time(error):
    trial = trial_of(TINY, [1])
    outcome = Outcome([Measurement(trial.workloads[0], 5.0, error, None)], None, "")
    (result,) = benchmark.results_of(trial, outcome)
    assert result.us is None and result.failure.startswith("wrong output")


@pytest.mark.parametrize(
    ("precision", "backend", "errors"),
    [
        ("bf16", "reference", (0, 0.005)),
        ("fp8", "reference", (0.02, 0.08)),
        ("bf16", "tiled", (0, 0.005)),  # it has no batched kernels
    ],
)
def test_a_batched_call_and_its_rows_packed_are_checked(monkeypatch, precision, backend, errors):
    if backend == "tiled":
        monkeypatch.setattr(selection, "BACKENDS", {backend: TiledBackend})
    workloads = choose_batched_workloads([replace(TINY_RANK, hidden=128)], [1, 6])
    implementations = choose_batched_implementations(precision, ["none"])
    batched, packed = benchmark.plan_trials(CPU, workloads, implementations)
    for trial in (batched, packed):
        for measurement, workload in zip(trial(Mock()), workloads, strict=True):
            assert measurement.workload == workload and measurement.plan.startswith(backend)
            assert errors[0] < measurement.error < errors[1]


@pytest.mark.parametrize(
    ("precision", "names"),
    [("bf16", ["humming", "marlin"]), ("fp8", ["humming_fp8", "humming_fp8_g128"])],
)
def test_the_default_batched_run_fits_an_h200_at_once(precision, names):
    implementations = choose_batched_implementations(precision)
    assert [each.name for each in implementations] == ["mxfp4_moe", "packed", *names]
    trials = benchmark.plan_trials(H100_SIZED, choose_batched_workloads(), implementations)
    assert sum(trial.gpu_bytes for trial in trials) < 130 << 30
