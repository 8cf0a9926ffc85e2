// What the recipes share: the layout of packed weights, and the rotation of their inputs.
#pragma once

#include "norm.h"

namespace glisk {
namespace {

constexpr int kGroup = 64;
constexpr int kBlockCodeBytes = kBlock * kPanel / 2;

// Where everything is in packed weights: the panels; a scale and a bias for each column; and
// `starts`, the first value of each sum, which cancels kByteOffset.
struct Packing {
  int depth;  // The inputs, padded to whole groups.
  int panels;
  int per_word;          // Weights of one column that are neighbours in memory.
  int start_groups = 0;  // How many times a column's sum starts anew.
  int group_bytes = 0;   // Of four-bit weights: see nibbles.h.
  size_t panel_bytes;
  size_t scales, biases, starts;  // Offsets in bytes.
  size_t bytes;

  explicit Packing(const Weights& w) {
    depth = round_up(w.inputs, kGroup);
    panels = ceil_div(w.outputs, kPanel) * (w.gated ? 2 : 1);
    per_word = 4;
    panel_bytes = size_t(depth) * kPanel;
    if (w.recipe == Recipe::Float) {
      per_word = 1;
      panel_bytes *= 4;
    } else if (w.recipe >= Recipe::Nibbles) {
      group_bytes =
          2 * kBlockCodeBytes + 4 * kPanel * (w.recipe == Recipe::CodesWithMinimums ? 2 : 1);
      panel_bytes = size_t(depth / kGroup) * group_bytes;
    } else if (!kShortSums) {
      start_groups = 1;
    } else if (w.recipe == Recipe::Wide) {
      per_word = 2;
    } else {
      start_groups = depth / kGroup;
    }
    size_t word_per_column = size_t(panels) * kPanel * 4;
    scales = panels * panel_bytes;
    biases = scales + word_per_column;
    starts = biases + word_per_column;
    bytes = starts + start_groups * word_per_column;
  }
};

// Without the signs, a constant offset, as after GELU, would pile up in one output.
struct Signs {
  float values[kGroup];
  constexpr Signs() : values() {
    for (int i = 0; i < kGroup; i++) {
      values[i] = (0x9e3779b97f4a7c15ull >> i & 1) ? -0.125f : 0.125f;
    }
  }
};
constexpr Signs kSigns;

// Applies the Hadamard matrix across one vector's lanes.
template <int Bit = 1>
GLISK_INLINE vf butterflies(vf x) {
#define GLISK_SIGN(lane) (lane & Bit ? -1.f : 1.f)
  if constexpr (Bit == kLanes) {
    return x;
  } else {
    return butterflies<2 * Bit>(fmadd(x, vf{GLISK_EACH_LANE(GLISK_SIGN)}, swap_lanes<Bit>(x)));
  }
}

// Writes the rotation of `depth` values and returns its largest magnitude. `to` may be `x`.
float rotate(const float* x, int depth, float* to) {
  constexpr int kVectors = kGroup / kLanes;
  vf largest = splat(kTiny);
  for (int group = 0; group < depth; group += kGroup) {
    vf v[kVectors];
    vf top{};
    GLISK_UNROLL
    for (int i = 0; i < kVectors; i++) {
      v[i] = butterflies(load(x + group + i * kLanes) * load(kSigns.values + i * kLanes));
    }
    GLISK_UNROLL
    for (int bit = 1; bit < kVectors; bit *= 2) {
      GLISK_UNROLL
      for (int i = 0; i < kVectors; i++) {
        if (i & bit) {
          continue;
        }
        vf a = v[i];
        vf b = v[i | bit];
        v[i] = a + b;
        v[i | bit] = a - b;
      }
    }
    GLISK_UNROLL
    for (int i = 0; i < kVectors; i++) {
      store(to + group + i * kLanes, v[i]);
      top = vmax(top, magnitude(v[i]));
    }
    largest = vmax(largest, top);
  }
  return max_lanes(largest);
}

// Returns x, normed and padded with zeros to `depth`: in `scratch` unless it can be used as it is.
const float* padded(const float* x, int n, int depth, const Norm& norm, float* scratch) {
  if (norm.weight) {
    normalise(x, n, norm, scratch);
  } else if (n < depth) {
    __builtin_memcpy(scratch, x, 4 * n);
  } else {
    return x;
  }
  for (int i = n; i < depth; i++) {
    scratch[i] = 0;
  }
  return scratch;
}

}  // namespace
}  // namespace glisk
