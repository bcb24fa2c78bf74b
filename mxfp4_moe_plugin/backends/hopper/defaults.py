"""The plans for a layer that no plan file names, and those worth tuning.

The limits come from timing DeepSeek-V3's and gpt-oss's shapes.
"""

import math
from dataclasses import replace

from mxfp4_moe_plugin.backends.hopper import direct, gemv
from mxfp4_moe_plugin.backends.hopper.batched import BatchedPlan
from mxfp4_moe_plugin.backends.hopper.plan import HopperPlan
from mxfp4_moe_plugin.backends.hopper.sorted import SortedPlan
from mxfp4_moe_plugin.core.spec import LayerSpec
from mxfp4_moe_plugin.layouts.hopper import CHUNK_COLUMNS

_DIRECT_MAX_TOKENS = 8  # one MMA's worth, so no expert is read twice
# With more weights to read, the sorted plan's steadier loading repays its launches.
_GEMV_MAX_WEIGHTS = {"bf16": 450e6, "fp8": 150e6}
_DIRECT_MAX_WEIGHTS = 240e6
_DIRECT_FULL_HIDDEN = 7168  # with fewer columns, its `down` has too few thread blocks for the SMs


class Defaults:
    def __init__(self, layer: LayerSpec) -> None:
        self._layer = layer
        # Steps set the order in which rare scales are summed, so invariance allows only one size.
        self._is_free = layer.precision == "bf16" and not layer.batch_invariant
        intermediate = layer.shape.intermediate
        self._small = (BatchedPlan if layer.batched else SortedPlan)(
            precision=layer.precision,
            block_rows=64,
            warp_tiles=1,
            step_lines=self._step_lines(most=3),
            down_bands=2 if intermediate >= 512 else 4 if intermediate >= 256 else 8,
        )
        self._tiny = replace(self._small, block_rows=32, step_lines=self._step_lines(most=4))
        self._80_rows = replace(self._small, block_rows=80)
        self._96_rows = replace(
            self._small, block_rows=96, warp_tiles=2, step_lines=self._step_lines(most=2)
        )
        # In FP8 the two are level, and with biases 80 rows spill.
        self._medium = self._80_rows if layer.precision == "bf16" else self._96_rows
        self._large = replace(self._small, block_rows=160, warp_tiles=2, step_lines=1)

        self._gemv = gemv.GemvPlan(precision=layer.precision)
        self._direct = direct.DirectPlan(precision="bf16", gate_up_tiles=2, down_tiles=2)
        self._has_gemv = not (layer.batched or layer.batch_invariant or self._gemv.why_not(layer))
        self._has_direct = self._is_free and not layer.batched

    def all(self) -> list[HopperPlan]:
        few: list[HopperPlan] = [self._gemv] if self._has_gemv else []
        few += [self._direct] if self._has_direct else []
        few += [self._tiny] if self._is_free else []
        return [*few, self._small, self._medium, self._large]

    def choose(self, tokens: int, top_k: int) -> HopperPlan:
        weights, rows = self._weights_read(tokens, top_k), self._rows_per_expert(tokens, top_k)
        suits_gemv = weights <= _GEMV_MAX_WEIGHTS[self._layer.precision]
        if self._has_gemv and tokens <= gemv.MAX_TOKENS and suits_gemv:
            return self._gemv
        if self._has_direct and tokens <= min(_DIRECT_MAX_TOKENS, direct.MAX_PAIRS // top_k):
            share_of_sms = min(1, self._layer.shape.hidden / _DIRECT_FULL_HIDDEN)
            if weights <= _DIRECT_MAX_WEIGHTS * share_of_sms:
                return self._direct
        # Few rows are far from even, so these blocks hold four times the mean.
        if self._is_free and rows <= 8:
            return self._tiny
        # An expert that overflows its block has its weights decoded twice, so few should.
        return self._small if rows <= 48 else self._medium if rows <= 72 else self._large

    def candidates(self, tokens: int, top_k: int) -> list[HopperPlan]:
        plans = [self.choose(tokens, top_k)]
        rows = self._rows_per_expert(tokens, top_k)
        if self._has_gemv and tokens <= gemv.MAX_TOKENS:
            plans.append(self._gemv)
        if self._has_direct and tokens * top_k <= direct.MAX_PAIRS:
            plans += [
                replace(self._direct, gate_up_tiles=gate_up, down_tiles=down)
                for gate_up in (1, 2)
                for down in (1, 2)
            ]
        if rows <= 64:
            other_bands = 4 if self._small.down_bands == 2 else self._small.down_bands // 2
            plans += [self._small, replace(self._small, down_bands=other_bands)]
        few = self._tiny
        if not (self._is_free or self._layer.batched):
            few = replace(few, step_lines=2)
        if rows <= 24:
            plans += [replace(few, step_lines=lines) for lines in (2, 3, 4) if self._is_free]
            plans.append(few)
        if rows <= 24 and few.down_bands == 4:  # short passes, so an item's overhead shows
            plans.append(replace(few, down_bands=8))
        if 16 <= rows <= 40:
            plans.append(replace(few, block_rows=48))
        if rows <= 4 and self._is_free:
            plans.append(replace(self._tiny, block_rows=16))
        if 16 <= rows <= 160:
            short_steps = replace(self._80_rows, step_lines=self._96_rows.step_lines)
            plans += [self._80_rows, short_steps, self._96_rows]
        if rows >= 32:
            plans.append(self._large)
        return list(dict.fromkeys(plans))

    def _step_lines(self, most: int) -> int:
        """Long steps spread a step's overhead, but a short last one costs as much as the others."""
        if not self._is_free:
            return 1
        sizes = self._layer.shape.hidden, self._layer.shape.intermediate
        common = math.gcd(*(math.ceil(size / CHUNK_COLUMNS) for size in sizes))
        return next((lines for lines in range(most, 2, -1) if common % lines == 0), 2)

    def _weights_read(self, tokens: int, top_k: int) -> float:
        shape = self._layer.shape
        missed = (1 - min(1, top_k / self._layer.global_experts)) ** tokens
        return shape.experts * (1 - missed) * 3 * shape.hidden * shape.intermediate

    def _rows_per_expert(self, tokens: int, top_k: int) -> float:
        return tokens * top_k / self._layer.global_experts
