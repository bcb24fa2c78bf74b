// What every kernel knows of a call: its arguments, the routing, the activation and the output.
#pragma once
#include "decode_bf16.cuh"
#include "decode_fp8.cuh"

template <bool IS_FP8> struct FormatOf { using Type = Bf16; };
template <> struct FormatOf<true> { using Type = Fp8; };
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
constexpr int INTERMEDIATE_PIECES = Down::CHUNKS * CHUNK_COLUMNS / PIECE_COLUMNS;

enum OutputType { BF16, FP16, FP32 };

// A pair is one of a token's `top_k` slots. arguments.py mirrors this struct.
struct Call {
  const uint4* x;  // bf16 [tokens, HIDDEN]
  const float* topk_weights;
  const void* topk_ids;
  const int* expert_map;  // or null
  const GateUp* w13;
  const Down* w2;
  void* out;
  int tokens, top_k;
  int routed_slots;     // top_k, or one fewer: the last slot is then the last expert,
  float shared_weight;  // at this weight
  int global_experts;
  int ids_are_64_bit;
  OutputType output_type;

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

  // -1 for padding, for another rank's expert and for an id out of range.
  DEVICE int local_expert(int pair) const {
    const int index = routed_index(pair);
    if (index < 0) return EXPERTS - 1;
    long long id = ids_are_64_bit ? static_cast<const long long*>(topk_ids)[index]
                                  : static_cast<const int*>(topk_ids)[index];
    if (expert_map) id = 0 <= id && id < global_experts ? expert_map[id] : -1;
    return 0 <= id && id < EXPERTS ? id : -1;
  }

  template <int COUNT>
  DEVICE void store_output(int token, int column, const float (&values)[COUNT]) const {
    struct alignas(2 * COUNT) Halves { uint32_t pairs[COUNT / 2]; } halves;
    const size_t index = size_t(token) * HIDDEN + column;
    if (output_type == FP32) {
#pragma unroll
      for (int i = 0; i < COUNT; i++) static_cast<float*>(out)[index + i] = values[i];
      return;
    }
#pragma unroll
    for (int i = 0; i < COUNT / 2; i++)
      halves.pairs[i] = output_type == BF16 ? pack_bf16(values[2 * i], values[2 * i + 1])
                                            : pack_fp16(values[2 * i], values[2 * i + 1]);
    static_cast<Halves*>(out)[index / COUNT] = halves;
  }
};

DEVICE float soft_clamp(float x, float limit) { return limit * fast_tanh(x * (1 / limit)); }

// All kinds of activation.py in one formula. A constant of 0 switches its part off.
DEVICE float activate(float gate, float up) {
  if (LIMIT > 0) {  // unlike fminf, these keep a NaN
    gate = gate > LIMIT ? LIMIT : gate;
    up = fabsf(up) > LIMIT ? copysignf(LIMIT, up) : up;
  }
  const float sigmoid = __fdividef(1, 1 + __expf(-SIGMOID_SLOPE * gate));
  if (GATE_SOFT_LIMIT > 0) gate = soft_clamp(gate, GATE_SOFT_LIMIT);
  if (UP_SOFT_LIMIT > 0) up = soft_clamp(up, UP_SOFT_LIMIT);
  return gate * sigmoid * (UP_OFFSET == 0 ? up : up + UP_OFFSET);
}
