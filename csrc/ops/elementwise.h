// Elementwise operations that are not fused into a linear layer.
#pragma once

#include "functions.h"

namespace glisk {
namespace {

// Sets out = function(a, b), a vector at a time. `out` may be `a`, and b may have one column.
template <class Function>
void combine(Pool& pool, const Matrix& a, const Matrix& b, const Matrix& out,
             const Function& function) {
  parallel_rows(pool, a.rows, a.columns, [&](int row, int) {
    const float* other = b.row(row);
    const bool broadcasts = b.columns == 1;
    int i = 0;
    for (; i + kLanes <= a.columns; i += kLanes) {
      const vf second = broadcasts ? splat(other[0]) : load(other + i);
      store(out.row(row) + i, function(load(a.row(row) + i), second));
    }
    for (; i < a.columns; i++) {
      out.row(row)[i] = function(splat(a.row(row)[i]), splat(other[broadcasts ? 0 : i]))[0];
    }
  });
}

void elementwise(Pool& pool, const ElementwiseCall& call) {
  const auto apply = [&](const auto& function) {
    combine(pool, call.x, call.other, call.out, function);
  };
  const vf first = splat(call.first);
  const vf second = splat(call.second);
  switch (call.kind) {
    case Elementwise::Gate:
      return apply([](vf x, vf gate) { return logistic(x, gate * -kLog2E); });
    case Elementwise::Multiply:
      return apply([](vf x, vf other) { return x * other; });
    case Elementwise::Scale:
      return apply([&](vf x, vf) { return x * first; });
    case Elementwise::Clamp:
      return apply([&](vf x, vf) { return x < first ? first : x > second ? second : x; });
    case Elementwise::Add:
      return apply([](vf x, vf other) { return x + other; });
    case Elementwise::Copy:
      return apply([](vf x, vf) { return x; });
    case Elementwise::Fill:
      return apply([&](vf, vf) { return first; });
  }
}

void activate_rows(Pool& pool, const Matrix& x, Activation activation, const Matrix& out) {
  with_activation(activation, [&](auto kind) {
    combine(pool, x, x, out,
            [](vf value, vf) { return activate<Activation(decltype(kind)::value)>(value); });
  });
}

}  // namespace
}  // namespace glisk
