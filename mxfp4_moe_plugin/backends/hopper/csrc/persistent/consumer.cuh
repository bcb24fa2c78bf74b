// The warps that empty the pipeline: they take each item pass by pass, and store the results.
#pragma once
#include "ptx/tma.cuh"
#include "persistent/multiply.cuh"
#include "persistent/quantize.cuh"

// The Ns that have code. Each adds a second or two of compilation, so they thin out far below
// BLOCK_ROWS, where few blocks fall, and most of all in the kernels that compile slowest.
DEVICE constexpr int next_n(int n) {
  const int below = BLOCK_ROWS - n;
  if (FP8 && BLOCK_ROWS > 128 && below > 96) return n + 32;
  return n + (BLOCK_ROWS > 64 && below >= 64 ? 16 : 8);
}
DEVICE constexpr int nth_n(int index) { return index ? next_n(nth_n(index - 1)) : 0; }
DEVICE constexpr int ns_above(int n) { return n < BLOCK_ROWS ? 1 + ns_above(next_n(n)) : 0; }
constexpr int NS = ns_above(0);
static_assert(nth_n(NS) == BLOCK_ROWS, "the widest N holds a whole block");

// Up to this N, results leave straight from registers, which spares two barriers and a fence.
constexpr int SCATTERED_ROWS = 16;

template <class Call>
class Consumer {
  const Call call;
  const Scratch& scratch;
  Pipeline& pipeline;
  const int warp, warpgroup, own_band;
  PipelineState<STAGES> state;

 public:
  DEVICE Consumer(const Call& call, Pipeline& pipeline, int warp)
      : call(call),
        scratch(call.workspace.scratch),
        pipeline(pipeline),
        warp(warp),
        warpgroup(warp / 4),
        own_band(warpgroup / BAND_WARPGROUPS) {}

  DEVICE void run() {
    if (TAKES_TURNS) Turns{own_band}.begin();
    for (WorkItems items(pipeline); items.wait(); items.finish()) {
      if (const WorkItem& item = items.current(); FP8 && uniform(item.kind) == QUANTIZE)
        quantize(item);
      else
        multiply(item);
    }
    if (TAKES_TURNS) Turns{own_band}.end();
    if (leads_warpgroup()) tma_store_wait_read();
  }

 private:
  DEVICE void quantize(const WorkItem& item) {
    constexpr int LANES = LANES_PER_INTERMEDIATE_ROW, WARP_ROWS = WARP / LANES;
    Block& block = scratch.blocks[item.block];
    const int rows = uniform(item.rows);
    wait_for_progress(block, block.rows * GATE_UP_PARTS);
    // Any earlier, and one thread block would take several of these while others stood idle.
    if (warp == 0) pipeline.item_wanted.arrive_as_warp();
    if (const int first = warp * WARP_ROWS; first < rows) {
      quantize_intermediate(scratch, call.scratch_rows(),
                            item.first_row + min(first + lane_index() / LANES, rows - 1));
      red_add_release_as_warp(&block.progress, min(WARP_ROWS, rows - first));
    }
  }

  DEVICE void multiply(const WorkItem& item) {
    const int first = uniform(item.first_band), end = uniform(item.end_band);
    const bool works = first + own_band < end && uniform(warpgroup != item.idle_warpgroup);
    if (works) run_narrowest<1, NS>(uniform(item.rows), item, first + own_band, end);
    // The last pass may have a band only for the others.
    if (!works || own_band > (end - first - 1) % PASS_BANDS) skip_pass(uniform(item.chunks()));
  }

  DEVICE void skip_pass(int chunks) {
#pragma unroll 1
    for (; chunks > 0; chunks -= STEP_CHUNKS, state.advance()) {
      pipeline.steps.wait_full(state);
      pipeline.steps.release(state);
      if (TAKES_TURNS) Turns{own_band}.take(), Turns{own_band}.pass();
    }
  }

  // N is a constant of the instruction, so bisect to the code for this block's size.
  template <int LOW, int HIGH>
  DEVICE void run_narrowest(int rows, const WorkItem& item, int band, int end_band) {
    if constexpr (LOW == HIGH) {
#pragma unroll 1
      do run_pass<nth_n(LOW)>(item, band);
      while ((band += PASS_BANDS) < end_band);
    } else if (constexpr int MIDDLE = (LOW + HIGH) / 2, N = nth_n(MIDDLE); rows <= N) {
      run_narrowest<LOW, MIDDLE>(rows, item, band, end_band);
    } else {
      run_narrowest<MIDDLE + 1, HIGH>(rows, item, band, end_band);
    }
  }

