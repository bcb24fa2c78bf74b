// The shared memory through which the warps of `both_stages` work together.
#pragma once
#include "ptx/mbarrier.cuh"
#include "ptx/sync.cuh"
#include "ptx/tma.cuh"
#include "persistent/scratch.cuh"

// A pass multiplies two bands. Four more warps feed the consumers that do it.
constexpr int PASS_BANDS = 2;
constexpr int CONSUMER_WARPS = PASS_BANDS * BAND_TILES / WARP_TILES;
constexpr int SCHEDULER_WARP = CONSUMER_WARPS;
constexpr int LOADER_WARP = CONSUMER_WARPS + 1;
constexpr int FIRST_GATHERER_WARP = CONSUMER_WARPS + 2;
constexpr int GATHERERS = 2 * WARP;
constexpr int THREADS = FIRST_GATHERER_WARP * WARP + GATHERERS;
static_assert(DOWN_BANDS % PASS_BANDS == 0, "a stage-2 item is whole passes");

enum WorkKind { STOP, GATE_UP, QUANTIZE, DOWN };

// A block's rows times some bands of its expert. QUANTIZE has no bands.
struct WorkItem {
  WorkKind kind;
  int block, first_band, end_band;
  int expert, first_row, rows;
  bool shares_weights;
  bool is_awaited = false;  // by a later block, which takes over its rows of the scratch
  short idle_warpgroup = -1;
  int call_row = 0;  // in a batched call's x and output

  // Of each row's GATE_UP_PARTS, if the item is of stage 1.
  DEVICE int parts() const {
    return idle_warpgroup < 0 ? (end_band - first_band) * BAND_WARPGROUPS : 1;
  }
  DEVICE int chunks() const { return kind == GATE_UP ? GateUp::CHUNKS : Down::CHUNKS; }
};

// A step is STEP_LINES lines of each token row, and the chunks that they meet.
constexpr int STEP_CHUNKS = STEP_LINES * LINE_CHUNKS;

// Only the last step of a pass can be short.
DEVICE int chunks_in_step(int chunks_left) {
  constexpr bool WHOLE_STEPS = GateUp::CHUNKS % STEP_CHUNKS == 0 && Down::CHUNKS % STEP_CHUNKS == 0;
  return WHOLE_STEPS ? STEP_CHUNKS : min(STEP_CHUNKS, chunks_left);
}

using TokenLines = uint4[STEP_LINES][BLOCK_ROWS][LINE_PIECES];  // swizzled for wgmma
using StepBands = Band<STEP_CHUNKS>[PASS_BANDS];
using TokenScales = float[FP8 ? BLOCK_ROWS : 4];  // land with an item's first step
using Epilogue = uint4[CONSUMER_WARPS / 4][BLOCK_ROWS][DownSlabs::PIECES];
constexpr int FACTOR_BYTES = STEP_FACTORS ? sizeof(TokenScales) : 0;  // land with each step

constexpr int BOOKKEEPING_BYTES = 512;
constexpr int ITEM_STAGES = 4;
constexpr int STAGES =
    (SHARED_LIMIT - BOOKKEEPING_BYTES - sizeof(Epilogue) - ITEM_STAGES * sizeof(TokenScales)) /
    (sizeof(TokenLines) + sizeof(StepBands) + FACTOR_BYTES);
static_assert(STAGES >= 2, "the plan's steps are too large for shared memory");

// A warp's place in a ring of stages. Each stage of the pipeline holds one step.
template <int DEPTH>
struct PipelineState {
  int stage = 0, phase = 0;

  DEVICE void advance() {
    if (++stage == DEPTH) stage = 0, phase ^= 1;
  }
};

template <int DEPTH>
struct Ring {
  Mbarrier full[DEPTH], empty[DEPTH];

  DEVICE void init(int fillers, int emptiers) {
    for (int stage = 0; stage < DEPTH; stage++)
      full[stage].init(fillers), empty[stage].init(emptiers);
  }
  DEVICE void wait_full(PipelineState<DEPTH> state) { full[state.stage].wait(state.phase); }
  DEVICE void wait_empty(PipelineState<DEPTH> state) { empty[state.stage].wait(state.phase ^ 1); }
  DEVICE void release(PipelineState<DEPTH> state) { empty[state.stage].arrive_as_warp(); }
};

struct Pipeline {
  TokenLines tokens[STAGES];
  Epilogue epilogue;
  StepBands weights[STAGES];
  TokenScales scales[ITEM_STAGES + STEP_FACTORS * STAGES];
  Ring<STAGES> steps;
  Ring<ITEM_STAGES> item_ring;
  Mbarrier item_wanted;
  WorkItem items[ITEM_STAGES];

  DEVICE void init() {
    steps.init(1 + GATHERERS, CONSUMER_WARPS);
    item_ring.init(1, THREADS / WARP - 1);
    item_wanted.init(1);
    fence_async_proxy();
  }
  DEVICE float* token_scales(const WorkItem& item) { return scales[&item - items]; }
  DEVICE float* step_factors(int stage) { return scales[ITEM_STAGES + stage]; }
};
static_assert(sizeof(Pipeline) <= SHARED_LIMIT, "BOOKKEEPING_BYTES is too small");
static_assert(sizeof(TokenLines) % 1024 == 0, "the swizzle repeats every eight lines");

// One warp's walk through its thread block's items.
class WorkItems {
  Pipeline& pipeline;
  PipelineState<ITEM_STAGES> state;

 public:
  DEVICE explicit WorkItems(Pipeline& pipeline) : pipeline(pipeline) {}

  // The item stays in shared memory, which spares registers, until `finish`.
  DEVICE const WorkItem& current() const { return pipeline.items[state.stage]; }
  DEVICE void finish() { pipeline.item_ring.release(state), state.advance(); }
  DEVICE bool wait() {
    pipeline.item_ring.wait_full(state);
    return uniform(current().kind) != STOP;
  }
};

constexpr int FACTORS_APART = HIDDEN / 2;  // floats: they lie in rows of the output

// Where a `Call` keeps stage 1's input. `input_row` counts from here.
struct InputRows {
  const uint4* start;
  const float* scales;  // FP8 only. With STEP_FACTORS, the first row's factors
};

// One thread sends a warpgroup's results from the epilogue's memory, while the next pass runs.
template <int PIECES>
DEVICE void store_slab(Slabs<PIECES> slabs, int height, const WorkItem& item, int slab,
                       const uint4* results) {
  fence_async_proxy();  // also covers the others' stores, which a barrier put before it
  tma_store_1d(slabs.base + (slab * height + item.first_row) * PIECES, results,
               item.rows * PIECES * PIECE_BYTES);
}

DEVICE void wait_for_progress(const Block& block, int progress) {
  while (uniform(ld_acquire(&block.progress)) < progress) __nanosleep(64);
}
