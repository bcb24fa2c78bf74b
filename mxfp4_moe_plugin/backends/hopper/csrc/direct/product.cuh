// One warp multiplies a few tiles of weights by one group's rows. Weights go from global memory
// straight to registers: with so little arithmetic, a pipeline would only add latency.
#pragma once
#include "direct/groups.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/mma.cuh"

// A burst is the chunks whose loads are in flight together.
template <int BURST>
using RowBuffer = uint4[BURST][GROUP_PAIRS][LINE_PIECES];

// A group's rows in x or in the intermediate. Eight lanes copy a row's chunk, so each has two rows.
struct Rows {
  const uint4* starts[2];  // null past the group's size
  int width;               // in pieces

  DEVICE Rows(const Group& group, const uint4* matrix, int width, int pairs_per_row)
      : width(width) {
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const int member = 4 * i + lane_index() / LINE_PIECES;
      starts[i] =
          member < group.size ? matrix + group.pairs[member] / pairs_per_row * width : nullptr;
    }
  }

  DEVICE void copy(int chunk, uint4 (&to)[GROUP_PAIRS][LINE_PIECES]) const {
    const int piece = lane_index() % LINE_PIECES, in_row = chunk * LINE_PIECES + piece;
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const int member = 4 * i + lane_index() / LINE_PIECES;
      if (starts[i])
        cp_async_16(shared_address(&to[member][piece ^ member]), starts[i] + in_row,
                    width % LINE_PIECES == 0 || in_row < width);
    }
  }
};

DEVICE void multiply_chunk(const Encoded& encoded, const uint2 (&tokens)[Bf16::SLICES], bool rare,
                           float (&acc)[4]) {
#pragma unroll
  for (int slice = 0; slice < Bf16::SLICES; slice++) {
    Fragment fragment;
    Bf16::decode(encoded, slice, fragment);
    if (rare)
      Bf16::AnySlice(encoded, slice).multiply(acc, tokens[slice]);
    else
      mma_bf16(acc, fragment, tokens[slice]);
  }
}

// For the one warp among those that split K whose sums count the biases.
template <class Matrix, int TILES>
DEVICE void start_from_biases(StoredBand band, int first_tile, float (&acc)[TILES][4]) {
  if constexpr (HAS_BIAS) {
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
      const float2 of_rows = biases_in(band.codes(Matrix::CHUNKS), first_tile + tile);
      acc[tile][0] = acc[tile][1] = of_rows.x, acc[tile][2] = acc[tile][3] = of_rows.y;
    }
  }
}

// Adds chunks `first_chunk`, `first_chunk + STRIDE`, ... of some tiles of `band` to `acc`.
template <class Matrix, int STRIDE, int TILES, int BURST>
DEVICE void multiply(StoredBand band, int first_tile, int first_chunk, const Rows& rows,
                     RowBuffer<BURST>& buffer, float (&acc)[TILES][4]) {
  constexpr int CHUNKS = Matrix::CHUNKS, SPAN = STRIDE * BURST;
  const int lane = lane_index();
#pragma unroll 1
  for (int first = first_chunk; first < CHUNKS; first += SPAN) {
    const auto exists = [&](int i) { return CHUNKS % SPAN == 0 || first + i * STRIDE < CHUNKS; };
    Encoded encoded[BURST][TILES] = {};
#pragma unroll
    for (int i = 0; i < BURST; i++) {
      if (!exists(i)) continue;
#pragma unroll
      for (int tile = 0; tile < TILES; tile++)
        encoded[i][tile] = band.from(first).load(i * STRIDE, first_tile + tile);
    }
#pragma unroll
    for (int i = 0; i < BURST; i++)
      if (exists(i)) rows.copy(first + i * STRIDE, buffer[i]);

    uint32_t flags = 0;
#pragma unroll
    for (int i = 0; i < BURST * TILES; i++)
      flags |= Bf16::rare_flags(encoded[i / TILES][i % TILES].scales);
    const bool rare = __any_sync(ALL_LANES, flags & RARE_BITS);
    cp_async_wait_all();
    __syncwarp();

    const auto multiply_burst = [&](bool rare) {
#pragma unroll
      for (int i = 0; i < BURST; i++) {
        if (!exists(i)) continue;
        uint2 tokens[Bf16::SLICES];
#pragma unroll
        for (int slice = 0; slice < Bf16::SLICES; slice++) {
          const int row = lane % 8, piece = slice * SLICE_PIECES + lane / 8 % SLICE_PIECES;
          tokens[slice] = ldmatrix_x2(shared_address(&buffer[i][row][piece ^ row]));
        }
#pragma unroll
        for (int tile = 0; tile < TILES; tile++)
          multiply_chunk(encoded[i][tile], tokens, rare, acc[tile]);
      }
    };
    rare ? multiply_burst(true) : multiply_burst(false);
    __syncwarp();  // before the buffer is overwritten
  }
}
