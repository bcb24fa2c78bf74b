// Rounds a row of bf16 to e4m3, with its largest magnitude at e4m3's largest.
#pragma once
#include "decode_fp8.cuh"

// An e4m3 matrix with a scale for each row. Rows are whole chunks, in `Fp8::store_piece`'s order.
struct Quantized {
  uint32_t* values;
  float* scales;
};

// THREADS threads share a row that meets CHUNKS chunks. `load(piece)` reads it, and
// `largest_of_all(value)` is the maximum over those threads. A row of over HELD pieces a thread is
// read twice.
template <int PIECES, int CHUNKS, int THREADS, int HELD, class Load, class Maximum>
DEVICE void quantize_row(const Quantized& to, int row, Load load, Maximum largest_of_all) {
  constexpr float FP8_MAX = 448, SMALLEST_TOP = 1e-30f;
  constexpr int PADDED = ceil_div(PIECES, CHUNK_PIECES) * CHUNK_PIECES;
  constexpr int LOADS = ceil_div(PADDED, THREADS * HELD), SIZE = ceil_div(PADDED, THREADS * LOADS);
  const int thread = threadIdx.x % THREADS;
  const auto piece = [&](int loaded, int i) { return (loaded * SIZE + i) * THREADS + thread; };
  uint4 held[SIZE];

  // Magnitudes compare as integers, which also lets a NaN win.
  uint32_t tops = 0;
#pragma unroll 1
  for (int loaded = 0; loaded < LOADS; loaded++) {
#pragma unroll
    for (int i = 0; i < SIZE; i++) held[i] = load(min(piece(loaded, i), PIECES - 1));
#pragma unroll
    for (int i = 0; i < 4 * SIZE; i++)
      tops = __vmaxu2(tops, word_of(held[i / 4], i % 4) & 0x7FFF7FFF);
  }
  const uint32_t top = largest_of_all(max(tops << 16, tops & 0xFFFF0000));
  const float clamped = __uint_as_float(max(top, __float_as_uint(SMALLEST_TOP)));
  const float inverse = __frcp_rn(clamped) * FP8_MAX;
  if (thread == 0) to.scales[row] = clamped * (1 / FP8_MAX);

#pragma unroll 1
  for (int loaded = 0; loaded < LOADS; loaded++) {
#pragma unroll
    for (int i = 0; i < SIZE && LOADS > 1; i++) held[i] = load(min(piece(loaded, i), PIECES - 1));
#pragma unroll
    for (int i = 0; i < SIZE; i++) {
      uint32_t pairs[4];
#pragma unroll
      for (int word = 0; word < 4; word++) {
        const float2 values = unpack_bf16(word_of(held[i], word));
        pairs[word] = pack_fp8(values.x * inverse, values.y * inverse);
      }
      const uint2 values = {pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16};
      if (const int own = piece(loaded, i); own < PADDED)
        Fp8::store_piece<CHUNKS>(to.values + row * 2 * PADDED, own,
                                 own < PIECES ? values : uint2{});
    }
  }
}
