// The microkernels of a linear layer, one for each kind of operand.
//
// A microkernel has these members:
//   Operands      how its operands are rounded, as in operands.h
//   kTokens       how many tokens it takes at a time. It may read that many rows when given fewer.
//   multiply      writes the unscaled products of some tokens and up to kStripPanels panels
#pragma once

#include "narrow_weights.h"
#include "operands.h"
#include "strips.h"

namespace glisk {
namespace {

// With fewer passes over a strip than this, each has to prefetch more than a line a step.
constexpr int kDensePasses = 4;

// Some tokens' operands, and a strip of weights.
struct StripArgs {
  const LinearCall& call;
  const char* rows;
  size_t row_bytes;
  int tokens;
  const char* weights;  // The first panel.
  size_t panel_bytes;
  int panels;
  const char* compensation;  // The first panel's.
  int depth;
  // Each of `passes` tiles of tokens prefetches its share of the next strip, from `ahead` on.
  const char* ahead;
  int passes;

  GLISK_INLINE const char* ahead_of(int panel) const {
    return ahead + uint32_t(panel * panel_bytes) / passes;
  }
};

// One register tile's share of a StripArgs.
template <int P>
struct TileArgs {
  const LinearCall& call;
  const char* rows;
  size_t row_bytes;
  const char* panels[P];
  const char* compensation;
  int depth;
  const char* ahead;
  int passes;

  // Returns a Prefetcher to be advanced `times` times for each `bytes` that are read of a panel.
  GLISK_INLINE Prefetcher prefetcher(int bytes, int times) const {
    return {ahead, size_t(ceil_div(P * bytes, times * passes))};
  }
};

// Returns the panels in a register tile of so many tokens. Sums may choose them.
template <class Sums>
constexpr int tile_panels(int tokens) {
  if constexpr (requires { Sums::panels_for(tokens); }) {
    return Sums::panels_for(tokens);
  } else {
    return kTilePanels;
  }
}

// A microkernel that cuts a strip into register tiles. Sums::add<T, P, Dense> computes one, where
// Dense means that there are fewer than kDensePasses.
template <class Sums, int Tokens = kTileRows>
struct TiledMicrokernel {
  using Operands = typename Sums::Operands;
  static constexpr int kTokens = Tokens;

  template <int T, int P>
  static GLISK_INLINE void multiply_tile(const StripArgs& f, int panel, StripRow* out) {
    const char* compensation = f.compensation + kStepBytes * panel;
    TileArgs<P> tile{f.call,       f.rows,  f.row_bytes,       {},
                     compensation, f.depth, f.ahead_of(panel), f.passes};
    for (int p = 0; p < P; p++) {
      tile.panels[p] = f.weights + (panel + p) * f.panel_bytes;
    }
    if constexpr (kTokens < kTileRows) {  // It is for a single pass.
      Sums::template add<T, P, true>(tile, out, panel * kPanel);
    } else if (f.passes < kDensePasses) {
      Sums::template add<T, P, true>(tile, out, panel * kPanel);
    } else {
      Sums::template add<T, P, false>(tile, out, panel * kPanel);
    }
  }

  static GLISK_INLINE void multiply(const StripArgs& f, StripRow* out) {
    with_count<kTokens>(f.tokens, [&](auto tokens) {
      constexpr int T = decltype(tokens)::value;
      constexpr int kWidth = tile_panels<Sums>(T);
      for (int panel = 0; panel < f.panels; panel += kWidth) {
        with_count<kWidth>(min(kWidth, f.panels - panel), [&](auto panels) {
          multiply_tile<T, decltype(panels)::value>(f, panel, out);
        });
      }
    });
  }
};

struct FloatSums {
  using Operands = FloatOperands;

  template <int T, int P, bool Dense>
  static GLISK_NOINLINE void add(TileArgs<P> f, StripRow* out, int column) {
    constexpr int kPrefetches = Dense ? P : 1;
    Tile<T, P> tile{};
    tile.template add<FloatOp, kPrefetches>(f.rows, f.row_bytes, f.panels, f.depth,
                                            f.prefetcher(kStepBytes, kPrefetches));
    tile.each([&](vi sum, int r, int c) { store(out[r] + column + c, sum); });
  }
};

// int16 activations by int8 weights, which are widened as they are read.
struct W8A14Sums {
  using Operands = A14Operands;

  struct Op : ShortOp {
    static constexpr int kBytesPerStep = 2 * kPanel;
    static GLISK_INLINE vi read(const char* panel, size_t step, int vector) {
      typedef int8_t Int8s __attribute__((vector_size(2 * kLanes)));
      return widen_bytes(load<Int8s>(panel + step * kBytesPerStep + vector * sizeof(Int8s)));
    }
  };

  // The sums move into floats before they can overflow.
  template <int T, int P, bool Dense>
  static GLISK_NOINLINE void add(TileArgs<P> f, StripRow* out, int column) {
    constexpr int kPrefetches = Dense ? P : 1;
    constexpr int kFlushDepth = Operands::kFlushDepth;
    Prefetcher ahead = f.prefetcher(Op::kBytesPerStep, kPrefetches);
    for (int k = 0; k < f.depth; k += kFlushDepth) {
      Tile<T, P> tile{};
      const int steps = min(kFlushDepth, f.depth - k) / 2;
      tile.template add<Op, kPrefetches>(f.rows + 2 * k, f.row_bytes, f.panels, steps, ahead);
      tile.each([&](vi sum, int r, int c) {
        store(out[r] + column + c, to_float(sum) + (k ? load(out[r] + column + c) : vf{}));
      });
      for (const char*& panel : f.panels) {
        panel += kFlushDepth * kPanel;
      }
      ahead.next += steps * kPrefetches * ahead.stride;
    }
  }
};

// Bytes by weights of Bits bits, where dot8 is exact.
template <int Bits>
struct ByteSums {
  using Operands = A8Operands;
  using Op = ByteOp<NarrowPanel<Bits>>;

  template <int T, int P, bool Dense>
  static GLISK_NOINLINE void add(TileArgs<P> f, StripRow* out, int column) {
    Tile<T, P> tile;
    tile.each([&](vi& sum, int, int c) { sum = load<vi>(f.compensation + kWordBytes * c); });
    if constexpr (Bits == 8) {
      constexpr int kPrefetches = Dense ? P : 1;
      tile.template add<Op, kPrefetches>(f.rows, f.row_bytes, f.panels, f.depth / kWordBytes,
                                         f.prefetcher(kStepBytes, kPrefetches));
    } else {
      Prefetcher ahead = f.prefetcher(Bits * kStepBytes, P * Bits);
      for (int k = 0; k < f.depth; k += kNarrowSteps * kWordBytes) {
        ahead.advance<P * Bits>();
        tile.template add_unrolled<Op, kNarrowSteps>(f.rows + k, f.row_bytes, f.panels);
        for (const char*& panel : f.panels) {
          panel += Bits * kStepBytes;
        }
      }
    }
    tile.each([&](vi sum, int r, int c) { store(out[r] + column + c, to_float(sum)); });
  }
};

}  // namespace
}  // namespace glisk
