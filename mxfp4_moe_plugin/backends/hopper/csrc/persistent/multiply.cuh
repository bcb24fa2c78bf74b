// One consumer warp's arithmetic. Weights are wgmma's A operand, decoded straight into registers;
// tokens are its N side, which shrinks with the block, where an M is always 64.
#pragma once
#include "ptx/mma.cuh"
#include "ptx/wgmma.cuh"
#include "persistent/pipeline.cuh"

static_assert(BLOCK_ROWS % 8 == 0, "wgmma's N is a multiple of 8");
static_assert(BLOCK_ROWS <= MAX_BLOCK_ROWS / 2 * WARP_TILES, "accumulators must fit in registers");

// An FP8 step is short beside the work between steps. So two warpgroups take turns at the tensor
// cores, which keeps them from doing that work at the same time.
constexpr bool TAKES_TURNS = FP8 && CONSUMER_WARPS == 2 * 4;

// They come in fours: two tokens for a thread's upper row, then the same two for its lower row.
template <int N>
using Accumulators = float[WARP_TILES][N / 2];

template <int N>
class Multiplier {
  static constexpr int STEP_SLICES = STEP_CHUNKS * Format::SLICES;
  static constexpr int STEP_PIECES = sizeof(TokenLines) / PIECE_BYTES;
  // Fragments that are decoded together. Few rows leave registers for more, and save fences.
  static constexpr int BATCH = !FP8 && WARP_TILES == 1 && N <= 16 ? 4 : 2;

  Pipeline& pipeline;
  const int own_band, first_tile, rows;
  Encoded encoded[STEP_CHUNKS][WARP_TILES];

  // A warp's tiles are a wgmma apart.
  DEVICE int tile(int index) const { return first_tile + 4 * index; }

 public:
  Accumulators<N> acc = {};

  DEVICE Multiplier(Pipeline& pipeline, int own_band, int first_tile, int rows)
      : pipeline(pipeline), own_band(own_band), first_tile(first_tile), rows(rows) {}

  DEVICE void read(int stage, int chunks) {
#pragma unroll
    for (int chunk = 0; chunk < STEP_CHUNKS; chunk++)
#pragma unroll
      for (int i = 0; i < WARP_TILES; i++)
        encoded[chunk][i] = pipeline.weights[stage][own_band].read(chunk, chunks, tile(i));
  }

  // Multiplies the step that was read. Each batch is decoded while the one before it runs.
  DEVICE void start(int stage, int chunks) {
    if (__builtin_expect(has_rare_scales(0, WARP_TILES), 0)) take_rare_tiles(stage, chunks);
    acquire_for_async_proxy();  // the tokens came by cp.async
    const uint64_t tokens =
        swizzled_descriptor(shared_address(pipeline.tokens) / PIECE_BYTES + stage * STEP_PIECES);
    pin(acc);
#pragma unroll
    for (int first = 0; first < STEP_SLICES * WARP_TILES; first += BATCH) {
      Fragment fragments[BATCH];
#pragma unroll
      for (int j = 0; j < BATCH; j++) {
        const int slice = (first + j) / WARP_TILES, i = (first + j) % WARP_TILES;
        Format::decode(encoded[slice / Format::SLICES][i], slice % Format::SLICES, fragments[j]);
      }
      pin(fragments);
      if (TAKES_TURNS && first == 0) Turns{own_band}.take();
      wgmma_fence();
#pragma unroll
      for (int j = 0; j < BATCH; j++) {
        const int slice = (first + j) / WARP_TILES, i = (first + j) % WARP_TILES;
        const int line = slice / LINE_SLICES, piece = slice % LINE_SLICES * SLICE_PIECES;
        wgmma(acc[i], fragments[j], tokens + line * BLOCK_ROWS * LINE_PIECES + piece);
      }
      wgmma_commit();
      if (TAKES_TURNS && first + BATCH == STEP_SLICES * WARP_TILES) Turns{own_band}.pass();
      wgmma_wait<1>();
    }
  }

