// The direct plan, for a few tokens: `gate_up`, then `down`, with no sort and no combine.
// The work is cut fine enough that one token's experts keep every SM loading.
#include "direct/product.cuh"
#include "ptx/sync.cuh"

// Last, since it checks the structs above.
#include "generated/mirrors.cuh"

static_assert(!FP8, "FP8 takes the sorted plan");

// The largest burst up to `limit` that leaves the last one as full as can be.
DEVICE constexpr int even_burst(int chunks, int limit) {
  return ceil_div(chunks, ceil_div(chunks, limit));
}

// ---- Stage 1: a thread block takes GATE_UP_TILES tiles for one group, and its warps split K.

constexpr int GATE_UP_WARPS = 8;
constexpr int GATE_UP_BURST = even_burst(ceil_div(GateUp::CHUNKS, GATE_UP_WARPS), 7);
static_assert(MAX_PAIRS <= GATE_UP_WARPS * WARP, "grouping takes a thread for each pair");

struct GateUpShared {
  RowBuffer<GATE_UP_BURST> rows[GATE_UP_WARPS];
  float4 acc[2][GATE_UP_TILES][GATE_UP_WARPS][WARP];  // two sets, so one barrier per item will do
  Groups groups;
};

USES_SHARED(gate_up, GateUpShared)
extern "C" __global__ void __launch_bounds__(GATE_UP_WARPS* WARP, GATE_UP_TILES == 1 ? 3 : 2)
    gate_up(const __grid_constant__ KernelArgs args, uint16_t* intermediate) {
  constexpr int GROUP_ITEMS = GateUp::TILES / GATE_UP_TILES;
  GateUpShared& shared = dynamic_shared<GateUpShared>();
  const int lane = lane_index(), warp = warp_index();
  pdl_wait_and_launch();
  shared.groups.find(args);

  const int items = shared.groups.count * GROUP_ITEMS;
  for (int item = blockIdx.x, set = 0; item < items; item += gridDim.x, set ^= 1) {
    const Group group = shared.groups[item / GROUP_ITEMS];
    const int first_tile = item % GROUP_ITEMS * GATE_UP_TILES;
    const StoredBand band = args.w13[group.expert].band(first_tile / BAND_TILES);
    float acc[GATE_UP_TILES][4] = {};
    if (warp == 0) start_from_biases<GateUp>(band, first_tile % BAND_TILES, acc);
    multiply<GateUp, GATE_UP_WARPS>(band, first_tile % BAND_TILES, warp,
                                    Rows(group, args.x, HIDDEN_PIECES, args.top_k),
                                    shared.rows[warp], acc);
#pragma unroll
    for (int tile = 0; tile < GATE_UP_TILES; tile++)
      shared.acc[set][tile][warp][lane] = {acc[tile][0], acc[tile][1], acc[tile][2], acc[tile][3]};
    __syncthreads();
    if (warp >= GATE_UP_TILES) continue;

    // Warp i finishes tile i. A lane has gate and up of one column, for two members.
    float gate[2] = {}, up[2] = {};
#pragma unroll
    for (const auto& of_warp : shared.acc[set][warp]) {
      const float4 part = of_warp[lane];
      gate[0] += part.x, gate[1] += part.y, up[0] += part.z, up[1] += part.w;
    }
    const int column = (first_tile + warp) * TILE_ROWS / 2 + lane / 4;
#pragma unroll
    for (int i = 0; i < 2; i++)
      if (const int member = lane % 4 * 2 + i; member < group.size)
        intermediate[group.pairs[member] * INTERMEDIATE_PIECES * PIECE_COLUMNS + column] =
            pack_bf16(activate(gate[i], up[i]), 0);
  }
}

// ---- Stage 2: a thread block takes DOWN_TILES tiles of the output, and its warps split the
// groups.

constexpr int DOWN_WARPS = 9;  // one each for a token's eight experts and a shared one
constexpr int DOWN_BURST = even_burst(Down::CHUNKS, 4);
constexpr int DOWN_COLUMNS = DOWN_TILES * TILE_ROWS;
static_assert(HIDDEN % DOWN_COLUMNS == 0, "the thread blocks cover the output exactly");
static_assert(MAX_PAIRS <= DOWN_WARPS * WARP, "grouping takes a thread for each pair");

struct DownShared {
  RowBuffer<DOWN_BURST> rows[DOWN_WARPS];
  float results[MAX_PAIRS][DOWN_COLUMNS];
  float topk_weights[MAX_PAIRS];
  Groups groups;
};

USES_SHARED(down, DownShared)
extern "C" __global__ void __launch_bounds__(DOWN_WARPS* WARP, 2)
    down(const __grid_constant__ KernelArgs args, const uint4* intermediate) {
  DownShared& shared = dynamic_shared<DownShared>();
  const int lane = lane_index(), warp = warp_index(), first_tile = blockIdx.x * DOWN_TILES;
  if (threadIdx.x < args.pairs()) shared.topk_weights[threadIdx.x] = args.weight(threadIdx.x);
  shared.groups.find(args);
  pdl_wait_and_launch();

  for (int index = warp; index < shared.groups.count; index += DOWN_WARPS) {
    const Group group = shared.groups[index];
    const StoredBand band = args.w2[group.expert].band(first_tile / BAND_TILES);
    float acc[DOWN_TILES][4] = {};
    start_from_biases<Down>(band, first_tile % BAND_TILES, acc);
    multiply<Down, 1>(band, first_tile % BAND_TILES, 0,
                      Rows(group, intermediate, INTERMEDIATE_PIECES, 1), shared.rows[warp], acc);
#pragma unroll
    for (int tile = 0; tile < DOWN_TILES; tile++)
#pragma unroll
      for (int i = 0; i < 4; i++)
        if (const int member = lane % 4 * 2 + i % 2; member < group.size)
          shared.results[group.pairs[member]][tile * TILE_ROWS + i / 2 * 8 + lane / 4] =
              acc[tile][i];
  }
  __syncthreads();

  // The weighted sum, in slot order. A thread takes two columns of one token.
  for (int i = 2 * threadIdx.x; i < args.tokens * DOWN_COLUMNS; i += 2 * blockDim.x) {
    const int token = i / DOWN_COLUMNS, column = i % DOWN_COLUMNS;
    float acc[2] = {};
    for (int pair = token * args.top_k; pair < (token + 1) * args.top_k; pair++) {
      if (shared.groups.expert_of[pair] < 0) continue;
      acc[0] += shared.topk_weights[pair] * shared.results[pair][column];
      acc[1] += shared.topk_weights[pair] * shared.results[pair][column + 1];
    }
    args.store_output(token, blockIdx.x * DOWN_COLUMNS + column, acc);
  }
}
