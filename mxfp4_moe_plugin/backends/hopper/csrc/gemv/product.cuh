// A thread block multiplies a list of tiles by rows in shared memory. Its warps split K, so that
// they finish together however few the tiles are, and no warp waits for another until the end.
#pragma once
#include "gemv/routing.cuh"
#include "gemv/rows.cuh"

constexpr int HALF_TILE = TILE_ROWS / 2;

// One tile of an expert's matrix, for all of K.
struct alignas(16) Job {
  const uint8_t* band;
  uint32_t tile;            // in the matrix
  short rows[GEMV_TOKENS];  // that it multiplies
};

// A tile's part of its band's tail.
struct alignas(16) TileTail {
  uint8_t tops[HALF_TILE][2];
  float2 biases[HALF_TILE];
};

// A team of SPLITS warps takes a job, and each of them a step of its chunks.
template <class Matrix>
struct Tiling {
  DEVICE static constexpr int teams(int step) { return WARPS / ceil_div(Matrix::CHUNKS, step); }

  // Under three chunks, a step's overhead shows. One chunk more may leave fewer warps idle.
  static constexpr int LEAST = greater(ceil_div(Matrix::CHUNKS, WARPS), lesser(Matrix::CHUNKS, 3));
  static constexpr int STEP = LEAST + (teams(LEAST + 1) * LEAST > teams(LEAST) * (LEAST + 1));
  static constexpr int SPLITS = ceil_div(Matrix::CHUNKS, STEP), TEAMS = teams(STEP);
  static_assert(STEP <= GEMV_MAX_COLUMNS / CHUNK_COLUMNS / WARPS,
                "two steps must fit in registers");

  using PaddedRow = Row<SPLITS * STEP, Matrix::CHUNKS>;
  using Parts = float4[SPLITS][HALF_TILE];
};

// Lives in shared memory. It multiplies up to JOBS tiles of a `Matrix`, each by two of its ROWS.
template <class Matrix, int ROWS, int JOBS>
class Product : Tiling<Matrix> {
  using Tiles = Tiling<Matrix>;
  using Tiles::STEP, Tiles::SPLITS, Tiles::TEAMS;

  // A burst is the steps whose loads are in flight together.
  static constexpr int BURST_CHUNKS = 7;  // two bursts take 70 registers
  static constexpr int BURST = greater(1, lesser(BURST_CHUNKS / STEP, ceil_div(JOBS, TEAMS)));
  using Burst = Encoded[BURST][STEP];

  typename Tiles::PaddedRow rows[ROWS];
  typename Tiles::Parts parts[JOBS];
  TileTail tails[BAND_TAIL_BYTES ? JOBS : 1];
  Job jobs[JOBS];

 public:
  int job_count;

  DEVICE void set_job(int index, const Matrix& matrix, uint32_t tile, short row_0, short row_1) {
    jobs[index] = {matrix.band(tile / BAND_TILES).start, tile, {row_0, row_1}};
  }

  // Takes the whole thread block, once the jobs are set. The rows are `row_count` of PIECES each.
  // `find_rows` gives their address, and may wait for them while the first weights load.
  template <int PIECES, class FindRows>
  DEVICE void multiply(int row_count, FindRows find_rows) {
    __syncthreads();
    const int warp = warp_index(), split = warp % SPLITS, count = uniform(job_count);
    int first = warp < TEAMS * SPLITS ? warp / SPLITS : count;
    Burst bursts[2] = {};
    load(first, count, split, bursts[0]);
    if (BAND_TAIL_BYTES) fetch_tails(count);
    fetch_rows<PIECES>(rows, find_rows(), row_count);

#pragma unroll 1
    while (first < count) {
#pragma unroll
      for (int i = 0; i < 2 && first < count; i++, first += BURST * TEAMS) {
        // The vote comes before the next loads. ptxas gives both bursts one scoreboard, so after
        // them it would wait for those too.
        const bool is_rare = has_rare_scales(bursts[i]);
        load(first + BURST * TEAMS, count, split, bursts[1 - i]);
        if (__builtin_expect(is_rare, 0))
          multiply_any_scales(first, count, split);
        else
          multiply_burst(first, count, split, bursts[i]);
      }
    }
    __syncthreads();
  }

