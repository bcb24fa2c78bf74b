// Cuts the counts into blocks. With FP8, further thread blocks stage the rows in use meanwhile.
#pragma once
#include "batched/call.cuh"
#include "persistent/scan.cuh"

DEVICE void cut_blocks(const BatchedArgs& args, const Workspace& workspace) {
  const int expert = threadIdx.x;
  const Cut cut(expert < EXPERTS ? args.rows(expert) : 0);
  const int end_block = running_totals({cut.blocks, 0}).x;
  for (int block = 0; block < cut.blocks; block++) {
    const int index = end_block - cut.blocks + block;
    const int scratch_row = index % args.round_blocks * BLOCK_ROWS;
    workspace.scratch.blocks[index] = cut.block(block, expert, scratch_row);
    workspace.shifts[index] = expert * args.capacity + cut.first_row(block) - scratch_row;
  }
  if (expert == SCAN_THREADS - 1) *workspace.scratch.queue = {0, end_block, 0};
}

// A row in bf16 gets one scale, as in the other plans. Takes a warpgroup.
DEVICE void stage_bf16_row(const BatchedArgs& args, size_t row) {
  StagedRow& staged = args.staged(row);
  quantize_token(args.x + row * HIDDEN_PIECES, {staged.values, &staged.factors[HIDDEN_LINES - 1]},
                 0);
  for (int line = threadIdx.x % WARPGROUP; line < HIDDEN_LINES - 1; line += WARPGROUP)
    staged.factors[line] = 1;
  warpgroup_sync(warp_index() / 4);
}

// A row in FP8 keeps its values, in another order. Takes a warpgroup.
DEVICE void stage_fp8_row(const BatchedArgs& args, int expert, int row) {
  const size_t index = expert * args.capacity + row;
  const int thread = threadIdx.x % WARPGROUP;
  const uint2* values = reinterpret_cast<const uint2*>(args.x) + index * HIDDEN_PIECES;
  StagedRow& staged = args.staged(index);
  uint2 held[ceil_div(HIDDEN_PIECES, WARPGROUP)];
#pragma unroll
  for (int piece = 0; piece < HIDDEN_PIECES; piece += WARPGROUP)
    held[piece / WARPGROUP] = values[min(piece + thread, HIDDEN_PIECES - 1)];

  const float* scales = args.scales + expert * args.expert_stride + row * args.row_stride;
  uint32_t top = 0;  // magnitudes compare as integers
  for (int line = lane_index(); line < HIDDEN_LINES; line += WARP)
    top = max(top, __float_as_uint(fabsf(scales[line * args.line_stride])));

  // A line this far below the largest adds nothing, and a scale of 0 would make a factor infinite.
  constexpr float RANGE = 0x1p-60f;
  const float least = fmaxf(__uint_as_float(__reduce_max_sync(ALL_LANES, top)), RANGE) * RANGE;
  const auto scale_of = [&](int line) {
    const float scale = line < HIDDEN_LINES ? scales[line * args.line_stride] : 1;
    return line < HIDDEN_LINES && fabsf(scale) < least ? least : scale;
  };
  for (int line = thread; line < HIDDEN_LINES; line += WARPGROUP)
    staged.factors[line] = scale_of(line) / scale_of(line + 1);

#pragma unroll
  for (int piece = 0; piece < HIDDEN_PIECES; piece += WARPGROUP)
    if (piece + thread < HIDDEN_PIECES)
      Fp8::store_piece<GateUp::CHUNKS>(staged.values, piece + thread, held[piece / WARPGROUP]);
}

// The grid's first row cuts the blocks, and each later one has an expert.
extern "C" __global__ void __launch_bounds__(SCAN_THREADS)
    prepare(const __grid_constant__ BatchedArgs args, const __grid_constant__ Workspace workspace) {
  pdl_wait_and_launch();
  if (!FP8 || blockIdx.y == 0) {
    if (blockIdx.x == 0) cut_blocks(args, workspace);
    return;
  }
  const int expert = blockIdx.y - 1, rows = args.rows(expert);
  const int warpgroups = gridDim.x * SCAN_THREADS / WARPGROUP;
  for (int row = uniform((blockIdx.x * SCAN_THREADS + threadIdx.x) / WARPGROUP); row < rows;
       row += warpgroups) {
    if (args.scales)
      stage_fp8_row(args, expert, row);
    else
      stage_bf16_row(args, expert * args.capacity + row);
  }
}