  // Must come before the loop's back edge. For a wgmma in flight there, ptxas would reserve
  // registers through the whole kernel, once for each N.
  DEVICE void finish() {
    wgmma_wait<0>();
    pin(acc);
  }

  // FP8's row scales come with a pass's last step.
  DEVICE void apply_scales(int stage, int chunks, const WorkItem& item) {
    const RowTops& tops = pipeline.weights[stage][own_band].tops_after(chunks);
#pragma unroll
    for (int i = 0; i < WARP_TILES; i++) {
      const uint8_t* own = tops[tile(i)][lane_index() / 4];
      const float of_row[2] = {Fp8::row_factor(own[0]), Fp8::row_factor(own[1])};
#pragma unroll
      for (int j = 0; j < N / 2; j++) acc[i][j] *= of_row[j / 2 % 2];
    }
    const bool is_gate_up = uniform(item.kind) == GATE_UP;
    if (is_gate_up ? !STEP_FACTORS : !COMBINE_SCALES) scale_tokens(pipeline.token_scales(item));
  }

  DEVICE void scale_tokens(const float* factors) {
    const float* own = factors + lane_index() % 4 * 2;
#pragma unroll
    for (int j = 0; j < N / 2; j++)
#pragma unroll
      for (int i = 0; i < WARP_TILES; i++) acc[i][j] *= own[j / 4 * 8 + j % 2];
  }

  // The biases also come with the last step.
  DEVICE void add_biases(int stage, int chunks) {
#pragma unroll
    for (int i = 0; i < WARP_TILES; i++) {
      const float2 of_rows = pipeline.weights[stage][own_band].biases_after(chunks, tile(i));
#pragma unroll
      for (int j = 0; j < N / 2; j++) acc[i][j] += j / 2 % 2 ? of_rows.y : of_rows.x;
    }
  }

 private:
  DEVICE bool has_rare_scales(int first, int end) const {
    uint32_t flags = 0;
#pragma unroll
    for (const auto& chunk : encoded)
#pragma unroll
      for (int i = first; i < end; i++) flags |= Format::rare_flags(chunk[i].scales);
    return __any_sync(ALL_LANES, flags & RARE_BITS);
  }

  // Tile by tile, so that the bits do not depend on WARP_TILES.
  DEVICE void take_rare_tiles(int stage, int chunks) {
#pragma unroll
    for (int i = 0; i < WARP_TILES; i++) {
      if (!has_rare_scales(i, i + 1)) continue;
      multiply_any_scales(i, stage, chunks);
      // The warp must still join its warpgroup's wgmmas, so it brings zeros.
#pragma unroll
      for (auto& chunk : encoded) chunk[i] = {};
    }
  }

  // mma.sync needs only this warp, and lays its accumulators out as wgmma does.
  DEVICE void multiply_any_scales(int index, int stage, int chunks) {
    const int row = lane_index() % 8;
#pragma unroll 1
    for (int slice = 0; slice < chunks * Format::SLICES; slice++) {
      const Format::AnySlice weights(
          pipeline.weights[stage][own_band].read(slice / Format::SLICES, chunks, tile(index)),
          slice % Format::SLICES);
      const int piece = slice % LINE_SLICES * SLICE_PIECES + lane_index() / 8 % SLICE_PIECES;
      const uint32_t tokens =
          shared_address(&pipeline.tokens[stage][slice / LINE_SLICES][row][piece ^ row]);
#pragma unroll
      for (int group = 0; group < N / 8; group++) {
        // These exits also keep ptxas from interleaving all the groups, which would spill.
        if (group % 2 && 8 * group >= rows) break;
        weights.multiply(&acc[index][4 * group], ldmatrix_x2(tokens + group * 8 * LINE_BYTES));
      }
    }
  }
};
