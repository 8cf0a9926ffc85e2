// A linear layer with its norm, bias, activation, gate and residual, in two passes: quantise
// each token, then multiply blocks of tokens by strips of columns.
#pragma once

#include "microkernels.h"
#include "w4_matmul.h"

namespace glisk {
namespace {

template <class Microkernel>
struct Matmul {
  using Operands = typename Microkernel::Operands;
  static constexpr int kTokens = Microkernel::kTokens;

  const LinearCall& call;
  const Packing layout;
  char* operands = nullptr;
  float* token_scales = nullptr;

  explicit Matmul(const LinearCall& c) : call(c), layout(c.weights) {}

  size_t offset(int token) const { return Operands::offset(token, layout.depth); }

  // Norms, rotates and rounds one token into `operands`. `scratch` has room for 3 * depth floats.
  void prepare_token(int token, float* scratch) const {
    const int depth = layout.depth;
    if (token + 1 < call.x.rows) {  // Another core has often just written it.
      prefetch(call.x.row(token + 1), kWordBytes * call.x.columns);
    }
    const float* x = padded(call.x.row(token), call.x.columns, depth, call.norm, scratch);
    if (layout.bits) {
      x = rotate_row(x, depth, floats_at(call.weights, layout.factors),
                     floats_at(call.weights, layout.hartley_entries), scratch);
    }
    char* to = operands + offset(token);
    token_scales[token] = Operands::write_token(call, x, depth, scratch + 2 * depth, to);
  }

  void prepare(Pool& pool) {
    const int rows = round_up(round_up(call.x.rows, kTokens), kTileRows);
    const size_t bytes = (offset(rows) + kCacheLine) / kCacheLine * kCacheLine;
    operands = shared_scratch(pool, bytes + kWordBytes * rows);
    token_scales = reinterpret_cast<float*>(operands + bytes);
    const size_t own_floats = 3 * size_t(layout.depth);
    float* scratch = thread_floats(pool, own_floats);
    parallel_rows(pool, call.x.rows, layout.depth, [&](int token, int thread) {
      prepare_token(token, scratch + thread * own_floats);
    });
  }

  // Multiplies a strip's tokens by its panels, which lie at `weights` and are `panel_bytes` long.
  // Meanwhile the next strip is fetched from memory.
  void multiply(const Strip& strip, const char* weights, size_t panel_bytes) const {
    const char* data = call.weights.data + kStepBytes * strip.panel;
    StripArgs args{.call = call,
                   .row_bytes = offset(1),
                   .weights = weights,
                   .panel_bytes = panel_bytes,
                   .panels = strip.panels,
                   .compensation = data + layout.compensation,
                   .depth = layout.depth,
                   .ahead = strip.ahead,
                   .passes = ceil_div(strip.end - strip.begin, kTokens)};
    const size_t word_bytes = kStepBytes * strip.panels;  // A word for each column.
    prefetch(data + layout.scales, word_bytes);
    prefetch(data + layout.biases, word_bytes);
    prefetch(args.compensation + word_bytes, kShortSums ? 0 : word_bytes);
    alignas(64) StripRow sums[kTokens];
    for (int token = strip.begin; token < strip.end; token += kTokens) {
      args.rows = operands + offset(token);
      args.tokens = min(kTokens, strip.end - token);
      if (call.x.rows > kMinBlockTokens) {
        prefetch_output(call, token, args.tokens, strip.panel, strip.panels);
      }
      Microkernel::multiply(args, sums);
      epilogue(call, layout, sums, token_scales, token, args.tokens, strip.panel, strip.panels);
      args.ahead = args.ahead_of(strip.panels);
    }
  }

  void run(Pool& pool) {
    prepare(pool);
    for_each_strip(pool, call, layout, offset(kTileRows) / kTileRows, kTokens, kStripPanels,
                   [&](const Strip& strip) {
                     const char* weights = call.weights.data + strip.panel * layout.panel_bytes;
                     multiply(strip, weights, layout.panel_bytes);
                   });
  }

  // Runs a layer whose weights have Bits bits. Each thread widens a strip before it multiplies it.
  template <int Bits>
  void run_widened(Pool& pool) {
    prepare(pool);
    const size_t wide_bytes = size_t(layout.depth) * kPanel;
    const int width = max(2, kTilePanels);
    char* scratch = thread_scratch(pool, width * wide_bytes);
    for_each_strip(
        pool, call, layout, offset(kTileRows) / kTileRows, kTokens, width, [&](const Strip& strip) {
          char* own = scratch + strip.thread * width * wide_bytes;
          for (int p = 0; p < strip.panels; p++) {
            const char* panel = call.weights.data + (strip.panel + p) * layout.panel_bytes;
            widen_panel<Bits>(panel, layout.depth, own + p * wide_bytes);
          }
          multiply(strip, own, wide_bytes);
        });
  }
};

// A few tokens widen the weights in registers. More share one widening, with the same sums.
template <template <int> class Sums, class W8A8Microkernel, int Bits>
void narrow_linear(Pool& pool, const LinearCall& call) {
  constexpr int kFewTokens = 3;
  if (call.x.rows <= kFewTokens) {
    Matmul<TiledMicrokernel<Sums<Bits>, kFewTokens>>(call).run(pool);
  } else if constexpr (kInterleave == kWordBytes) {
    Matmul<W8A8Microkernel>(call).template run_widened<Bits>(pool);
  } else {
    Matmul<TiledMicrokernel<Sums<8>>>(call).template run_widened<Bits>(pool);
  }
}

template <template <int> class Sums, class W8A8Microkernel>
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
    case Recipe::W6A8:
      return narrow_linear<Sums, W8A8Microkernel, 6>(pool, call);
    case Recipe::W5A8:
      return narrow_linear<Sums, W8A8Microkernel, 5>(pool, call);
    default:
      return W4Matmul(call).run(pool);
  }
}

}  // namespace
}  // namespace glisk
