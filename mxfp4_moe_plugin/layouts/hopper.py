"""Weights in the order in which Hopper's tensor cores take them. csrc/weights.cuh reads this.

A matrix becomes `[expert, bytes]`, in bands. A band is 128 rows, stored as chunks of 64 columns:
4,096 bytes of codes, `[tile, lane, 4 words]`, then 256 of scales, `[tile, lane / 4, 4]`. A tile is
the 16 rows of one warp. In `w13` it holds 8 gate rows, then their 8 up rows, so that each pair
meets in one thread. Padding is zero. The chunks of `w2`'s last band have only the tiles in use.

For FP8, a band ends with each row's largest scale byte, and its chunks hold the distance to it.
Its columns are reordered within each 128, as csrc/decode_fp8.cuh explains.

In a layer with biases, each row's follows as a float32. So they reach a kernel with the last chunk.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch.nn.functional import pad

from mxfp4_moe_plugin.core.mxfp4 import BLOCK
from mxfp4_moe_plugin.core.spec import Shape
from mxfp4_moe_plugin.core.weights import W2, W13, Packed, Role, Size, Weights
from mxfp4_moe_plugin.layouts.base import Layout

BAND_ROWS = 128
TILE_ROWS = 16
CHUNK_COLUMNS = 64
_CODE_BYTES = BAND_ROWS * CHUNK_COLUMNS // 2
_SCALE_BYTES = BAND_ROWS * CHUNK_COLUMNS // BLOCK
CHUNK_BYTES = _CODE_BYTES + _SCALE_BYTES
_BYTES_AT_A_TIME = 8 << 20  # packing needs about seven times this in temporaries

# Tensors are first tiled as [band, tile, row / 8, row % 8, chunk, ...], and then permuted.
_SCALE_ORDER = (0, 4, 1, 3, 2, 5)


@dataclass(frozen=True)
class _Encoding:
    """How eight plain bytes make two words that csrc/decode_<precision>.cuh takes apart cheaply."""

    columns: tuple[int, ...]  # how a chunk's 32 bytes of one row are split into axes
    order: tuple[int, ...]  # three axes that tell the eight bytes apart, then the order of words
    bit_places: tuple[tuple[int, ...], ...]  # of each of those bytes
    is_fp8: bool


_FP8_WORD = (
    (0, 1, 2, 7, 4, 5, 6, 15),
    (8, 9, 10, 23, 12, 13, 14, 31),
    (16, 17, 18, 3, 20, 21, 22, 11),
    (24, 25, 26, 19, 28, 29, 30, 27),
)
_ENCODINGS = {
    "bf16": _Encoding(
        columns=(2, 2, 2, 4),  # slice / 2, slice % 2, k / 8, lane % 4
        order=(6, 7, 2, 0, 4, 1, 3, 8, 5),
        bit_places=(
            (6, 7, 8, 15, 22, 23, 24, 31),
            (2, 3, 4, 11, 18, 19, 20, 27),
            (28, 29, 30, 5, 12, 13, 14, 21),
            (0, 1, 32, 9, 16, 17, 48, 25),
            (38, 39, 40, 47, 54, 55, 56, 63),
            (34, 35, 36, 43, 50, 51, 52, 59),
            (60, 61, 62, 37, 44, 45, 46, 53),
            (26, 57, 58, 33, 10, 41, 42, 49),
        ),
        is_fp8=False,
    ),
    "fp8": _Encoding(
        columns=(4, 2, 2, 2),  # lane % 4, k / 16, slice, byte
        order=(2, 6, 8, 0, 4, 1, 3, 5, 7),
        bit_places=(*_FP8_WORD, *(tuple(32 + place for place in byte) for byte in _FP8_WORD)),
        is_fp8=True,
    ),
}


class HopperLayout(Layout):
    def __init__(self, precision: str = "bf16") -> None:
        self.name = f"hopper {precision}"
        self._encoding = _ENCODINGS[precision]

    def packed_sizes(self, shape: Shape) -> dict[Role, Size]:
        gate_up, down = self._matrices(shape)
        return {W13: (shape.experts, gate_up.bytes), W2: (shape.experts, down.bytes)}

    def unpack(self, packed: Packed, shape: Shape) -> Weights:
        gate_up, down = self._matrices(shape)
        w13, w13_scale, w13_bias = gate_up.unpack(packed.w13)
        w2, w2_scale, w2_bias = down.unpack(packed.w2)
        return Weights(w13, w13_scale, w2, w2_scale, w13_bias, w2_bias)

    def _pack(self, weights: Weights, packed: Packed) -> None:
        gate_up, down = self._matrices(weights.shape)
        gate_up.pack(weights.w13, weights.w13_scale, weights.w13_bias, packed.w13)
        down.pack(weights.w2, weights.w2_scale, weights.w2_bias, packed.w2)

    def _matrices(self, shape: Shape) -> tuple["_Matrix", "_Matrix"]:
        matrix = partial(_Matrix, encoding=self._encoding, has_bias=shape.has_bias)
        return (
            matrix(2 * shape.intermediate, shape.hidden, gated=True),
            matrix(shape.hidden, shape.intermediate, gated=False),
        )


def round_up(size: int, step: int) -> int:
    return size + -size % step


class _Matrix:
    """The geometry of `w13` (gated) or `w2`."""

    def __init__(
        self, rows: int, columns: int, encoding: _Encoding, *, gated: bool, has_bias: bool
    ) -> None:
        self.rows, self.columns, self.encoding, self.gated = rows, columns, encoding, gated
        self.bands = math.ceil(rows / BAND_ROWS)
        self.chunks = math.ceil(columns / CHUNK_COLUMNS)
        self.has_bias, self.top_bytes = has_bias, BAND_ROWS * encoding.is_fp8
        self.band_bytes = self.chunks * CHUNK_BYTES + self.top_bytes + 4 * BAND_ROWS * has_bias
        spare_rows = 0 if gated else -rows % BAND_ROWS
        self.last_codes = _CODE_BYTES * (BAND_ROWS - spare_rows) // BAND_ROWS  # in each chunk
        self.last_scales = _SCALE_BYTES * (BAND_ROWS - spare_rows) // BAND_ROWS
        spare_bytes = self.chunks * (CHUNK_BYTES - self.last_codes - self.last_scales)
        self.bytes = self.bands * self.band_bytes - spare_bytes

    def pack(
        self,
        codes: torch.Tensor,
        scales: torch.Tensor,
        bias: torch.Tensor | None,
        packed: torch.Tensor,
    ) -> None:
        # These two may lie where the last experts go.
        scales, bias = scales.clone(), None if bias is None else bias.to(torch.float32, copy=True)
        # Last expert first: a packed expert is larger, so it covers only codes already read.
        for some in self._slices_last_first(len(codes)):
            bands = packed.new_empty(len(packed[some]), self.bands, self.band_bytes)
            code_area, scale_area, top_area, bias_area = self._areas(bands)
            code_area[:] = self._pack_codes(codes[some])
            stored = scales[some]
            if self.encoding.is_fp8:
                tops = stored.amax(-1, keepdim=True)
                top_area[:] = self._pack_rows(tops)
                stored = tops - stored
            tiled = self._tile(stored, self.chunks, CHUNK_COLUMNS // BLOCK)
            scale_area[:] = tiled.permute(_SCALE_ORDER).flatten(2)
            if bias is not None:
                bias_area[:] = self._pack_rows(bias[some, :, None].view(torch.uint8))
            packed[some] = self._shorten_last(bands)

    def unpack(
        self, packed: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        code_area, scale_area, top_area, bias_area = self._areas(self._lengthen_last(packed))
        scales = self._unpack_scales(scale_area, self.columns // BLOCK)
        if self.encoding.is_fp8:
            scales = self._unpack_scales(top_area.unsqueeze(1), 1) - scales
        bias = None
        if self.has_bias:
            bias = self._unpack_scales(bias_area.unsqueeze(1), 4).view(torch.float32).squeeze(-1)
        return self._unpack_codes(code_area), scales, bias

    def _slices_last_first(self, experts: int) -> Iterator[slice]:
        count = max(1, _BYTES_AT_A_TIME // self.bytes)
        return (slice(first, first + count) for first in reversed(range(0, experts, count)))

    def _shorten_last(self, bands: torch.Tensor) -> torch.Tensor:
        codes, scales, *tail = self._areas(bands[:, -1:])
        chunks = torch.cat([codes[..., : self.last_codes], scales[..., : self.last_scales]], -1)
        return torch.cat([bands[:, :-1].flatten(1), chunks.flatten(1), *tail], 1)

    def _lengthen_last(self, packed: torch.Tensor) -> torch.Tensor:
        start, sizes = (self.bands - 1) * self.band_bytes, [self.last_codes, self.last_scales]
        whole, last, tail = packed.tensor_split([start, start + self.chunks * sum(sizes)], 1)
        codes, scales = last.unflatten(1, (self.chunks, -1)).split(sizes, -1)
        spare_codes, spare_scales = _CODE_BYTES - self.last_codes, _SCALE_BYTES - self.last_scales
        chunks = torch.cat([pad(codes, (0, spare_codes)), pad(scales, (0, spare_scales))], -1)
        return torch.cat([whole, chunks.flatten(1), tail], 1).unflatten(1, (self.bands, -1))

    def _areas(self, experts: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Views of the codes and the scales as `[band, chunk, bytes]`, then of tops and biases."""
        bands, end = experts.flatten(0, 1), self.chunks * CHUNK_BYTES
        chunks = bands[:, :end].unflatten(1, (self.chunks, CHUNK_BYTES))
        tops, biases = bands[:, end:].tensor_split([self.top_bytes], dim=1)
        return chunks[..., :_CODE_BYTES], chunks[..., _CODE_BYTES:], tops, biases

    def _pack_rows(self, plain: torch.Tensor) -> torch.Tensor:
        """A few bytes for each row, in the order of the scales."""
        return self._tile(plain, 1, plain.shape[-1]).permute(_SCALE_ORDER).flatten(1)

    def _pack_codes(self, codes: torch.Tensor) -> torch.Tensor:
        encoding = self.encoding
        tiled = self._swap_runs(self._tile(codes, self.chunks, CHUNK_COLUMNS // 2))
        parts = tiled.unflatten(-1, encoding.columns).permute(encoding.order).reshape(8, -1)
        bits = (
            torch.arange(256, device=codes.device)[:, None] >> torch.arange(8, device=codes.device)
            & 1
        )
        places = torch.tensor(encoding.bit_places, device=codes.device)
        spread_bytes = (bits << places[:, None]).sum(-1)

        words = parts.new_zeros(parts.shape[1], dtype=torch.int64)
        for spread, part in zip(spread_bytes, parts, strict=True):
            words |= spread.index_select(0, part.int())
        return words.view(torch.uint8).view(-1, self.chunks, _CODE_BYTES)

    def _unpack_codes(self, area: torch.Tensor) -> torch.Tensor:
        encoding, words = self.encoding, area.view(torch.int64)
        parts = words.new_zeros((8, *words.shape), dtype=torch.uint8)
        for part, places in zip(parts, encoding.bit_places, strict=True):
            for bit, place in enumerate(places):
                part |= ((words >> place & 1) << bit).to(torch.uint8)
        sizes = (len(area), 8, 2, 8, self.chunks, *encoding.columns)
        permuted = parts.view([sizes[axis] for axis in encoding.order])
        tiled = permuted.permute(_inverse(encoding.order)).flatten(5)
        return self._untile(self._swap_runs(tiled), self.columns // 2)

    def _swap_runs(self, tiled: torch.Tensor) -> torch.Tensor:
        """For FP8, gives each lane both 16-column runs of one block in each pair of chunks."""
        if not self.encoding.is_fp8:
            return tiled
        paired, odd = tiled.tensor_split([self.chunks // 2 * 2], 4)
        runs = paired.unflatten(5, (2, 2, 8)).unflatten(4, (self.chunks // 2, 2))
        return torch.cat([runs.transpose(5, 7).reshape(paired.shape), odd], 4)

    def _unpack_scales(self, area: torch.Tensor, width: int) -> torch.Tensor:
        return self._untile(
            area.unflatten(-1, (8, 8, 2, -1)).permute(_inverse(_SCALE_ORDER)), width
        )

    def _tile(self, plain: torch.Tensor, chunks: int, chunk_width: int) -> torch.Tensor:
        """`[expert, row, width]` -> `[expert and band, tile, row / 8, row % 8, chunk, width]`"""
        if self.gated:
            plain = plain.unflatten(1, (2, -1, 8)).transpose(1, 2).flatten(1, 3)
        extra_width = chunks * chunk_width - plain.shape[-1]
        padded = pad(plain, (0, extra_width, 0, self.bands * BAND_ROWS - self.rows))
        return padded.reshape(-1, 8, 2, 8, chunks, chunk_width)

    def _untile(self, tiled: torch.Tensor, width: int) -> torch.Tensor:
        padded = tiled.flatten(4).flatten(0, 3).unflatten(0, (-1, self.bands * BAND_ROWS))
        plain = padded[:, : self.rows, :width]
        if self.gated:
            plain = plain.unflatten(1, (-1, 2, 8)).transpose(1, 2).flatten(1, 3)
        return plain.contiguous()


def _inverse(order: tuple[int, ...]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]
