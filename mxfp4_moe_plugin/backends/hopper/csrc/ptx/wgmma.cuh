// A warpgroup's asynchronous matrix instructions, and the registers that they need.
#pragma once
#include "ptx/common.cuh"

// source.py writes `wgmma(acc, weights, tokens)` for each N.
#include "generated/wgmma.cuh"

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int IN_FLIGHT>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(IN_FLIGHT) : "memory");
}

// Describes rows of 128 bytes whose pieces are XORed with `row % 8`. Add pieces to move along.
DEVICE uint64_t swizzled_descriptor(uint32_t first_piece) {
  constexpr uint32_t SWIZZLE_128B = 1 << 30, EIGHT_ROWS_APART = 1024 / PIECE_BYTES;
  uint64_t descriptor;  // in C++, all the arithmetic before this would widen to 64 bits
  asm("mov.b64 %0, {%1, %2};"
      : "=l"(descriptor)
      : "r"(first_piece), "n"(SWIZZLE_128B | EIGHT_ROWS_APART));
  return descriptor;
}

// Keeps the compiler from moving the register's reads and writes across a wgmma fence or wait.
DEVICE void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }
DEVICE void pin(const uint8_t*& value) { asm volatile("" : "+l"(value)); }
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }

template <class T, int SIZE>
DEVICE void pin(T (&values)[SIZE]) {
#pragma unroll
  for (T& value : values) pin(value);
}

template <int REGISTERS>
DEVICE void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
DEVICE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
