// MXFP4 to e4m3, exactly. A block's scale is folded in as its distance below the row's largest,
// which the epilogue multiplies by.
//
// Folding it in costs a table, so a thread should meet few blocks. In the MMA's own order of K it
// would meet all four of 128 columns. So weights and tokens are both reordered. Each lane of a quad
// takes one run of 16 columns in a chunk, and in each pair of chunks, runs 1 and 3 trade places
// with 4 and 6. A lane's two runs are then one block.
#pragma once
#include "ptx/convert.cuh"
#include "ptx/mma.cuh"
#include "weights.cuh"

struct Fp8 {
  static constexpr int BYTES = 1;
  static constexpr int SLICES = 2;  // of 32 columns

  // At distance 0 the largest code becomes 6 * 2^6. At 11 the smallest is e4m3's least normal.
  static constexpr int HEADROOM = 6, MAX_DISTANCE = 11;

  // Flags the distances that `decode` cannot fold. Test with RARE_BITS.
  DEVICE static uint32_t rare_flags(uint32_t distances) {
    return distances | distances + (127 - MAX_DISTANCE) * 0x01010101u;
  }

  DEVICE static float row_factor(int top) { return power_of_two(top - 127 - HEADROOM); }

  // Puts a piece of a token's row where the weights of CHUNKS chunks expect it.
  template <int CHUNKS>
  DEVICE static void store_piece(uint32_t* row, uint32_t piece, uint2 values) {
    uint32_t run = piece / 2;
    const bool is_paired = int(run) < CHUNKS / 2 * 8;  // an odd last chunk and padding are not
    if (is_paired) run ^= (run ^ run >> 2) % 2 * 5;
    uint32_t* to = row + run / 4 * 16 + piece % 2 * 4 + run % 4;
    to[0] = values.x, to[8] = values.y;
  }

  DEVICE static void decode(const Encoded& from, int slice, Fragment& to) {
#pragma unroll
    for (int lower = 0; lower < 2; lower++) {
      // The eight magnitudes as a table, which a byte permute looks four codes up in.
      const uint32_t below = distance(from, lower);
      const uint32_t small = 0x6C686000 - below * 0x08080800,
                     large = 0x7C787470 - below * 0x08080808;
      const uint32_t word = word_of(from.codes, 2 * slice + lower), sizes = word & 0x77777777;
      to[lower] = prmt(small, large, sizes) | (word & 0x80808080);
      to[lower + 2] = prmt(small, large, sizes >> 16) | (word << 4 & 0x80808080);
    }
  }

  // Hopper's mma.sync has no FP8 of its own.
  DEVICE static void mma(float* acc, const Fragment& weights, uint2 tokens) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const auto widen = [&](uint32_t four) { return fp8_to_fp16(half_of(four, half)); };
      mma_fp16(acc, {widen(weights[0]), widen(weights[1]), widen(weights[2]), widen(weights[3])},
               {widen(tokens.x), widen(tokens.y)});
    }
  }

  // Multiplies a slice at any distances, in bf16, which has the range for them.
  class AnySlice {
    Fragment halves[2];

    DEVICE static uint32_t to_bf16(uint16_t pair, float factor = 1) {
      const uint32_t wide = fp8_to_fp16(pair);
      return pack_bf16(unpack_fp16(wide) * factor, unpack_fp16(wide >> 16) * factor);
    }

   public:
    DEVICE AnySlice(const Encoded& from, int slice) {
      Fragment fragment;
      decode({from.codes, 0}, slice, fragment);
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const float factor = power_of_two(-distance(from, i % 2));
        halves[0][i] = to_bf16(fragment[i], factor);
        halves[1][i] = to_bf16(fragment[i] >> 16, factor);
      }
    }

    DEVICE void multiply(float* acc, uint2 tokens) const {
      mma_bf16(acc, halves[0], {to_bf16(tokens.x), to_bf16(tokens.y)});
      mma_bf16(acc, halves[1], {to_bf16(tokens.x >> 16), to_bf16(tokens.y >> 16)});
    }
  };

 private:
  DEVICE static int distance(const Encoded& from, int lower) {
    return prmt(from.scales, 0, 0x4440 + 2 * lower + lane_index() / 2 % 2);
  }

  // In two halves, to reach the subnormals without a branch.
  DEVICE static float power_of_two(int exponent) {
    const int half = exponent >> 1;
    return __int_as_float(half + 127 << 23) * __int_as_float(exponent - half + 127 << 23);
  }
};
