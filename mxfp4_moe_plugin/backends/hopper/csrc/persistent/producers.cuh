// The warps that fill the pipeline: one loads weights and two gather token rows.
#pragma once
#include "ptx/cp_async.cuh"
#include "ptx/l2.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"
#include "persistent/pipeline.cuh"

// The next item is claimed this many steps before the current one is all loaded: early enough to
// hide the ticket's latency, and no earlier, since idle thread blocks cannot take it back.
constexpr int CLAIM_AHEAD = ceil_div(4, STEP_CHUNKS);

// A short band's chunks are spread out to full size. What was left in the other tiles reaches only
// columns past the output's last.
DEVICE void load_chunks(Band<STEP_CHUNKS>& to, StoredBand from, int chunks, int tail_bytes,
                        Mbarrier& landed, uint64_t policy) {
  if (from.tiles == BAND_TILES)
    return tma_load_1d(&to, from.codes(0), chunks * sizeof(Chunk) + tail_bytes, landed, policy);
#pragma unroll 1
  for (int i = 0; i < chunks; i++) {
    tma_load_1d(to[i].codes, from.codes(i), from.tiles * sizeof(to[i].codes[0]), landed, policy);
    tma_load_1d(to[i].scales, from.scales(i), from.tiles * sizeof(to[i].scales[0]), landed, policy);
  }
  if (tail_bytes) tma_load_1d(&to[chunks], from.codes(chunks), tail_bytes, landed, policy);
}

// Runs in one thread.
template <class Matrix>
DEVICE void load_weights(const Matrix* experts, Pipeline& pipeline, const WorkItem item,
                         PipelineState<STAGES>& state) {
  // An expert's blocks drift apart, and the later ones should still find its weights in L2.
  const uint64_t policy = item.shares_weights ? evict_normal_policy() : evict_first_policy();
  const int passes = ceil_div(item.end_band - item.first_band, PASS_BANDS);
  int steps_until_claim = max(0, passes * ceil_div(Matrix::CHUNKS, STEP_CHUNKS) - CLAIM_AHEAD);

  for (int band = item.first_band; band < item.end_band; band += PASS_BANDS) {
    const int bands = min(PASS_BANDS, item.end_band - band);
    const int tiles = (bands - 1) * BAND_TILES + Matrix::tiles_in(band + bands - 1);
#pragma unroll 1
    for (int chunk = 0; chunk < Matrix::CHUNKS; chunk += STEP_CHUNKS, state.advance()) {
      const int chunks = chunks_in_step(Matrix::CHUNKS - chunk);
      const int tail_bytes = chunk + STEP_CHUNKS >= Matrix::CHUNKS ? BAND_TAIL_BYTES : 0;
      Mbarrier& full = pipeline.steps.full[state.stage];
      pipeline.steps.wait_empty(state);
      if (steps_until_claim-- == 0) pipeline.item_wanted.arrive();
      full.arrive_expect_tx(tiles * chunks * TILE_BYTES + bands * tail_bytes);
#pragma unroll
      for (int i = 0; i < PASS_BANDS; i++)
        if (i < bands)
          load_chunks(pipeline.weights[state.stage][i],
                      experts[item.expert].band(band + i).from(chunk), chunks, tail_bytes, full,
                      policy);
    }
  }
}

// Where one gatherer finds its piece of each line of each row.
struct TokenSource {
  const uint8_t* start;
  const float* scales;        // FP8 only
  int pieces;                 // in a row
  int row_bytes, line_bytes;  // from one to the next

  template <class Call>
  DEVICE TokenSource(const Call& call, const WorkItem& item, bool is_x, int row, int piece) {
    const Scratch& scratch = call.workspace.scratch;
    pieces = is_x ? INPUT_BYTES / PIECE_BYTES : INTERMEDIATE_PIECES / LINE_CHUNKS;
    row_bytes = pieces * PIECE_BYTES, line_bytes = LINE_BYTES;
    scales = scratch.intermediate8.scales;
    const uint4* first;
    if (is_x) {
      const InputRows input = call.input(item);
      first = input.start + piece, scales = input.scales, row_bytes = Call::INPUT_ROW_BYTES;
    } else if (FP8) {
      first = reinterpret_cast<uint4*>(scratch.intermediate8.values) + piece;
    } else {
      // `row` stands for all of this thread's rows, which share a swizzle.
      constexpr int PIECES = GateUpSlabs::PIECES;
      row_bytes = PIECES * PIECE_BYTES, line_bytes = LINE_BYTES * call.scratch_rows();
      first = scratch.intermediate.at(call.scratch_rows(), row, piece) - row * PIECES;
    }
    start = reinterpret_cast<const uint8_t*>(first);
  }
};

