// A depthwise convolution over rows, in any number of dimensions: a table names each tap's row.
#pragma once

#include "functions.h"

namespace glisk {
namespace {

template <Activation kind>
void convolve_row(const DepthwiseCall& call, int row) {
  const int taps = call.weights.rows - 1;
  const int32_t* sources = call.sources + size_t(row) * taps;
  auto convolved = [&](const auto& read) {
    vf sum = read(call.weights.row(taps));
    for (int tap = 0; tap < taps; tap++) {
      if (sources[tap] >= 0) {
        sum = fmadd(read(call.x.row(sources[tap])), read(call.weights.row(tap)), sum);
      }
    }
    return activate<kind>(sum);
  };
  float* out = call.out.row(row);
  int i = 0;
  for (; i + kLanes <= call.x.columns; i += kLanes) {
    store(out + i, convolved([i](const float* from) { return load(from + i); }));
  }
  for (; i < call.x.columns; i++) {
    out[i] = convolved([i](const float* from) { return splat(from[i]); })[0];
  }
}

void depthwise(Pool& pool, const DepthwiseCall& call) {
  with_activation(call.activation, [&](auto kind) {
    parallel_rows(pool, call.out.rows, call.x.columns * call.weights.rows, [&](int row, int) {
      convolve_row<Activation(decltype(kind)::value)>(call, row);
    });
  });
}

}  // namespace
}  // namespace glisk
