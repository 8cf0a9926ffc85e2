// How a linear layer is cut into tasks, and how a strip of products becomes its output.
#pragma once

#include "lora.h"
#include "tile.h"

namespace glisk {
namespace {

constexpr int kStripPanels = 4;
constexpr int kShortestBlock = 24;  // In tokens.
constexpr int kBlockBytes =
    192 << 10;  // Operands in a block: with two strips, inside a 512 KiB L2.

using StripRow = float[kStripPanels * kPanel];  // One token's products.

// Returns the outputs that a panel gives. Gate and up panels alternate.
GLISK_INLINE int panel_outputs(const Weights& weights) {
  return weights.gated ? kPanel / 2 : kPanel;
}

// Fetches what `finish` will write. Its rows are too far apart for the processor to foresee.
GLISK_INLINE void prefetch_output(const LinearCall& call, int token, int tokens, int panel,
                                  int panels) {
  const int width = panel_outputs(call.weights);
  for (int t = token; t < token + tokens; t++) {
    for (int column = panel * width; column < (panel + panels) * width; column += kPanel) {
      __builtin_prefetch(call.out.row(t) + column, 1, 2);
    }
  }
}

// Scales the products, applies bias, activation and gate, and writes or adds the result.
template <Activation kind>
void finish_with(const LinearCall& call, const Packing& layout, const StripRow* sums,
                 const float* token_scales, int token, int tokens, int panel, int panels) {
  const float* scales = floats_at(call.weights, layout.scales) + panel * kPanel;
  const float* own_biases = floats_at(call.weights, layout.biases) + panel * kPanel;
  const bool gated = call.weights.gated;
  const bool add = call.add;
  const int first = panel * panel_outputs(call.weights);
  const int count = lesser(panels * panel_outputs(call.weights), call.out.columns - first);
  for (int t = 0; t < tokens; t++) {
    vf token_scale = splat(token_scales ? token_scales[token + t] : 1);
    StripRow scratch;
    const float* biases = row_biases(call, token + t, own_biases, panel, panels, scratch);
    auto value = [&](int c) {
      return fmadd(load(sums[t] + c) * token_scale, load(scales + c), load(biases + c));
    };
    float* to = call.out.row(token + t) + first;
    for (int i = 0; i < count; i += kLanes) {
      int c = gated ? i + i / kPanel * kPanel : i;
      vf y = activate<kind>(value(c));
      if (gated) {
        y *= value(c + kPanel);
      }
      if (i + kLanes <= count) {
        store(to + i, add ? y + load(to + i) : y);
      } else {
        float rest[kLanes];
        store(rest, y);
        for (int j = i; j < count; j++) {
          to[j] = add ? rest[j - i] + to[j] : rest[j - i];
        }
      }
    }
  }
}

void finish(const LinearCall& call, const Packing& layout, const StripRow* sums,
            const float* token_scales, int token, int tokens, int panel, int panels) {
  with_activation(call.activation, [&](auto kind) {
    finish_with<Activation(decltype(kind)::value)>(call, layout, sums, token_scales, token, tokens,
                                                   panel, panels);
  });
}

// Returns the panels in a strip: `widest`, or fewer to give every thread several tasks.
int strip_width(const Weights& weights, const Packing& layout, int widest, int blocks, int wanted) {
  while (widest > (weights.gated ? 2 : 1) && blocks * ceil_div(layout.panels, widest) < wanted) {
    widest /= 2;
  }
  return widest;
}

// Tells the pool how the following layer will be cut, if it too has one block of tokens.
void announce_next(Pool& pool, const Weights& next, int wanted) {
  if (!next.data) {
    announce(pool, nullptr, 0, 0);
    return;
  }
  Packing layout(next);
  int width = strip_width(next, layout, kStripPanels, 1, wanted);
  announce(pool, next.data, width * layout.panel_bytes, ceil_div(layout.panels, width));
}

// Calls strip(begin, end, panel, panels, thread, ahead) for blocks of tokens and up to `width`
// panels. `ahead` is the weights that the thread will probably read next.
template <class Body>
void each_strip(Pool& pool, const LinearCall& call, const Packing& layout, size_t token_bytes,
                int tile_tokens, int width, const Body& strip) {
  const int tokens = call.x.rows;
  const int wanted = 4 * thread_count(pool);
  int blocks = ceil_div(tokens, greater(kShortestBlock, int(kBlockBytes / token_bytes)));
  // For more tasks, blocks get shorter, as far as they may, before strips get narrower.
  blocks = greater(
      blocks, lesser(ceil_div(wanted, ceil_div(layout.panels, width)), tokens / kShortestBlock));
  width = strip_width(call.weights, layout, width, blocks, wanted);
  announce_next(pool, blocks == 1 ? call.next : Weights{}, wanted);
  const int strips = ceil_div(layout.panels, width);
  const int block_tokens = round_up(ceil_div(tokens, blocks), tile_tokens);
  const int tasks = ceil_div(tokens, block_tokens) * strips;
  parallel(pool, tasks, [&](int task, int thread) {
    const int begin = task / strips * block_tokens;
    const int panel = task % strips * width;
    const int panels = lesser(width, layout.panels - panel);
    const char* ahead = announced_after(pool, task, tasks, thread);
    if (!ahead) {
      ahead = call.weights.data + (panel + panels) * layout.panel_bytes;
    }
    strip(begin, lesser(tokens, begin + block_tokens), panel, panels, thread, ahead);
  });
}

}  // namespace
}  // namespace glisk
