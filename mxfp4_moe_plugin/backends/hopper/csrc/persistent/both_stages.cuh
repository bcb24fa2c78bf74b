// The body of `both_stages`. A plan gives it a `Call`, which says where a call's rows are:
//
//   args, workspace   hold `w13` and `w2`, and the `scratch`
//   scratch_rows()    the height of the scratch
//   scheduler()       a `Scheduler`, which turns tickets into work items, and says when each
//                     `may_start`
//   early_expert(i)   for i under `early_experts()`, one that is sure to be read, or -1
//   input(item)       stage 1's input, in which the item's rows are `input_row(item, index)`,
//                     each of INPUT_ROW_BYTES
//   store_results()   takes a warpgroup's results of stage 2 from shared memory
//   result_piece()    or says where one piece of them goes
#pragma once
#include "persistent/consumer.cuh"
#include "persistent/feed.cuh"
#include "persistent/producers.cuh"
#include "persistent/scheduler.cuh"

// The accumulators of a large block need more than an even share of the registers.
constexpr bool MOVES_REGISTERS = WARP_TILES == 2;
constexpr int CONSUMER_REGISTERS = 216, PRODUCER_REGISTERS = 72;

// setmaxnreg only moves what the launch got: the SM's 65,536, shared evenly in steps of 8.
constexpr int LAUNCH_REGISTERS = 65536 / THREADS / 8 * 8, CONSUMERS = CONSUMER_WARPS * WARP;
static_assert(!MOVES_REGISTERS ||
                  CONSUMERS * CONSUMER_REGISTERS + (THREADS - CONSUMERS) * PRODUCER_REGISTERS <=
                      THREADS * LAUNCH_REGISTERS,
              "the consumers would wait for registers for ever");

// Memory would idle during the kernel before this one, so bring some weights into L2.
template <class Call>
DEVICE void prefetch_weights(const Call& call) {
  constexpr int BYTES = 32 * sizeof(Chunk);
  const int expert = call.early_expert(blockIdx.x % call.early_experts());
  const int skipped = blockIdx.x / call.early_experts() * BYTES;
  if (expert >= 0 && skipped + BYTES <= sizeof(GateUp))
    tma_prefetch_l2(reinterpret_cast<const uint8_t*>(&call.args.w13[expert]) + skipped, BYTES);
}

// Persistent, one thread block per SM. Stage 2 shares the kernel so that it fills stage 1's tail.
template <class Call>
DEVICE void run_both_stages(const Call& call) {
  Pipeline& pipeline = dynamic_shared<Pipeline>();
  if (threadIdx.x == 0) pipeline.init();
  if (threadIdx.x == WARP) prefetch_weights(call);
  __syncthreads();
  pdl_wait_and_launch();

  const int warp = warp_index();
  if (warp < CONSUMER_WARPS) {
    if constexpr (MOVES_REGISTERS) setmaxnreg_inc<CONSUMER_REGISTERS>();
    Consumer<Call>(call, pipeline, warp).run();
    return;
  }
  if constexpr (MOVES_REGISTERS) setmaxnreg_dec<PRODUCER_REGISTERS>();
  PipelineState<STAGES> state;
  if (warp == SCHEDULER_WARP) {
    if (lane_index() == 0) feed_items(call, pipeline);
  } else if (warp == LOADER_WARP) {
    for (WorkItems items(pipeline); items.wait(); items.finish()) {
      const WorkItem& item = items.current();
      if (lane_index() != 0) continue;
      if (item.kind == GATE_UP)
        load_weights(call.args.w13, pipeline, item, state);
      else if (item.kind == DOWN)
        load_weights(call.args.w2, pipeline, item, state);
    }
  } else {
    for (WorkItems items(pipeline); items.wait(); items.finish())
      if (items.current().kind != QUANTIZE) gather_tokens(call, pipeline, items.current(), state);
  }
}
