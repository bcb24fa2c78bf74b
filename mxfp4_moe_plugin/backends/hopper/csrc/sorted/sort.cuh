// A counting sort of the pairs by expert, in one cluster of thread blocks.
// The order within an expert varies from run to run. Results do not depend on it.
#pragma once
#include "ptx/cluster.cuh"
#include "ptx/sync.cuh"
#include "persistent/quantize.cuh"
#include "persistent/scan.cuh"
#include "sorted/call.cuh"

constexpr int SORT_THREADS = SCAN_THREADS;

// sorted.py launches clusters of SORT_CLUSTER thread blocks, or of one.
static_assert(SORT_CLUSTER <= 8, "a larger cluster is not portable");

// Last expert first: a fused shared expert is the last and the longest job, and should start early.
DEVICE int bin_of(int expert) { return EXPERTS - 1 - expert; }

// Some of one thread's pairs, with their experts.
class Handful {
  static constexpr int SIZE = 5;
  int first, experts[SIZE];

  DEVICE int pair(int index) const { return first + index * cluster_size() * SORT_THREADS; }

  DEVICE Handful(const KernelArgs& args, int first) : first(first) {
#pragma unroll
    for (int i = 0; i < SIZE; i++) experts[i] = min(pair(i), args.pairs() - 1);
    args.to_local_experts(experts);
  }

 public:
  DEVICE explicit Handful(const KernelArgs& args)
      : Handful(args, blockIdx.x * SORT_THREADS + threadIdx.x) {}

  // Calls `visit(pair, expert)` for these pairs, and then loads the thread's others, if any.
  template <class Visit>
  DEVICE void visit_all(const KernelArgs& args, Visit visit) const {
    for (Handful some = *this;; some = Handful(args, some.pair(SIZE))) {
#pragma unroll
      for (int i = 0; i < SIZE; i++)
        if (some.pair(i) < args.pairs()) visit(some.pair(i), some.experts[i]);
      if (some.pair(SIZE) >= args.pairs()) return;
    }
  }
};

DEVICE void sort_pairs(const KernelArgs& args, const Workspace& workspace) {
  __shared__ int counts[SORT_THREADS], next_row[SORT_THREADS];
  const int bin = threadIdx.x;
  const bool alone = cluster_size() == 1;
  counts[bin] = 0;
  __syncthreads();
  pdl_wait_and_launch();

  // Count this thread block's pairs, then add the others' counts.
  const Handful pairs(args);
  pairs.visit_all(args, [&](int, int expert) {
    if (expert >= 0) atomicAdd(&counts[bin_of(expert)], 1);
  });
  alone ? __syncthreads() : cluster_sync();
  int rows = counts[bin], rows_of_earlier_ranks = 0;
  if (!alone) {
    rows = 0;
#pragma unroll
    for (int rank = 0; rank < SORT_CLUSTER; rank++) {
      const int count = dsmem_load(counts[bin], rank);
      rows += count;
      rows_of_earlier_ranks += rank < blockIdx.x ? count : 0;
    }
  }
  const Cut cut(rows);
  const int2 totals = running_totals({rows, cut.blocks});
  if (!alone) cluster_arrive_relaxed();
  const int first_row = totals.x - rows, first_block = totals.y - cut.blocks;
  next_row[bin] = first_row + rows_of_earlier_ranks;

  const Scratch& scratch = workspace.scratch;
  for (int block = blockIdx.x; block < cut.blocks; block += cluster_size())
    scratch.blocks[first_block + block] =
        cut.block(block, bin_of(bin), first_row + cut.first_row(block));
  if (blockIdx.x == 0 && bin == SORT_THREADS - 1) *scratch.queue = {0, totals.y, 0};

  __syncthreads();
  pairs.visit_all(args, [&](int pair, int expert) {
    const int row = expert < 0 ? -1 : atomicAdd(&next_row[bin_of(expert)], 1);
    workspace.row_of_pair[pair] = row;
    if (row >= 0) workspace.token_of_row[row] = pair / args.top_k;
  });
  if (!alone) cluster_wait();  // the others may still be reading this block's counts
}

// The first cluster sorts. With FP8 there are more, which quantise x meanwhile.
extern "C" __global__ void __launch_bounds__(SORT_THREADS)
    sort(KernelArgs args, Workspace workspace) {
  if (!FP8 || blockIdx.x < cluster_size()) return sort_pairs(args, workspace);
  pdl_wait_and_launch();
  const int token = ((blockIdx.x - cluster_size()) * SORT_THREADS + threadIdx.x) / WARPGROUP;
  if (token < args.tokens) quantize_token(args.x, workspace.x8, token);
}
