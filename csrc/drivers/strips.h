// How a linear layer is cut into tasks, and how a strip of products becomes its output.
#pragma once

#include "packing.h"
#include "tile.h"

namespace glisk {
namespace {

constexpr int kStripPanels = 4;
constexpr int kBlockBytes = 192 << 10;  // Operands in a block: with two strips, inside a 512 KiB L2.

using Strip = float[kTileRows][kStripPanels * kPanel];

// Scales the products, applies bias, activation and gate, and writes or adds the result.
template <Activation kind>
void finish_with(const LinearCall& call, const Packing& at, const Strip& sums, const float* token_scales, int token, int tokens,
                 int panel, int panels) {
  auto* scales = reinterpret_cast<const float*>(call.weights.data + at.scales) + panel * kPanel;
  auto* biases = reinterpret_cast<const float*>(call.weights.data + at.biases) + panel * kPanel;
  const bool gated = call.weights.gated, add = call.add;
  const int first = panel * kPanel >> gated, count = lesser(panels * kPanel >> gated, call.out.columns - first);
  for (int t = 0; t < tokens; t++) {
    vf token_scale = splat(token_scales ? token_scales[token + t] : 1);
    auto value = [&](int c) { return fmadd(load(sums[t] + c) * token_scale, load(scales + c), load(biases + c)); };
    float* to = call.out.row(token + t) + first;
    for (int i = 0; i < count; i += kLanes) {
      int c = gated ? i + i / kPanel * kPanel : i;
      vf y = activate<kind>(value(c));
      if (gated) y *= value(c + kPanel);
      if (i + kLanes <= count) {
        store(to + i, add ? y + load(to + i) : y);
      } else {
        float rest[kLanes];
        store(rest, y);
        for (int j = i; j < count; j++) to[j] = add ? rest[j - i] + to[j] : rest[j - i];
      }
    }
  }
}

void finish(const LinearCall& call, const Packing& at, const Strip& sums, const float* token_scales, int token, int tokens,
            int panel, int panels) {
  with_count<5>(int(call.activation) + 1, [&](auto kind) {
    finish_with<Activation(decltype(kind)::value - 1)>(call, at, sums, token_scales, token, tokens, panel, panels);
  });
}

// Calls strip(begin, end, panel, panels, thread) for blocks of tokens and up to `width` panels.
template <class Body>
void each_strip(Pool& pool, const LinearCall& call, const Packing& at, size_t token_bytes, int tile_tokens, int width,
                const Body& strip) {
  int tokens = call.x.rows, wanted = 4 * thread_count(pool);
  int blocks = ceil_div(tokens, greater(24, int(kBlockBytes / token_bytes)));
  // To give every thread several tasks, make blocks shorter, down to 24 tokens, then strips narrower.
  blocks = greater(blocks, lesser(ceil_div(wanted, ceil_div(at.panels, width)), tokens / 24));
  while (width > (call.weights.gated ? 2 : 1) && blocks * ceil_div(at.panels, width) < wanted) width /= 2;
  int strips = ceil_div(at.panels, width), each = round_up(ceil_div(tokens, blocks), tile_tokens);
  parallel(pool, ceil_div(tokens, each) * strips, [&](int task, int thread) {
    int begin = task / strips * each, panel = task % strips * width;
    strip(begin, lesser(tokens, begin + each), panel, lesser(width, at.panels - panel), thread);
  });
}

}  // namespace
}  // namespace glisk
