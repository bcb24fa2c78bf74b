// Chooses each token's experts from its logits. A warp takes a token; ties go to the lowest id.
#include "ptx/convert.cuh"
#include "ptx/sync.cuh"
#include "generated/constants.cuh"

// router.py mirrors this struct, and generated/mirrors.cuh checks that the two agree.
struct TopKArgs {
  const void* logits;      // [tokens, EXPERTS]
  const float* bias;       // [EXPERTS], with HAS_BIAS
  const bool* is_padding;  // [tokens], or null
  float* weights;          // [tokens, TOP_K]
  int* ids;
  long long row_stride;  // of `logits`
  int tokens;
};

#include "generated/mirrors.cuh"

// Neighbouring lanes hold a group, and each lane a run of its experts.
constexpr int GROUP_EXPERTS = EXPERTS / GROUPS, GROUP_LANES = WARP / GROUPS;
constexpr int LANE_EXPERTS = ceil_div(GROUP_EXPERTS, GROUP_LANES);
static_assert(EXPERTS % GROUPS == 0 && WARP % GROUPS == 0, "groups share the lanes evenly");
static_assert(TOP_K <= WARP && TOP_K <= KEPT_GROUPS * GROUP_EXPERTS, "a lane keeps each winner");
static_assert(SIGMOID || (!HAS_BIAS && GROUPS == 1), "softmax is ranked by its logits");

#define LOWEST __int_as_float(0xFF800000)  // minus infinity

// Orders as `value` does, with NaN last. It is never 0, which marks an expert as out of the race.
DEVICE uint32_t key_of(float value) {
  const int bits = __float_as_int(fmaxf(value, LOWEST));
  return bits ^ (bits >> 31 | 0x80000000);
}

DEVICE float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

DEVICE float warp_sum(float value) {
#pragma unroll
  for (int step = 1; step < WARP; step *= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
  return value;
}

DEVICE bool is_group_kept(const float (&scores)[LANE_EXPERTS]) {
  float best = LOWEST, second = LOWEST;
  const auto take = [&](float score) {
    second = fmaxf(second, fminf(best, score)), best = fmaxf(best, score);
  };
#pragma unroll
  for (const float score : scores) take(fmaxf(score, LOWEST));
#pragma unroll
  for (int step = 1; step < GROUP_LANES; step *= 2) {
    const float other_best = __shfl_xor_sync(ALL_LANES, best, step);
    second = fmaxf(second, __shfl_xor_sync(ALL_LANES, second, step));
    take(other_best);
  }
  const uint32_t own = key_of(best + second);
  int ahead = 0;
#pragma unroll
  for (int group = 0; group < GROUPS; group++) {
    const uint32_t other = __shfl_sync(ALL_LANES, own, group * GROUP_LANES);
    ahead += other > own || (other == own && group < lane_index() / GROUP_LANES);
  }
  return ahead < KEPT_GROUPS;
}

// Lane k gets the kth best expert. `first` is the one that this lane's first key stands for.
DEVICE int take_winners(uint32_t (&keys)[LANE_EXPERTS], int first) {
  int winner = 0;
#pragma unroll 1
  for (int slot = 0; slot < TOP_K; slot++) {
    uint32_t own = 0;
#pragma unroll
    for (const uint32_t key : keys) own = max(own, key);
    const uint32_t best = __reduce_max_sync(ALL_LANES, own);
    int index = 0;
#pragma unroll
    for (int i = LANE_EXPERTS - 1; i >= 0; i--) index = keys[i] == own ? i : index;
    const int expert = __reduce_min_sync(ALL_LANES, own == best ? first + index : EXPERTS);
#pragma unroll
    for (int i = 0; i < LANE_EXPERTS; i++) keys[i] = first + i == expert ? 0 : keys[i];
    if (slot == lane_index()) winner = expert;
  }
  return winner;
}

template <class Stored, class Widen>
DEVICE void choose_experts(const TopKArgs& args, Widen widen) {
  pdl_launch_and_wait();
  const int token = blockIdx.x * TOKENS_PER_BLOCK + warp_index(), lane = lane_index();
  if (token >= args.tokens) return;
  const Stored* logits = static_cast<const Stored*>(args.logits) + token * args.row_stride;
  const bool is_padding = args.is_padding && args.is_padding[token];

  const int in_group = lane % GROUP_LANES * LANE_EXPERTS;
  const int first = lane / GROUP_LANES * GROUP_EXPERTS + in_group;
  const auto exists = [&](int i) {
    return GROUP_EXPERTS % GROUP_LANES == 0 || in_group + i < GROUP_EXPERTS;
  };
  float scores[LANE_EXPERTS];
#pragma unroll
  for (int i = 0; i < LANE_EXPERTS; i++) {
    const int expert = exists(i) ? first + i : 0;  // no branch, so that the loads overlap
    const float logit = widen(logits[expert]), bias = HAS_BIAS ? args.bias[expert] : 0;
    scores[i] = !exists(i) ? LOWEST : SIGMOID ? sigmoid(logit) + bias : logit;
  }
  const bool is_kept = KEPT_GROUPS == GROUPS || is_group_kept(scores);
  uint32_t keys[LANE_EXPERTS];
#pragma unroll
  for (int i = 0; i < LANE_EXPERTS; i++) keys[i] = is_kept && exists(i) ? key_of(scores[i]) : 0;
  const int expert = take_winners(keys, first);

  const float logit = widen(logits[expert]), top = __shfl_sync(ALL_LANES, logit, 0);
  float weight = lane >= TOP_K ? 0 : SIGMOID ? sigmoid(logit) : __expf(logit - top);
  if constexpr (RENORMALIZE) {
    weight = __fdividef(weight, warp_sum(weight) + 1e-20f);  // every sigmoid may have underflowed
  } else if constexpr (!SIGMOID) {
    float sum = 0;
#pragma unroll
    for (const float score : scores) sum += __expf(score - top);
    weight = __fdividef(weight, warp_sum(sum));
  }
  if (lane < TOP_K) {
    args.weights[token * TOP_K + lane] = is_padding ? 0 : weight * SCALE;
    args.ids[token * TOP_K + lane] = is_padding ? -1 : expert;
  }
}

#define DEFINE_TOP_K(name, Stored, widened)                            \
  extern "C" __global__ void __launch_bounds__(TOKENS_PER_BLOCK* WARP) \
      name(const __grid_constant__ TopKArgs args) {                    \
    choose_experts<Stored>(args, [](Stored x) { return widened; });    \
  }
DEFINE_TOP_K(top_k_bf16, uint16_t, unpack_bf16(x).x)
DEFINE_TOP_K(top_k_fp16, uint16_t, unpack_fp16(x))
DEFINE_TOP_K(top_k_fp32, float, x)
