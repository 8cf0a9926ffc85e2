// The microkernels of a linear layer, one for each kind of operand.
//
// A microkernel has these members:
//   kValueBytes   the size of one activation
//   kTokens       how many tokens it takes at a time. It may read that many rows when given fewer.
//   multiply      writes the unscaled products of some tokens and up to kStripPanels panels
#pragma once

#include "quantise.h"
#include "strips.h"

namespace glisk {
namespace {

// Some tokens' operands, and a strip of weights.
struct StripArgs {
  const char* rows;
  size_t row_bytes;
  int tokens;
  const char* weights;  // The first panel.
  size_t panel_bytes;
  int panels;
  const char* compensation;  // The first panel's.
  int depth;
  // Weights to prefetch meanwhile: as many panels as these if `whole_strip_ahead`, or else one.
  const char* ahead;
  bool whole_strip_ahead;
};

// One register tile's share of a StripArgs.
template <int P>
struct TileArgs {
  const char* rows;
  size_t row_bytes;
  const char* panels[P];
  const char* compensation;
  int depth;
  const char* ahead;
};

// A microkernel that cuts a strip into register tiles. Sums::add<T, P, Lines> computes one, and
// prefetches as many bytes as Lines panels have.
template <class Sums>
struct TiledMicrokernel {
  static constexpr int kValueBytes = Sums::kValueBytes;
  static constexpr int kTokens = kTileRows;

  template <int T, int P>
  static GLISK_INLINE void multiply_tile(const StripArgs& f, int panel, StripRow* out) {
    const int sum_groups = kShortSums ? f.depth / kGroup : 1;
    const char* compensation = f.compensation + kStepBytes * panel * sum_groups;
    TileArgs<P> tile{f.rows, f.row_bytes, {}, compensation, f.depth, f.ahead};
    for (int p = 0; p < P; p++) {
      tile.panels[p] = f.weights + (panel + p) * f.panel_bytes;
    }
    if (f.whole_strip_ahead) {
      tile.ahead += panel * f.panel_bytes;
      Sums::template add<T, P, P>(tile, out, panel * kPanel);
    } else {
      Sums::template add<T, P, 1>(tile, out, panel * kPanel);
    }
  }

  static GLISK_INLINE void multiply(const StripArgs& f, StripRow* out) {
    for (int panel = 0; panel < f.panels; panel += kTilePanels) {
      with_count<kTokens>(f.tokens, [&](auto tokens) {
        with_count<kTilePanels>(min(kTilePanels, f.panels - panel), [&](auto panels) {
          multiply_tile<decltype(tokens)::value, decltype(panels)::value>(f, panel, out);
        });
      });
    }
  }
};

struct FloatSums {
  static constexpr int kValueBytes = 4;

  template <int T, int P, int Lines>
  static GLISK_NOINLINE void add(TileArgs<P> f, StripRow* out, int column) {
    Tile<T, P> tile{};
    tile.template add<FloatOp, Lines>(f.rows, f.row_bytes, f.panels, f.depth, f.ahead);
    tile.each([&](vi sum, int r, int c) { store(out[r] + column + c, sum); });
  }
};

// int16 activations by int8 weights, which are widened as they are read.
struct W8A14Sums {
  static constexpr int kValueBytes = 2;

  struct Op : ShortOp {
    static constexpr int kBytesPerStep = 2 * kPanel;
    static GLISK_INLINE vi read(const char* step, int vector) {
      typedef int8_t Int8s __attribute__((vector_size(2 * kLanes)));
      return widen_bytes(load<Int8s>(step + vector * sizeof(Int8s)));
    }
  };

  // The sums move into floats before they can overflow.
  template <int T, int P, int Lines>
  static GLISK_NOINLINE void add(TileArgs<P> f, StripRow* out, int column) {
    for (int k = 0; k < f.depth; k += kA14FlushDepth) {
      Tile<T, P> tile{};
      const int steps = min(kA14FlushDepth, f.depth - k) / 2;
      tile.template add<Op, Lines>(f.rows + 2 * k, f.row_bytes, f.panels, steps, f.ahead);
      tile.each([&](vi sum, int r, int c) {
        store(out[r] + column + c, to_float(sum) + (k ? load(out[r] + column + c) : vf{}));
      });
      for (const char*& panel : f.panels) {
        panel += kA14FlushDepth * kPanel;
      }
      f.ahead += Lines * kA14FlushDepth * kPanel;
    }
  }
};

// Bytes by bytes, where dot8 is exact.
struct W8A8Sums {
  static constexpr int kValueBytes = 1;

  template <int T, int P, int Lines>
  static GLISK_NOINLINE void add(TileArgs<P> f, StripRow* out, int column) {
    Tile<T, P> tile;
    tile.each([&](vi& sum, int, int c) { sum = load<vi>(f.compensation + kWordBytes * c); });
    tile.template add<ByteOp, Lines>(f.rows, f.row_bytes, f.panels, f.depth / kWordBytes, f.ahead);
    tile.each([&](vi sum, int r, int c) { store(out[r] + column + c, to_float(sum)); });
  }
};

// Bytes by bytes under kShortSums. A group is summed in 16-bit lanes, whose pairs are then added to
// 32-bit totals in `out`.
struct W8A8ShortSums {
  static constexpr int kValueBytes = 1;

  template <int T, int P, int Lines>
  static GLISK_NOINLINE void add(TileArgs<P> f, StripRow* out, int column) {
    const size_t panel_stride = kStepBytes * (f.depth / kGroup);
    Tile<T, P> tile{};
    tile.each([&](vi, int r, int c) { store(out[r] + column + c, vi{}); });
    for (int k = 0; k < f.depth; k += kGroup) {
      tile.each([&](vi& sum, int, int c) {
        sum = load<vi>(f.compensation + c / kPanel * panel_stride + kWordBytes * (c % kPanel));
      });
      tile.template add<ByteOp, Lines>(f.rows + k, f.row_bytes, f.panels, kGroup / kWordBytes,
                                       f.ahead);
      tile.each([&](vi sum, int r, int c) {
        float* total = out[r] + column + c;
        store(total, dot16(load<vi>(total), sum, splat_word(kTwoOnes)));
      });
      f.compensation += kStepBytes;
      for (const char*& panel : f.panels) {
        panel += kGroup * kPanel;
      }
      f.ahead += Lines * kGroup * kPanel;
    }
    tile.each([&](vi, int r, int c) {
      store(out[r] + column + c, to_float(load<vi>(out[r] + column + c)));
    });
  }
};

}  // namespace
}  // namespace glisk
