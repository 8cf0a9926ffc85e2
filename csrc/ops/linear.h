// A linear layer with its norm, bias, activation, gate and residual, in two passes: quantise
// each token, then multiply blocks of tokens by strips of columns.
#pragma once

#include "microkernels.h"
#include "w4_matmul.h"

namespace glisk {
namespace {

template <class Microkernel>
struct Matmul {
  static constexpr int kTokens = Microkernel::kTokens;

  const LinearCall& call;
  const Packing layout;
  const size_t row_bytes;  // A spare cache line keeps a tile's rows out of each other's cache sets.
  char* operands = nullptr;
  float* token_scales = nullptr;

  explicit Matmul(const LinearCall& c)
      : call(c),
        layout(c.weights),
        row_bytes(size_t(layout.depth) * Microkernel::kValueBytes + kCacheLine) {}

  // Norms and rounds each token into `operands`.
  void prepare(Pool& pool) {
    const size_t rows = round_up(call.x.rows, kTokens);
    operands = shared_scratch(pool, rows * (row_bytes + kWordBytes));
    token_scales = reinterpret_cast<float*>(operands + rows * row_bytes);
    float* scratch = thread_floats(pool, 2 * size_t(layout.depth));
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
    StripArgs args{
        .row_bytes = row_bytes,
        .weights = data + panel * layout.panel_bytes,
        .panel_bytes = layout.panel_bytes,
        .panels = panels,
        .compensation = data + layout.compensation + size_t(panel) * layout.sum_groups * kStepBytes,
        .depth = layout.depth,
        .whole_strip_ahead = end - begin <= kTokens};
    const size_t word_bytes = kStepBytes * panels;  // A word for each column.
    prefetch(data + layout.scales + kStepBytes * panel, word_bytes);
    prefetch(data + layout.biases + kStepBytes * panel, word_bytes);
    prefetch(args.compensation + layout.sum_groups * word_bytes, layout.sum_groups * word_bytes);
    alignas(64) StripRow sums[kTokens];
    for (int token = begin, pass = 0; token < end; token += kTokens, pass++) {
      args.rows = operands + token * row_bytes;
      args.tokens = min(kTokens, end - token);
      args.ahead = next + pass % panels * layout.panel_bytes;
      if (call.x.rows > kMinBlockTokens) {
        prefetch_output(call, token, args.tokens, panel, panels);
      }
      Microkernel::multiply(args, sums);
      epilogue(call, layout, sums, token_scales, token, args.tokens, panel, panels);
    }
  }

  void run(Pool& pool) {
    prepare(pool);
    for_each_strip(pool, call, layout, row_bytes, kTokens, kStripPanels,
                   [&](int begin, int end, int panel, int panels, int, const char* next) {
                     strip(begin, end, panel, panels, next);
                   });
  }
};

template <class W8A8Microkernel>
void linear(Pool& pool, const LinearCall& call) {
  if (call.x.rows == 0) {
    return;
  }
  if (call.lora) {
    lora_shrink(pool, call);
  }
  switch (call.weights.recipe) {
    case Recipe::Float:
      return Matmul<TiledMicrokernel<FloatSums>>(call).run(pool);
    case Recipe::W8A14:
      return Matmul<TiledMicrokernel<W8A14Sums>>(call).run(pool);
    case Recipe::W8A8:
      return Matmul<W8A8Microkernel>(call).run(pool);
    default:
      return W4Matmul(call).run(pool);
  }
}

}  // namespace
}  // namespace glisk
