"""Tuning layers: a process for each, a new one after a crash, and the plan file at the end."""

import textwrap
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from mxfp4_moe_plugin.core.errors import UsageError
from mxfp4_moe_plugin.core.settings import STOCK, Settings
from mxfp4_moe_plugin.core.spec import LayerSpec
from mxfp4_moe_plugin.dispatch import plan_file
from mxfp4_moe_plugin.dispatch.selection import choose_group, with_precision
from mxfp4_moe_plugin.tools.harness import data
from mxfp4_moe_plugin.tools.harness.pool import Outcome, Pool
from mxfp4_moe_plugin.tools.harness.rig import Rig
from mxfp4_moe_plugin.tools.harness.workloads import Geometry
from mxfp4_moe_plugin.tools.tuner import summary
from mxfp4_moe_plugin.tools.tuner.findings import Findings, Rejected, Timed
from mxfp4_moe_plugin.tools.tuner.journal import Journal
from mxfp4_moe_plugin.tools.tuner.search import Search, Step

# Large calls get rungs halfway too: a block that just holds one rung's rows soon overflows.
LADDER = tuple(sorted([*(1 << n for n in range(14)), *(96 << n for n in range(7))]))
SETUP_SECONDS = 600  # to import, to compile, or to make weights and expected outputs
CANDIDATE_SECONDS = 15  # short, since the other processes wait for a hung one


def choose_layers(
    rig: Rig,
    geometries: Sequence[Geometry],
    precisions: Sequence[str],
    settings: Settings,
    *,
    declares_fp8: bool = False,
    batched: bool = False,
) -> list[Findings]:
    """Empty findings for every combination, once. Raises if any cannot be tuned here.

    "auto" stands for what W4A16 and W4A4 checkpoints get, and if `declares_fp8`, W4A8 ones too.
    """
    declarations = ["bf16", "mxfp4", "fp8"] if declares_fp8 else ["bf16", "mxfp4"]
    layers: list[Findings] = []
    seen: set[tuple[LayerSpec, int]] = set()
    geometries = [each.of_rows() if batched else each for each in geometries]
    for geometry, asked, declared in product(geometries, precisions, declarations):
        shape, activation = data.shape_of(geometry), data.activation_of(geometry)
        layer = LayerSpec(shape, geometry.experts, rig.gpu, activation=activation, batched=batched)
        layer = with_precision(layer, replace(settings, precision=asked), declared)
        if (layer, geometry.top_k) in seen:  # most GPUs treat the declarations alike
            continue
        seen.add((layer, geometry.top_k))
        group = choose_group(layer, settings)
        backend, precision = group.primary, layer.precision
        if not backend.capturable:
            raise UsageError(
                f"{geometry.name} in {precision} runs on the {backend.name} backend here, which "
                "has nothing to tune; choose another --precision or layer, or unset "
                "MXFP4_MOE_BACKEND"
            )
        if batched and not backend.has_batched_kernels:
            raise UsageError(
                f"{geometry.name} runs on the {backend.name} backend here, which takes a batched "
                "call's rows as top-1 tokens; give the layer's sizes with --top-k 1, "
                "and no --batched"
            )
        if geometry.top_k > backend.max_top_k:
            raise UsageError(
                f"the {backend.name} backend takes a top-k of 1 to {backend.max_top_k}, and "
                f"{geometry.name} has {geometry.top_k}"
            )
        layers.append(Findings(group, geometry, LADDER))
    return layers


@dataclass
class _Process:
    findings: Findings
    step: Step


class Tuner:
    def __init__(
        self,
        rig: Rig,
        settings: Settings,
        output: Path,
        journal: Journal,
        *,
        jobs: int | None,
        progress: Callable[[str], None],
    ) -> None:
        self._rig, self._settings, self._output, self._journal = rig, settings, output, journal
        self._progress = progress
        self._pool = Pool(jobs=jobs, gpu_bytes=rig.free_bytes, timeout=SETUP_SECONDS)
        self._processes: dict[int, _Process] = {}

    def run(self, layers: Sequence[Findings]) -> None:
        """Complete each layer's findings, and write its entries as soon as it is done."""
        for findings in layers:
            self._journal.restore(findings)
            self._progress(summary.introduction(findings))
            self._carry_on(findings)
        with closing(self._pool.events()) as events:
            for index, event in events:
                process = self._processes[index]
                if isinstance(event, Outcome):
                    self._after_exit(process, event)
                elif isinstance(event, Step):
                    process.step = event
                    if event.plan is None:
                        self._progress(f"{process.findings}: {event.doing}")
                else:
                    self._record(process.findings, event)
        if not any(findings.failure for findings in layers):
            self._journal.forget(layers)

    def _carry_on(self, findings: Findings, *, compile_singly: bool = False) -> None:
        if remaining := findings.remaining():
            search = Search(
                rig=self._rig,
                backend_types=findings.group.types,
                layer=findings.group.layer,
                geometry=findings.geometry,
                settings=self._settings,
                candidates=remaining,
                setup_seconds=SETUP_SECONDS,
                candidate_seconds=CANDIDATE_SECONDS,
                compile_singly=compile_singly,
            )
            process = _Process(findings, Step("starting", SETUP_SECONDS))
            self._processes[self._pool.submit(search)] = process
        elif entries := findings.entries():
            timed = [*findings.group.eligible, *[STOCK] * (findings.speedup is not None)]
            plan_file.update(self._output, entries, timed)
            self._progress(f"{findings}: written to {self._output}")

    def _record(self, findings: Findings, finding: Timed | Rejected) -> None:
        self._journal.append(findings, finding)
        findings.add(finding)
        self._progress(summary.news(findings, finding))

    def _after_exit(self, process: _Process, outcome: Outcome) -> None:
        """Every second new process, at least, has a candidate fewer, so restarts come to an end."""
        findings, step = process.findings, process.step
        if not findings.remaining():
            self._carry_on(findings)
            return
        cause = f"no answer for {step.seconds} s" if outcome.timed_out else outcome.failure
        reason = f"{step.doing}: {cause or 'its process exited early'}"
        if step.plan is not None:
            self._record(findings, Rejected(step.plan, reason))
            self._carry_on(findings)
        elif step.is_joint_compilation:
            self._progress(f"{findings}: {reason}; compiling one plan at a time")
            self._carry_on(findings, compile_singly=True)
        else:
            findings.failure = reason
            self._progress(f"{findings}: {reason}\n{textwrap.indent(outcome.log, '    ')}")
