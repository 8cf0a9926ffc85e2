// Stands in for isa/x86_512.h and its dot products, in plain code that any processor runs.
// SHORT_SUMS chooses those of a processor without VNNI.
#pragma once

#define GLISK_LANES 16
#include "../ops/vector.h"

// Rolled loops, and vectors that stay in memory, compile many times faster.
#undef GLISK_UNROLL
#define GLISK_UNROLL

namespace glisk {
namespace {

constexpr int kTilePanels = 4;
constexpr int kZeroPoint = 128;
constexpr int kInterleave = 4;
constexpr bool kShortSums = SHORT_SUMS;

template <class T>
T element(const vi& x, int index) {
  return reinterpret_cast<const T*>(&x)[index];
}

GLISK_NOINLINE vf fmadd(const vf& a, const vf& b, const vf& c) { return a * b + c; }
GLISK_NOINLINE vf vmin(const vf& a, const vf& b) { return a < b ? a : b; }
GLISK_NOINLINE vf vmax(const vf& a, const vf& b) { return a > b ? a : b; }

GLISK_NOINLINE vi dot16(vi sum, const vi& a, const vi& b) {
  for (int i = 0; i < 2 * kLanes; i++) {
    sum[i / 2] += element<int16_t>(a, i) * element<int16_t>(b, i);
  }
  return sum;
}

GLISK_NOINLINE vi dot8(vi sum, const vi& a, const vi& b) {
  for (int i = 0; i < 2 * kLanes; i++) {
    const int pair = element<uint8_t>(a, 2 * i) * element<int8_t>(b, 2 * i) +
                     element<uint8_t>(a, 2 * i + 1) * element<int8_t>(b, 2 * i + 1);
    if (kShortSums) {
      reinterpret_cast<uint16_t*>(&sum)[i] += max(min(pair, 32767), -32768);
    } else {
      sum[i / 2] += pair;
    }
  }
  return sum;
}

inline vi add_halves(const vi& halves, const vi& factors) { return dot16(vi{}, halves, factors); }

inline void add_widened(vi& totals, const vi& halves, const vi& factors) {
  totals = dot16(totals, halves, factors);
}

}  // namespace
}  // namespace glisk

#include "../ops/conversions.h"
