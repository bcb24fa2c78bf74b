// The batched plan's `Call`: a block's rows lie together in x, and their results likewise in out.
#pragma once
#include "batched/rounds.cuh"

constexpr int HIDDEN_LINES = ceil_div(HIDDEN, LINE_BYTES);  // of a row in FP8

// With FP8, a row of `out` holds this until stage 2 overwrites it. So no scratch grows with x.
struct StagedRow {
  uint32_t values[GateUp::CHUNKS * CHUNK_COLUMNS / 4];
  float factors[HIDDEN_LINES];  // see STEP_FACTORS
};
using OutputRow = uint4[HIDDEN_PIECES];
static_assert(!FP8 || sizeof(StagedRow) <= sizeof(OutputRow),
              "a staged row must fit in its output");
static_assert(FACTORS_APART * sizeof(float) == sizeof(OutputRow), "the gatherers step by this");

// batched.py mirrors these structs, and generated/mirrors.cuh checks that the two agree.
struct BatchedArgs {
  const uint4* x;       // [EXPERTS, capacity, HIDDEN], in bf16, or in e4m3 if it has scales
  const int* counts;    // [EXPERTS]
  const float* scales;  // [EXPERTS, capacity, HIDDEN_LINES], or null
  const GateUp* w13;
  const Down* w2;
  OutputRow* out;                                    // bf16 [EXPERTS * capacity]
  long long expert_stride, row_stride, line_stride;  // of `scales`
  int capacity;
  int round_blocks;

  DEVICE int rows(int expert) const { return min(max(counts[expert], 0), capacity); }
  DEVICE StagedRow& staged(size_t row) const { return reinterpret_cast<StagedRow&>(out[row]); }
};

struct Workspace {
  Scratch scratch;
  int* shifts;  // for each block, from its rows in the scratch to those in x and out
};

struct BatchedCall {
  using Scheduler = RoundScheduler;
  static constexpr int INPUT_ROW_BYTES = sizeof(OutputRow);
  const BatchedArgs& args;
  const Workspace& workspace;

  DEVICE int scratch_rows() const { return args.round_blocks * BLOCK_ROWS; }
  DEVICE Scheduler scheduler() const {
    return {workspace.scratch, workspace.shifts, args.round_blocks};
  }

  // About as many as the first wave of items reads.
  DEVICE int early_experts() const { return lesser(EXPERTS, 8); }
  DEVICE int early_expert(int index) const { return args.rows(index) > 0 ? index : -1; }

  DEVICE InputRows input(const WorkItem& item) const {
    const size_t row = item.call_row;
    if constexpr (!FP8) return {args.x + row * HIDDEN_PIECES, nullptr};
    return {args.out[row], args.staged(row).factors};
  }
  DEVICE int input_row(const WorkItem&, int index) const { return index; }

  DEVICE uint4* result_piece(const WorkItem& item, int row, int slab, int piece) const {
    const int column = slab * DownSlabs::PIECES + piece;
    return !Down::HAS_SHORT_BAND || column < HIDDEN_PIECES ? &args.out[item.call_row + row][column]
                                                           : nullptr;
  }

  // A row's part is too short for a TMA store of its own, so all threads copy.
  DEVICE void store_results(const WorkItem& item, int slab, const uint4* results) const {
    constexpr int PIECES = DownSlabs::PIECES, ROWS_AT_ONCE = WARPGROUP / PIECES;
    const int piece = threadIdx.x % PIECES, column = slab * PIECES + piece;
    const int rows = uniform(item.rows), scratch_row = item.first_row;
    OutputRow* to = args.out + item.call_row;
#pragma unroll 2
    for (int first = 0; first < rows; first += ROWS_AT_ONCE) {
      const int row = first + threadIdx.x % WARPGROUP / PIECES;
      if (row < rows && column < HIDDEN_PIECES)
        to[row][column] = results[row * PIECES + DownSlabs::swizzle(scratch_row + row, piece)];
    }
  }
};
