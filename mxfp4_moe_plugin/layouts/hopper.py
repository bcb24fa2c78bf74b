"""Weights in the order in which Hopper's tensor cores take them. csrc/weights.cuh reads this.

A matrix becomes `[expert, band, chunk, bytes]`. A band is 128 rows and a chunk 64 columns of it:
4,096 bytes of codes, `[tile, lane, 4 words]`, then 256 of scales, `[tile, lane / 4, 4]`. A tile is
the 16 rows of one warp. In `w13` it holds 8 gate rows, then their 8 up rows, so that each pair
meets in one thread. Padding is zero.
"""

import math
from collections.abc import Iterator

import torch
from torch.nn.functional import pad

from mxfp4_moe_plugin.layer import Packed, Shape, Weights
from mxfp4_moe_plugin.layouts.base import Layout
from mxfp4_moe_plugin.mxfp4 import BLOCK

BAND_ROWS = 128
TILE_ROWS = 16
CHUNK_COLUMNS = 64
_CODE_BYTES = BAND_ROWS * CHUNK_COLUMNS // 2
_CHUNK_BYTES = _CODE_BYTES + BAND_ROWS * CHUNK_COLUMNS // BLOCK
_BYTES_AT_A_TIME = 8 << 20  # packing needs about five times this in temporaries

# A word feeds four registers, each from one plain byte. These are the places of that byte's bits.
_BIT_PLACES = (
    (0, 1, 2, 9, 16, 17, 18, 25),
    (4, 5, 6, 13, 20, 21, 22, 29),
    (10, 11, 12, 19, 26, 27, 28, 3),
    (14, 7, 8, 15, 30, 23, 24, 31),
)
_SPREAD_BYTE = torch.tensor(
    [
        [sum((byte >> bit & 1) << place for bit, place in enumerate(places)) for byte in range(256)]
        for places in _BIT_PLACES
    ],
    device="cpu",
).int()

# [band, tile, row / 8, row % 8, chunk, word, k / 8, lane % 4] -> [k / 8, row / 8, word order]
_CODE_ORDER = (6, 2, 0, 4, 1, 3, 7, 5)
# [band, tile, row / 8, row % 8, chunk, block] -> [band, chunk, tile, row % 8, row / 8, block]
_SCALE_ORDER = (0, 4, 1, 3, 2, 5)


class HopperLayout(Layout):
    name = "hopper"
    tensor_names = ("w13", "w2")

    def allocate(self, shape: Shape, device: torch.device) -> Weights:
        gate_up, down = _matrices(shape)
        return Weights(
            *gate_up.allocate(shape.experts, device), *down.allocate(shape.experts, device)
        )

    def pack(self, weights: Weights) -> Packed:
        gate_up, down = _matrices(Shape.of(weights.w13))
        return gate_up.pack(*weights[:2]), down.pack(*weights[2:])

    def unpack(self, packed: Packed, shape: Shape) -> Weights:
        gate_up, down = _matrices(shape)
        return Weights(*gate_up.unpack(packed[0]), *down.unpack(packed[1]))


def round_up(size: int, step: int) -> int:
    return size + -size % step


def packed_sizes(shape: Shape) -> list[tuple[int, ...]]:
    return [(shape.experts, *matrix.packed_size) for matrix in _matrices(shape)]


def _matrices(shape: Shape) -> tuple["_Matrix", "_Matrix"]:
    return (
        _Matrix(2 * shape.intermediate, shape.hidden, gated=True),
        _Matrix(shape.hidden, shape.intermediate, gated=False),
    )


