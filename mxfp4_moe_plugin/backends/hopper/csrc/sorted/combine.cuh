// Each token's weighted sum, in slot order: no atomics, so the same input gives the same bits.
#pragma once
#include "sorted/scratch.cuh"

constexpr int COMBINE_THREADS = 128;  // a piece each

// Nobody reads these lines again, so spare memory their write-back. Eight lanes share a line.
DEVICE void discard_partial(const Call& call, const Scratch& scratch, int own_row, int piece) {
  constexpr int FEWEST_PAIRS = (4 << 20) / (HIDDEN * 2);  // under 4 MiB it costs more than it saves
  if (call.pairs() < FEWEST_PAIRS) return;
  __syncwarp();
  const int first_piece = piece & -LINE_PIECES;
  for (int first = 0; first < call.top_k; first += LINE_PIECES) {
    const int row = __shfl_sync(ALL_LANES, own_row, first + piece % LINE_PIECES);
    if (row >= 0 && first_piece < HIDDEN_PIECES)
      discard_line(scratch.partial.at(call.pairs(), row, first_piece + row % LINE_PIECES));
  }
}

// The pieces land in shared memory, so that all are in flight and 32 registers a thread will do.
// Where `both_stages` leaves that much, as in bf16's default small plan, this starts beside it.
extern "C" __global__ void __launch_bounds__(COMBINE_THREADS, 16)
    combine(Call call, Scratch scratch) {
  constexpr int IN_FLIGHT = 9;  // eight routed experts and a shared one
  __shared__ uint4 landed[IN_FLIGHT][COMBINE_THREADS];
  const int token = blockIdx.x, piece = blockIdx.y * COMBINE_THREADS + threadIdx.x;

  // Lane i holds slot i. The sort has finished, since the previous kernel waited for it.
  const int lane = lane_index(), pair = token * call.top_k + lane;
  const int own_row = lane < call.top_k ? scratch.row_of_pair[pair] : -1;
  float own_weight = own_row >= 0 ? call.weight(pair) : 0;
  follow_previous_kernel();
  if (FP8 && own_row >= 0) own_weight *= scratch.intermediate8.scales[own_row];

  float sums[PIECE_COLUMNS] = {};
  for (int first = 0; first < call.top_k; first += IN_FLIGHT) {
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++) {
      const int row = __shfl_sync(ALL_LANES, own_row, first + i);
      copy_piece(shared_address(&landed[i][threadIdx.x]),
                 scratch.partial.at(call.pairs(), max(row, 0), piece),
                 first + i < call.top_k && row >= 0 && piece < HIDDEN_PIECES, evict_first_policy());
    }
    wait_for_pieces();
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++) {
      const uint4 words = landed[i][threadIdx.x];
      const float weight = __shfl_sync(ALL_LANES, own_weight, first + i);
#pragma unroll
      for (int word = 0; word < 4; word++) {
        const float2 values = unpack_bf16(word_of(words, word));
        sums[2 * word] += weight * values.x;
        sums[2 * word + 1] += weight * values.y;
      }
    }
  }
  if (piece < HIDDEN_PIECES) call.store_output(token, piece * PIECE_COLUMNS, sums);
  discard_partial(call, scratch, own_row, piece);
}