  template <int N>
  DEVICE void run_pass(const WorkItem& item, int band) {
    Multiplier<N> multiplier(pipeline, own_band, warp % (4 * BAND_WARPGROUPS), uniform(item.rows));
    int chunks_left = uniform(item.chunks());
    const bool has_factors = STEP_FACTORS && uniform(item.kind) == GATE_UP;
    const auto read_step = [&] {
      pipeline.steps.wait_full(state);
      multiplier.read(state.stage, chunks_in_step(chunks_left));
    };
    PipelineState<STAGES> running;
    read_step();
#pragma unroll 1
    do {
      multiplier.start(state.stage, chunks_in_step(chunks_left));
      running = state, state.advance();
      chunks_left -= STEP_CHUNKS;
      if (chunks_left > 0) read_step();  // behind the last wgmmas
      multiplier.finish();
      if (has_factors) multiplier.scale_tokens(pipeline.step_factors(running.stage));
      if (!BAND_TAIL_BYTES || chunks_left > 0) pipeline.steps.release(running);
    } while (chunks_left > 0);

    if constexpr (BAND_TAIL_BYTES > 0) {
      if constexpr (FP8) multiplier.apply_scales(running.stage, chunks_left + STEP_CHUNKS, item);
      if constexpr (HAS_BIAS) multiplier.add_biases(running.stage, chunks_left + STEP_CHUNKS);
      pipeline.steps.release(running);
    }
    if (uniform(item.kind) == GATE_UP)
      store_gate_up<N>(item, band, multiplier.acc);
    else
      store_down<N>(item, band, multiplier.acc);
  }

  template <int N>
  DEVICE void store_gate_up(const WorkItem& item, int band, const Accumulators<N>& acc) {
    const auto result = [&](int tile, int group, int) {
      const float* four = &acc[tile][4 * group];
      return pack_bf16(activate(four[0], four[2]), activate(four[1], four[3]));
    };
    if constexpr (N <= SCATTERED_ROWS) {
      scatter<N, GateUpSlabs>(item, result, [&](int row, int piece) {
        return scratch.intermediate.at(call.scratch_rows(), item.first_row + row, slab_of(band),
                                       piece);
      });
    } else if (const uint4* results = transpose<N, GateUpSlabs>(item, result); leads_warpgroup()) {
      store_slab(scratch.intermediate, call.scratch_rows(), item, slab_of(band), results);
      tma_store_wait_visible();
    }
  }

  template <int N>
  DEVICE void store_down(const WorkItem& item, int band, const Accumulators<N>& acc) {
    const auto result = [&](int tile, int group, int lower) {
      const float* two = &acc[tile][4 * group + 2 * lower];
      return pack_bf16(two[0], two[1]);
    };
    if constexpr (N <= SCATTERED_ROWS)
      scatter<N, DownSlabs>(item, result, [&](int row, int piece) {
        return call.result_piece(item, row, slab_of(band), piece);
      });
    else
      call.store_results(item, slab_of(band), transpose<N, DownSlabs>(item, result));
  }

  DEVICE int slab_of(int band) const {
    return band * BAND_WARPGROUPS + warpgroup % BAND_WARPGROUPS;
  }

  // Each quad stores pieces of one row. `place` gives null for a piece that has none.
  template <int N, class Layout, class Result, class Place>
  DEVICE void scatter(const WorkItem& item, Result result, Place place) {
    constexpr int TILE_PIECES = Layout::PIECES / WARPGROUP_TILES;
#pragma unroll
    for (int group = 0; group < N / 8; group++)
#pragma unroll
      for (int i = 0; i < WARP_TILES * TILE_PIECES; i++) {
        const int tile = i / TILE_PIECES, part = i % TILE_PIECES,
                  row = 8 * group + lane_index() / 4;
        uint4* to = place(row, (4 * tile + warp % 4) * TILE_PIECES + part);
        store_word_if(row < item.rows && (!BATCHED || to), to, lane_index() % 4,
                      movmatrix_trans(result(tile, group, part)));
      }
  }

  // Puts the warpgroup's results in shared memory as token rows, laid out as in a slab.
  template <int N, class Layout, class Result>
  DEVICE const uint4* transpose(const WorkItem& item, Result result) {
    constexpr int PIECES = Layout::PIECES;
    constexpr int TILE_PIECES = PIECES / WARPGROUP_TILES, MATRICES = WARP_TILES * TILE_PIECES;
    const int row = lane_index() % 8, matrix = lane_index() / 8 % MATRICES;
    const int piece = (matrix / TILE_PIECES * 4 + warp % 4) * TILE_PIECES + matrix % TILE_PIECES;
    uint4* epilogue = pipeline.epilogue[warpgroup][0];
    const uint32_t to =
        shared_address(epilogue + row * PIECES + Layout::swizzle(item.first_row + row, piece));

    if (leads_warpgroup()) tma_store_wait_read();
    warpgroup_sync(warpgroup);
#pragma unroll
    for (int group = 0; group < N / 8; group++) {
      uint32_t matrices[MATRICES];
#pragma unroll
      for (int i = 0; i < MATRICES; i++)
        matrices[i] = result(i / TILE_PIECES, group, i % TILE_PIECES);
      stmatrix_trans(to + group * 8 * PIECES * PIECE_BYTES, matrices);
    }
    warpgroup_sync(warpgroup);
    return epilogue;
  }
};
