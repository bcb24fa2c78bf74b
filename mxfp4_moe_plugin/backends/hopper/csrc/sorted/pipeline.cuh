// The shared memory through which the warps of `both_stages` work together.
#pragma once
#include "sorted/scratch.cuh"

// A pass multiplies two bands. Four more warps feed the consumers that do it.
constexpr int PASS_BANDS = 2;
constexpr int CONSUMER_WARPS = PASS_BANDS * BAND_TILES / WARP_TILES;
constexpr int SCHEDULER_WARP = CONSUMER_WARPS;
constexpr int LOADER_WARP = CONSUMER_WARPS + 1;
constexpr int FIRST_GATHERER_WARP = CONSUMER_WARPS + 2;
constexpr int GATHERERS = 2 * WARP;
constexpr int THREADS = FIRST_GATHERER_WARP * WARP + GATHERERS;

enum Stage { STOP, GATE_UP, QUANTIZE, DOWN };

// A block's rows times some bands of its expert. QUANTIZE has no bands.
struct Item {
  Stage stage;
  int block, first_band, end_band;
  int expert, first_row, rows;
  int idle_warpgroup = -1;

  DEVICE int chunks() const { return stage == GATE_UP ? GateUp::CHUNKS : Down::CHUNKS; }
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
using TokenScales = float[FP8 ? BLOCK_ROWS : 4];  // land with a stage-1 item's first step
using Staging = uint4[CONSUMER_WARPS / 4][BLOCK_ROWS][decltype(Scratch::partial)::PIECES];

constexpr int SHARED_LIMIT = 227 * 1024, BOOKKEEPING_BYTES = 512;
constexpr int ITEM_DEPTH = 4;
constexpr int DEPTH =
    (SHARED_LIMIT - BOOKKEEPING_BYTES - sizeof(Staging) - ITEM_DEPTH * sizeof(TokenScales)) /
    (sizeof(TokenLines) + sizeof(StepBands));
static_assert(DEPTH >= 2, "the plan's steps are too large for shared memory");

// A role's place in a ring of slots.
template <int SLOTS>
struct Cursor {
  int slot = 0, parity = 0;

  DEVICE void advance() {
    if (++slot == SLOTS) slot = 0, parity ^= 1;
  }
};

template <int SLOTS>
struct Ring {
  Barrier full[SLOTS], empty[SLOTS];

  DEVICE void init(int fillers, int emptiers) {
    for (int slot = 0; slot < SLOTS; slot++) full[slot].init(fillers), empty[slot].init(emptiers);
  }
  DEVICE void wait_full(Cursor<SLOTS> at) { full[at.slot].wait(at.parity); }
  DEVICE void wait_empty(Cursor<SLOTS> at) { empty[at.slot].wait(at.parity ^ 1); }
  DEVICE void release(Cursor<SLOTS> at) { empty[at.slot].arrive_as_warp(); }
};

struct Pipeline {
  TokenLines tokens[DEPTH];
  Staging staging;
  StepBands weights[DEPTH];
  TokenScales token_scales[ITEM_DEPTH];
  Ring<DEPTH> steps;
  Ring<ITEM_DEPTH> item_ring;
  Barrier item_wanted;
  Item items[ITEM_DEPTH];

  DEVICE void init() {
    steps.init(1 + GATHERERS, CONSUMER_WARPS);
    item_ring.init(1, THREADS / WARP - 1);
    item_wanted.init(1);
    fence_async_proxy();
  }
  DEVICE int slot_of(const Item& item) const { return &item - items; }
};
static_assert(sizeof(Pipeline) <= SHARED_LIMIT);

// One warp's walk through its thread block's items.
class Items {
  Pipeline& pipeline;
  Cursor<ITEM_DEPTH> at;

 public:
  DEVICE explicit Items(Pipeline& pipeline) : pipeline(pipeline) {}

  // The item stays in shared memory, which spares registers, until `finish`.
  DEVICE const Item& current() const { return pipeline.items[at.slot]; }
  DEVICE void finish() { pipeline.item_ring.release(at), at.advance(); }
  DEVICE bool wait() {
    pipeline.item_ring.wait_full(at);
    return uniform(current().stage) != STOP;
  }
};

DEVICE void wait_for_progress(const Block& block, int progress) {
  while (uniform(load_acquire(&block.progress)) < progress) __nanosleep(64);
}
