// A linear layer with its norm, bias, activation, gate and residual, in two passes: make each
// token's operand, then multiply blocks of tokens by strips of columns.
#pragma once

#include "nibble_product.h"
#include "quantise.h"

namespace glisk {
namespace {

// int16 activations by int8 weights, widened as they are read.
struct WideningOp : ShortOp {
  static constexpr int kStepBytes = 2 * kPanel;
  static GLISK_INLINE vi read(const char* step, int vector) {
    typedef int8_t Narrow __attribute__((vector_size(2 * kLanes)));
    return widen_bytes(load<Narrow>(step + vector * sizeof(Narrow)));
  }
};

template <Recipe recipe>
struct Product {
  static constexpr int kRowsPerToken = recipe == Recipe::Wide && !kShortSums ? 2 : 1;
  static constexpr int kTileTokens = kTileRows / kRowsPerToken;
  static constexpr bool kShortOperands = recipe == Recipe::Wide && kShortSums;
  static constexpr int kValueBytes = recipe == Recipe::Float ? 4 : (kShortOperands ? 2 : 1);

  const LinearCall& call;
  const Packing layout;
  const size_t row_bytes;  // A spare cache line keeps a tile's rows out of each other's cache sets.
  char* operands = nullptr;
  float* token_scales = nullptr;

  explicit Product(const LinearCall& c)
      : call(c), layout(c.weights), row_bytes(size_t(layout.depth) * kValueBytes + 64) {}

  // Norms and rounds each token into `operands`.
  void prepare(Pool& pool) {
    const size_t token_bytes = kRowsPerToken * row_bytes;
    const size_t tokens = call.x.rows;
    operands = shared_scratch(pool, tokens * (token_bytes + 4));
    token_scales = reinterpret_cast<float*>(operands + tokens * token_bytes);
    auto* scratch = reinterpret_cast<float*>(thread_scratch(pool, 4 * size_t(layout.depth)));
    parallel_rows(pool, call.x.rows, layout.depth, [&](int token, int thread) {
      float* own = scratch + size_t(thread) * layout.depth;
      const float* x = padded(call.x.row(token), call.x.columns, layout.depth, call.norm, own);
      token_scales[token] =
          quantise_token(x, layout.depth, recipe, own, operands + token * token_bytes, row_bytes);
    });
  }

  // Writes the unscaled products of T tokens and P panels to `out`, from `column` on.
  template <int T, int P, int Lines>
  GLISK_NOINLINE void multiply(int token, int panel, const char* ahead, Strip& out,
                               int column) const {
    constexpr int R = T * kRowsPerToken;
    const char* rows = operands + token * kRowsPerToken * row_bytes;
    const char* starts =
        call.weights.data + layout.starts + size_t(panel) * layout.start_groups * 4 * kPanel;
    const char* panels[P];
    for (int p = 0; p < P; p++) {
      panels[p] = call.weights.data + (panel + p) * layout.panel_bytes;
    }
    const int depth = layout.depth;
    const size_t stride = row_bytes;
    Tile<R, P> tile{};
    if constexpr (recipe == Recipe::Float) {
      tile.template add<FloatOp, Lines>(rows, stride, panels, depth, ahead);
      tile.each([&](vi sum, int r, int c) { store(out[r] + column + c, sum); });
    } else if constexpr (!kShortSums) {
      // Under Wide, a token's second row is the remainder of its first.
      tile.each([&](vi& sum, int, int c) { sum = load<vi>(starts + 4 * c); });
      tile.template add<ByteOp, Lines>(rows, stride, panels, depth / 4, ahead);
      tile.each([&](vi sum, int r, int c) {
        float* to = out[r / kRowsPerToken] + column + c;
        store(to, r % kRowsPerToken ? fmadd(to_float(sum), splat(1 / kRemainderScale), load(to))
                                    : to_float(sum));
      });
    } else if constexpr (recipe == Recipe::Wide) {
      // The sums move into floats before they can overflow.
      for (int k = 0; k < depth; k += kWideFlush) {
        tile = {};
        tile.template add<WideningOp, Lines>(rows + 2 * k, stride, panels,
                                             lesser(kWideFlush, depth - k) / 2, ahead);
        tile.each([&](vi sum, int r, int c) {
          store(out[r] + column + c, to_float(sum) + (k ? load(out[r] + column + c) : vf{}));
        });
        panels[0] += kWideFlush * kPanel;
        ahead += kWideFlush * kPanel;
      }
    } else {
      // A group is summed in 16-bit lanes, whose pairs are then added to 32-bit totals in `out`.
      tile.each([&](vi, int r, int c) { store(out[r] + column + c, vi{}); });
      for (int k = 0; k < depth; k += kGroup) {
        tile.each([&](vi& sum, int, int c) { sum = load<vi>(starts + 4 * c); });
        tile.template add<ByteOp, Lines>(rows + k, stride, panels, kGroup / 4, ahead);
        tile.each([&](vi sum, int r, int c) {
          store(out[r] + column + c,
                dot16(load<vi>(out[r] + column + c), sum, splat_word(kTwoOnes)));
        });
        starts += 4 * kPanel;
        panels[0] += kGroup * kPanel;
        ahead += kGroup * kPanel;
      }
      tile.each([&](vi, int r, int c) {
        store(out[r] + column + c, to_float(load<vi>(out[r] + column + c)));
      });
    }
  }

  // Multiplies tokens [begin, end) by one strip. Meanwhile the next strip is fetched from memory:
  // all at once if there is a single tile of tokens, and otherwise one panel with each tile.
  void strip(int begin, int end, int panel, int panels, const char* next) const {
    alignas(64) Strip sums;
    for (int token = begin; token < end; token += kTileTokens) {
      const int pass = (token - begin) / kTileTokens;
      int tokens = lesser(kTileTokens, end - token);
      for (int p = 0; p < panels; p += kTilePanels) {
        with_count<kTileTokens>(tokens, [&](auto t) {
          with_count<kTilePanels>(lesser(kTilePanels, panels - p), [&](auto width) {
            constexpr int T = decltype(t)::value;
            constexpr int P = decltype(width)::value;
            if (end - begin <= kTileTokens) {
              multiply<T, P, P>(token, panel + p, next + p * layout.panel_bytes, sums, p * kPanel);
            } else {
              multiply<T, P, 1>(token, panel + p, next + pass % panels * layout.panel_bytes, sums,
                                p * kPanel);
            }
          });
        });
      }
      finish(call, layout, sums, token_scales, token, tokens, panel, panels);
    }
  }

  void run(Pool& pool) {
    prepare(pool);
    each_strip(pool, call, layout, kRowsPerToken * row_bytes, kTileTokens, kStripPanels,
               [&](int begin, int end, int panel, int panels, int, const char* next) {
                 strip(begin, end, panel, panels, next);
               });
  }
};

void linear(Pool& pool, const LinearCall& call) {
  static_assert(!kShortSums || kTilePanels == 1, "the short-sum loops advance one panel");
  if (call.x.rows == 0) {
    return;
  }
  switch (call.weights.recipe) {
    case Recipe::Float:
      return Product<Recipe::Float>(call).run(pool);
    case Recipe::Wide:
      return Product<Recipe::Wide>(call).run(pool);
    case Recipe::Narrow:
      return Product<Recipe::Narrow>(call).run(pool);
    default:
      return NibbleProduct(call).run(pool);
  }
}

}  // namespace
}  // namespace glisk
