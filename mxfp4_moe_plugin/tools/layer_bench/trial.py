"""One implementation on one layer: what a benchmark process does."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import Any

import torch

from mxfp4_moe_plugin.backends.hopper.backend import HopperBackend
from mxfp4_moe_plugin.backends.hopper.router import TopK
from mxfp4_moe_plugin.core.routing import RoutingRule
from mxfp4_moe_plugin.core.settings import STOCK, Settings
from mxfp4_moe_plugin.core.weights import Weights
from mxfp4_moe_plugin.experts import Experts
from mxfp4_moe_plugin.tools.harness import data, peers
from mxfp4_moe_plugin.tools.harness.implementations import Implementation
from mxfp4_moe_plugin.tools.harness.rig import Rig
from mxfp4_moe_plugin.tools.harness.worker import GpuLock
from mxfp4_moe_plugin.tools.harness.workloads import Geometry, Workload

_CHECKED_TOKENS = 16  # at least, where the calls have that many: one token may hit no local expert
_PROCESS_BYTES = 2 << 30  # a CUDA context, NCCL, and the buffer that flushes L2
_SPARE_COPIES = 4  # the plain weights, and what repacking them takes

Calls = list[Callable[[], Any]]


@dataclass(frozen=True)
class Measurement:
    workload: Workload
    us: float
    error: float
    plan: str | None  # ours, or the kernel that vLLM has chosen


@dataclass(frozen=True)
class Trial:
    """A `pool.Task` that yields a `Measurement` of each workload."""

    rig: Rig
    implementation: Implementation
    geometry: Geometry
    workloads: Sequence[Workload]
    copies: int
    with_top_k: bool = False

    @property
    def gpu_bytes(self) -> int:
        geometry, tokens = self.geometry, [workload.tokens for workload in self.workloads]
        weights = (self.copies + _SPARE_COPIES) * geometry.local_experts * geometry.expert_bytes
        inputs = data.CALLS * sum(tokens) * geometry.hidden * 2
        # Three times: the engine's own, eager leftovers and the graph's pool.
        workspace = 3 * geometry.workspace_bytes(max(tokens))
        return _PROCESS_BYTES + weights + inputs + workspace

    def __call__(self, lock: GpuLock) -> Iterator[Measurement]:
        if self.implementation.moe_backend or self.with_top_k:
            peers.import_engine(self.implementation)
        lock.shared()
        weights = data.random_weights(self.geometry, self.rig.gpu.device)
        with torch.no_grad(), self._layers(weights) as layers:
            # Largest first, so that vLLM's workspace is allocated once.
            largest_first = sorted(self.workloads, key=lambda workload: -workload.tokens)
            if self.implementation.moe_backend == "flashinfer_cutlass":
                (largest,) = data.random_inputs(largest_first[0], self.rig.gpu.device, calls=1)
                lock.exclusive()
                tokens = [workload.tokens for workload in self.workloads]
                peers.autotune_flashinfer(partial(layers[0], *largest), tokens)
                lock.shared()
            ready = {each: self._warm_up(each, layers, weights) for each in largest_first}
            torch.cuda.empty_cache()
            lock.exclusive()
            for workload in self.workloads:
                calls, top_ks, error = ready[workload]
                us = self.rig.timer(calls) - (self.rig.timer(top_ks) if top_ks else 0)
                yield Measurement(workload, us, error, self._plan(layers[0], workload))

    def _plan(self, layer: peers.Forward, workload: Workload) -> str | None:
        if isinstance(layer, Experts):
            return str(layer.plan(workload.tokens, workload.geometry.top_k))
        return peers.kernel_of(layer) if self.implementation.name == STOCK else None

    def _layers(self, weights: Weights) -> AbstractContextManager[Sequence[peers.Forward]]:
        implementation, geometry = self.implementation, self.geometry
        if implementation.moe_backend:
            max_tokens = max(workload.tokens for workload in self.workloads)
            return peers.stock_layers(implementation, geometry, weights, self.copies, max_tokens)
        ours = partial(
            Experts,
            precision=implementation.precision,
            activation=data.activation_of(geometry),
            expert_map=geometry.expert_map,
        )
        return nullcontext([ours(**vars(weights)) for _ in range(self.copies)])

    def _route(self, layer: peers.Forward) -> peers.Route:
        """The top-k that a server would run before `layer`."""
        rule = RoutingRule(self.geometry.experts, self.geometry.top_k)
        is_hopper = isinstance(layer, Experts) and layer.plan(1, 1).backend == HopperBackend.name
        if not is_hopper or TopK.why_not(rule):
            return partial(peers.route, rule.top_k)
        top_k = TopK(rule, self.rig.gpu, Settings.from_env().cache_dir)
        return lambda x, logits: top_k(logits)

    def _warm_up(
        self, workload: Workload, layers: Sequence[peers.Forward], weights: Weights
    ) -> tuple[Calls, Calls, float]:
        """Compiles the workload's calls. Returns them, any top-k to deduct, and their error."""
        inputs = data.random_inputs(workload, self.rig.gpu.device)
        arguments: Sequence[Sequence[torch.Tensor]] = inputs
        takes_logits = bool(self.implementation.moe_backend) and peers.takes_logits(layers[0])
        if self.with_top_k or takes_logits:
            routed = [data.through_logits(each, self.geometry.experts) for each in inputs]
            inputs = [each for each, _ in routed]
            arguments = [(each.x, logits) for each, logits in routed]
            if not takes_logits:
                route = self._route(layers[0])
                layers = [partial(_after_top_k, each, route) for each in layers]
        calls: Calls = [partial(layer, *each) for layer, each in zip(cycle(layers), arguments)]
        top_ks: Calls = []
        if takes_logits and not self.with_top_k:
            top_ks = [partial(peers.route, self.geometry.top_k, *each) for each in arguments]
        checked = math.ceil(_CHECKED_TOKENS / workload.tokens)
        joined = data.Inputs(*map(torch.cat, zip(*inputs[:checked], strict=True)))
        expected = data.exact_output(weights, joined, data.activation_of(self.geometry))
        for call in (*top_ks, *calls[checked:]):
            call()
        # Converted at once: a peer's output may live in a workspace that its next call reuses.
        got = torch.cat([call().float() for call in calls[:checked]])
        return calls, top_ks, data.relative_error(got, expected)  # reading it waits for the GPU


def _after_top_k(
    layer: peers.Forward, route: peers.Route, x: torch.Tensor, logits: torch.Tensor
) -> torch.Tensor:
    return layer(x, *route(x, logits))
