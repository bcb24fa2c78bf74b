// The warps that decode and multiply. Weights are wgmma's A operand, straight from registers;
// tokens are its N side, so a block of 3 rows costs an N of 8 rather than an M of 64.
#pragma once
#include "sorted/pipeline.cuh"
#include "sorted/quantize.cuh"

// ptxas wants one instruction's operands to fit the registers that a thread starts with, so an N
// above 128 takes two. source.py writes wgmma.cuh, which has the instruction for each N up to there.
template <int N>
DEVICE void wgmma(float* sums, const Fragment& weights, uint64_t tokens) {
  constexpr int FIRST = N / 16 * 8;
  wgmma<FIRST>(sums, weights, tokens);
  wgmma<N - FIRST>(sums + FIRST / 2, weights, tokens + FIRST * LINE_PIECES);
}
#include "wgmma.cuh"

// A thread's sums come in fours: two tokens for its upper row, then the same two for its lower row.
template <int N>
using Sums = float[N / 2];

class Consumer {
  static constexpr int STEP_SLICES = STEP_CHUNKS * Format::SLICES;

  const Call& call;
  const Scratch& scratch;
  Pipeline& pipeline;
  const int warp, own_band, tile;
  Cursor<DEPTH> at;

 public:
  DEVICE Consumer(const Call& call, const Scratch& scratch, Pipeline& pipeline, int warp)
      : call(call), scratch(scratch), pipeline(pipeline),
        warp(warp), own_band(warp / BAND_TILES), tile(warp % BAND_TILES) {}

  DEVICE void run() {
    for (Items items(pipeline); items.wait(); items.finish()) {
      const Item& item = items.current();
      if (FP8 && uniform(item.stage) == QUANTIZE) quantize(item);
      for (int band = uniform(item.first_band); band < uniform(item.end_band); band += PASS_BANDS) {
        if (uniform(band + own_band < item.end_band))
          run_narrowest<1, BLOCK_ROWS / 8>(uniform(ceil_div(item.rows, 8)), item, band + own_band);
        else
          skip(uniform(item.chunks()));
      }
    }
    if (leads_team()) wait_until_bulk_stores_have_read();
  }

 private:
  DEVICE bool leads_team() const { return warp % TEAM_WARPS == 0 && lane_index() == 0; }

  DEVICE void quantize(const Item& item) {
    constexpr int LANES = LANES_PER_INTERMEDIATE_ROW;
    Block& block = scratch.blocks[item.block];
    wait_for_progress(block, GATE_UP_DONE);
    for (int first = warp * WARP / LANES; first < uniform(item.rows); first += CONSUMER_WARPS * WARP / LANES)
      quantize_intermediate(call, scratch, item.first_row + min(first + lane_index() / LANES, item.rows - 1));
    __syncwarp();
    if (lane_index() == 0) increment_release(&block.progress);
  }

  DEVICE void skip(int chunks) {
#pragma unroll 1
    for (; chunks > 0; chunks -= STEP_CHUNKS) {
      pipeline.steps.wait_full(at);
      pipeline.steps.release(at);
    }
  }

  // N is a constant of the instruction, so bisect to the code for this block's size.
  template <int LOW, int HIGH>
  DEVICE void run_narrowest(int groups_of_8, const Item& item, int band) {
    if constexpr (LOW == HIGH) {
      run_pass<8 * LOW>(item, band);
    } else if (constexpr int MIDDLE = (LOW + HIGH) / 2; groups_of_8 <= MIDDLE) {
      run_narrowest<LOW, MIDDLE>(groups_of_8, item, band);
    } else {
      run_narrowest<MIDDLE + 1, HIGH>(groups_of_8, item, band);
    }
  }

  template <int N>
  DEVICE void run_pass(const Item& item, int band) {
    Sums<N> sums = {};
    int chunks_left = uniform(item.chunks());
#pragma unroll 1
    for (;; chunks_left -= STEP_CHUNKS) {
      pipeline.steps.wait_full(at);
      multiply_step<N>(chunks_in_step(chunks_left), sums);
      if (chunks_left <= STEP_CHUNKS) break;
      pipeline.steps.release(at);
    }
    const bool is_gate_up = uniform(item.stage) == GATE_UP;
    if constexpr (FP8) apply_scales<N>(chunks_left, is_gate_up, sums);
    pipeline.steps.release(at);

    if (is_gate_up) {
      store<N>(scratch.intermediate, item, band, [&](int group, int) {
        const float* four = &sums[4 * group];
        return pack_bf16(activate(four[0], four[2]), activate(four[1], four[3]));
      });
      if (leads_team()) {
        wait_until_bulk_stores_are_visible();
        increment_release(&scratch.blocks[item.block].progress);
      }
    } else {
      store<N>(scratch.partial, item, band, [&](int group, int lower) {
        return pack_bf16(sums[4 * group + 2 * lower], sums[4 * group + 2 * lower + 1]);
      });
    }
  }

