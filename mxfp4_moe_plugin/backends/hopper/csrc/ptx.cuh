// Thin wrappers of PTX. NVRTC brings no CUDA headers, and the kernels need none.
#pragma once

using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned int;
using uint64_t = unsigned long long;

#define DEVICE __device__ __forceinline__

constexpr int WARP = 32;
constexpr int WARPGROUP = 128;
constexpr uint32_t ALL_LANES = 0xFFFFFFFF;

DEVICE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

DEVICE int lane_index() { return threadIdx.x % WARP; }

// The shuffle tells the compiler that the value is the same across the warp.
DEVICE int uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }
DEVICE int warp_index() { return uniform(threadIdx.x / WARP); }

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

// ---- Ordering

// Programmatic dependent launch: a kernel starts early, and waits here for its inputs. The next
// one starts only after that wait, so it may read the earlier kernel's inputs before its own.
DEVICE void follow_previous_kernel() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
}

DEVICE void sync_warpgroup(int warpgroup) {
  asm volatile("bar.sync %0, %1;" ::"r"(1 + warpgroup), "n"(WARPGROUP) : "memory");
}

// Makes ordinary writes to shared memory visible to wgmma and bulk copies.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The same for another thread's writes, once a barrier has shown them to this one. It costs
// nothing.
DEVICE void acquire_for_async_proxy() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("fence.proxy.async::generic.acquire.sync_restrict::shared::cluster.cluster;" ::
                   : "memory");
#else
  fence_async_proxy();
#endif
}

DEVICE void add_release(int* counter, int amount) {
  asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(counter), "r"(amount) : "memory");
}

DEVICE int load_acquire(const int* counter) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

struct Barrier {
  uint64_t state;

  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals));
  }
  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  // One arrival for the warp. An `if` here would make ptxas treat the caller's loop as divergent.
  DEVICE void arrive_as_warp() {
    __syncwarp();
    asm volatile(
        "{.reg .pred chosen; elect.sync _|chosen, 0xFFFFFFFF;"
        " @chosen mbarrier.arrive.shared.b64 _, [%0];}" ::"r"(shared_address(this))
        : "memory");
  }
  DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes)
                 : "memory");
  }
  // Arrives once this thread's `copy_piece`s have landed.
  DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this))
                 : "memory");
  }
  DEVICE void wait(int parity) {
    asm volatile(
        "{.reg .pred done; retry: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;"
        " @!done bra retry;}" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

// ---- Clusters

DEVICE int cluster_size() {
  int size;
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(size));
  return size;
}

DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// The two halves of a barrier that orders no memory.
DEVICE void arrive_in_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}
DEVICE void wait_for_cluster() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

// Reads `variable` from the shared memory of the cluster's block `rank`.
DEVICE int load_from_block(const int& variable, int rank) {
  int value;
  asm volatile(
      "{.reg .u32 remote; mapa.shared::cluster.u32 remote, %1, %2;"
      " ld.shared::cluster.s32 %0, [remote];}"
      : "=r"(value)
      : "r"(shared_address(&variable)), "r"(rank)
      : "memory");
  return value;
}

// ---- Copies. A piece is 16 bytes: 8 bf16 values.

constexpr int PIECE_BYTES = 16;
constexpr int PIECE_COLUMNS = 8;

// Writes zeros, and reads nothing, unless `exists`.
DEVICE void copy_piece(uint32_t to, const void* from, bool exists) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(exists ? PIECE_BYTES : 0)
               : "memory");
}

DEVICE void copy_piece(uint32_t to, const void* from, bool exists, uint64_t policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(to),
               "l"(from), "r"(exists ? PIECE_BYTES : 0), "l"(policy)
               : "memory");
}

DEVICE void copy_word(void* to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from)
               : "memory");
}

DEVICE void wait_for_pieces() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// For what is read once, and should not push activations out of L2.
DEVICE uint64_t evict_first_policy() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

DEVICE void bulk_load(void* to, const void* from, int bytes, Barrier& landed, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(&landed)), "l"(policy)
      : "memory");
}

DEVICE void bulk_prefetch(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

// Drops a dirty line from L2 without writing it to memory.
DEVICE void discard_line(const void* line) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}

DEVICE void bulk_store(void* to, const void* from, int bytes) {
  asm volatile(
      "cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
      " cp.async.bulk.commit_group;" ::"l"(to),
      "r"(shared_address(from)), "r"(bytes)
      : "memory");
}

DEVICE void wait_until_bulk_stores_have_read() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

DEVICE void wait_until_bulk_stores_are_visible() {
  asm volatile("cp.async.bulk.wait_group 0; fence.proxy.async.global;" ::: "memory");
}

// ---- Tensor cores

// Matrices of 8 rows by one piece. Lanes 0-7 name the rows of the first, 8-15 of the second.
DEVICE uint2 load_two_matrices(uint32_t row) {
  uint2 to;
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
               : "=r"(to.x), "=r"(to.y)
               : "r"(row)
               : "memory");
  return to;
}

DEVICE void store_matrices_transposed(uint32_t row, const uint32_t (&from)[1]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x1.trans.shared.b16 [%0], {%1};" ::"r"(row), "r"(from[0])
               : "memory");
}

DEVICE void store_matrices_transposed(uint32_t row, const uint32_t (&from)[2]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(row),
               "r"(from[0]), "r"(from[1])
               : "memory");
}

DEVICE void store_matrices_transposed(uint32_t row, const uint32_t (&from)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
               : "memory");
}

#define DEFINE_MMA(name, shape_and_types)                                  \
  DEVICE void name(float* sums, const uint32_t (&a)[4], uint2 b) {         \
    asm("mma.sync.aligned." shape_and_types                                \
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])       \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b.x), "r"(b.y)); \
  }
DEFINE_MMA(mma_bf16, "m16n8k16.row.col.f32.bf16.bf16.f32")
DEFINE_MMA(mma_fp16, "m16n8k16.row.col.f32.f16.f16.f32")

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int IN_FLIGHT>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(IN_FLIGHT) : "memory");
}

// Describes rows of 128 bytes whose pieces are XORed with `row % 8`. Add pieces to move along.
DEVICE uint64_t swizzled_descriptor(const void* rows) {
  constexpr uint64_t SWIZZLE_128B = 1ull << 62, EIGHT_ROWS_APART = (1024ull >> 4) << 32;
  return SWIZZLE_128B | EIGHT_ROWS_APART | shared_address(rows) / PIECE_BYTES;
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
DEVICE void raise_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
DEVICE void lower_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// ---- Numbers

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

DEVICE uint32_t fp8_to_fp16(uint16_t pair) {
  uint32_t wide;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(wide) : "h"(pair));
  return wide;
}

// `__byte_perm` without its masking of the selectors.
DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selectors) {
  uint32_t bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selectors));
  return bytes;
}

DEVICE float2 unpack_bf16(uint32_t pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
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

DEVICE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}
