// The GEMV plan, for one or two tokens: `gate_up`, then `down`, each with one thread block per SM.
#include "gemv/product.cuh"
#include "ptx/sync.cuh"

// Last, since it checks the structs above.
#include "generated/mirrors.cuh"

constexpr uint32_t GATE_UP_TILES = GateUp::TILES;  // of one expert
constexpr int OUTPUT_TILES = Down::TILES, OWN_OUTPUT_TILES = ceil_div(OUTPUT_TILES, SMS);

// Both stages take the pairs in windows that fit in about this much shared memory, which leaves
// L1 room for the loads in flight. Most calls are one window.
constexpr int SHARED_BUDGET = 144 * 1024;
constexpr int PAIR_BYTES =
    greater(ceil_div(GATE_UP_TILES, SMS) * sizeof(Tiling<GateUp>::Parts),
            OWN_OUTPUT_TILES * sizeof(Tiling<Down>::Parts) + sizeof(Tiling<Down>::PaddedRow));
constexpr int WINDOW = lesser(WARP, SHARED_BUDGET / PAIR_BYTES);
static_assert(WINDOW >= 1, "the layer is too large for so few SMs");

// This thread block's part of a range that all share evenly.
struct Share {
  int first, size;

  DEVICE explicit Share(uint32_t all) {
    const uint32_t each = all / SMS, spare = all % SMS;
    first = blockIdx.x * each + min(blockIdx.x, spare), size = each + (blockIdx.x < spare);
  }
};

// ---- Stage 1: the thread blocks share all groups' tiles.

struct GateUpShared {
  Product<GateUp, GEMV_TOKENS, ceil_div(WINDOW* GATE_UP_TILES, SMS)> product;
  Routing routing;
  int first_tile;
};
static_assert(sizeof(GateUpShared) <= SHARED_LIMIT, "SHARED_BUDGET is too large");

USES_SHARED(gate_up, GateUpShared)
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    gate_up(const __grid_constant__ KernelArgs args, uint16_t* intermediate) {
  auto& [product, routing, first_tile] = dynamic_shared<GateUpShared>();
  pdl_wait_and_launch();
#pragma unroll 1
  for (int first_pair = 0; first_pair < args.pairs(); first_pair += WINDOW) {
    if (first_pair > 0) __syncthreads();
    if (warp_index() == 0) {
      const int pairs = min(WINDOW, args.pairs() - first_pair);
      const Share tiles(routing.find(args, first_pair, pairs) * GATE_UP_TILES);
      for (int job = lane_index(); job < tiles.size; job += WARP) {
        const uint32_t tile = tiles.first + job;
        const int expert = routing.groups[tile / GATE_UP_TILES].expert;
        product.set_job(job, args.w13[expert], tile % GATE_UP_TILES, 0, args.tokens - 1);
      }
      if (lane_index() == 0) product.job_count = tiles.size, first_tile = tiles.first;
    }
    product.multiply<HIDDEN_PIECES>(args.tokens, [&] { return args.x; });

    // A tile holds gate and up of eight columns. A thread takes one, for both tokens.
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < product.job_count * HALF_TILE; i += THREADS) {
      const uint32_t job = i / HALF_TILE, tile = first_tile + job;
      const int column = tile % GATE_UP_TILES * HALF_TILE + i % HALF_TILE;
      const Group group = routing.groups[tile / GATE_UP_TILES];
      const float4 sum = product.result(job, i % HALF_TILE);
      const float values[GEMV_TOKENS] = {activate(sum.x, sum.z), activate(sum.y, sum.w)};
#pragma unroll
      for (int token = 0; token < GEMV_TOKENS; token++)
        if (const int pair = group.pairs[token]; pair >= 0)
          intermediate[(first_pair + pair) * INTERMEDIATE_PIECES * PIECE_COLUMNS + column] =
              pack_bf16(values[token], 0);
    }
  }
}

// ---- Stage 2: they share the output's tiles, and each multiplies its own for every group.

constexpr int DOWN_JOBS = WINDOW * OWN_OUTPUT_TILES;
static_assert(OWN_OUTPUT_TILES * GEMV_TOKENS * HALF_TILE <= THREADS, "a thread keeps one sum");

struct DownShared {
  Product<Down, WINDOW, DOWN_JOBS> product;
  Routing routing;
  float results[DOWN_JOBS][GEMV_TOKENS][TILE_ROWS];
  float topk_weights[WINDOW];
};
static_assert(sizeof(DownShared) <= SHARED_LIMIT, "SHARED_BUDGET is too large");

USES_SHARED(down, DownShared)
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    down(const __grid_constant__ KernelArgs args, const uint4* intermediate) {
  auto& [product, routing, results, topk_weights] = dynamic_shared<DownShared>();
  const Share tiles(OUTPUT_TILES);
  // A thread sums two columns of one token.
  const int column = threadIdx.x % HALF_TILE * 2, token = threadIdx.x / HALF_TILE % GEMV_TOKENS;
  const int tile = threadIdx.x / (HALF_TILE * GEMV_TOKENS);
  const bool sums = tile < tiles.size && token < args.tokens;
  float acc[2] = {};

#pragma unroll 1
  for (int first_pair = 0; first_pair < args.pairs(); first_pair += WINDOW) {
    const int pairs = min(WINDOW, args.pairs() - first_pair);
    if (first_pair > 0) __syncthreads();
    if (warp_index() == 1 && lane_index() < pairs)
      topk_weights[lane_index()] = args.weight(first_pair + lane_index());
    if (warp_index() == 0) {
      const int jobs = routing.find(args, first_pair, pairs) * tiles.size;
      for (uint32_t job = lane_index(); job < jobs; job += WARP) {
        // A token that does not name the expert gets the other's row, and nobody reads its result.
        const Group group = routing.groups[job / tiles.size];
        const short last = max(group.pairs[0], group.pairs[1]);
        product.set_job(job, args.w2[group.expert], tiles.first + job % tiles.size,
                        group.pairs[0] < 0 ? last : group.pairs[0], last);
      }
      if (lane_index() == 0) product.job_count = jobs;
    }
    product.multiply<INTERMEDIATE_PIECES>(pairs, [&] {
      pdl_wait_and_launch();
      return intermediate + first_pair * INTERMEDIATE_PIECES;
    });

#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < product.job_count * HALF_TILE; i += THREADS) {
      const uint32_t job = i / HALF_TILE, row = i % HALF_TILE;
      const float4 sum = product.result(job, row);
      results[job][0][row] = sum.x, results[job][0][HALF_TILE + row] = sum.z;
      results[job][1][row] = sum.y, results[job][1][HALF_TILE + row] = sum.w;
    }
    __syncthreads();
    if (!sums) continue;

    // The weighted sum, in slot order. It has no branches, so that its loads overlap.
    const int first_slot = token * args.top_k - first_pair;
#pragma unroll 4
    for (int pair = max(first_slot, 0); pair < min(first_slot + args.top_k, pairs); pair++) {
      const int group = routing.group_of[pair];
      const float* two = &results[max(group, 0) * tiles.size + tile][token][column];
      const float weight = topk_weights[pair];
#pragma unroll
      for (int i = 0; i < 2; i++) {
        const float sum = acc[i] + weight * two[i];
        acc[i] = group < 0 ? acc[i] : sum;
      }
    }
  }
  if (sums) args.store_output(token, (tiles.first + tile) * TILE_ROWS + column, acc);
}
