// Rounds rows of bf16 to e4m3, with the row's largest magnitude at e4m3's largest.
#pragma once
#include "sorted/scratch.cuh"

// THREADS threads share the row. `load(piece)` reads it, and `largest_of_all(value)` is the
// maximum over those threads. The second reading comes from cache.
template <int PIECES, int THREADS, class Load, class Maximum>
DEVICE void quantize_row(const Quantized& to, int row, Load load, Maximum largest_of_all) {
  constexpr float FP8_MAX = 448, SMALLEST_TOP = 1e-30f;
  constexpr int IN_FLIGHT = 8;
  const int first = threadIdx.x % THREADS;

  // Magnitudes compare as integers, which also lets a NaN win.
  uint32_t tops = 0;
#pragma unroll IN_FLIGHT
  for (int skipped = 0; skipped < PIECES; skipped += THREADS) {
    const uint4 words = load(min(first + skipped, PIECES - 1));
#pragma unroll
    for (int i = 0; i < 4; i++) tops = __vmaxu2(tops, word_of(words, i) & 0x7FFF7FFF);
  }
  const uint32_t top = largest_of_all(max(tops << 16, tops & 0xFFFF0000));
  const float clamped = __uint_as_float(max(top, __float_as_uint(SMALLEST_TOP)));
  const float inverse = __frcp_rn(clamped) * FP8_MAX;
  if (first == 0) to.scales[row] = clamped * (1 / FP8_MAX);

#pragma unroll IN_FLIGHT
  for (int skipped = 0; skipped < PIECES; skipped += THREADS) {
    const int piece = min(first + skipped, PIECES - 1);
    const uint4 words = load(piece);
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const float2 values = unpack_bf16(word_of(words, i));
      pairs[i] = pack_fp8(values.x * inverse, values.y * inverse);
    }
    if (first + skipped < PIECES)
      to.values[row * PIECES + piece] = {pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16};
  }
}

// Takes a whole warpgroup.
DEVICE void quantize_token(const Call& call, const Scratch& scratch, int token) {
  __shared__ uint32_t of_warp[WARP];
  const int warp = warp_index(), warpgroup = warp / 4;
  quantize_row<HIDDEN_PIECES, WARPGROUP>(
      scratch.x8, token, [&](int piece) { return call.x[token * HIDDEN_PIECES + piece]; },
      [&](uint32_t value) {
        of_warp[warp] = __reduce_max_sync(ALL_LANES, value);
        sync_warpgroup(warpgroup);
        return __reduce_max_sync(ALL_LANES, of_warp[4 * warpgroup + lane_index() % 4]);
      });
}

constexpr int LANES_PER_INTERMEDIATE_ROW = 8;

// Takes a whole warp, in groups of that many lanes.
DEVICE void quantize_intermediate(const Call& call, const Scratch& scratch, int row) {
  constexpr int LANES = LANES_PER_INTERMEDIATE_ROW;
  quantize_row<INTERMEDIATE_PIECES, LANES>(
      scratch.intermediate8, row,
      [&](int piece) { return *scratch.intermediate.at(call.pairs(), row, piece); },
      [&](uint32_t value) {
#pragma unroll
        for (int step = 1; step < LANES; step *= 2)
          value = max(value, __shfl_xor_sync(ALL_LANES, value, step));
        return value;
      });
}
