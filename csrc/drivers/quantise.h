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
constexpr float kWeightLength = 150, kActivationLength = 210;

// The greatest length of a lane's 32 values: those of one group with equal (index & 2).
inline float longest_lane(const float* x, int depth) {
  vf longest{};
  for (int group = 0; group < depth; group += kGroup) {
    vf squares{};
    GLISK_UNROLL for (int i = 0; i < kGroup; i += kLanes) squares = fmadd(load(x + group + i), load(x + group + i), squares);
    squares += swap_lanes<1>(squares);
    longest = vmax(longest, squares + swap_lanes<4 % kLanes>(squares));
  }
  return __builtin_sqrtf(max_lanes(longest));
}

// Writes one token's operand, whose second row if any is `row_bytes` on. Returns its scale.
float quantise_token(const float* x, int depth, Recipe recipe, float* scratch, char* to, size_t row_bytes) {
  if (recipe == Recipe::Float) return __builtin_memcpy(to, x, 4 * size_t(depth)), 1;
  bool wide = recipe == Recipe::Wide;
  float scale = rotate(x, depth, scratch) / (wide && kShortSums ? kWideLimit : 127);
  if (kShortSums && !wide) scale = greater(scale, longest_lane(scratch, depth) / kActivationLength);
  vf inverse = splat(1 / scale), rounder = splat(kRounder + kByteOffset);
  for (int i = 0; i < depth; i += kLanes) {
    vf y = load(scratch + i) * inverse;
    if (wide && kShortSums) {
      store_shorts(to + 2 * i, y + kRounder);
      continue;
    }
    vf rounded = y + rounder;
    store_bytes(to + i, rounded);
    if (wide) store_bytes(to + row_bytes + i, fmadd(y - (rounded - rounder), splat(kRemainderScale), rounder));
  }
  return scale;
}

// Packs one output's weights, already padded, as column `column`. Returns its scale.
float pack_column(const Weights& w, const Packing& at, int column, const float* x, float* scratch) {
  int panel = column / kPanel, place = column % kPanel;
  char* to = w.data + panel * at.panel_bytes;
  if (w.recipe == Recipe::Float) {
    for (int k = 0; k < at.depth; k++) store(to + 4 * (k * kPanel + place), x[k]);
    return 1;
  }
  bool short_sums = kShortSums && w.recipe == Recipe::Narrow;
  float scale = rotate(x, at.depth, scratch) / (short_sums ? 63 : 127);
  if (short_sums) scale = greater(scale, longest_lane(scratch, at.depth) / kWeightLength);
  auto* values = reinterpret_cast<int8_t*>(scratch);  // Each byte lands on floats already read.
  for (int k = 0; k < at.depth; k += kLanes) store_bytes(values + k, fmadd(load(scratch + k), splat(1 / scale), splat(kRounder)));
  if (at.per_word == 2) {
    for (int k = 0; k < at.depth; k += 2) store(to + k * kPanel + 2 * place, load<int16_t>(values + k));
    return scale;
  }
  for (int k = 0; k < at.depth; k += 4) store(to + k * kPanel + 4 * place, load<int32_t>(values + k));
  for (int group = 0, size = at.depth / at.start_groups; group < at.start_groups; group++) {
    int32_t low = 0, high = 0;
    for (const int8_t *v = values + group * size, *end = v + size; v < end; v += 4) low += v[0] + v[1], high += v[2] + v[3];
    low *= -kByteOffset, high *= -kByteOffset;
    uint32_t start = short_sums ? uint32_t(high) << 16 | uint16_t(low) : uint32_t(low + high);
    store(w.data + at.starts + 4 * ((size_t(panel) * at.start_groups + group) * kPanel + place), start);
  }
  return scale;
}

void pack_rows(Pool& pool, const Weights& w, int first, const Matrix& rows, const float* bias) {
  Packing at(w);
  auto* scratch = reinterpret_cast<float*>(thread_scratch(pool, 8 * size_t(at.depth)));
  parallel_rows(pool, rows.rows, w.inputs, [&](int row, int thread) {
    int output = (first + row) % w.outputs, up = (first + row) / w.outputs;
    // Gate and up panels alternate, so that one tile holds both factors of its outputs.
    int column = w.gated ? (output / kPanel * 2 + up) * kPanel + output % kPanel : output;
    float* mine = scratch + size_t(thread) * 2 * at.depth;
    float scale = at.group_bytes ? pack_nibbles(w, at, column, rows.row(row), mine)
                                 : pack_column(w, at, column, padded(rows.row(row), w.inputs, at.depth, Norm{}, mine), mine);
    store(w.data + at.scales + 4 * column, scale);
    if (bias) store(w.data + at.biases + 4 * column, bias[row]);
  });
}

size_t packed_bytes(const Weights& w) { return Packing(w).bytes; }

}  // namespace
}  // namespace glisk
