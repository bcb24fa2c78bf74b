"""Measuring every implementation on every workload."""

import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from mxfp4_moe_plugin.core.settings import Settings
from mxfp4_moe_plugin.core.spec import LayerSpec
from mxfp4_moe_plugin.dispatch.dispatcher import Dispatcher
from mxfp4_moe_plugin.dispatch.plan_table import batched_layer
from mxfp4_moe_plugin.tools.harness import data, peers
from mxfp4_moe_plugin.tools.harness.implementations import Implementation
from mxfp4_moe_plugin.tools.harness.pool import Outcome, Pool
from mxfp4_moe_plugin.tools.harness.rig import Rig
from mxfp4_moe_plugin.tools.harness.roofline import work_of
from mxfp4_moe_plugin.tools.harness.timing import copies_needed
from mxfp4_moe_plugin.tools.harness.workloads import Workload
from mxfp4_moe_plugin.tools.layer_bench.batched_trial import BatchedTrial
from mxfp4_moe_plugin.tools.layer_bench.trial import Trial


@dataclass(frozen=True)
class Result:
    """One implementation on one workload. It has either a time and an error, or a failure."""

    workload: Workload
    implementation: Implementation
    floor_us: float  # at the implementation's precision
    us: float | None = None
    error: float | None = None
    plan: str | None = None
    failure: str | None = None
    with_top_k: bool = False  # the time includes choosing the experts from the logits


def run(
    rig: Rig,
    workloads: Sequence[Workload],
    implementations: Sequence[Implementation],
    *,
    jobs: int | None,
    timeout: int,
    progress: Callable[[str], None],
) -> list[Result]:
    """A result for each workload and implementation, in that order."""
    results: list[Result] = []
    pool, trials = Pool(jobs=jobs, gpu_bytes=rig.free_bytes, timeout=timeout), {}
    for trial in plan_trials(rig, workloads, implementations):
        if trial.implementation.moe_backend and (reason := peers.why_not_installed()):
            results += results_of(trial, Outcome([], reason, log=""))
        else:
            trials[pool.submit(trial)] = trial

    progress(f"{rig.gpu.name}: processes to run: {len(trials)}. Each compiles, then times in turn.")
    with closing(pool.events()) as events:
        outcomes = ((index, event) for index, event in events if isinstance(event, Outcome))
        for done, (index, outcome) in enumerate(outcomes, 1):
            found = list(results_of(trials[index], outcome))
            results += found
            progress(f"[{done}/{len(trials)}] {_describe(trials[index], found, outcome)}")
    return sorted(
        results,
        key=lambda each: (
            workloads.index(each.workload),
            implementations.index(each.implementation),
        ),
    )


def check_plans(
    rig: Rig, workloads: Sequence[Workload], precision: str, settings: Settings
) -> None:
    """Refuse a bad plan file now, and not once the peers have compiled."""
    for geometry in dict.fromkeys(workload.geometry for workload in workloads):
        sizes = data.shape_of(geometry), geometry.experts
        layer = LayerSpec(*sizes, rig.gpu, precision, data.activation_of(geometry))
        Dispatcher(batched_layer(layer) if workloads[0].capacity else layer, settings)


def plan_trials(
    rig: Rig, workloads: Sequence[Workload], implementations: Sequence[Implementation]
) -> list[Trial]:
    trials = []
    with_top_k = (
        any(each.takes_logits for each in implementations) and not peers.why_not_installed()
    )
    for geometry in dict.fromkeys(workload.geometry for workload in workloads):
        own = [workload for workload in workloads if workload.geometry == geometry]
        own.sort(key=lambda each: each.tokens)  # a large call leaves the clock low for a while
        copies = copies_needed(min(work_of(each).weight_bytes for each in own), rig.l2_bytes)
        kind = BatchedTrial if own[0].capacity else Trial
        trials += [kind(rig, each, geometry, own, copies, with_top_k) for each in implementations]
    return trials


def results_of(trial: Trial, outcome: Outcome) -> Iterator[Result]:
    implementation = trial.implementation
    limit = implementation.error_limit
    measurements = {measurement.workload: measurement for measurement in outcome.results}
    for workload in trial.workloads:
        floor_us = work_of(workload).floor_us(trial.rig.rates, implementation.precision)
        found = measurements.get(workload)
        result = partial(Result, workload, implementation, floor_us, with_top_k=trial.with_top_k)
        if found is None:
            yield result(failure=outcome.failure or "no result")
        elif found.error <= limit:
            yield result(found.us, found.error, found.plan)
        else:  # the time of a wrong output means nothing
            failure = f"wrong output: relative error {found.error:.1%}, limit {limit:.0%}"
            yield result(plan=found.plan, failure=failure)


def _describe(trial: Trial, results: Sequence[Result], outcome: Outcome) -> str:
    """Enough to keep should the run be cut short, and to see why a process failed."""
    times = ", ".join(f"{result.us:.1f} us" if result.us else "failed" for result in results)
    line = f"{trial.implementation.name} on {trial.geometry.name}: {times}"
    if outcome.failure:
        return f"{line}\n{textwrap.indent(outcome.log or outcome.failure, '    ')}"
    return line
