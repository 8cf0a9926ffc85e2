// The inner products of a linear layer, one for each kind of operand.
//
// A multiplier has these members:
//   kValueBytes   of one activation
//   kTokens       that it takes at a time. It may read this many rows of operands when given fewer.
//   multiply      writes the unscaled products of some tokens and up to kStripPanels panels
#pragma once

#include "quantise.h"
#include "strips.h"

namespace glisk {
namespace {

// Some tokens' operands, and a strip of weights.
struct Factors {
  const char* rows;
  size_t row_bytes;
  int tokens;
  const char* weights;  // The first panel.
  size_t panel_bytes;
  int panels;
  const char* starts;  // The first panel's.
  int depth;
  // Weights to prefetch meanwhile: as many panels as these if `whole_strip_ahead`, or else one.
  const char* ahead;
  bool whole_strip_ahead;
};

// One register tile's share of some Factors.
template <int P>
struct TileFactors {
  const char* rows;
  size_t row_bytes;
  const char* panels[P];
  const char* starts;
  int depth;
  const char* ahead;
};

// A multiplier that cuts a strip into register tiles. Sums::add<T, P, Lines> computes one, and
// prefetches as many bytes as Lines panels have.
template <class Sums>
struct TiledMultiplier {
  static constexpr int kValueBytes = Sums::kValueBytes;
  static constexpr int kTokens = kTileRows;

  template <int T, int P>
  static GLISK_INLINE void multiply_tile(const Factors& f, int panel, StripRow* out) {
    const int start_groups = kShortSums ? f.depth / kGroup : 1;
    const char* starts = f.starts + 4 * kPanel * panel * start_groups;
    TileFactors<P> tile{f.rows, f.row_bytes, {}, starts, f.depth, f.ahead};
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

  static GLISK_INLINE void multiply(const Factors& f, StripRow* out) {
    for (int panel = 0; panel < f.panels; panel += kTilePanels) {
      with_count<kTokens>(f.tokens, [&](auto tokens) {
        with_count<kTilePanels>(lesser(kTilePanels, f.panels - panel), [&](auto panels) {
          multiply_tile<decltype(tokens)::value, decltype(panels)::value>(f, panel, out);
        });
      });
    }
  }
};

struct FloatSums {
  static constexpr int kValueBytes = 4;

  template <int T, int P, int Lines>
  static GLISK_NOINLINE void add(TileFactors<P> f, StripRow* out, int column) {
    Tile<T, P> tile{};
    tile.template add<FloatOp, Lines>(f.rows, f.row_bytes, f.panels, f.depth, f.ahead);
    tile.each([&](vi sum, int r, int c) { store(out[r] + column + c, sum); });
  }
};

// int16 activations by int8 weights, which are widened as they are read.
struct WideSums {
  static constexpr int kValueBytes = 2;

  struct Op : ShortOp {
    static constexpr int kStepBytes = 2 * kPanel;
    static GLISK_INLINE vi read(const char* step, int vector) {
      typedef int8_t Narrow __attribute__((vector_size(2 * kLanes)));
      return widen_bytes(load<Narrow>(step + vector * sizeof(Narrow)));
    }
  };

  // The sums move into floats before they can overflow.
  template <int T, int P, int Lines>
  static GLISK_NOINLINE void add(TileFactors<P> f, StripRow* out, int column) {
    for (int k = 0; k < f.depth; k += kWideFlush) {
      Tile<T, P> tile{};
      const int steps = lesser(kWideFlush, f.depth - k) / 2;
      tile.template add<Op, Lines>(f.rows + 2 * k, f.row_bytes, f.panels, steps, f.ahead);
      tile.each([&](vi sum, int r, int c) {
        store(out[r] + column + c, to_float(sum) + (k ? load(out[r] + column + c) : vf{}));
      });
      for (const char*& panel : f.panels) {
        panel += kWideFlush * kPanel;
      }
      f.ahead += Lines * kWideFlush * kPanel;
    }
  }
};

// Bytes by bytes, where dot8 is exact.
struct ByteSums {
  static constexpr int kValueBytes = 1;

  template <int T, int P, int Lines>
  static GLISK_NOINLINE void add(TileFactors<P> f, StripRow* out, int column) {
    Tile<T, P> tile;
    tile.each([&](vi& sum, int, int c) { sum = load<vi>(f.starts + 4 * c); });
    tile.template add<ByteOp, Lines>(f.rows, f.row_bytes, f.panels, f.depth / 4, f.ahead);
    tile.each([&](vi sum, int r, int c) { store(out[r] + column + c, to_float(sum)); });
  }
};

// Bytes by bytes under kShortSums. A group is summed in 16-bit lanes, whose pairs are then added to
// 32-bit totals in `out`.
struct ShortSums {
  static constexpr int kValueBytes = 1;

  template <int T, int P, int Lines>
  static GLISK_NOINLINE void add(TileFactors<P> f, StripRow* out, int column) {
    const size_t panel_starts = 4 * kPanel * (f.depth / kGroup);
    Tile<T, P> tile{};
    tile.each([&](vi, int r, int c) { store(out[r] + column + c, vi{}); });
    for (int k = 0; k < f.depth; k += kGroup) {
      tile.each([&](vi& sum, int, int c) {
        sum = load<vi>(f.starts + c / kPanel * panel_starts + 4 * (c % kPanel));
      });
      tile.template add<ByteOp, Lines>(f.rows + k, f.row_bytes, f.panels, kGroup / 4, f.ahead);
      tile.each([&](vi sum, int r, int c) {
        float* total = out[r] + column + c;
        store(total, dot16(load<vi>(total), sum, splat_word(kTwoOnes)));
      });
      f.starts += 4 * kPanel;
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