class _Matrix:
    """The geometry of `w13` (gated) or `w2`."""

    def __init__(self, rows: int, columns: int, *, gated: bool) -> None:
        self.rows, self.columns, self.gated = rows, columns, gated
        self.bands = math.ceil(rows / BAND_ROWS)
        self.chunks = math.ceil(columns / CHUNK_COLUMNS)
        self.packed_size = (self.bands, self.chunks, _CHUNK_BYTES)

    def allocate(self, experts: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        """Plain codes, then plain scales, at the start of a buffer of the packed size."""
        buffer = torch.zeros(
            experts * math.prod(self.packed_size), dtype=torch.uint8, device=device
        )
        weights = experts * self.rows * self.columns
        codes, scales = buffer[: weights // 2], buffer[weights // 2 :][: weights // BLOCK]
        return codes.view(experts, self.rows, -1), scales.view(experts, self.rows, -1)

    def pack(self, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        size = (len(codes), *self.packed_size)
        if _came_from_allocate(codes, scales, math.prod(size)):
            packed, scales = (
                codes.new_empty(0).set_(codes.untyped_storage(), 0, size),
                scales.clone(),
            )
        else:
            packed = codes.new_empty(size)
        # Last expert first: a packed expert is larger, so it covers only codes already read.
        for some in self._slices_last_first(len(codes)):
            chunks = packed[some].flatten(0, 1)
            chunks[..., :_CODE_BYTES] = self._pack_codes(codes[some])
            tiled = self._tile(scales[some], CHUNK_COLUMNS // BLOCK)
            chunks[..., _CODE_BYTES:] = tiled.permute(_SCALE_ORDER).flatten(2)
        return packed

    def unpack(self, packed: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        chunks = packed.flatten(0, 1)
        words = chunks[..., :_CODE_BYTES].view(torch.int32).unflatten(-1, (8, 8, 4, 4))
        registers = words.new_zeros((4, *words.shape), dtype=torch.uint8)
        for register, places in zip(registers, _BIT_PLACES, strict=True):
            for bit, place in enumerate(places):
                register |= ((words >> place & 1) << bit).to(torch.uint8)
        codes = registers.unflatten(0, (2, 2)).permute(_inverse(_CODE_ORDER))
        scales = chunks[..., _CODE_BYTES:].unflatten(-1, (8, 8, 2, 2))
        return (
            self._untile(codes, self.columns // 2),
            self._untile(scales.permute(_inverse(_SCALE_ORDER)), self.columns // BLOCK),
        )

    def _slices_last_first(self, experts: int) -> Iterator[slice]:
        count = max(1, _BYTES_AT_A_TIME // math.prod(self.packed_size))
        return (slice(first, first + count) for first in reversed(range(0, experts, count)))

    def _pack_codes(self, codes: torch.Tensor) -> torch.Tensor:
        tiled = self._tile(codes, CHUNK_COLUMNS // 2).unflatten(-1, (4, 2, 4))
        registers = tiled.permute(_CODE_ORDER).reshape(4, -1)
        words = registers.new_zeros(registers.shape[1], dtype=torch.int32)
        for spread, register in zip(_SPREAD_BYTE.to(codes.device), registers, strict=True):
            words |= spread.index_select(0, register.int())
        return words.view(torch.uint8).view(-1, self.chunks, _CODE_BYTES)

    def _tile(self, plain: torch.Tensor, chunk_width: int) -> torch.Tensor:
        """`[expert, row, width]` -> `[expert and band, tile, row / 8, row % 8, chunk, width]`"""
        if self.gated:
            plain = plain.unflatten(1, (2, -1, 8)).transpose(1, 2).flatten(1, 3)
        extra_width = self.chunks * chunk_width - plain.shape[-1]
        padded = pad(plain, (0, extra_width, 0, self.bands * BAND_ROWS - self.rows))
        return padded.reshape(-1, 8, 2, 8, self.chunks, chunk_width)

    def _untile(self, tiled: torch.Tensor, width: int) -> torch.Tensor:
        padded = tiled.flatten(4).flatten(0, 3).unflatten(0, (-1, self.bands * BAND_ROWS))
        plain = padded[:, : self.rows, :width]
        if self.gated:
            plain = plain.unflatten(1, (-1, 2, 8)).transpose(1, 2).flatten(1, 3)
        return plain.contiguous()


def _came_from_allocate(codes: torch.Tensor, scales: torch.Tensor, packed_bytes: int) -> bool:
    storage = codes.untyped_storage()
    return (
        codes.is_contiguous()
        and codes.storage_offset() == 0
        and storage.nbytes() == packed_bytes
        and storage.data_ptr() == scales.untyped_storage().data_ptr()
    )


def _inverse(order: tuple[int, ...]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]
