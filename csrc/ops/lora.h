// LoRA, in two passes around a linear layer's own matmul, named as in vLLM: shrink projects each
// row onto the ranks, and expand projects those onto a strip's columns and adds them to its biases.
//
// Decoding one stream is bound by memory, so the factors are bfloat16 unless the model is float32.
#pragma once

#include "packing.h"

namespace glisk {
namespace {

constexpr int kGroupPairs = kRankGroup / 2;

// The values of two ranks, for some of a step's kPanel inputs or columns.
struct RankPair {
  vf even, odd;
};

template <bool Exact>
GLISK_INLINE RankPair read_pair(const char* steps, size_t step, int vector) {
  if constexpr (Exact) {
    const char* at = steps + step * 2 * kStepBytes + vector * sizeof(vf);
    return {load(at), load(at + kStepBytes)};
  } else {
    const vu words = load<vu>(steps + step * kStepBytes + vector * sizeof(vu));
    return {vf(words << 16), vf(words & 0xffff0000)};
  }
}

// Writes kRankGroup of a padded row's projections.
template <bool Exact>
void shrink_group(const LoraFactors& factors, const float* x, int steps, int group, float* to) {
  RankPair sums[kGroupPairs] = {};
  for (int step = 0; step < steps; step++) {
    for (int vector = 0; vector < kPanelVectors; vector++) {
      const vf inputs = load(x + step * kPanel + vector * kLanes);
      GLISK_UNROLL
      for (int pair = 0; pair < kGroupPairs; pair++) {
        const size_t at = size_t(group * kGroupPairs + pair) * steps + step;
        const RankPair weights = read_pair<Exact>(factors.down, at, vector);
        sums[pair].even = fmadd(inputs, weights.even, sums[pair].even);
        sums[pair].odd = fmadd(inputs, weights.odd, sums[pair].odd);
      }
    }
  }
  for (int pair = 0; pair < kGroupPairs; pair++) {
    to[group * kRankGroup + 2 * pair] = sum_lanes(sums[pair].even);
    to[group * kRankGroup + 2 * pair + 1] = sum_lanes(sums[pair].odd);
  }
}

// Fills `projected` for each row that has an adapter. With few rows, threads share each one.
void lora_shrink(Pool& pool, const LinearCall& call) {
  const int steps = ceil_div(call.x.columns, kPanel);
  const int depth = steps * kPanel;
  const int shares = ceil_div(thread_count(pool), call.x.rows);
  float* scratch = thread_floats(pool, depth);
  parallel_for(pool, call.x.rows * shares, [&](int task, int thread) {
    const int row = task / shares;
    const LoraRow& lora = call.lora[row];
    if (!lora.factors) {
      return;
    }
    const LoraFactors& factors = *lora.factors;
    float* own = scratch + size_t(thread) * depth;
    const float* x = padded(call.x.row(row), call.x.columns, depth, call.norm, own);
    const auto shrink = factors.exact ? shrink_group<true> : shrink_group<false>;
    for (int group = task % shares; group < factors.rank / kRankGroup; group += shares) {
      shrink(factors, x, steps, group, lora.projected);
    }
  });
}

template <bool Exact>
void lora_expand(const LoraRow& lora, const float* biases, int first, int panels, float* to) {
  const LoraFactors& factors = *lora.factors;
  for (int panel = 0; panel < panels; panel++) {
    const float* projected = lora.projected + 2 * factors.first_pairs[first + panel];
    for (int vector = 0; vector < kPanelVectors; vector++) {
      const int column = panel * kPanel + vector * kLanes;
      RankPair sums{load(biases + column), vf{}};
      for (int pair = 0; pair < factors.pairs; pair++) {
        const size_t at = size_t(first + panel) * factors.pairs + pair;
        const RankPair weights = read_pair<Exact>(factors.up, at, vector);
        sums.even = fmadd(splat(projected[2 * pair]), weights.even, sums.even);
        sums.odd = fmadd(splat(projected[2 * pair + 1]), weights.odd, sums.odd);
      }
      store(to + column, sums.even + sums.odd);
    }
  }
}

// Returns a row's biases for these panels: the layer's own, or in `scratch` those plus its
// adapter's addition.
GLISK_INLINE const float* row_biases(const LinearCall& call, int row, const float* biases,
                                     int first, int panels, float* scratch) {
  if (!call.lora || !call.lora[row].factors) {
    return biases;
  }
  const LoraRow& lora = call.lora[row];
  (lora.factors->exact ? lora_expand<true> : lora_expand<false>)(lora, biases, first, panels,
                                                                 scratch);
  return scratch;
}

}  // namespace
}  // namespace glisk
