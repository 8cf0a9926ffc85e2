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

// Panels in a strip: `widest`, or fewer to give every thread several tasks.
int strip_width(const Weights& weights, const Packing& at, int widest, int blocks, int wanted) {
  while (widest > (weights.gated ? 2 : 1) && blocks * ceil_div(at.panels, widest) < wanted) widest /= 2;
  return widest;
}

// Tells the pool how the following layer will be cut, if it too has one block of tokens.
void announce_next(Pool& pool, const Weights& next, int wanted) {
  if (!next.data) return announce(pool, nullptr, 0, 0);
  Packing at(next);
  int width = strip_width(next, at, kStripPanels, 1, wanted);
  announce(pool, next.data, width * at.panel_bytes, ceil_div(at.panels, width));
}

// Calls strip(begin, end, panel, panels, thread, ahead) for blocks of tokens and up to `width`
// panels. `ahead` is the weights that the thread will probably read next.
template <class Body>
void each_strip(Pool& pool, const LinearCall& call, const Packing& at, size_t token_bytes, int tile_tokens, int width,
                const Body& strip) {
  int tokens = call.x.rows, wanted = 4 * thread_count(pool);
  int blocks = ceil_div(tokens, greater(24, int(kBlockBytes / token_bytes)));
  // For more tasks, blocks get shorter, down to 24 tokens, before strips get narrower.
  blocks = greater(blocks, lesser(ceil_div(wanted, ceil_div(at.panels, width)), tokens / 24));
  width = strip_width(call.weights, at, width, blocks, wanted);
  announce_next(pool, blocks == 1 ? call.next : Weights{}, wanted);
  int strips = ceil_div(at.panels, width), each = round_up(ceil_div(tokens, blocks), tile_tokens);
  int tasks = ceil_div(tokens, each) * strips;
  parallel(pool, tasks, [&](int task, int thread) {
    int begin = task / strips * each, panel = task % strips * width, panels = lesser(width, at.panels - panel);
    const char* ahead = announced_after(pool, task, tasks, thread);
    if (!ahead) ahead = call.weights.data + (panel + panels) * at.panel_bytes;
    strip(begin, lesser(tokens, begin + each), panel, panels, thread, ahead);
  });
}

}  // namespace
}  // namespace glisk
