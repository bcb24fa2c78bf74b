// Ordering between kernels, between warps, and between the generic and async proxies.
#pragma once
#include "ptx/common.cuh"

// Programmatic dependent launch (PDL): a kernel starts early, and waits here for its inputs. The
// next one starts only after that wait, so it may read the earlier kernel's inputs before its own.
DEVICE void pdl_wait_and_launch() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
}

// For a kernel shorter than a launch. The next one must then read nothing before its own wait.
DEVICE void pdl_launch_and_wait() {
  asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
}

DEVICE void warpgroup_sync(int warpgroup) {
  asm volatile("bar.sync %0, %1;" ::"r"(1 + warpgroup), "n"(WARPGROUP) : "memory");
}

// Two warpgroups take turns, starting with the first. They use the named barriers of a third
// and a fourth warpgroup, so those must not sync.
struct Turns {
  const int own;

  DEVICE void take() const {
    asm volatile("bar.sync %0, %1;" ::"r"(3 + own), "n"(2 * WARPGROUP) : "memory");
  }
  DEVICE void pass() const {
    asm volatile("bar.arrive %0, %1;" ::"r"(4 - own), "n"(2 * WARPGROUP) : "memory");
  }
  DEVICE void begin() const {
    if (own == 1) pass();
  }
  DEVICE void end() const {
    if (own == 0) take();
  }
};

// Makes ordinary writes to shared memory visible to wgmma and TMA.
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

DEVICE void red_add_release(int* counter, int amount) {
  asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(counter), "r"(amount) : "memory");
}

// Once for the warp, after all its lanes' writes. See `Mbarrier::arrive_as_warp`.
DEVICE void red_add_release_as_warp(int* counter, int amount) {
  __syncwarp();
  asm volatile(
      "{.reg .pred chosen; elect.sync _|chosen, 0xFFFFFFFF;"
      " @chosen red.release.gpu.global.add.s32 [%0], %1;}" ::"l"(counter),
      "r"(amount)
      : "memory");
}

DEVICE int ld_acquire(const int* counter) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}
