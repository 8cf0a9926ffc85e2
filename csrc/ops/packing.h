// The layout of packed weights, and the padding of inputs, which all recipes share.
#pragma once

#include "norm.h"
#include "rotation.h"

namespace glisk {
namespace {

constexpr int kBlockCodeBytes = kBlock * kPanel / 2;

// The layout of packed weights: the panels; a scale and a bias for each column; the compensation,
// which is the first value of each sum and cancels kZeroPoint; and the `factors` and
// `hartley_entries` that `rotate_row` needs for a token. W4A8 has `factors` alone: its balance.
struct Packing {
  int depth;  // The inputs, padded to whole groups.
  int panels;
  int interleave = 0;   // 8-bit weights of one column that are neighbours in memory.
  int sum_groups = 0;   // Compensations per column.
  int group_bytes = 0;  // Of four-bit weights: see w4_packing.h.
  size_t panel_bytes;
  size_t scales, biases, compensation, factors, hartley_entries;  // Offsets in bytes.
  size_t bytes;

  explicit Packing(const Weights& w) {
    depth = round_up(w.inputs, kGroup);
    panels = ceil_div(w.outputs, kPanel) * (w.gated ? 2 : 1);
    panel_bytes = size_t(depth) * kPanel;
    if (w.recipe == Recipe::Float) {
      panel_bytes *= kWordBytes;
    } else if (w.recipe == Recipe::W8A14) {
      interleave = 2;
    } else if (w.recipe == Recipe::W8A8) {
      interleave = kInterleave;
      sum_groups = kShortSums ? depth / kGroup : 1;
    } else {
      group_bytes =
          2 * kBlockCodeBytes + kStepBytes * (w.recipe == Recipe::CodesWithMinimums ? 2 : 1);
      panel_bytes = size_t(depth / kGroup) * group_bytes;
    }
    size_t word_per_column = size_t(panels) * kStepBytes;
    scales = panels * panel_bytes;
    biases = scales + word_per_column;
    compensation = biases + word_per_column;
    factors = compensation + sum_groups * word_per_column;
    hartley_entries = factors + (interleave || w.recipe == Recipe::W4A8 ? kWordBytes * depth : 0);
    bytes = hartley_entries + (interleave ? kWordBytes * depth / kGroup : 0);
  }
};

// Returns the floats at this offset of packed weights.
GLISK_INLINE float* floats_at(const Weights& w, size_t offset) {
  return reinterpret_cast<float*>(w.data + offset);
}

// Returns x, normed and padded with zeros to `depth`: in `scratch` unless it can be used as it is.
const float* padded(const float* x, int n, int depth, const Norm& norm, float* scratch) {
  if (norm.weight) {
    normalise(x, n, norm, scratch);
  } else if (n < depth) {
    copy_floats(scratch, x, n);
  } else {
    return x;
  }
  for (int i = n; i < depth; i++) {
    scratch[i] = 0;
  }
  return scratch;
}

// Writes x times the factors to `to`, which may be x.
GLISK_INLINE float* balanced(const float* x, const float* factors, int depth, float* to) {
  for (int i = 0; i < depth; i += kLanes) {
    store(to + i, load(x + i) * load(factors + i));
  }
  return to;
}

}  // namespace
}  // namespace glisk
