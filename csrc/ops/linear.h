// A linear layer with its norm, bias, activation, gate and residual, in two passes: make each
// token's operand, then multiply blocks of tokens by strips of columns.
#pragma once

#include "microkernels.h"
#include "w4_matmul.h"

namespace glisk {
namespace {

template <class Multiplier>
struct Product {
  static constexpr int kTokens = Multiplier::kTokens;

  const LinearCall& call;
  const Packing layout;
  const size_t row_bytes;  // A spare cache line keeps a tile's rows out of each other's cache sets.
  char* operands = nullptr;
  float* token_scales = nullptr;

  explicit Product(const LinearCall& c)
      : call(c),
        layout(c.weights),
        row_bytes(size_t(layout.depth) * Multiplier::kValueBytes + 64) {}

  // Norms and rounds each token into `operands`.
  void prepare(Pool& pool) {
    const size_t rows = round_up(call.x.rows, kTokens);
    operands = shared_scratch(pool, rows * (row_bytes + 4));
    token_scales = reinterpret_cast<float*>(operands + rows * row_bytes);
    auto* scratch = reinterpret_cast<float*>(thread_scratch(pool, 8 * size_t(layout.depth)));
    parallel_rows(pool, call.x.rows, layout.depth, [&](int token, int thread) {
      float* own = scratch + size_t(thread) * 2 * layout.depth;
      const float* x = padded(call.x.row(token), call.x.columns, layout.depth, call.norm, own);
      char* to = operands + token * row_bytes;
      token_scales[token] = quantise_token(call.weights, layout, x, own, to);
    });
  }

  // Multiplies tokens [begin, end) by one strip. Meanwhile the next strip is fetched from memory:
  // all at once if there is a single tile of tokens, and otherwise one panel with each tile.
  void strip(int begin, int end, int panel, int panels, const char* next) const {
    const char* data = call.weights.data;
    Factors factors{
        .row_bytes = row_bytes,
        .weights = data + panel * layout.panel_bytes,
        .panel_bytes = layout.panel_bytes,
        .panels = panels,
        .starts = data + layout.starts + size_t(panel) * layout.start_groups * 4 * kPanel,
        .depth = layout.depth,
        .whole_strip_ahead = end - begin <= kTokens};
    const size_t word_bytes = 4 * kPanel * panels;  // A word for each column.
    prefetch(data + layout.scales + 4 * kPanel * panel, word_bytes);
    prefetch(data + layout.biases + 4 * kPanel * panel, word_bytes);
    prefetch(factors.starts + layout.start_groups * word_bytes, layout.start_groups * word_bytes);
    alignas(64) StripRow sums[kTokens];
    for (int token = begin, pass = 0; token < end; token += kTokens, pass++) {
      factors.rows = operands + token * row_bytes;
      factors.tokens = lesser(kTokens, end - token);
      factors.ahead = next + pass % panels * layout.panel_bytes;
      if (call.x.rows > kShortestBlock) {
        prefetch_output(call, token, factors.tokens, panel, panels);
      }
      Multiplier::multiply(factors, sums);
      finish(call, layout, sums, token_scales, token, factors.tokens, panel, panels);
    }
  }

  void run(Pool& pool) {
    prepare(pool);
    each_strip(pool, call, layout, row_bytes, kTokens, kStripPanels,
               [&](int begin, int end, int panel, int panels, int, const char* next) {
                 strip(begin, end, panel, panels, next);
               });
  }
};

template <class NarrowMultiplier>
void linear(Pool& pool, const LinearCall& call) {
  if (call.x.rows == 0) {
    return;
  }
  if (call.adapted) {
    project_down(pool, call);
  }
  switch (call.weights.recipe) {
    case Recipe::Float:
      return Product<TiledMultiplier<FloatSums>>(call).run(pool);
    case Recipe::Wide:
      return Product<TiledMultiplier<WideSums>>(call).run(pool);
    case Recipe::Narrow:
      return Product<NarrowMultiplier>(call).run(pool);
    default:
      return NibbleProduct(call).run(pool);
  }
}

}  // namespace
}  // namespace glisk
