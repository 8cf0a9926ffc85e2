// The gate and the activation that some families have apart from any linear layer.
#pragma once

#include "functions.h"

namespace glisk {
namespace {

// Sets out = function(a, b), a vector at a time. `out` may be `a`.
template <class Function>
void combine(Pool& pool, const Matrix& a, const Matrix& b, const Matrix& out,
             const Function& function) {
  parallel_rows(pool, a.rows, a.columns, [&](int row, int) {
    int i = 0;
    for (; i + kLanes <= a.columns; i += kLanes) {
      store(out.row(row) + i, function(load(a.row(row) + i), load(b.row(row) + i)));
    }
    for (; i < a.columns; i++) {
      out.row(row)[i] = function(splat(a.row(row)[i]), splat(b.row(row)[i]))[0];
    }
  });
}

void gate_rows(Pool& pool, const Matrix& x, const Matrix& gates) {
  combine(pool, x, gates, x, [](vf value, vf gate) { return logistic(value, gate * -kLog2E); });
}

void activate_rows(Pool& pool, const Matrix& x, Activation activation, const Matrix& out) {
  with_activation(activation, [&](auto kind) {
    combine(pool, x, x, out,
            [](vf value, vf) { return activate<Activation(decltype(kind)::value)>(value); });
  });
}

}  // namespace
}  // namespace glisk
