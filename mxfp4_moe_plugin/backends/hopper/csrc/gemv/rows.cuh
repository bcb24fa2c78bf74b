// The activations that a thread block multiplies, as the B operand in shared memory.
#pragma once
#include "layer.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/mma.cuh"
#include "ptx/sync.cuh"
#include "quantize_row.cuh"

constexpr int WARPS = 16, THREADS = WARPS * WARP;

// A row of CHUNKS chunks, of which the weights have USED_CHUNKS. Its size is an odd number of
// pieces, which spreads rows over the banks.
template <int CHUNKS, int USED_CHUNKS>
struct Row {
  static constexpr int PIECES = CHUNKS * CHUNK_PIECES;

  uint4 bf16[PIECES];
  uint4 e4m3[FP8 ? PIECES / 2 + 1 : 1];
  float scale;                      // of `e4m3`
  uint32_t tops[WARPGROUP / WARP];  // the largest magnitude that each warp saw

  // Gives `multiply` each slice of a chunk. Lanes 0 to 7 call it on the rows of the MMA's columns.
  template <class Multiply>
  DEVICE void for_slices(int chunk, Multiply multiply) const {
    const uint4* first =
        (FP8 ? e4m3 : bf16) + chunk * Format::SLICES * SLICE_PIECES + lane_index() / 8;
#pragma unroll
    for (int slice = 0; slice < Format::SLICES; slice += 2) {
      const uint4 both = ldmatrix_x4(shared_address(first) + slice * SLICE_PIECES * PIECE_BYTES);
      multiply(slice, {both.x, both.y});
      multiply(slice + 1, {both.z, both.w});
    }
  }

  // Takes a warp, or for a long row a warpgroup.
  static constexpr int QUANTIZERS = PIECES > WARPGROUP ? WARPGROUP : WARP;
  DEVICE void quantize() {
    quantize_row<PIECES, USED_CHUNKS, QUANTIZERS, 8>(
        {reinterpret_cast<uint32_t*>(e4m3), &scale}, 0, [&](int piece) { return bf16[piece]; },
        [&](uint32_t value) {
          value = __reduce_max_sync(ALL_LANES, value);
          if (QUANTIZERS == WARP) return value;
          tops[warp_index() % 4] = value;
          warpgroup_sync(warp_index() / 4);
          return __reduce_max_sync(ALL_LANES, tops[lane_index() % 4]);
        });
  }
};
static_assert(sizeof(Row<1, 1>) / PIECE_BYTES % 2 == 1, "two rows' pieces would share their banks");

// Takes the whole thread block. Each of the `count` rows has WIDTH pieces, and is padded with
// zeros. The thread block's earlier `cp_async_16`s land too.
template <int WIDTH, class Row>
DEVICE void fetch_rows(Row* rows, const uint4* from, int count) {
#pragma unroll 1
  for (uint32_t i = threadIdx.x; i < count * Row::PIECES; i += THREADS) {
    const int row = i / Row::PIECES, piece = i % Row::PIECES;
    cp_async_16(shared_address(&rows[row].bf16[piece]), from + row * WIDTH + piece, piece < WIDTH);
  }
  cp_async_wait_all();
  __syncthreads();
  if constexpr (FP8) {
#pragma unroll 1
    for (int row = uniform(threadIdx.x / Row::QUANTIZERS); row < count;
         row += THREADS / Row::QUANTIZERS)
      rows[row].quantize();
    __syncthreads();
  }
}
