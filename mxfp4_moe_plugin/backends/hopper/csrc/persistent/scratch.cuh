// The global memory that passes from stage 1 to stage 2, and the blocks of rows that it is cut
// into.
#pragma once
#include "layer.cuh"
#include "quantize_row.cuh"

// A warpgroup multiplies half a band, or with WARP_TILES of 2 a whole one.
constexpr int WARPGROUP_TILES = 4 * WARP_TILES;
constexpr int BAND_WARPGROUPS = BAND_TILES / WARPGROUP_TILES;

// A bf16 matrix, one row per sorted pair, cut into slabs as wide as one warpgroup's results.
// So a warpgroup stores its results with one TMA store. Pieces stay swizzled as the epilogue wrote
// them.
template <int WIDTH>
struct Slabs {
  static constexpr int PIECES = WIDTH;  // in a row of a slab
  uint4* base;

  DEVICE static uint32_t swizzle(uint32_t row, uint32_t piece) {
    return piece ^ row % (PIECES < 8 ? PIECES : 8);
  }

  // The workspace is bounded, so 32 bits are enough for an offset.
  DEVICE uint4* at(uint32_t rows, uint32_t row, uint32_t slab, uint32_t piece) const {
    return base + ((slab * rows + row) * PIECES + swizzle(row, piece));
  }
  DEVICE uint4* at(uint32_t rows, uint32_t row, uint32_t piece) const {
    return at(rows, row, piece / PIECES, piece % PIECES);
  }
};

using GateUpSlabs = Slabs<WARPGROUP_TILES>;
using DownSlabs = Slabs<2 * WARPGROUP_TILES>;

// With FP8, `combine` applies the intermediate's scales for free, unless a bias must follow them.
constexpr bool COMBINE_SCALES = FP8 && !HAS_BIAS && !BATCHED;

// An FP8 dispatch scales each line of x apart. So after each step, a row's sums are multiplied by
// a factor that takes them to the next line's scale. The last factor is the last scale.
constexpr bool STEP_FACTORS = FP8 && BATCHED;
static_assert(!STEP_FACTORS || STEP_LINES == 1, "a step has one scale");

// Up to BLOCK_ROWS consecutive sorted rows of one expert.
struct alignas(16) Block {
  short expert;
  bool has_siblings;  // other blocks of the same expert
  int first_row, rows;
  int progress;  // stage 1 adds 1 for each part of each row, and then quantising for each row
};
constexpr int GATE_UP_PARTS = GateUp::BANDS * BAND_WARPGROUPS;  // of each row

struct Queue {
  int next_ticket, blocks;
  int reads_done;  // each gatherer warp adds one for each item that `is_awaited`
};

static_assert(sizeof(Block) == BLOCK_BYTES && sizeof(Queue) == QUEUE_BYTES,
              "persistent.py sizes the workspace by these");

struct Scratch {
  GateUpSlabs intermediate;
  Quantized intermediate8;  // FP8 only
  Block* blocks;
  Queue* queue;
};

// An expert's rows, cut into blocks of about equal size in the MMA's steps of 8.
struct Cut {
  int rows, blocks;

  DEVICE explicit Cut(int rows) : rows(rows), blocks(ceil_div(rows, BLOCK_ROWS)) {}
  DEVICE int first_row(int block) const { return block * size(); }

  DEVICE Block block(int index, int expert, int scratch_row) const {
    return {short(expert), blocks > 1, scratch_row, min(size(), rows - first_row(index)), 0};
  }

 private:
  DEVICE int size() const { return ceil_div(rows, 8 * blocks) * 8; }
};
