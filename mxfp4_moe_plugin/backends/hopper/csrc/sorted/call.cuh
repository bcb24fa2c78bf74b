// The sorted plan's `Call`: rows come from wherever their token is, and go to `combine`.
#pragma once
#include "persistent/scheduler.cuh"
#include "ptx/tma.cuh"

// sorted.py mirrors this struct, and generated/mirrors.cuh checks that the two agree.
struct Workspace {
  Scratch scratch;
  DownSlabs partial;  // stage 2's results, before the weighted sum
  int* token_of_row;
  int* row_of_pair;  // -1 if the pair adds nothing
  Quantized x8;      // FP8 only
};

struct SortedCall {
  using Scheduler = PersistentScheduler;
  static constexpr int INPUT_ROW_BYTES = INPUT_BYTES;
  const KernelArgs& args;
  const Workspace& workspace;

  DEVICE int scratch_rows() const { return args.pairs(); }
  DEVICE Scheduler scheduler() const {
    return {workspace.scratch.blocks, workspace.scratch.queue->blocks};
  }

  // The first token's.
  DEVICE int early_experts() const { return args.top_k; }
  DEVICE int early_expert(int index) const { return args.local_expert(index); }

  DEVICE InputRows input(const WorkItem&) const {
    const uint4* start = FP8 ? reinterpret_cast<uint4*>(workspace.x8.values) : args.x;
    return {start, workspace.x8.scales};
  }
  DEVICE int input_row(const WorkItem& item, int index) const {
    return workspace.token_of_row[item.first_row + index];
  }

  DEVICE uint4* result_piece(const WorkItem& item, int row, int slab, int piece) const {
    return workspace.partial.at(scratch_rows(), item.first_row + row, slab, piece);
  }
  DEVICE void store_results(const WorkItem& item, int slab, const uint4* results) const {
    if (leads_warpgroup()) store_slab(workspace.partial, scratch_rows(), item, slab, results);
  }
};
