// Turns weights and activations into a recipe's operands.
//
// The integer recipes first rotate each 64 inputs by a signed Hadamard matrix, weights and
// activations alike. Dot products are unchanged, and outliers are spread so evenly that one scale
// per weight row and one per token are enough, so a whole row is summed in integers.
//
// With an exact byte product (VNNI, sdot), Wide splits a token into two int8 rows: its rounding and
// the remainder. Without one (kShortSums: AVX2), Wide multiplies int16 activations by widened
// weights, and Narrow sums 32 products in each 16-bit lane, from operands scaled to fit.
#pragma once

#include "nibbles.h"

namespace glisk {
namespace {

constexpr float kRemainderScale = 254;
constexpr float kWideLimit = 8191;
constexpr int kWideFlush = 2048;  // Products of 8191 and 127 that an int32 can sum.

// Bounds on the length (L2) of the 32 values that meet in one 16-bit lane. Rounding adds at most
// sqrt(32) / 2 to each, and 152.9 * 212.9 < 2^15, so by Cauchy-Schwarz no sum overflows.
constexpr float kWeightLength = 150;
constexpr float kActivationLength = 210;

// Returns the greatest length of a lane's 32 values: those of one group with equal (index & 2).
inline float longest_lane(const float* x, int depth) {
  vf longest{};
  for (int group = 0; group < depth; group += kGroup) {
    vf squares{};
    GLISK_UNROLL
    for (int i = 0; i < kGroup; i += kLanes) {
      squares = fmadd(load(x + group + i), load(x + group + i), squares);
    }
    squares += swap_lanes<1>(squares);
    longest = vmax(longest, squares + swap_lanes<4 % kLanes>(squares));
  }
  return __builtin_sqrtf(max_lanes(longest));
}

// Writes one token's operand, whose second row if any is `row_bytes` on. Returns its scale.
float quantise_token(const float* x, int depth, Recipe recipe, float* scratch, char* to,
                     size_t row_bytes) {
  if (recipe == Recipe::Float) {
    __builtin_memcpy(to, x, 4 * size_t(depth));
    return 1;
  }
  bool wide = recipe == Recipe::Wide;
  float scale = rotate(x, depth, scratch) / (wide && kShortSums ? kWideLimit : 127);
  if (kShortSums && !wide) {
    scale = greater(scale, longest_lane(scratch, depth) / kActivationLength);
  }
  vf inverse = splat(1 / scale);
  vf rounder = splat(kRounder + kByteOffset);
  for (int i = 0; i < depth; i += kLanes) {
    vf y = load(scratch + i) * inverse;
    if (wide && kShortSums) {
      store_shorts(to + 2 * i, y + kRounder);
      continue;
    }
    vf rounded = y + rounder;
    store_bytes(to + i, rounded);
    if (wide) {
      store_bytes(to + row_bytes + i,
                  fmadd(y - (rounded - rounder), splat(kRemainderScale), rounder));
    }
  }
  return scale;
}

// Packs one output's weights, already padded, as column `column`. Returns its scale.
float pack_column(const Weights& w, const Packing& layout, int column, const float* x,
                  float* scratch) {
  const int panel = column / kPanel;
  const int place = column % kPanel;
  char* to = w.data + panel * layout.panel_bytes;
  if (w.recipe == Recipe::Float) {
    for (int k = 0; k < layout.depth; k++) {
      store(to + 4 * (k * kPanel + place), x[k]);
    }
    return 1;
  }
  bool short_sums = kShortSums && w.recipe == Recipe::Narrow;
  float scale = rotate(x, layout.depth, scratch) / (short_sums ? 63 : 127);
  if (short_sums) {
    scale = greater(scale, longest_lane(scratch, layout.depth) / kWeightLength);
  }
  auto* values = reinterpret_cast<int8_t*>(scratch);  // Each byte lands on floats already read.
  for (int k = 0; k < layout.depth; k += kLanes) {
    store_bytes(values + k, fmadd(load(scratch + k), splat(1 / scale), splat(kRounder)));
  }
  if (layout.per_word == 2) {
    for (int k = 0; k < layout.depth; k += 2) {
      store(to + k * kPanel + 2 * place, load<int16_t>(values + k));
    }
    return scale;
  }
  for (int k = 0; k < layout.depth; k += 4) {
    store(to + k * kPanel + 4 * place, load<int32_t>(values + k));
  }
  const int group_size = layout.depth / layout.start_groups;
  for (int group = 0; group < layout.start_groups; group++) {
    int32_t low = 0;  // The two halves of a word are summed apart, as dot8 does with short sums.
    int32_t high = 0;
    for (int k = group * group_size; k < (group + 1) * group_size; k += 4) {
      low -= kByteOffset * (values[k] + values[k + 1]);
      high -= kByteOffset * (values[k + 2] + values[k + 3]);
    }
    uint32_t start = short_sums ? uint32_t(high) << 16 | uint16_t(low) : uint32_t(low + high);
    store(w.data + layout.starts +
              4 * ((size_t(panel) * layout.start_groups + group) * kPanel + place),
          start);
  }
  return scale;
}

void pack_rows(Pool& pool, const Weights& w, int first, const Matrix& rows, const float* bias) {
  Packing layout(w);
  auto* scratch = reinterpret_cast<float*>(thread_scratch(pool, 8 * size_t(layout.depth)));
  parallel_rows(pool, rows.rows, w.inputs, [&](int row, int thread) {
    const int output = (first + row) % w.outputs;
    const int up = (first + row) / w.outputs;  // 0 for a gate's row, and 1 for one of the up half.
    // Gate and up panels alternate, so that one tile holds both factors of its outputs.
    int column = w.gated ? (output / kPanel * 2 + up) * kPanel + output % kPanel : output;
    float* own = scratch + size_t(thread) * 2 * layout.depth;
    float scale;
    if (layout.group_bytes) {
      scale = pack_nibbles(w, layout, column, rows.row(row), own);
    } else {
      scale = pack_column(w, layout, column,
                          padded(rows.row(row), w.inputs, layout.depth, Norm{}, own), own);
    }
    store(w.data + layout.scales + 4 * column, scale);
    if (bias) {
      store(w.data + layout.biases + 4 * column, bias[row]);
    }
  });
}

size_t packed_bytes(const Weights& w) { return Packing(w).bytes; }

}  // namespace
}  // namespace glisk
