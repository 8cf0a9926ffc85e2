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

// Returns dot8's sums as int32, which short sums are not yet.
template <class Sums>
GLISK_INLINE vi whole_words(Sums sums) {
  if constexpr (kShortSums) {
    return add_halves(sums, splat_word(kTwoOnes));
  } else {
    return sums;
  }
}

// A kind of panel says how to read one vector of a step.
struct WordPanel {
  static constexpr int kBytesPerStep = kStepBytes;
  static GLISK_INLINE vi read(const char* panel, size_t step, int vector) {
    return load<vi>(panel + step * kBytesPerStep + vector * sizeof(vi));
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

template <class Panel = WordPanel>
struct ByteOp : Panel {
  static GLISK_INLINE vi apply(vi sum, vi a, vi b) { return dot8(sum, a, b); }
};

// dot8 takes its first operand unsigned on x86, and here that is the panel's.
template <class Panel = WordPanel>
struct UnsignedPanelOp : Panel {
  static GLISK_INLINE vi apply(vi sum, vi a, vi b) { return dot8(sum, b, a); }
};

// Fetches consecutive memory into the second-level cache, `stride` bytes at a time.
struct Prefetcher {
  const char* next = nullptr;
  size_t stride = 0;

  template <int Times>
  GLISK_INLINE void advance() {
    GLISK_UNROLL
    for (int i = 0; i < Times; i++, next += stride) {
      __builtin_prefetch(next, 0, 2);
    }
  }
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

  // Adds the products of one word of each row.
  template <class Op>
  GLISK_INLINE void add_step(const char* rows, size_t row_bytes, const char* const (&panels)[P],
                             size_t step) {
    vi b[kVectors];
    GLISK_UNROLL
    for (int v = 0; v < kVectors; v++) {
      b[v] = Op::read(panels[v / kPanelVectors], step, v % kPanelVectors);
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

  // Adds the products of Steps words, without a loop.
  template <class Op, int Steps>
  GLISK_INLINE void add_unrolled(const char* rows, size_t row_bytes,
                                 const char* const (&panels)[P]) {
    GLISK_UNROLL
    for (int step = 0; step < Steps; step++) {
      add_step<Op>(rows, row_bytes, panels, step);
    }
  }

  // Adds the products of `steps` words. A narrow tile's step is too short to pay for a loop.
  template <class Op>
  GLISK_INLINE void add_steps(const char* rows, size_t row_bytes, const char* const (&panels)[P],
                              int steps) {
    constexpr int kUnroll = kTilePanels == 1 ? 8 : 1;
    size_t step = 0;
    GLISK_ROLLED
    for (; step + kUnroll <= size_t(steps); step += kUnroll) {
      GLISK_UNROLL
      for (int i = 0; i < kUnroll; i++) {
        add_step<Op>(rows, row_bytes, panels, step + i);
      }
    }
    GLISK_ROLLED
    for (; kUnroll > 1 && step < size_t(steps); step++) {
      add_step<Op>(rows, row_bytes, panels, step);
    }
  }

  // The same, and each step also advances `ahead` Prefetches times.
  template <class Op, int Prefetches>
  GLISK_INLINE void add(const char* rows, size_t row_bytes, const char* const (&panels)[P],
                        int steps, Prefetcher ahead) {
    GLISK_ROLLED
    for (size_t step = 0; step < size_t(steps); step++) {
      ahead.advance<Prefetches>();
      add_step<Op>(rows, row_bytes, panels, step);
    }
  }
};

}  // namespace
}  // namespace glisk
