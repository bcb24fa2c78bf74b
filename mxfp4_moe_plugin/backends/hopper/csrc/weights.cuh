// The weight layout that layouts/hopper.py writes.
#pragma once
#include "generated/constants.cuh"
#include "ptx/common.cuh"

static_assert(HIDDEN % 32 == 0 && INTERMEDIATE % 32 == 0, "sizes are whole MXFP4 blocks");

// A tile is one warp's part of a band: eight upper rows and eight lower.
constexpr int BAND_TILES = BAND_ROWS / TILE_ROWS;
static_assert(TILE_ROWS == 16 && CHUNK_COLUMNS == 64, "the decoders know only this fragment order");

constexpr int CHUNK_PIECES = CHUNK_COLUMNS / PIECE_COLUMNS;  // of a row in bf16

// One thread's part of a chunk, with the scales of `chunk_with_scales`.
struct Encoded {
  uint4 codes;
  uint32_t scales;  // bytes: the upper row's two blocks, then the lower row's two
};

// Which of `chunks` has the scales for a thread's codes in `chunk`. See decode_fp8.cuh.
DEVICE int chunk_with_scales(int chunk, int chunks) {
  return FP8 ? min(chunk & ~1 | lane_index() % 2, chunks - 1) : chunk;
}

struct Chunk {
  uint4 codes[BAND_TILES][WARP];
  uint32_t scales[BAND_TILES][WARP / 4];
};
static_assert(sizeof(Chunk) == CHUNK_BYTES, "layouts/hopper.py writes chunks of this size");

// With FP8 a band ends with each row's largest scale byte, and its chunks hold the distance to it.
using RowTops = uint8_t[BAND_TILES][WARP / 4][2];
constexpr int ROW_TOPS_BYTES = FP8 ? sizeof(RowTops) : 0;

// Any biases follow: those of a thread's upper and lower row.
using RowBiases = float2[BAND_TILES][WARP / 4];
constexpr int BAND_TAIL_BYTES = ROW_TOPS_BYTES + (HAS_BIAS ? sizeof(RowBiases) : 0);

DEVICE float2 biases_in(const void* tail, int tile) {
  const uint8_t* start = static_cast<const uint8_t*>(tail) + ROW_TOPS_BYTES;
  return reinterpret_cast<const RowBiases&>(*start)[tile][lane_index() / 4];
}

// Some of a band's chunks in shared memory. If they are its last, its tail follows them.
template <int CHUNKS>
struct alignas(16) Band {
  uint8_t bytes[CHUNKS * sizeof(Chunk) + BAND_TAIL_BYTES];

  DEVICE Chunk& operator[](int chunk) { return reinterpret_cast<Chunk*>(bytes)[chunk]; }

  // A chunk past `chunks` meets tokens that are zero, so any finite weights will do.
  DEVICE Encoded read(int chunk, int chunks, int tile) {
    const int existing = chunk < chunks ? chunk : 0;
    return {
        (*this)[existing].codes[tile][lane_index()],
        (*this)[FP8 ? chunk_with_scales(chunk, chunks) : existing].scales[tile][lane_index() / 4]};
  }

  DEVICE const RowTops& tops_after(int chunks) {
    return reinterpret_cast<const RowTops&>((*this)[chunks]);
  }
  DEVICE float2 biases_after(int chunks, int tile) { return biases_in(&(*this)[chunks], tile); }
};

constexpr int TILE_BYTES = sizeof(Chunk) / BAND_TILES;  // of codes and scales, in one chunk

// A band in global memory. Its chunks are `Chunk`s of only `tiles` tiles.
struct StoredBand {
  const uint8_t* start;
  int tiles;

  // Past the last chunk, this is the tail.
  DEVICE const uint4* codes(int chunk) const {
    return reinterpret_cast<const uint4*>(start + chunk * tiles * TILE_BYTES);
  }
  DEVICE const uint32_t* scales(int chunk) const { return &codes(chunk)[tiles * WARP].x; }
  DEVICE StoredBand from(int chunk) const { return {start + chunk * tiles * TILE_BYTES, tiles}; }

  // The scales are those of chunk `chunk + to_scales`.
  DEVICE Encoded load(int chunk, int tile, int to_scales = 0) const {
    return {__ldcs(codes(chunk) + tile * WARP + lane_index()),
            __ldcs(from(to_scales).scales(chunk) + tile * (WARP / 4) + lane_index() / 4)};
  }
};

// One expert's matrix. Its last band is short unless its tiles fill it.
template <int ROWS, int COLUMNS>
struct alignas(16) Matrix {
  static constexpr int TILES = ROWS / TILE_ROWS, BANDS = ceil_div(ROWS, BAND_ROWS);
  static constexpr int CHUNKS = ceil_div(COLUMNS, CHUNK_COLUMNS);
  static constexpr bool HAS_SHORT_BAND = TILES % BAND_TILES != 0;
  uint8_t bytes[TILES * CHUNKS * TILE_BYTES + BANDS * BAND_TAIL_BYTES];

  DEVICE static int tiles_in(int band) {
    return HAS_SHORT_BAND && band == BANDS - 1 ? TILES % BAND_TILES : BAND_TILES;
  }
  DEVICE StoredBand band(int index) const {
    return {bytes + index * sizeof(Band<CHUNKS>), tiles_in(index)};
  }
};

// Stage 2 reads the intermediate in whole chunks, so rows of zeros make its padding.
using GateUp = Matrix<ceil_div(2 * INTERMEDIATE, BAND_ROWS) * BAND_ROWS, HIDDEN>;
using Down = Matrix<HIDDEN, INTERMEDIATE>;

// The A operand of one MMA instruction: a tile's rows by one slice of a chunk's columns.
using Fragment = uint32_t[4];

// Without a branch, since `index` need not be a constant.
DEVICE uint32_t word_of(const uint4& words, int index) {
  const uint32_t even = index & 2 ? words.z : words.x, odd = index & 2 ? words.w : words.y;
  return index & 1 ? odd : even;
}
