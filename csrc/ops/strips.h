// Splits a linear layer into tasks, and has the epilogue that turns a strip's sums into output.
#pragma once

#include "lora.h"
#include "tile.h"

namespace glisk {
namespace {

constexpr int kStripPanels = 4;
constexpr int kMinBlockTokens = 24;
constexpr int kBlockBytes = 192 << 10;  // A block of tokens and two strips fit a 512 KiB L2.

using StripRow = float[kStripPanels * kPanel];  // One token's products.

// Returns the outputs that a panel gives. Gate and up panels alternate.
GLISK_INLINE int panel_outputs(const Weights& weights) {
  return weights.gated ? kPanel / 2 : kPanel;
}

// Prefetches the epilogue's output, whose rows are too far apart for the hardware prefetcher.
GLISK_INLINE void prefetch_output(const LinearCall& call, int token, int tokens, int panel,
                                  int panels) {
  const int width = panel_outputs(call.weights);
  for (int t = token; t < token + tokens; t++) {
    for (int column = panel * width; column < (panel + panels) * width; column += kPanel) {
      __builtin_prefetch(call.out.row(t) + column, 1, 2);
    }
  }
}

GLISK_INLINE void write_outputs(const vf* results, int count, bool add, float* to) {
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    store(to + i, add ? results[i / kLanes] + load(to + i) : results[i / kLanes]);
  }
  for (; i < count; i++) {
    const float result = reinterpret_cast<const float*>(results)[i];
    to[i] = add ? result + to[i] : result;
  }
}

// Scales the products, applies bias, activation and gate, and writes or adds the result.
template <Activation kind, bool Exact, bool Gated>
void epilogue_with(const LinearCall& call, const Packing& layout, const StripRow* sums,
                   const float* token_scales, int token, int tokens, int panel, int panels) {
  constexpr int kOutputs = kStripPanels * kPanel / (Gated ? 2 : 1);
  const float* scales = floats_at(call.weights, layout.scales) + panel * kPanel;
  const float* own_biases = floats_at(call.weights, layout.biases) + panel * kPanel;
  const int first = panel * panel_outputs(call.weights);
  const int count = min(panels * panel_outputs(call.weights), call.out.columns - first);
  for (int t = 0; t < tokens; t++) {
    const vf token_scale = splat(token_scales ? token_scales[token + t] : 1);
    StripRow scratch;
    const float* biases = row_biases(call, token + t, own_biases, panel, panels, scratch);
    auto value = [&](int c) {
      return fmadd(load(sums[t] + c) * token_scale, load(scales + c), load(biases + c));
    };
    auto output = [&](int i) {
      const int c = Gated ? i + i / kPanel * kPanel : i;
      const vf y = activate<kind, Exact>(value(c));
      return Gated ? y * value(c + kPanel) : y;
    };
    vf results[kOutputs / kLanes];
    if (count == kOutputs) {  // Without a loop, the activations' long chains overlap.
      GLISK_UNROLL
      for (int i = 0; i < kOutputs; i += kLanes) {
        results[i / kLanes] = output(i);
      }
      write_outputs(results, kOutputs, call.add, call.out.row(token + t) + first);
    } else {
      GLISK_ROLLED
      for (int i = 0; i < count; i += kLanes) {
        results[i / kLanes] = output(i);
      }
      write_outputs(results, count, call.add, call.out.row(token + t) + first);
    }
  }
}

// Activations are as exact as float32 only in a layer of floats.
void epilogue(const LinearCall& call, const Packing& layout, const StripRow* sums,
              const float* token_scales, int token, int tokens, int panel, int panels) {
  with_activation(call.activation, [&](auto n) {
    constexpr auto kind = Activation(decltype(n)::value);
    const auto exact =
        call.weights.gated ? epilogue_with<kind, true, true> : epilogue_with<kind, true, false>;
    const auto quick =
        call.weights.gated ? epilogue_with<kind, false, true> : epilogue_with<kind, false, false>;
    const auto chosen = call.weights.recipe == Recipe::Float ? exact : quick;
    chosen(call, layout, sums, token_scales, token, tokens, panel, panels);
  });
}

// Returns the panels in a strip: `max_width`, or fewer to give every thread several tasks.
int strip_width(const Weights& weights, const Packing& layout, int max_width, int blocks,
                int min_tasks) {
  while (max_width > (weights.gated ? 2 : 1) &&
         blocks * ceil_div(layout.panels, max_width) < min_tasks) {
    max_width /= 2;
  }
  return max_width;
}

// Hints how the following layer will be split, assuming that it too has one block of tokens.
void hint_next_layer(Pool& pool, const Weights& next, int min_tasks) {
  if (!next.data) {
    hint_prefetch(pool, nullptr, 0, 0);
    return;
  }
  Packing layout(next);
  int width = strip_width(next, layout, kStripPanels, 1, min_tasks);
  hint_prefetch(pool, next.data, width * layout.panel_bytes, ceil_div(layout.panels, width));
}

// One task: a block of tokens, and some panels.
struct Strip {
  int begin, end;
  int panel, panels;
  int thread;
  const char* ahead;  // The weights that the thread will probably read next.
};

// Calls body(strip) for all strips, which are up to `width` panels wide.
template <class Body>
void for_each_strip(Pool& pool, const LinearCall& call, const Packing& layout, size_t token_bytes,
                    int tile_tokens, int width, const Body& body) {
  const int tokens = call.x.rows;
  const int min_tasks = 4 * active_threads(pool);
  int blocks = ceil_div(tokens, max(kMinBlockTokens, int(kBlockBytes / token_bytes)));
  // For more tasks, blocks get shorter, as far as they may, before strips get narrower. A long
  // call gets more still, because its threads end half a task apart.
  const int wanted_tasks = tokens > 4 * kMinBlockTokens ? 6 * min_tasks : min_tasks;
  blocks = max(blocks, min(ceil_div(wanted_tasks, ceil_div(layout.panels, width)),
                           tokens / kMinBlockTokens));
  width = strip_width(call.weights, layout, width, blocks, min_tasks);
  hint_next_layer(pool, blocks == 1 ? call.next : Weights{}, min_tasks);
  const int strips = ceil_div(layout.panels, width);
  const int block_tokens = round_up(ceil_div(tokens, blocks), tile_tokens);
  const int tasks = ceil_div(tokens, block_tokens) * strips;
  parallel_for(pool, tasks, [&](int task, int thread) {
    const int begin = task / strips * block_tokens;
    const int panel = task % strips * width;
    const int panels = min(width, layout.panels - panel);
    const char* ahead = prefetch_hint_after(pool, task, tasks, thread);
    if (!ahead) {
      ahead = call.weights.data + (panel + panels) * layout.panel_bytes;
    }
    body(Strip{begin, min(tokens, begin + block_tokens), panel, panels, thread, ahead});
  });
}

}  // namespace
}  // namespace glisk
