// The layout of packed weights, and the padding of inputs, which all recipes share.
#pragma once

#include "norm.h"
#include "rotation.h"

namespace glisk {
namespace {

constexpr int kBlockCodeBytes = kBlock * kPanel / 2;

// Returns the bits of a weight that has a scale for its whole row, or 0 for other recipes.
GLISK_INLINE int weight_bits(Recipe recipe) {
  switch (recipe) {
    case Recipe::W8A14:
    case Recipe::W8A8:
      return 8;
    case Recipe::W6A8:
      return 6;
    case Recipe::W5A8:
      return 5;
    default:
      return 0;
  }
}

// The layout of packed weights: the panels; a scale and a bias for each column; the compensation,
// which is the first value of each sum and cancels kZeroPoint; and the `factors` and
// `hartley_entries` that `rotate_row` needs for a token.
struct Packing {
  int depth;  // The inputs, padded to whole groups.
  int panels;
  int bits;             // As `weight_bits` gives them. Unless they are 0, the rows are rotated.
  int group_bytes = 0;  // Of a file's codes: see w4_packing.h.
  size_t panel_bytes;
  size_t scales, biases, compensation, factors, hartley_entries;  // Offsets in bytes.
  size_t bytes;

  explicit Packing(const Weights& w) {
    depth = round_up(w.inputs, kGroup);
    panels = ceil_div(w.outputs, kPanel) * (w.gated ? 2 : 1);
    bits = weight_bits(w.recipe);
    if (bits) {
      panel_bytes = size_t(depth) * kPanel * bits / 8;
    } else if (w.recipe == Recipe::Float) {
      panel_bytes = size_t(depth) * kStepBytes;
    } else {
      group_bytes = 2 * kBlockCodeBytes + kStepBytes * w.code_factors();
      panel_bytes = size_t(depth / kGroup) * group_bytes;
    }
    size_t word_per_column = size_t(panels) * kStepBytes;
    scales = panels * panel_bytes;
    biases = scales + word_per_column;
    compensation = biases + word_per_column;
    factors = compensation + (bits ? word_per_column : 0);
    hartley_entries = factors + (bits ? kWordBytes * depth : 0);
    bytes = hartley_entries + (bits ? kWordBytes * depth / kGroup : 0);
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

// Returns the largest magnitude in a rotated row. Rotation spreads any NaN, so the result is NaN.
float abs_max(const float* x, int depth) {
  vf maxima[4] = {splat(kTiny), splat(kTiny), splat(kTiny), splat(kTiny)};
  for (int at = 0; at < depth; at += 4 * kLanes) {
    GLISK_UNROLL
    for (int i = 0; i < 4; i++) {
      maxima[i] = vmax(maxima[i], vabs(load(x + at + i * kLanes)));
    }
  }
  return max_lanes(vmax(vmax(maxima[0], maxima[1]), vmax(maxima[2], maxima[3])));
}

}  // namespace
}  // namespace glisk
