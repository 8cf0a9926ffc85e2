// Quantises and packs weights, and quantises activations.
//
// With 8-bit weights, each input is multiplied by its `balance` and its weights are divided by it.
// Then both sides are rotated. That spreads outliers so evenly that one scale per weight row and
// one per token are enough, so a whole row is summed in integers.
//
// Without an exact byte product (kShortSums), W8A8 sums 32 products in each 16-bit lane, from
// operands that are scaled to fit.
#pragma once

#include "w4_packing.h"

namespace glisk {
namespace {

constexpr float kMaxA14 = 8191;
constexpr int kA14FlushDepth = 2048;  // Products of 8191 and 127 that an int32 can sum.

// Bounds on the L2 norm of the 32 values that meet in one 16-bit lane. Rounding adds at most
// sqrt(32) / 2 to each, and 152.9 * 212.9 < 2^15, so by Cauchy-Schwarz no sum overflows.
constexpr float kMaxWeightNorm = 150;
constexpr float kMaxActivationNorm = 210;

// Returns the largest L2 norm of a lane's 32 values: those of one group with equal (index & 2).
inline float max_lane_norm(const float* x, int depth) {
  vf max_squares{};
  for (int group = 0; group < depth; group += kGroup) {
    vf squares{};
    GLISK_UNROLL
    for (int i = 0; i < kGroup; i += kLanes) {
      squares = fmadd(load(x + group + i), load(x + group + i), squares);
    }
    squares += swap_lanes<1>(squares);
    if constexpr (kLanes > 4) {
      squares += swap_lanes<4 % kLanes>(squares);
    }
    if constexpr (kLanes > 8) {
      squares += swap_lanes<8 % kLanes>(squares);
    }
    max_squares = vmax(max_squares, squares);
  }
  return __builtin_sqrtf(max_lanes(max_squares));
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

// Writes one token's operand and returns its scale. `scratch` has room for 2 * depth floats.
float quantise_token(const Weights& w, const Packing& layout, const float* x, float* scratch,
                     char* to) {
  const int depth = layout.depth;
  if (w.recipe == Recipe::Float) {
    copy_floats(to, x, depth);
    return 1;
  }
  x = rotate_row(x, depth, floats_at(w, layout.factors), floats_at(w, layout.hartley_entries),
                 scratch);
  if (w.recipe == Recipe::W8A14) {
    const float scale = abs_max(x, depth) / kMaxA14;
    const vf inverse = splat(1 / scale);
    for (int i = 0; i < depth; i += kLanes) {
      store_shorts(to + 2 * i, fmadd(load(x + i), inverse, splat(kRounder)));
    }
    return scale;
  }
  float scale = abs_max(x, depth) / 127;
  if (kShortSums) {
    scale = max(scale, max_lane_norm(x, depth) / kMaxActivationNorm);
  }
  const vf inverse = splat(1 / scale);
  for (int i = 0; i < depth; i += kLanes) {
    store_bytes(to + i, fmadd(load(x + i), inverse, splat(kRounder + kZeroPoint)));
  }
  return scale;
}

// Writes the first values of a column's sums, which cancel the activations' kZeroPoint.
void write_compensation(const Weights& w, const Packing& layout, int column, const int8_t* values) {
  const int group_size = layout.depth / layout.sum_groups;
  for (int group = 0; group < layout.sum_groups; group++) {
    int32_t low = 0;  // The two halves of a word are summed apart, as dot8 does with short sums.
    int32_t high = 0;
    for (int k = group * group_size; k < (group + 1) * group_size; k += 4) {
      low -= kZeroPoint * (values[k] + values[k + 1]);
      high -= kZeroPoint * (values[k + 2] + values[k + 3]);
    }
    const uint32_t start = kShortSums ? uint32_t(high) << 16 | uint16_t(low) : uint32_t(low + high);
    const size_t step = size_t(column / kPanel) * layout.sum_groups + group;
    store(w.data + layout.compensation + kWordBytes * (step * kPanel + column % kPanel), start);
  }
}

// Writes a row's values into its column of a panel, in runs of RunBytes.
template <int RunBytes>
void write_column(const Weights& w, const Packing& layout, int column, const void* values) {
  char* to = w.data + column / kPanel * layout.panel_bytes + column % kPanel * RunBytes;
  for (size_t at = 0; at < layout.panel_bytes / kPanel; at += RunBytes) {
    __builtin_memcpy(to + at * kPanel, static_cast<const char*>(values) + at, RunBytes);
  }
}

// Packs one output's weights as column `column`, and returns its scale. `factors` are the weights'
// side of the balance. `scratch` has room for 2 * depth floats.
float pack_column(const Weights& w, const Packing& layout, int column, const float* row,
                  const float* factors, float* scratch) {
  const int depth = layout.depth;
  row = padded(row, w.inputs, depth, Norm{}, scratch);
  if (w.recipe == Recipe::Float) {
    write_column<kWordBytes>(w, layout, column, row);
    return 1;
  }
  float* rotated = rotate_row(row, depth, factors, floats_at(w, layout.hartley_entries), scratch);
  float scale = abs_max(rotated, depth) / 127;
  if (kShortSums && w.recipe == Recipe::W8A8) {
    scale = max(scale * (127.f / 63), max_lane_norm(rotated, depth) / kMaxWeightNorm);
  }
  auto* values = reinterpret_cast<int8_t*>(rotated);  // Each byte lands on floats already read.
  for (int k = 0; k < depth; k += kLanes) {
    store_bytes(values + k, fmadd(load(rotated + k), splat(1 / scale), splat(kRounder)));
  }
  if (w.recipe == Recipe::W8A14) {
    write_column<2>(w, layout, column, values);
  } else {
    write_column<kInterleave>(w, layout, column, values);
    write_compensation(w, layout, column, values);
  }
  return scale;
}

// Stores the activations' input factors in the packed layer, and writes the weights' own to `own`.
void write_factors(const Weights& w, const Packing& layout, const float* balance, float* own) {
  for (int i = 0; i < layout.depth; i++) {
    const float factor = balance && i < w.inputs ? balance[i] : 1;
    const float sign = layout.interleave ? input_sign(i) : 1;
    floats_at(w, layout.factors)[i] = sign * factor;
    own[i] = sign / factor;
  }
}

void pack_rows(Pool& pool, const PackCall& call) {
  const Weights& w = call.weights;
  const Packing layout(w);
  float* scratch = thread_floats(pool, 2 * size_t(layout.depth));
  auto* factors = reinterpret_cast<float*>(shared_scratch(pool, kWordBytes * size_t(layout.depth)));
  if (layout.interleave || w.recipe == Recipe::W4A8) {
    write_factors(w, layout, call.balance, factors);
  }
  if (layout.interleave) {
    write_hartley_entries(hartley_order(layout.depth), floats_at(w, layout.hartley_entries));
  }
  parallel_rows(pool, call.rows.rows, w.inputs, [&](int row, int thread) {
    const int output = (call.first + row) % w.outputs;
    const int up = (call.first + row) / w.outputs;  // 0 for a gate's row, and 1 in the up half.
    // Gate and up panels alternate, so that one tile holds both factors of its outputs.
    const int column = w.gated ? (output / kPanel * 2 + up) * kPanel + output % kPanel : output;
    const float* values = call.rows.row(row);
    float* own = scratch + size_t(thread) * 2 * layout.depth;
    floats_at(w, layout.scales)[column] =
        layout.group_bytes ? pack_w4_column(w, layout, column, values, factors, own)
                           : pack_column(w, layout, column, values, factors, own);
    if (call.bias) {
      floats_at(w, layout.biases)[column] = call.bias[row];
    }
  });
}

size_t packed_bytes(const Weights& w) { return Packing(w).bytes; }

}  // namespace
}  // namespace glisk
