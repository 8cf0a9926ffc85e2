// Turns weights and activations into a recipe's operands.
//
// With 8-bit weights, each input is multiplied by its `balance` and its weights are divided by it.
// Then both sides are rotated. That spreads outliers so evenly that one scale per weight row and
// one per token are enough, so a whole row is summed in integers.
//
// Without an exact byte product (kShortSums), Narrow sums 32 products in each 16-bit lane, from
// operands that are scaled to fit.
#pragma once

#include "w4_packing.h"

namespace glisk {
namespace {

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
    if constexpr (kLanes > 4) {
      squares += swap_lanes<4 % kLanes>(squares);
    }
    if constexpr (kLanes > 8) {
      squares += swap_lanes<8 % kLanes>(squares);
    }
    longest = vmax(longest, squares);
  }
  return __builtin_sqrtf(max_lanes(longest));
}

// Returns the largest magnitude in a rotated row. One NaN has made all of them NaN, and so this.
float largest_magnitude(const float* x, int depth) {
  vf tops[4] = {splat(kTiny), splat(kTiny), splat(kTiny), splat(kTiny)};
  for (int at = 0; at < depth; at += 4 * kLanes) {
    GLISK_UNROLL
    for (int i = 0; i < 4; i++) {
      tops[i] = vmax(tops[i], magnitude(load(x + at + i * kLanes)));
    }
  }
  return max_lanes(vmax(vmax(tops[0], tops[1]), vmax(tops[2], tops[3])));
}

// Writes one token's operand and returns its scale. `scratch` has room for 2 * depth floats.
float quantise_token(const Weights& w, const Packing& layout, const float* x, float* scratch,
                     char* to) {
  const int depth = layout.depth;
  if (w.recipe == Recipe::Float) {
    __builtin_memcpy(to, x, 4 * size_t(depth));
    return 1;
  }
  x = rotate_row(x, depth, floats_at(w, layout.factors), floats_at(w, layout.hartley_entries),
                 scratch);
  if (w.recipe == Recipe::Wide) {
    const float scale = largest_magnitude(x, depth) / kWideLimit;
    const vf inverse = splat(1 / scale);
    for (int i = 0; i < depth; i += kLanes) {
      store_shorts(to + 2 * i, fmadd(load(x + i), inverse, splat(kRounder)));
    }
    return scale;
  }
  float scale = largest_magnitude(x, depth) / 127;
  if (kShortSums) {
    scale = greater(scale, longest_lane(x, depth) / kActivationLength);
  }
  const vf inverse = splat(1 / scale);
  for (int i = 0; i < depth; i += kLanes) {
    store_bytes(to + i, fmadd(load(x + i), inverse, splat(kRounder + kByteOffset)));
  }
  return scale;
}

// Writes the first values of a column's sums, which take kByteOffset out of the activations.
void write_starts(const Weights& w, const Packing& layout, int column, const int8_t* values) {
  const int group_size = layout.depth / layout.start_groups;
  for (int group = 0; group < layout.start_groups; group++) {
    int32_t low = 0;  // The two halves of a word are summed apart, as dot8 does with short sums.
    int32_t high = 0;
    for (int k = group * group_size; k < (group + 1) * group_size; k += 4) {
      low -= kByteOffset * (values[k] + values[k + 1]);
      high -= kByteOffset * (values[k + 2] + values[k + 3]);
    }
    const uint32_t start = kShortSums ? uint32_t(high) << 16 | uint16_t(low) : uint32_t(low + high);
    const size_t step = size_t(column / kPanel) * layout.start_groups + group;
    store(w.data + layout.starts + 4 * (step * kPanel + column % kPanel), start);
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
    write_column<4>(w, layout, column, row);
    return 1;
  }
  float* rotated = rotate_row(row, depth, factors, floats_at(w, layout.hartley_entries), scratch);
  float scale = largest_magnitude(rotated, depth) / 127;
  if (kShortSums && w.recipe == Recipe::Narrow) {
    scale = greater(scale * (127.f / 63), longest_lane(rotated, depth) / kWeightLength);
  }
  auto* values = reinterpret_cast<int8_t*>(rotated);  // Each byte lands on floats already read.
  for (int k = 0; k < depth; k += kLanes) {
    store_bytes(values + k, fmadd(load(rotated + k), splat(1 / scale), splat(kRounder)));
  }
  if (w.recipe == Recipe::Wide) {
    write_column<2>(w, layout, column, values);
  } else {
    write_column<kNarrowRun>(w, layout, column, values);
    write_starts(w, layout, column, values);
  }
  return scale;
}

// Writes the factors of a token's inputs into the weights, and those of the weights to `own`.
void write_factors(const Weights& w, const Packing& layout, const float* balance, float* own) {
  for (int i = 0; i < layout.depth; i++) {
    const float factor = balance && i < w.inputs ? balance[i] : 1;
    const float sign = layout.run ? input_sign(i) : 1;
    floats_at(w, layout.factors)[i] = sign * factor;
    own[i] = sign / factor;
  }
}

void pack_rows(Pool& pool, const PackCall& call) {
  const Weights& w = call.weights;
  const Packing layout(w);
  auto* scratch = reinterpret_cast<float*>(thread_scratch(pool, 8 * size_t(layout.depth)));
  auto* factors = reinterpret_cast<float*>(shared_scratch(pool, 4 * size_t(layout.depth)));
  if (layout.run || w.recipe == Recipe::Nibbles) {
    write_factors(w, layout, call.balance, factors);
  }
  if (layout.run) {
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
        layout.group_bytes ? pack_nibbles(w, layout, column, values, factors, own)
                           : pack_column(w, layout, column, values, factors, own);
    if (call.bias) {
      floats_at(w, layout.biases)[column] = call.bias[row];
    }
  });
}

size_t packed_bytes(const Weights& w) { return Packing(w).bytes; }

}  // namespace
}  // namespace glisk
