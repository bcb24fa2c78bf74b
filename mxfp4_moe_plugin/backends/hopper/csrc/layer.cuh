// What every kernel knows of a call: its arguments, the routing, the activation and the output.
#pragma once
#include "decode_bf16.cuh"
#include "decode_fp8.cuh"
#include "ptx/convert.cuh"

template <bool IS_FP8>
struct FormatOf {
  using Type = Bf16;
};
template <>
struct FormatOf<true> {
  using Type = Fp8;
};
using Format = FormatOf<FP8>::Type;  // of the tensor cores' inputs

constexpr uint32_t RARE_BITS = 0x80808080;

// Token rows enter shared memory in lines. One MMA takes a slice of a line.
constexpr int LINE_BYTES = 128;
constexpr int LINE_PIECES = LINE_BYTES / PIECE_BYTES;
constexpr int LINE_CHUNKS = LINE_BYTES / Format::BYTES / CHUNK_COLUMNS;
constexpr int SLICE_PIECES = 2;
constexpr int LINE_SLICES = LINE_PIECES / SLICE_PIECES;

// In a row of bf16. The intermediate is padded with zeros to whole chunks.
constexpr int HIDDEN_PIECES = HIDDEN / PIECE_COLUMNS;
constexpr int INTERMEDIATE_PIECES = Down::CHUNKS * CHUNK_PIECES;

// Of a row of x as stage 1 reads it. Rounding to FP8 pads it too.
constexpr int INPUT_BYTES = FP8 ? GateUp::CHUNKS * CHUNK_COLUMNS : HIDDEN * Bf16::BYTES;

// A pair is one of a token's `top_k` slots. launcher.py mirrors this struct, and
// generated/mirrors.cuh checks that the two agree.
struct KernelArgs {
  const uint4* x;  // bf16 [tokens, HIDDEN]
  const float* topk_weights;
  const int* topk_ids;    // two words each if 64-bit
  const int* expert_map;  // or null
  const GateUp* w13;
  const Down* w2;
  void* out;
  int tokens, top_k;
  int routed_slots;     // top_k, or one fewer: the last slot is then the last expert,
  float shared_weight;  // at this weight
  int global_experts;
  int ids_are_64_bit;
  int output_type;  // OUTPUT_BF16, OUTPUT_FP16 or OUTPUT_FP32

  DEVICE int pairs() const { return tokens * top_k; }

  // The pair's place in `topk_ids` and `topk_weights`, or -1 for the shared expert's slot.
  DEVICE int routed_index(int pair) const {
    if (routed_slots == top_k) return pair;
    const int token = uint32_t(pair) / top_k;
    return pair - token * top_k < routed_slots ? pair - token : -1;
  }

  DEVICE float weight(int pair) const {
    const int index = routed_index(pair);
    return index < 0 ? shared_weight : topk_weights[index];
  }

  // Replaces each pair by its local expert: -1 for padding, for another rank's expert and for an
  // id out of range. Each loop is free of branches, so that its loads are in flight together.
  template <int COUNT>
  DEVICE void to_local_experts(int (&pairs)[COUNT]) const {
    int indices[COUNT], high_words[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; i++) indices[i] = routed_index(pairs[i]);
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      const int* id = topk_ids + (max(indices[i], 0) << ids_are_64_bit);
      pairs[i] = id[0], high_words[i] = id[ids_are_64_bit] & -ids_are_64_bit;
    }
#pragma unroll
    for (int i = 0; i < COUNT; i++)
      if (high_words[i] || uint32_t(pairs[i]) >= (expert_map ? global_experts : EXPERTS))
        pairs[i] = -1;
    if (expert_map) {
      int mapped[COUNT];
#pragma unroll
      for (int i = 0; i < COUNT; i++) mapped[i] = expert_map[max(pairs[i], 0)];
#pragma unroll
      for (int i = 0; i < COUNT; i++)
        pairs[i] = pairs[i] >= 0 && uint32_t(mapped[i]) < EXPERTS ? mapped[i] : -1;
    }
#pragma unroll
    for (int i = 0; i < COUNT; i++)
      if (indices[i] < 0) pairs[i] = EXPERTS - 1;
  }

  DEVICE int local_expert(int pair) const {
    int one[] = {pair};
    to_local_experts(one);
    return one[0];
  }

  template <int COUNT>
  DEVICE void store_output(int token, int column, const float (&values)[COUNT]) const {
    struct alignas(2 * COUNT) Halves {
      uint32_t pairs[COUNT / 2];
    } halves;
    const size_t index = size_t(token) * HIDDEN + column;
    if (output_type == OUTPUT_FP32) {
#pragma unroll
      for (int i = 0; i < COUNT; i++) static_cast<float*>(out)[index + i] = values[i];
      return;
    }
#pragma unroll
    for (int i = 0; i < COUNT / 2; i++)
      halves.pairs[i] = output_type == OUTPUT_BF16 ? pack_bf16(values[2 * i], values[2 * i + 1])
                                                   : pack_fp16(values[2 * i], values[2 * i + 1]);
    static_cast<Halves*>(out)[index / COUNT] = halves;
  }
};

DEVICE float soft_clamp(float x, float limit) { return limit * fast_tanh(x * (1 / limit)); }

// All kinds of activation.py in one formula. A constant of 0 switches its part off.
DEVICE float activate(float gate, float up) {
  if (CLAMPS_SILU) gate *= fast_sigmoid(gate);
  if (LIMIT > 0) {  // unlike fminf, these keep a NaN
    gate = gate > LIMIT ? LIMIT : gate;
    up = fabsf(up) > LIMIT ? copysignf(LIMIT, up) : up;
  }
  if (CLAMPS_SILU) return gate * up;
  const float sigmoid = fast_sigmoid(SIGMOID_SLOPE * gate);
  if (GATE_SOFT_LIMIT > 0) gate = soft_clamp(gate, GATE_SOFT_LIMIT);
  if (UP_SOFT_LIMIT > 0) up = soft_clamp(up, UP_SOFT_LIMIT);
  return gate * sigmoid * (UP_OFFSET == 0 ? up : up + UP_OFFSET);
}