// Eight threads copy one row's line, and take every eighth row. Rows past the item's last are
// stale or repeat it, and reach only results that nobody stores. Columns past the width are zero.
template <class Call>
DEVICE void gather_tokens(const Call& call, Pipeline& pipeline, const WorkItem& item,
                          PipelineState<STAGES>& state) {
  static_assert(GATHERERS == 8 * LINE_PIECES);
  constexpr int OWN_ROWS = BLOCK_ROWS / 8;
  constexpr bool WHOLE_STEPS =
      INPUT_BYTES % (STEP_LINES * LINE_BYTES) == 0 && Down::CHUNKS % STEP_CHUNKS == 0;
  const int thread = threadIdx.x - FIRST_GATHERER_WARP * WARP;
  const int piece = thread % LINE_PIECES, row = thread / LINE_PIECES;
  const int rows = uniform(item.rows), own_rows = ceil_div(rows - row, 8);
  const bool is_x = uniform(item.kind) == GATE_UP;
  const TokenSource source(call, item, is_x, item.first_row + row, piece);
  const auto source_row = [&](int index) {
    index = min(index, rows - 1);
    return is_x ? call.input_row(item, index) : item.first_row + index;
  };

  // Every `stride`th float of `from`, one for each row.
  const auto fetch_scales = [&](float* to, const float* from, int stride) {
#pragma unroll
    for (int first = 0; first < BLOCK_ROWS; first += GATHERERS)
      if (const int index = first + thread; index < rows)
        cp_async_4(&to[index], &from[source_row(index) * stride]);
  };
  if (FP8 && !STEP_FACTORS && is_x) fetch_scales(pipeline.token_scales(item), source.scales, 1);

  // Each instruction in the loop below delays the tensor cores, and a 64-bit product most of all.
  // So a row's address is one sum, and in a large block several copies share one test.
  constexpr int COPIES_PER_TEST = OWN_ROWS > 12 ? 4 : 1;
  uint32_t offsets[OWN_ROWS];
#pragma unroll
  for (int i = 0; i < OWN_ROWS; i++) offsets[i] = source_row(8 * i + row) * source.row_bytes;
  pin(offsets);
  if (!is_x)
    wait_for_progress(call.workspace.scratch.blocks[item.block], rows * (GATE_UP_PARTS + FP8));
  if (FP8 && !COMBINE_SCALES && !is_x) fetch_scales(pipeline.token_scales(item), source.scales, 1);

  const int steps = ceil_div(source.pieces, STEP_LINES * LINE_PIECES);
  const int passes = ceil_div(uniform(item.end_band - item.first_band), PASS_BANDS);
  const uint8_t* from = source.start;
#pragma unroll 1
  for (int step = 0, left = passes * steps; left > 0; left--, state.advance()) {
    const uint32_t to = shared_address(&pipeline.tokens[state.stage][0][row][piece ^ row]);
    const int pieces_left = source.pieces - step * STEP_LINES * LINE_PIECES - piece;
    pipeline.steps.wait_empty(state);
#pragma unroll
    for (int i = 0; i < OWN_ROWS; i++) {
      // Decoding bounds a small block, and it shares its issue slots with these warps.
      if (STEP_LINES > 1 && i % COPIES_PER_TEST == 0 && i > 0 && 8 * i >= rows) break;
#pragma unroll
      for (int line = 0; line < STEP_LINES; line++)
        if (i - i % COPIES_PER_TEST < own_rows)
          cp_async_16(to + (line * BLOCK_ROWS + 8 * i) * LINE_BYTES,
                      from + (offsets[i] + line * source.line_bytes),
                      WHOLE_STEPS || line * LINE_PIECES < pieces_left);
    }
    if (STEP_FACTORS && is_x)
      fetch_scales(pipeline.step_factors(state.stage), source.scales + step, FACTORS_APART);
    pipeline.steps.full[state.stage].cp_async_arrive();

    const bool is_last = ++step == steps;
    if (is_last) step = 0;
    from = is_last ? source.start : from + STEP_LINES * source.line_bytes;
    pin(from);
  }
  if (BATCHED && uniform(item.is_awaited)) {
    cp_async_wait_all();
    __syncwarp();
    if (lane_index() == 0) red_add_release(&call.workspace.scratch.queue->reads_done, 1);
  }
}
