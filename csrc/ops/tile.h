// The register tile: the inner loop that linear layers and both matmuls of attention share.
//
// Operands are 32-bit words: one float, two int16 or four int8, neighbours along the summed axis.
// A step broadcasts one word from each of R rows against kPanel words from each of P panels.
// Six rows by kTilePanels panels fill three quarters of the registers with sums (24 of 32, or
// 12 of 16), which hides the multiplier's latency and leaves room for the operands.
#pragma once

#include "vector.h"

namespace glisk {
namespace {

constexpr int kTileRows = 6;
constexpr int32_t kTwoOnes = 0x10001;  // dot16 with this adds the two halves of each word.

struct WordPanel {
  static constexpr int kBytesPerStep = kStepBytes;
  static GLISK_INLINE vi read(const char* step, int vector) {
    return load<vi>(step + vector * sizeof(vi));
  }
};

struct FloatOp : WordPanel {
  static GLISK_INLINE vi apply(vi sum, vi a, vi b) { return vi(fmadd(vf(a), vf(b), vf(sum))); }
  static GLISK_INLINE vf value(vi sum) { return vf(sum); }
};

struct ShortOp : WordPanel {
  static GLISK_INLINE vi apply(vi sum, vi a, vi b) { return dot16(sum, a, b); }
  static GLISK_INLINE vf value(vi sum) { return to_float(sum); }
};

struct ByteOp : WordPanel {
  static GLISK_INLINE vi apply(vi sum, vi a, vi b) { return dot8(sum, a, b); }
};

template <int R, int P>
struct Tile {
  static constexpr int kVectors = P * kPanelVectors;
  vi sums[R][kVectors];

  // Calls body(sum, row, column) for each vector of sums.
  template <class Body>
  GLISK_INLINE void each(const Body& body) {
    GLISK_UNROLL
    for (int r = 0; r < R; r++) {
      GLISK_UNROLL
      for (int v = 0; v < kVectors; v++) {
        body(sums[r][v], r, v * kLanes);
      }
    }
  }

  // Adds the products of `steps` words. Each step also prefetches `Lines` steps' worth of bytes, in
  // order, from `ahead`.
  template <class Op, int Lines = 0>
  GLISK_INLINE void add(const char* rows, size_t row_bytes, const char* const (&panels)[P],
                        int steps, const char* ahead = nullptr) {
    GLISK_ROLLED
    for (size_t step = 0; step < size_t(steps); step++) {
      vi b[kVectors];
      GLISK_UNROLL
      for (int v = 0; v < kVectors; v++) {
        b[v] = Op::read(panels[v / kPanelVectors] + step * Op::kBytesPerStep, v % kPanelVectors);
      }
      GLISK_UNROLL
      for (int line = 0; line < Lines; line++) {
        __builtin_prefetch(ahead + (step * Lines + line) * Op::kBytesPerStep, 0, 2);
      }
      GLISK_UNROLL
      for (int r = 0; r < R; r++) {
        vi a = splat_word(load<int32_t>(rows + r * row_bytes + kWordBytes * step));
        GLISK_UNROLL
        for (int v = 0; v < kVectors; v++) {
          sums[r][v] = Op::apply(sums[r][v], a, b[v]);
        }
      }
    }
  }
};

}  // namespace
}  // namespace glisk
