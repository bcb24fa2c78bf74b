"""Timing calls in a CUDA graph, with their weights out of L2 as they are in a real model.

Between replays, L2 is flushed. Within one, calls rotate through copies of the layer.
"""

import math
from collections.abc import Callable, Sequence
from statistics import median

import torch

from mxfp4_moe_plugin.tuning.data import CALLS

_WARM_UP_REPLAYS = 5
_TIMED_REPLAYS = 20
_FLUSH_BYTES = 512 << 20  # also keeps the GPU busy while the host launches the graph
_L2_TURNOVERS = 2  # how many times L2 is filled before the same weights are read again

Timer = Callable[[Sequence[Callable[[], object]]], float]


def copies_needed(weight_bytes: float, l2_bytes: int) -> int:
    """How many copies of a layer keep calls that read `weight_bytes` each from hitting in L2.

    Different routings are not enough: a shared expert or a small layer is read by all of them.
    """
    return max(1, min(CALLS, math.ceil(_L2_TURNOVERS * l2_bytes / max(weight_bytes, 1))))


def graph_us(calls: Sequence[Callable[[], object]]) -> float:
    """Microseconds per call, as the median over replays. Each call must have run once before."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    filler = torch.zeros(_FLUSH_BYTES // 4, dtype=torch.float32, device="cuda")
    times_ms = []
    for _ in range(_WARM_UP_REPLAYS + _TIMED_REPLAYS):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        filler.sum()  # reads, since written lines would be written back on the clock
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times_ms.append(start.elapsed_time(end))
    return 1e3 * median(times_ms[_WARM_UP_REPLAYS:]) / len(calls)
