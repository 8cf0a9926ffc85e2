// How rotated rows are rounded to the operands of a linear layer.
//
// With integer weights, each input is multiplied by its `balance` and its weights are divided by
// it. Then both sides are rotated. That spreads outliers so evenly that one scale per weight row
// and one per token are enough, so a whole row is summed in integers.
//
// Each kind of operand has these members:
//   offset        where a token's operand begins
//   write_token   writes it, and returns its scale. `scratch` has room for `depth` floats.
// Those for byte products have two more, for a row of weights:
//   min_weight_scale   a scale below which their sums could overflow
//   write_weights      writes whole numbers as bytes, and returns the first value of their sums
#pragma once

#include "packing.h"

namespace glisk {
namespace {

// A row for each token. An odd number of cache lines keeps a tile's rows in different cache sets.
template <class Value>
struct OperandRows {
  static size_t offset(int token, int depth) {
    return size_t(token) * kCacheLine * (ceil_div(depth * sizeof(Value), kCacheLine) | 1);
  }
};

struct FloatOperands : OperandRows<float> {
  static float write_token(const LinearCall&, const float* x, int depth, float*, char* to) {
    copy_floats(to, x, depth);
    return 1;
  }
};

struct A14Operands : OperandRows<int16_t> {
  static constexpr float kLimit = 8191;
  static constexpr int kFlushDepth = 2048;  // Products of 8191 and 127 that an int32 can sum.

  static float write_token(const LinearCall&, const float* x, int depth, float*, char* to) {
    const float scale = abs_max(x, depth) / kLimit;
    const vf inverse = splat(1 / scale);
    for (int i = 0; i < depth; i += kLanes) {
      store_shorts(to + 2 * i, fmadd(load(x + i), inverse, splat(kRounder)));
    }
    return scale;
  }
};

// Signed weights, and activations with kZeroPoint added, for a dot8 that is exact.
struct A8Operands : OperandRows<int8_t> {
  static float write_token(const LinearCall&, const float* x, int depth, float*, char* to) {
    const float scale = abs_max(x, depth) / 127;
    const vf inverse = splat(1 / scale);
    for (int i = 0; i < depth; i += kLanes) {
      store_bytes(to + i, fmadd(load(x + i), inverse, splat(kRounder + kZeroPoint)));
    }
    return scale;
  }

  static float min_weight_scale(const float*, int, int) { return 0; }

  static int32_t write_weights(const float* values, int depth, char* to) {
    vi sum{};
    for (int i = 0; i < depth; i += kLanes) {
      sum += to_int(load(values + i));
      store_bytes(to + i, load(values + i) + kRounder);
    }
    int32_t compensation = 0;
    for (int lane = 0; lane < kLanes; lane++) {
      compensation -= kZeroPoint * sum[lane];
    }
    return compensation;
  }
};

}  // namespace
}  // namespace glisk
