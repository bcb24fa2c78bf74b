"""The plan for all larger batches, and the launches of csrc/sorted.cu."""

import ctypes
import math
from dataclasses import dataclass

from mxfp4_moe_plugin.backends.base import MAX_WORKSPACE_BYTES
from mxfp4_moe_plugin.backends.cuda.driver import Kernel, Launch, Module
from mxfp4_moe_plugin.backends.cuda.nvrtc import Source
from mxfp4_moe_plugin.backends.hopper.launcher import Kernels
from mxfp4_moe_plugin.backends.hopper.persistent import (
    SCRATCH_FIELDS,
    PersistentPlan,
    scratch_bytes,
)
from mxfp4_moe_plugin.backends.hopper.source import make_source
from mxfp4_moe_plugin.core.spec import LayerSpec
from mxfp4_moe_plugin.layouts.hopper import BAND_ROWS, CHUNK_COLUMNS, round_up

_SORT_CLUSTER = 8
_PAIRS_FOR_ONE_SORT_BLOCK = 2560


@dataclass(frozen=True, kw_only=True)
class SortedPlan(PersistentPlan):
    kernel = "sorted"

    def source(self, layer: LayerSpec) -> Source:
        constants = self.constants | {"SORT_CLUSTER": _SORT_CLUSTER}
        return make_source("sorted.cu", layer, constants, _SortedKernels.Workspace)

    def load(self, layer: LayerSpec, module: Module) -> Kernels:
        return _SortedKernels(self, layer, module)


class _SortedKernels(Kernels):
    class Workspace(ctypes.Structure):
        _fields_ = tuple(
            (name, ctypes.c_void_p)
            for name in (
                *SCRATCH_FIELDS,
                *("partial", "token_of_row", "row_of_pair", "x8.values", "x8.scales"),
            )
        )

    def __init__(self, plan: SortedPlan, layer: LayerSpec, module: Module) -> None:
        super().__init__(layer, module)
        self._block_rows, self._is_fp8 = plan.block_rows, plan.precision == "fp8"
        self._sort = Kernel(module, "sort", pdl=True)
        self._both_stages = Kernel(module, "both_stages", pdl=True, uses_shared=True)
        self._combine = Kernel(module, "combine", pdl=True)
        self._combine_blocks = math.ceil(layer.shape.hidden / (8 * self._combine.threads))

    def max_tokens(self, top_k: int) -> int:
        bytes_per_token = math.ceil(sum(self.workspace_bytes(1024, top_k).values()) / 1024)
        return MAX_WORKSPACE_BYTES // bytes_per_token

    def workspace_bytes(self, tokens: int, top_k: int) -> dict[str, int]:
        shape, pairs, is_fp8 = self._layer.shape, tokens * top_k, self._is_fp8
        return scratch_bytes(self._layer, pairs, shape.experts + pairs // self._block_rows) | {
            "partial": 2 * pairs * round_up(shape.hidden, BAND_ROWS),
            "token_of_row": 4 * pairs,
            "row_of_pair": 4 * pairs,
            "x8.values": is_fp8 * tokens * round_up(shape.hidden, CHUNK_COLUMNS),
            "x8.scales": is_fp8 * 4 * tokens,
        }

    def launches(self, tokens: int, top_k: int, sms: int) -> list[Launch]:
        sort_blocks = cluster = 1 if tokens * top_k <= _PAIRS_FOR_ONE_SORT_BLOCK else _SORT_CLUSTER
        if self._is_fp8:  # and a warpgroup to quantise each token
            sort_blocks += round_up(math.ceil(tokens * 128 / self._sort.threads), cluster)
        return [
            Launch(self._sort, (sort_blocks, 1), cluster),
            Launch(self._both_stages, (self._both_stages.blocks_per_sm * sms, 1)),
            Launch(self._combine, (tokens, self._combine_blocks)),
        ]
