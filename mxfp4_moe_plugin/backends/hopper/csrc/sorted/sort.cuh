// A counting sort of the pairs by expert, in one cluster of thread blocks.
// The order within an expert varies from run to run. Results do not depend on it.
#pragma once
#include "sorted/quantize.cuh"

constexpr int SORT_THREADS = X_ST;

// Last expert first: a fused shared expert is the last and the longest job, and should start early.
DEVICE int bin_of(int expert) { return EXPERTS - 1 - expert; }

// The sums of both values over this and all earlier threads.
DEVICE int2 running_totals(int2 value) {
  __shared__ int2 warp_totals[WARP];
  const int lane = lane_index(), warp = warp_index();
#pragma unroll
  for (int distance = 1; distance < WARP; distance *= 2) {
    const int x = __shfl_up_sync(ALL_LANES, value.x, distance);
    const int y = __shfl_up_sync(ALL_LANES, value.y, distance);
    if (lane >= distance) value.x += x, value.y += y;
  }
  if (lane == WARP - 1) warp_totals[warp] = value;
  __syncthreads();
  const int2 earlier = lane < warp ? warp_totals[lane] : int2{};
  return {value.x + __reduce_add_sync(ALL_LANES, earlier.x),
          value.y + __reduce_add_sync(ALL_LANES, earlier.y)};
}

// Calls `visit(pair, expert)` for this thread's pairs, with several loads in flight.
template <class Visit>
DEVICE void for_each_pair(const Call& call, Visit visit) {
  constexpr int IN_FLIGHT = 5;
  const int stride = cluster_size() * SORT_THREADS;
  for (int first = blockIdx.x * SORT_THREADS + threadIdx.x; first < call.pairs();
       first += IN_FLIGHT * stride) {
    int experts[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++)
      experts[i] = call.local_expert(min(first + i * stride, call.pairs() - 1));
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++)
      if (first + i * stride < call.pairs()) visit(first + i * stride, experts[i]);
  }
}

DEVICE void sort_pairs(const Call& call, const Scratch& scratch) {
  __shared__ int counts[SORT_THREADS], next_row[SORT_THREADS];
  const int bin = threadIdx.x;
  const bool alone = cluster_size() == 1;
  counts[bin] = 0;
  __syncthreads();
  follow_previous_kernel();

  // Count this thread block's pairs, then add the others' counts.
  for_each_pair(call, [&](int, int expert) {
    if (expert >= 0) atomicAdd(&counts[bin_of(expert)], 1);
  });
  alone ? __syncthreads() : sync_cluster();
  int rows = 0, rows_of_earlier_ranks = 0;
#pragma unroll 8
  for (int rank = 0; rank < cluster_size(); rank++) {
    const int count = alone ? counts[bin] : load_from_block(counts[bin], rank);
    rows += count;
    if (rank < blockIdx.x) rows_of_earlier_ranks += count;
  }
  const int blocks = ceil_div(rows, BLOCK_ROWS);
  const int2 totals = running_totals({rows, blocks});
  const int first_row = totals.x - rows, first_block = totals.y - blocks;
  next_row[bin] = first_row + rows_of_earlier_ranks;

  // Cut each expert's rows into blocks of about equal size, in the MMA's steps of 8.
  for (int block = blockIdx.x; block < blocks; block += cluster_size()) {
    const int size = ceil_div(rows, 8 * blocks) * 8, skipped = block * size;
    scratch.blocks[first_block + block] = {bin_of(bin), first_row + skipped,
                                           min(size, rows - skipped), 0};
  }
  if (blockIdx.x == 0 && bin == SORT_THREADS - 1) *scratch.queue = {0, totals.y};

  // This also keeps every block alive until the others have read its counts.
  alone ? __syncthreads() : sync_cluster();
  for_each_pair(call, [&](int pair, int expert) {
    const int row = expert < 0 ? -1 : atomicAdd(&next_row[bin_of(expert)], 1);
    scratch.row_of_pair[pair] = row;
    if (row >= 0) scratch.token_of_row[row] = pair / call.top_k;
  });
}

// The first cluster sorts. With FP8 there are more, which quantise x meanwhile.
extern "C" __global__ void __launch_bounds__(SORT_THREADS) sort(Call call, Scratch scratch) {
  if (!FP8 || blockIdx.x < cluster_size()) return sort_pairs(call, scratch);
  follow_previous_kernel();
  const int token = ((blockIdx.x - cluster_size()) * SORT_THREADS + threadIdx.x) / WARPGROUP;
  if (token < call.tokens) quantize_token(call, scratch, token);
}
