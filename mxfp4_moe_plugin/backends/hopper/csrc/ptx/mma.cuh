// One warp's matrix instructions: mma.sync, and the loads and stores of its fragments.
#pragma once
#include "ptx/common.cuh"

// Matrices of 8 rows by one piece. Lanes 0-7 name the rows of the first, 8-15 of the second.
DEVICE uint2 ldmatrix_x2(uint32_t row) {
  uint2 to;
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
               : "=r"(to.x), "=r"(to.y)
               : "r"(row)
               : "memory");
  return to;
}

DEVICE uint4 ldmatrix_x4(uint32_t row) {
  uint4 to;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to.x), "=r"(to.y), "=r"(to.z), "=r"(to.w)
               : "r"(row)
               : "memory");
  return to;
}

DEVICE void stmatrix_trans(uint32_t row, const uint32_t (&from)[1]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x1.trans.shared.b16 [%0], {%1};" ::"r"(row), "r"(from[0])
               : "memory");
}

DEVICE void stmatrix_trans(uint32_t row, const uint32_t (&from)[2]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(row),
               "r"(from[0]), "r"(from[1])
               : "memory");
}

DEVICE void stmatrix_trans(uint32_t row, const uint32_t (&from)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
               : "memory");
}

// Transposes a matrix of 8 rows by one piece, of which each lane holds a word.
DEVICE uint32_t movmatrix_trans(uint32_t word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

#define DEFINE_MMA(name, shape_and_types)                                  \
  DEVICE void name(float* acc, const uint32_t (&a)[4], uint2 b) {          \
    asm("mma.sync.aligned." shape_and_types                                \
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])           \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b.x), "r"(b.y)); \
  }
DEFINE_MMA(mma_bf16, "m16n8k16.row.col.f32.bf16.bf16.f32")
DEFINE_MMA(mma_fp16, "m16n8k16.row.col.f32.f16.f16.f32")
