// What every wrapper of PTX needs. NVRTC brings no CUDA headers, and the kernels need none.
#pragma once

using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned int;
using uint64_t = unsigned long long;

#define DEVICE __device__ __forceinline__

constexpr int WARP = 32;
constexpr int WARPGROUP = 128;
constexpr uint32_t ALL_LANES = 0xFFFFFFFF;
constexpr int SHARED_LIMIT = 227 * 1024;  // of a thread block

// A piece is 16 bytes: 8 bf16 values.
constexpr int PIECE_BYTES = 16;
constexpr int PIECE_COLUMNS = 8;

DEVICE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
DEVICE constexpr int lesser(int a, int b) { return a < b ? a : b; }
DEVICE constexpr int greater(int a, int b) { return a > b ? a : b; }

DEVICE int lane_index() { return threadIdx.x % WARP; }
DEVICE bool leads_warpgroup() { return threadIdx.x % WARPGROUP == 0; }

// The shuffle tells the compiler that the value is the same across the warp.
DEVICE int uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }
DEVICE int warp_index() { return uniform(threadIdx.x / WARP); }

// Into a piece of global memory. A branch would make the code around it look divergent.
DEVICE void store_word_if(bool is_wanted, uint4* piece, int index, uint32_t word) {
  const size_t address = reinterpret_cast<size_t>(piece) + index * sizeof(word);
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.b32 [%1], %2;}"
               :
               : "r"(int(is_wanted)), "l"(address), "r"(word)
               : "memory");
}

DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

template <class T>
DEVICE T& dynamic_shared() {
  extern __shared__ __align__(1024) uint8_t shared_bytes[];
  return *reinterpret_cast<T*>(shared_bytes);
}

// Tells the host how much dynamic shared memory to launch `kernel` with.
#define USES_SHARED(kernel, type)                      \
  extern "C" {                                         \
  __device__ int kernel##_shared_bytes = sizeof(type); \
  }
