// The shared-memory barrier that counts both threads' arrivals and copies' bytes.
#pragma once
#include "ptx/common.cuh"

struct Mbarrier {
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
  DEVICE void arrive_expect_tx(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes)
                 : "memory");
  }
  // Arrives once this thread's `cp_async_16`s have landed.
  DEVICE void cp_async_arrive() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this))
                 : "memory");
  }
  // Whether the phase has ended, or does so within about that time.
  DEVICE bool ends_within(int phase, int nanoseconds) {
    int has_ended;
    asm volatile(
        "{.reg .pred done; mbarrier.try_wait.parity.shared.b64 done, [%1], %2, %3;"
        " selp.b32 %0, 1, 0, done;}"
        : "=r"(has_ended)
        : "r"(shared_address(this)), "r"(phase), "r"(nanoseconds)
        : "memory");
    return has_ended;
  }
  DEVICE bool has_ended(int phase) {
    int has_ended;
    asm volatile(
        "{.reg .pred done; mbarrier.test_wait.parity.shared.b64 done, [%1], %2;"
        " selp.b32 %0, 1, 0, done;}"
        : "=r"(has_ended)
        : "r"(shared_address(this)), "r"(phase)
        : "memory");
    return has_ended;
  }
  DEVICE void wait(int phase) {
    asm volatile(
        "{.reg .pred done; retry: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;"
        " @!done bra retry;}" ::"r"(shared_address(this)),
        "r"(phase)
        : "memory");
  }
};