  // No wgmma stays in flight past the step: ptxas would then reserve its registers through the
  // whole kernel, once for each N. The other three warpgroups fill the gap.
  template <int N>
  DEVICE void multiply_step(int chunks, Sums<N>& sums) {
    constexpr int BATCH = N > 96 ? 1 : X_BATCH;  // slices decoded at a time, within the registers
    const auto& weights = pipeline.weights[at.slot][own_band];
    Encoded encoded[STEP_CHUNKS];
    uint32_t rare = 0;
#pragma unroll
    for (int chunk = 0; chunk < STEP_CHUNKS; chunk++) {
      // A missing chunk meets tokens that are zero, so any finite weights will do.
      encoded[chunk] = weights[chunk < chunks ? chunk : 0].read(tile);
      rare |= Format::rare_flags(encoded[chunk].scales);
    }
    if (__builtin_expect(__any_sync(ALL_LANES, rare & RARE_BITS), 0)) {
      multiply_rare_step<N>(chunks, sums);
      // The warp must still join its warpgroup's wgmmas, so it brings zeros.
#pragma unroll
      for (Encoded& chunk : encoded) chunk = {};
    }

    if (X_FENCE) fence_async_proxy();  // the tokens came by cp.async
    const uint64_t tokens = swizzled_descriptor(pipeline.tokens[at.slot]);
    pin(sums);
#pragma unroll
    for (int first = 0; first < STEP_SLICES; first += BATCH) {
      Fragment fragments[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; i++)
        Format::decode(encoded[(first + i) / Format::SLICES], (first + i) % Format::SLICES, fragments[i]);
      pin(fragments);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < BATCH; i++) {
        const int line = (first + i) / LINE_SLICES, piece = (first + i) % LINE_SLICES * SLICE_PIECES;
        wgmma<N>(sums, fragments[i], tokens + line * BLOCK_ROWS * LINE_PIECES + piece);
      }
      wgmma_commit();
      N <= X_WIDE && first + BATCH < STEP_SLICES ? wgmma_wait<1>() : wgmma_wait<0>();
    }
    pin(sums);
  }

  // For scales outside the fast decode's range. mma.sync needs only this warp, and has the same
  // layout of sums as wgmma.
  template <int N>
  DEVICE void multiply_rare_step(int chunks, Sums<N>& sums) {
    const int row = lane_index() % 8;
#pragma unroll 1
    for (int slice = 0; slice < chunks * Format::SLICES; slice++) {
      const Chunk& chunk = pipeline.weights[at.slot][own_band][slice / Format::SLICES];
      const Format::AnySlice weights(chunk.read_as_first<Format::SLICES>(tile, slice % Format::SLICES), 0);
      const int piece = slice % LINE_SLICES * SLICE_PIECES + lane_index() / 8 % SLICE_PIECES;
      const uint32_t tokens = shared_address(&pipeline.tokens[at.slot][slice / LINE_SLICES][row][piece ^ row]);
#pragma unroll
      for (int group = 0; group < N / 8; group++)
        weights.multiply(&sums[4 * group], load_two_matrices(tokens + group * 8 * LINE_BYTES));
    }
  }

  // From the pass's last step. Stage 2 leaves its tokens' scales to `combine`.
  template <int N>
  DEVICE void apply_scales(int chunks, bool with_tokens, Sums<N>& sums) {
    const auto& tops = pipeline.weights[at.slot][own_band].tops_after(chunks)[tile][lane_index() / 4];
    const float of_row[2] = {Fp8::row_factor(tops[0]), Fp8::row_factor(tops[1])};
#pragma unroll
    for (int i = 0; i < N / 2; i++) sums[i] *= of_row[i / 2 % 2];
    if (!with_tokens) return;
    const float2* of_tokens = reinterpret_cast<float2*>(pipeline.token_scales[at.slot]) + lane_index() % 4;
#pragma unroll
    for (int i = 0; i < N / 2; i++) sums[i] *= i % 2 ? of_tokens[i / 4 * 4].y : of_tokens[i / 4 * 4].x;
  }

  // Transposes the results into token rows in shared memory. The copy engine takes them from
  // there while the next pass multiplies.
  template <int N, int PIECES, class Result>
  DEVICE void store(Slabs<PIECES> slabs, const Item& item, int band, Result result) {
    constexpr int MATRICES = PIECES / TEAM_WARPS;  // for a warp and 8 tokens
    const int team = warp / TEAM_WARPS, row = lane_index() % 8;
    const int piece = warp % TEAM_WARPS * MATRICES + lane_index() / 8 % MATRICES;
    uint4* staging = pipeline.staging[team][0];
    const uint32_t to = shared_address(staging + row * PIECES + slabs.swizzle(item.first_row + row, piece));

    if (leads_team()) wait_until_bulk_stores_have_read();
    sync_team<TEAM_WARPS * WARP>(team);
#pragma unroll
    for (int group = 0; group < N / 8; group++) {
      uint32_t matrices[MATRICES];
#pragma unroll
      for (int i = 0; i < MATRICES; i++) matrices[i] = result(group, i);
      store_matrices_transposed(to + group * 8 * PIECES * PIECE_BYTES, matrices);
    }
    fence_async_proxy();
    sync_team<TEAM_WARPS * WARP>(team);
    if (leads_team()) {
      const int slab = band * BAND_TEAMS + team % BAND_TEAMS;
      bulk_store(slabs.base + (slab * call.pairs() + item.first_row) * PIECES, staging,
                 item.rows * PIECES * PIECE_BYTES);
    }
  }
};
