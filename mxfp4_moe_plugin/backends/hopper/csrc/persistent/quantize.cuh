// Which threads round x and the intermediate to e4m3.
#pragma once
#include "ptx/sync.cuh"
#include "persistent/scratch.cuh"

// Takes a whole warpgroup, which must sync before it takes another row.
DEVICE void quantize_token(const uint4* x, const Quantized& to, int row) {
  __shared__ uint32_t of_warp[WARP];
  const int warp = warp_index(), warpgroup = warp / 4;
  quantize_row<HIDDEN_PIECES, GateUp::CHUNKS, WARPGROUP, 8>(
      to, row, [&](int piece) { return x[row * HIDDEN_PIECES + piece]; },
      [&](uint32_t value) {
        of_warp[warp] = __reduce_max_sync(ALL_LANES, value);
        warpgroup_sync(warpgroup);
        return __reduce_max_sync(ALL_LANES, of_warp[4 * warpgroup + lane_index() % 4]);
      });
}

// As few lanes as can hold a row of the intermediate, so that many rows are in flight.
constexpr int PIECES_PER_LANE = 8 * WARP_TILES;
constexpr int LANES_PER_INTERMEDIATE_ROW = INTERMEDIATE_PIECES <= 4 * PIECES_PER_LANE    ? 4
                                           : INTERMEDIATE_PIECES <= 8 * PIECES_PER_LANE  ? 8
                                           : INTERMEDIATE_PIECES <= 16 * PIECES_PER_LANE ? 16
                                                                                         : WARP;

// Takes a whole warp, in groups of that many lanes.
DEVICE void quantize_intermediate(const Scratch& scratch, int height, int row) {
  constexpr int LANES = LANES_PER_INTERMEDIATE_ROW;
  quantize_row<INTERMEDIATE_PIECES, Down::CHUNKS, LANES, PIECES_PER_LANE>(
      scratch.intermediate8, row,
      [&](int piece) { return *scratch.intermediate.at(height, row, piece); },
      [&](uint32_t value) {
#pragma unroll
        for (int step = 1; step < LANES; step *= 2)
          value = max(value, __shfl_xor_sync(ALL_LANES, value, step));
        return value;
      });
}
