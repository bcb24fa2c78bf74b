"""The plan for batched calls, and the launches of csrc/batched.cu."""

import ctypes
import math
from dataclasses import dataclass

import torch

from mxfp4_moe_plugin.backends.base import (
    MAX_WORKSPACE_BYTES,
    BatchedLauncher,
    aligned,
    aligned_bf16,
    check_packed,
)
from mxfp4_moe_plugin.backends.cuda.driver import (
    ArgumentBlock,
    Kernel,
    Launch,
    LaunchSequence,
    Module,
)
from mxfp4_moe_plugin.backends.cuda.nvrtc import Source
from mxfp4_moe_plugin.backends.hopper.launcher import lay_out
from mxfp4_moe_plugin.backends.hopper.persistent import (
    SCRATCH_FIELDS,
    PersistentPlan,
    scratch_bytes,
)
from mxfp4_moe_plugin.backends.hopper.source import make_source
from mxfp4_moe_plugin.core.errors import UsageError
from mxfp4_moe_plugin.core.masked import MaskedBatch
from mxfp4_moe_plugin.core.spec import LayerSpec
from mxfp4_moe_plugin.core.weights import Packed
from mxfp4_moe_plugin.layouts.hopper import CHUNK_COLUMNS, HopperLayout

_LEAST_ROUND_BLOCKS = 32  # fills the SMs even if far more rows come than were expected


@dataclass(frozen=True, kw_only=True)
class BatchedPlan(PersistentPlan):
    kernel = "batched"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.precision == "fp8" and self.step_lines > 1:
            raise UsageError("an FP8 dispatch scales each line apart, so step_lines is 1")

    def source(self, layer: LayerSpec) -> Source:
        if self.precision == "fp8" and layer.shape.hidden < CHUNK_COLUMNS:  # see `StagedRow`
            raise UsageError(
                f"a batched call in fp8 needs a hidden size of at least {CHUNK_COLUMNS}; use bf16"
            )
        return make_source("batched.cu", layer, self.constants, BatchedArgs, Workspace)

    def load(self, layer: LayerSpec, module: Module) -> "BatchedKernels":
        return BatchedKernels(self, layer, module)


class BatchedArgs(ctypes.Structure):
    """Of csrc/batched/call.cuh. `launch`, below, gives the fields in this order."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("x", "counts", "scales", "w13", "w2", "out")),
        *((f"{name}_stride", ctypes.c_int64) for name in ("expert", "row", "line")),
        ("capacity", ctypes.c_int),
        ("round_blocks", ctypes.c_int),
    )


class Workspace(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_void_p) for name in (*SCRATCH_FIELDS, "shifts"))


class BatchedKernels:
    def __init__(self, plan: BatchedPlan, layer: LayerSpec, module: Module) -> None:
        self._block_rows, self._layer, self._module = plan.block_rows, layer, module
        self._packed_sizes = HopperLayout(layer.precision).packed_sizes(layer.shape)
        self._arguments = ArgumentBlock(BatchedArgs, Workspace)
        self._prepare = Kernel(module, "prepare", pdl=True)
        self._both_stages = Kernel(module, "both_stages", pdl=True, uses_shared=True)

    def bind(self, capacity: int, likely_rows: int) -> BatchedLauncher:
        layer = self._layer
        most_blocks = layer.shape.experts * math.ceil(capacity / self._block_rows)
        round_blocks = min(most_blocks, self._round_blocks(likely_rows))
        sizes = scratch_bytes(layer, round_blocks * self._block_rows, most_blocks)
        *offsets, total_bytes = lay_out(Workspace, sizes | {"shifts": 4 * most_blocks})
        launch_all = LaunchSequence(self._module, self._launches(likely_rows))

        def launch(packed: Packed, batch: MaskedBatch, out: torch.Tensor) -> None:
            check_packed(layer, packed, self._packed_sizes)
            scales, counts = batch.scales, batch.counts.contiguous()
            x = aligned_bf16(batch.x) if scales is None else aligned(batch.x)
            results = out if out.dtype == torch.bfloat16 else torch.empty_like(x)
            workspace = torch.empty(total_bytes, dtype=torch.uint8, device=layer.device)
            start = workspace.data_ptr()

            block = self._arguments.fill(
                x.data_ptr(),
                counts.data_ptr(),
                0 if scales is None else scales.data_ptr(),
                packed.w13.data_ptr(),
                packed.w2.data_ptr(),
                results.data_ptr(),
                *((0, 0, 0) if scales is None else scales.stride()),
                capacity,
                round_blocks,
                *[start + offset for offset in offsets],
            )
            launch_all(block)
            if results is not out:
                out.copy_(results)

        return launch

    def _round_blocks(self, likely_rows: int) -> int:
        """How many the scratch holds: those of twice the likely rows, however they fall."""
        blocks = self._layer.shape.experts + 2 * likely_rows // self._block_rows
        block_bytes = sum(scratch_bytes(self._layer, self._block_rows, 1).values())
        return min(max(blocks, _LEAST_ROUND_BLOCKS), MAX_WORKSPACE_BYTES // block_bytes)

    def _launches(self, likely_rows: int) -> list[Launch]:
        experts, sms, grid = self._layer.shape.experts, self._layer.gpu.multiprocessors, (1, 1)
        if self._layer.precision == "fp8":  # and a warpgroup to stage each row
            wanted = math.ceil(1.5 * likely_rows * 128 / self._prepare.threads)
            grid = math.ceil(min(wanted, self._prepare.blocks_per_sm * sms) / experts), 1 + experts
        return [
            Launch(self._prepare, grid),
            Launch(self._both_stages, (self._both_stages.blocks_per_sm * sms, 1)),
        ]
