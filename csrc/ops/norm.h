// RMSNorm and LayerNorm.
#pragma once

#include "functions.h"

namespace glisk {
namespace {

// Returns the sum of term(x[i]), for a term that takes vectors and scalars alike.
template <class Term>
GLISK_INLINE float sum_over(const float* x, int n, const Term& term) {
  vf even{};
  vf odd{};
  int i = 0;
  for (; i + 2 * kLanes <= n; i += 2 * kLanes) {
    even += term(load(x + i));
    odd += term(load(x + i + kLanes));
  }
  float sum = sum_lanes(even + odd);
  for (; i < n; i++) {
    sum += term(x[i]);
  }
  return sum;
}

// Norms n values. `to` may be `x`.
void normalise(const float* x, int n, const Norm& norm, float* to) {
  float mean = norm.layer_norm ? sum_over(x, n, [](auto v) { return v; }) / n : 0;
  float variance = sum_over(x, n, [mean](auto v) { return (v - mean) * (v - mean); }) / n;
  float scale = 1 / __builtin_sqrtf(variance + norm.eps);
  const float* weight = norm.weight;
  const float* bias = norm.bias;
  int i = 0;
  for (; i + kLanes <= n; i += kLanes) {
    store(to + i, (load(x + i) - mean) * scale * load(weight + i) + (bias ? load(bias + i) : vf{}));
  }
  for (; i < n; i++) {
    to[i] = (x[i] - mean) * scale * weight[i] + (bias ? bias[i] : 0);
  }
}

void norm_rows(Pool& pool, const Matrix& x, const Norm& norm, const Matrix& out, bool add) {
  const int n = x.columns;
  const int stride = round_up(n, 32);
  float* scratch = thread_floats(pool, stride);
  parallel_rows(pool, x.rows, n, [&](int row, int thread) {
    float* to = out.row(row);
    float* normed = add ? scratch + thread * stride : to;
    normalise(x.row(row), n, norm, normed);
    if (add) {
      for (int i = 0; i < n; i++) {
        to[i] += normed[i];
      }
    }
  });
}

}  // namespace
}  // namespace glisk
