// Conversions and packed arithmetic.
#pragma once
#include "ptx/common.cuh"

DEVICE uint32_t pack_bf16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE uint32_t pack_fp16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE uint16_t pack_fp8(float low, float high) {
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

// Unlike a shift, this costs no instruction: a conversion can read either half.
DEVICE uint16_t half_of(uint32_t word, int index) {
  uint16_t low, high;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(word));
  return index ? high : low;
}

DEVICE uint32_t fp8_to_fp16(uint16_t pair) {
  uint32_t wide;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(wide) : "h"(pair));
  return wide;
}

// `__byte_perm` without its masking of the selectors.
DEVICE uint32_t prmt(uint32_t low, uint32_t high, uint32_t selectors) {
  uint32_t bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selectors));
  return bytes;
}

// The bits of `ones` that MASK names, and the others of `zeros`. Written in C++, it takes two
// instructions.
template <uint32_t MASK>
DEVICE uint32_t select_bits(uint32_t ones, uint32_t zeros) {
  uint32_t bits;
  asm("lop3.b32 %0, %1, %2, %3, 0xE4;" : "=r"(bits) : "r"(ones), "r"(zeros), "n"(MASK));
  return bits;
}

DEVICE uint32_t rotate_left(uint32_t word, int bits) { return __funnelshift_l(word, word, bits); }

DEVICE float2 unpack_bf16(uint32_t pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
}

DEVICE float unpack_fp16(uint16_t half) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(half));
  return wide;
}

// Multiplies both halves of `pair` by one half of `factors`. Choosing the half is free.
template <int HALF>
DEVICE uint32_t scale_bf16(uint32_t pair, uint32_t factors) {
  uint32_t product;
  asm("{.reg .b16 h<2>; .reg .b32 both; mov.b32 {h0, h1}, %2; mov.b32 both, {h%3, h%3};"
      " mul.rn.bf16x2 %0, %1, both;}"
      : "=r"(product)
      : "r"(pair), "r"(factors), "n"(HALF));
  return product;
}

// Flushing subnormals changes no result here, and halves the instructions.
DEVICE float fast_sigmoid(float x) {
  constexpr float LOG2_E = 1.44269504f;
  x *= -LOG2_E;
  asm("ex2.approx.ftz.f32 %0, %0; add.f32 %0, %0, 1.0; rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}