  // Both tokens' results for a row in the tile's upper half, then for the one below it.
  DEVICE float4 result(int job, int row) const {
    float4 sum = {};
#pragma unroll
    for (const auto& of_split : parts[job]) {
      const float4 part = of_split[row];
      sum.x += part.x, sum.y += part.y, sum.z += part.z, sum.w += part.w;
    }
    if constexpr (FP8) {
      const uint8_t* tops = tails[job].tops[row];
      const float upper = Fp8::row_factor(tops[0]), lower = Fp8::row_factor(tops[1]);
      const float first = rows[jobs[job].rows[0]].scale, second = rows[jobs[job].rows[1]].scale;
      sum = {sum.x * upper * first, sum.y * upper * second, sum.z * lower * first,
             sum.w * lower * second};
    }
    if constexpr (HAS_BIAS) {
      const float2 bias = tails[job].biases[row];
      sum.x += bias.x, sum.y += bias.x, sum.z += bias.y, sum.w += bias.y;
    }
    return sum;
  }

 private:
  DEVICE static StoredBand band_of(const Job& job) {
    return {job.band, Matrix::tiles_in(job.tile / BAND_TILES)};
  }

  // Past the matrix's edge, the weights and the rows are both zero.
  DEVICE static Encoded read(const Job& job, int split, int index) {
    const int first = split * STEP;
    if (Matrix::CHUNKS % STEP != 0 && first + index >= Matrix::CHUNKS) return {};
    // If all chunks are paired, the distance to the scales depends only on a chunk's parity. So a
    // step's scales need only two addresses.
    const int alike = first + (Matrix::CHUNKS % 2 ? index : index % 2);
    const int to_scales = chunk_with_scales(alike, Matrix::CHUNKS) - alike;
    return band_of(job).from(first).load(index, job.tile % BAND_TILES, to_scales);
  }

  DEVICE void load(int first, int count, int split, Burst& to) const {
#pragma unroll
    for (int step = 0; step < BURST && first + step * TEAMS < count; step++) {
      const Job job = jobs[first + step * TEAMS];
#pragma unroll
      for (int i = 0; i < STEP; i++) to[step][i] = read(job, split, i);
    }
  }

  // A thread takes each piece: the tops, then four of biases.
  DEVICE void fetch_tails(int count) {
    constexpr int PIECES = sizeof(TileTail) / PIECE_BYTES;
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < count * PIECES; i += THREADS) {
      const int piece = i % PIECES, tile = jobs[i / PIECES].tile % BAND_TILES;
      const uint4* tail = band_of(jobs[i / PIECES]).codes(Matrix::CHUNKS);
      const uint4* biases = tail + ROW_TOPS_BYTES / PIECE_BYTES + tile * (PIECES - 1);
      if (piece == 0 ? FP8 : HAS_BIAS)
        cp_async_16(shared_address(tails) + i * PIECE_BYTES,
                    piece == 0 ? tail + tile : biases + piece - 1, true);
    }
  }

  DEVICE static bool has_rare_scales(const Burst& burst) {
    uint32_t flags = 0;
#pragma unroll
    for (int i = 0; i < BURST * STEP; i++)
      flags |= Format::rare_flags(burst[i / STEP][i % STEP].scales);
    return __any_sync(ALL_LANES, flags & RARE_BITS);
  }

  DEVICE void multiply_burst(int first, int count, int split, const Burst& burst) {
#pragma unroll
    for (int step = 0; step < BURST && first + step * TEAMS < count; step++) {
      const int job = first + step * TEAMS;
      float acc[4] = {};
#pragma unroll
      for (int i = 0; i < STEP; i++)
        own_row(job).for_slices(split * STEP + i, [&](int slice, uint2 tokens) {
          Fragment fragment;
          Format::decode(burst[step][i], slice, fragment);
          Format::mma(acc, fragment, tokens);
        });
      store_part(job, split, acc);
    }
  }

  // It reads the weights again, so that its loops need no unrolling.
  DEVICE void multiply_any_scales(int first, int count, int split) {
#pragma unroll 1
    for (int job = first; job < min(count, first + BURST * TEAMS); job += TEAMS) {
      float acc[4] = {};
#pragma unroll 1
      for (int i = 0; i < STEP; i++) {
        const Encoded encoded = read(jobs[job], split, i);
        own_row(job).for_slices(split * STEP + i, [&](int slice, uint2 tokens) {
          Format::AnySlice(encoded, slice).multiply(acc, tokens);
        });
      }
      store_part(job, split, acc);
    }
  }

  // The MMA's other six columns repeat the two tokens.
  DEVICE const auto& own_row(int job) const {
    return rows[jobs[job].rows[lane_index() % GEMV_TOKENS]];
  }

  DEVICE void store_part(int job, int split, const float (&acc)[4]) {
    if (lane_index() % 4 == 0)
      parts[job][split][lane_index() / 4] = {acc[0], acc[1], acc[2], acc[3]};
  }
};
