// The sorted plan: `sort`, then `both_stages`, then `combine`.
#include "sorted/combine.cuh"
#include "sorted/consumer.cuh"
#include "sorted/producers.cuh"
#include "sorted/scheduler.cuh"
#include "sorted/sort.cuh"

// The sums of a large block need more than an even share of the registers.
constexpr bool MOVES_REGISTERS = WARP_TILES == 2;
constexpr int CONSUMER_REGISTERS = 216, PRODUCER_REGISTERS = 72;

// Memory would idle during the sort, so bring into L2 some weights that are sure to be read:
// the start of those of the first token's experts.
DEVICE void prefetch_weights(const Call& call) {
  constexpr int SHARE = 32 * sizeof(Chunk);
  const int expert = call.local_expert(blockIdx.x % call.top_k);
  const int skipped = blockIdx.x / call.top_k * SHARE;
  if (expert >= 0 && skipped + SHARE <= sizeof(GateUp))
    bulk_prefetch(reinterpret_cast<const uint8_t*>(&call.w13[expert]) + skipped, SHARE);
}

// Persistent, one thread block per SM. Stage 2 shares the kernel so that it fills stage 1's tail.
USES_SHARED(both_stages, Pipeline)
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    both_stages(const __grid_constant__ Call call, const __grid_constant__ Scratch scratch) {
  Pipeline& pipeline = dynamic_shared<Pipeline>();
  if (threadIdx.x == 0) pipeline.init();
  if (threadIdx.x == WARP) prefetch_weights(call);
  __syncthreads();
  follow_previous_kernel();

  const int warp = warp_index();
  if (warp < CONSUMER_WARPS) {
    if constexpr (MOVES_REGISTERS) raise_registers<CONSUMER_REGISTERS>();
    Consumer(call, scratch, pipeline, warp).run();
    return;
  }
  if constexpr (MOVES_REGISTERS) lower_registers<PRODUCER_REGISTERS>();
  Cursor<DEPTH> at;
  if (warp == SCHEDULER_WARP) {
    if (lane_index() == 0) schedule(scratch, pipeline);
  } else if (warp == LOADER_WARP) {
    for (Items items(pipeline); items.wait(); items.finish()) {
      const Item& item = items.current();
      if (lane_index() != 0) continue;
      if (item.stage == GATE_UP)
        load_weights(call.w13, pipeline, item, at);
      else if (item.stage == DOWN)
        load_weights(call.w2, pipeline, item, at);
      else
        pipeline.item_wanted.arrive();
    }
  } else {
    for (Items items(pipeline); items.wait(); items.finish())
      if (items.current().stage != QUANTIZE)
        gather_tokens(call, scratch, pipeline, items.current(), at);
  }
}
