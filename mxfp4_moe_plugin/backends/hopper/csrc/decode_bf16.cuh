// MXFP4 to bf16, exactly, in under two instructions a weight.
#pragma once
#include "ptx/convert.cuh"
#include "ptx/mma.cuh"
#include "weights.cuh"

struct Bf16 {
  static constexpr int BYTES = 2;
  static constexpr int SLICES = 4;  // of 16 columns

  // From scale byte 128 up (weights of 8 or more) `decode` would overflow. Test with RARE_BITS.
  DEVICE static uint32_t rare_flags(uint32_t scales) { return scales; }

  DEVICE static void decode(const Encoded& from, int slice, Fragment& to) {
    decode_in_steps<0>(from, slice, to);
  }

  DEVICE static void mma(float* acc, const Fragment& weights, uint2 tokens) {
    mma_bf16(acc, weights, tokens);
  }

  // Multiplies a slice with any scales up to 252, for a second multiplication of each weight.
  class AnySlice {
    Fragment fragment;

   public:
    DEVICE AnySlice(const Encoded& from, int slice) { decode_in_steps<124>(from, slice, fragment); }

    DEVICE void multiply(float* acc, uint2 tokens) const { mma_bf16(acc, fragment, tokens); }
  };

 private:
  // A code whose sign and other three bits are moved to bits 15 and 8-6 is the bf16
  // `code * 2^-126`: E2M1's subnormals land on bf16's. The layout placed the bits to suit.
  // Then 2^FIRST_STEP comes in, and last the scale with the rest of 2^126.
  template <int FIRST_STEP>
  DEVICE static void decode_in_steps(const Encoded& from, int slice, Fragment& to) {
    constexpr uint32_t CODE_BITS = 0x81C081C0, SPARE_BITS = 0x06030603;
    constexpr uint32_t EXPONENT_UNIT = 0x80, BOTH_HALVES = 0x00010001;
    // Only three such patterns fit in a word. What two words have to spare makes two more.
    const uint32_t word = word_of(from.codes, slice);
    const uint32_t spare = select_bits<SPARE_BITS>(word_of(from.codes, slice & 2),
                                                   word_of(from.codes, slice | 1) << 2);
    to[0] = word & CODE_BITS;
    to[1] = word << 4 & CODE_BITS;
    to[2] = rotate_left(word, 10) & CODE_BITS;
    to[3] = (slice % 2 ? rotate_left(spare, 12) : spare << 6) & CODE_BITS;

    const uint32_t scales = __byte_perm(from.scales, 0, slice < 2 ? 0x4240 : 0x4341);
    const uint32_t factors = (scales + (126 - FIRST_STEP) * BOTH_HALVES) * EXPONENT_UNIT;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      if (FIRST_STEP) to[i] = scale_bf16<0>(to[i], (127 + FIRST_STEP) * EXPONENT_UNIT);
      to[i] = i % 2 ? scale_bf16<1>(to[i], factors) : scale_bf16<0>(to[i], factors);
    }
  }
};
