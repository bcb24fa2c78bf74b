// The warps that fill the pipeline: one loads weights and two gather token rows.
#pragma once
#include "sorted/pipeline.cuh"

// The next item is claimed this many steps before the last of the current one is loaded: early
// enough to hide the ticket's latency, and no earlier, since idle thread blocks cannot take it back.
constexpr int CLAIM_AHEAD = ceil_div(X_LOOK, STEP_CHUNKS);

// Runs in one thread.
template <class Matrix>
DEVICE void load_weights(const Matrix* experts, Pipeline& pipeline, const Item item,
                         Cursor<DEPTH>& at) {
  const uint64_t policy = evict_first_policy();
  const int passes = ceil_div(item.end_band - item.first_band, PASS_BANDS);
  int steps_until_claim = max(0, passes * ceil_div(Matrix::CHUNKS, STEP_CHUNKS) - CLAIM_AHEAD);

  for (int band = item.first_band; band < item.end_band; band += PASS_BANDS) {
    const int bands = min(PASS_BANDS, item.end_band - band);
#pragma unroll 1
    for (int chunk = 0; chunk < Matrix::CHUNKS; chunk += STEP_CHUNKS, at.advance()) {
      const int bytes = chunks_in_step(Matrix::CHUNKS - chunk) * sizeof(Chunk) +
                        (chunk + STEP_CHUNKS >= Matrix::CHUNKS ? BAND_TAIL_BYTES : 0);
      Barrier& full = pipeline.steps.full[at.slot];
      pipeline.steps.wait_empty(at);
      if (steps_until_claim-- == 0) pipeline.item_wanted.arrive();
#if X_NOLOAD
      full.arrive(); continue;
#endif
      full.arrive_expecting(bands * bytes);
#pragma unroll
      for (int i = 0; i < PASS_BANDS; i++)
        if (i < bands)
          bulk_load(&pipeline.weights[at.slot][i], &experts[item.expert].bands[band + i][chunk],
                    bytes, full, policy);
    }
  }
}

// Where one gatherer finds its piece of each line of each row. Sizes are in pieces.
struct TokenSource {
  const uint4* start;
  uint32_t row_stride, line_stride;
  int width;

  DEVICE TokenSource(const Call& call, const Scratch& scratch, bool is_x, int row, int piece) {
    width = (is_x ? HIDDEN_PIECES : INTERMEDIATE_PIECES) / LINE_CHUNKS;
    row_stride = width, line_stride = LINE_PIECES;
    if (FP8) {
      start = reinterpret_cast<uint4*>(is_x ? scratch.x8.values : scratch.intermediate8.values) + piece;
    } else if (is_x) {
      start = call.x + piece;
    } else {
      // `row` stands for all of this thread's rows, which share a swizzle.
      row_stride = scratch.intermediate.PIECES, line_stride = LINE_PIECES * call.pairs();
      start = scratch.intermediate.at(call.pairs(), row, piece) - row * row_stride;
    }
  }
};

// Eight threads copy one row's line, and take every eighth row. Rows past the item's last keep
// stale bytes, which reach only results that nobody stores. Columns past the width become zero.
DEVICE void gather_tokens(const Call& call, const Scratch& scratch, Pipeline& pipeline,
                          const Item& item, Cursor<DEPTH>& at) {
  constexpr int EIGHT_ROWS = 8 * LINE_BYTES;
  constexpr bool WHOLE_STEPS = HIDDEN % (STEP_CHUNKS * CHUNK_COLUMNS) == 0 && Down::CHUNKS % STEP_CHUNKS == 0;
  const int thread = threadIdx.x - FIRST_GATHERER_WARP * WARP;
  const int piece = thread % LINE_PIECES, row = thread / LINE_PIECES;
  const int own_rows = ceil_div(item.rows - row, 8);
  const bool is_x = item.stage == GATE_UP;
  const TokenSource source(call, scratch, is_x, item.first_row + row, piece);

  uint32_t* offsets = pipeline.row_offsets[row];
#pragma unroll
  for (int skipped = 0; skipped < BLOCK_ROWS / 8; skipped += LINE_PIECES) {
    const int i = skipped + piece, sorted_row = item.first_row + 8 * i + row;
    if (i < own_rows) offsets[i] = (is_x ? scratch.token_of_row[sorted_row] : sorted_row) * source.row_stride;
  }
  if (!is_x) wait_for_progress(scratch.blocks[item.block], item.rows * GATE_UP_PARTS + (FP8 ? CONSUMER_WARPS : 0));
  __syncwarp();

  const int lines = ceil_div(source.width, LINE_PIECES);
  for (int band = item.first_band; band < item.end_band; band += PASS_BANDS) {
#pragma unroll 1
    for (int first = 0; first < lines; first += STEP_LINES, at.advance()) {
      const uint32_t to = shared_address(&pipeline.tokens[at.slot][0][row][piece ^ row]);
      pipeline.steps.wait_empty(at);
#pragma unroll
      for (int four = 0; four < BLOCK_ROWS / 8; four += 4) {
        if (four >= own_rows || X_NOGATHER) break;
        const uint4 row_offsets = reinterpret_cast<const uint4&>(offsets[four]);
#pragma unroll
        for (int line = 0; line < STEP_LINES; line++) {
          const uint4* from = source.start + (first + line) * source.line_stride;
          const bool exists = WHOLE_STEPS || (first + line) * LINE_PIECES + piece < source.width;
#pragma unroll
          for (int i = 0; i < 4; i++)
            if (four + i < own_rows)
              copy_piece(to + line * BLOCK_ROWS * LINE_BYTES + (four + i) * EIGHT_ROWS,
                         from + word_of(row_offsets, i), exists);
        }
      }
      if (FP8 && is_x && first + STEP_LINES >= lines)
#pragma unroll 1
        for (int i = piece; i < own_rows; i += LINE_PIECES)
          copy_word(&pipeline.token_scales[at.slot][8 * i + row],
                    &scratch.x8.scales[offsets[i] / (HIDDEN_PIECES / LINE_CHUNKS)]);
      pipeline.steps.full[at.slot].arrive_after_copies();
    }
  }
}
