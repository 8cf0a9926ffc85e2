// Orthogonal transforms of a linear layer's inputs.
//
// Applied to weights and activations alike, they change no dot product. They spread an outlier over
// many values, so that it no longer sets the step in which the others are rounded.
#pragma once

#include "functions.h"

namespace glisk {
namespace {

constexpr int kGroup = 64;
constexpr int kGroupVectors = kGroup / kLanes;

// Returns an input's random sign, with the factor that makes `hadamard` orthogonal. Without the
// signs, a constant offset, as after GELU, would pile up in one output.
constexpr float input_sign(int index) {
  uint64_t bits = 0x9e3779b97f4a7c15ull * (index / kGroup + 1);
  return (bits >> index % kGroup & 1) ? -0.125f : 0.125f;
}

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

// Applies the Hadamard matrix across N vectors, lane by lane.
template <int N>
GLISK_INLINE void butterflies(vf (&v)[N]) {
  GLISK_UNROLL
  for (int bit = 1; bit < N; bit *= 2) {
    GLISK_UNROLL
    for (int i = 0; i < N; i++) {
      if (i & bit) {
        continue;
      }
      const vf sum = v[i] + v[i | bit];
      v[i | bit] = v[i] - v[i | bit];
      v[i] = sum;
    }
  }
}

// Writes the Hadamard transform of one group, whose inputs are first multiplied by `factors`.
GLISK_INLINE void hadamard(const float* x, const float* factors, float* to) {
  vf v[kGroupVectors];
  GLISK_UNROLL
  for (int i = 0; i < kGroupVectors; i++) {
    v[i] = butterflies(load(x + i * kLanes) * load(factors + i * kLanes));
  }
  butterflies(v);
  GLISK_UNROLL
  for (int i = 0; i < kGroupVectors; i++) {
    store(to + i * kLanes, v[i]);
  }
}

// Mixes Radix vectors by a Hadamard matrix, or else by the reflection about their mean.
template <int Radix>
GLISK_INLINE void mix_vectors(vf (&v)[Radix]) {
  if constexpr (Radix % 2 == 0) {
    butterflies(v);
    GLISK_UNROLL
    for (int i = 0; i < Radix; i++) {
      v[i] *= 1 / __builtin_sqrtf(Radix);
    }
  } else {
    vf sum = v[0];
    GLISK_UNROLL
    for (int i = 1; i < Radix; i++) {
      sum += v[i];
    }
    sum *= 2.f / Radix;
    GLISK_UNROLL
    for (int i = 0; i < Radix; i++) {
      v[i] -= sum;
    }
  }
}

// Takes runs of `run` values that are mixed already, and mixes each Radix of them in place for as
// long as Radix divides their number. Returns the new length of a run.
template <int Radix>
int mix_runs(float* x, int depth, int run) {
  for (; depth / run % Radix == 0; run *= Radix) {
    for (float* first = x; first < x + depth; first += run * Radix) {
      for (float* at = first; at < first + run; at += kLanes) {
        vf v[Radix];
        GLISK_UNROLL
        for (int i = 0; i < Radix; i++) {
          v[i] = load(at + i * run);
        }
        mix_vectors(v);
        GLISK_UNROLL
        for (int i = 0; i < Radix; i++) {
          store(at + i * run, v[i]);
        }
      }
    }
  }
  return run;
}

// Returns how many groups are left once the factors 2, 3 and 5 are taken out of their number.
inline int hartley_order(int depth) {
  int order = depth / kGroup;
  constexpr int kRadices[] = {2, 3, 5};
  for (int radix : kRadices) {
    while (order % radix == 0) {
      order /= radix;
    }
  }
  return order;
}

// Writes the `order` different entries of the Hartley matrix, which is orthogonal at any size.
void write_hartley_entries(int order, float* entries) {
  for (int i = 0; i < order; i++) {
    const double angle = 6.283185307179586 * i / order;
    entries[i] = float((__builtin_cos(angle) + __builtin_sin(angle)) / __builtin_sqrt(order));
  }
}

// Mixes all runs of `run` values by the Hartley matrix. `to` must not be `x`.
void mix_by_hartley(const float* x, int depth, int run, const float* entries, float* to) {
  const int order = depth / run;
  for (int group = 0; group < run; group += kGroup) {
    for (int row = 0; row < order; row++) {
      vf sums[kGroupVectors] = {};
      int entry = 0;  // row * column % order
      for (int column = 0; column < order; column++) {
        const vf factor = splat(entries[entry]);
        GLISK_UNROLL
        for (int i = 0; i < kGroupVectors; i++) {
          sums[i] = fmadd(load(x + column * run + group + i * kLanes), factor, sums[i]);
        }
        entry += entry + row < order ? row : row - order;
      }
      GLISK_UNROLL
      for (int i = 0; i < kGroupVectors; i++) {
        store(to + row * run + group + i * kLanes, sums[i]);
      }
    }
  }
}

// Multiplies a row by `factors` and rotates it as a whole, which suits one scale for the row.
// `scratch` may be `x`, and has room for 2 * depth floats. Returns where in it the result is.
float* rotate_row(const float* x, int depth, const float* factors, const float* hartley_entries,
                  float* scratch) {
  for (int group = 0; group < depth; group += kGroup) {
    hadamard(x + group, factors + group, scratch + group);
  }
  int run = mix_runs<8>(scratch, depth, kGroup);
  run = mix_runs<4>(scratch, depth, run);
  run = mix_runs<2>(scratch, depth, run);
  run = mix_runs<3>(scratch, depth, run);
  run = mix_runs<5>(scratch, depth, run);
  if (run == depth) {
    return scratch;
  }
  mix_by_hartley(scratch, depth, run, hartley_entries, scratch + depth);
  return scratch + depth;
}

}  // namespace
}  // namespace glisk
