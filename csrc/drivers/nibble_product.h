// The product with four-bit weights. Activations are 8-bit, with a scale for each block of 32.
//
// A token or two multiply the codes as they come from memory. More tokens share one unpacking of
// each strip into bytes. The sums are the same either way, to the bit.
#pragma once

#include "strips.h"

namespace glisk {
namespace {

constexpr int kDirectTokens = 2;

// dot8 takes its first operand unsigned on x86, and here that is the weights.
struct CodeOp : WordPanel {
  static GLISK_INLINE vi apply(vi sum, vi a, vi b) { return dot8(sum, b, a); }
};

GLISK_INLINE vi low_nibbles(vi x) { return x & 0x0f0f0f0f; }
GLISK_INLINE vi high_nibbles(vi x) { return vi(vu(x) >> 4) & 0x0f0f0f0f; }

struct NibbleProduct {
  // What goes with a block of a token's bytes.
  struct Block {
    float scale;
    int32_t start;       // Takes the 8 from every code.
    float negative_sum;  // Multiplies the minimum.
  };

  const LinearCall& call;
  const Packing at;
  const bool minimums;
  const size_t row_bytes;
  char* operands = nullptr;

  explicit NibbleProduct(const LinearCall& c)
      : call(c), at(c.weights), minimums(c.weights.recipe == Recipe::CodesWithMinimums),
        row_bytes(round_up(at.depth + at.depth / kBlock * sizeof(Block), 128) + 64) {}

  void prepare(Pool& pool) {
    operands = shared_scratch(pool, call.x.rows * row_bytes);
    auto* scratch = reinterpret_cast<float*>(thread_scratch(pool, 4 * size_t(at.depth)));
    parallel_rows(pool, call.x.rows, at.depth, [&](int token, int thread) {
      float* mine = scratch + size_t(thread) * at.depth;
      const float* x = padded(call.x.row(token), call.x.columns, at.depth, call.norm, mine);
      if (call.weights.recipe == Recipe::Nibbles) rotate(x, at.depth, mine), x = mine;
      char* to = operands + token * row_bytes;
      auto* blocks = reinterpret_cast<Block*>(to + at.depth);
      for (int k = 0; k < at.depth; k += kBlock) {
        vf top = splat(kTiny), sums{};
        for (int i = k; i < k + kBlock; i += kLanes) top = vmax(top, magnitude(load(x + i)));
        float scale = max_lanes(top) / 127, inverse = 1 / scale;
        for (int i = k; i < k + kBlock; i += kLanes) {
          vf rounded = fmadd(load(x + i), splat(inverse), splat(kRounder));
          store_bytes(to + i, rounded);
          sums += rounded - kRounder;
        }
        float sum = sum_lanes(sums);
        blocks[k / kBlock] = {sum == sum ? scale : sum, minimums || sum != sum ? 0 : -8 * int32_t(sum), -scale * sum};
      }
    });
  }

  // Writes a panel's codes as bytes, in the layout of 8-bit weights.
  void unpack(int panel, char* to) const {
    const char* group = call.weights.data + panel * at.panel_bytes;
    for (int block = 0; block < at.depth / kBlock; block++, to += 2 * kBlockCodeBytes) {
      const char* codes = group + block / 2 * at.group_bytes + block % 2 * kBlockCodeBytes;
      GLISK_UNROLL for (int i = 0; i < kBlockCodeBytes; i += sizeof(vi)) {
        vi both = load<vi>(codes + i);
        store(to + i, low_nibbles(both));
        store(to + kBlockCodeBytes + i, high_nibbles(both));
      }
    }
  }

  // Writes to `out` the products of T tokens and P panels. If Direct, `unpacked` is null, and as
  // many bytes as are read are prefetched, in order, from `ahead`.
  template <int T, int P, bool Direct>
  __attribute__((noinline)) void multiply(int token, int panel, const char* unpacked, const char* ahead, Strip& out,
                                          int column) const {
    const size_t stride = row_bytes, panel_bytes = at.panel_bytes, group_bytes = at.group_bytes, depth = at.depth;
    const char *rows = operands + token * stride, *group = call.weights.data + panel * panel_bytes;
    const bool with_minimums = minimums;
    Tile<T, P> totals{};  // Floats.
    auto fetch = [&] {  // A line for each panel. A group has eight of codes, and one for each factor.
      GLISK_UNROLL for (int p = 0; p < P; p++, ahead += 64) __builtin_prefetch(ahead, 0, 2);
    };
    for (size_t first = 0; first < depth; first += 2 * kBlock, group += group_bytes) {
      if (Direct) fetch();
      if (Direct && with_minimums) fetch();
      GLISK_UNROLL for (int half = 0; half < 2; half++) {
        const size_t k = first + half * kBlock;
        Tile<T, P> tile{};
        if constexpr (Direct) {
          GLISK_UNROLL for (int step = 0; step < 4; step++) {
            fetch();
            tile.each([&](vi& sum, int r, int c) {
              vi both = load<vi>(group + c / kPanel * panel_bytes + half * kBlockCodeBytes + 4 * (step * kPanel + c % kPanel));
              const char* x = rows + r * stride + k + 4 * step;
              sum = dot8(sum, low_nibbles(both), splat_word(load<int32_t>(x)));
              sum = dot8(sum, high_nibbles(both), splat_word(load<int32_t>(x + 16)));
            });
          }
        } else {
          const char* panels[P];
          for (int p = 0; p < P; p++) panels[p] = unpacked + (p * depth + k) * kPanel;
          tile.template add<CodeOp>(rows + k, stride, panels, kBlock / 4);
        }
        auto block = [&](int r) { return reinterpret_cast<const Block*>(rows + r * stride + depth) + k / kBlock; };
        auto factor = [&](int kind, int c) {
          vu word = load<vu>(group + c / kPanel * panel_bytes + 2 * kBlockCodeBytes + 4 * (kind * kPanel + c % kPanel));
          return to_float(vi(half ? word & 0xffff0000u : word << 16));
        };
        tile.each([&](vi sum, int r, int c) {
          vi start = splat_word(block(r)->start), whole = kShortSums ? dot16(start, sum, splat_word(0x10001)) : start + sum;
          vi& total = totals.sums[r][c / kLanes];
          total = vi(fmadd(to_float(whole) * block(r)->scale, factor(0, c), vf(total)));
        });
        if (with_minimums)
          totals.each([&](vi& total, int r, int c) { total = vi(fmadd(splat(block(r)->negative_sum), factor(1, c), vf(total))); });
      }
    }
    totals.each([&](vi total, int r, int c) { store(out[r] + column + c, total); });
  }

  void strip(int begin, int end, int panel, int panels, char* unpacked, const char* next) const {
    const size_t unpacked_bytes = size_t(at.depth) * kPanel;
    for (int p = 0; p < panels && unpacked; p++) unpack(panel + p, unpacked + p * unpacked_bytes);
    alignas(64) Strip sums;
    for (int token = begin; token < end; token += kTileRows) {
      int tokens = lesser(kTileRows, end - token);
      for (int p = 0; p < panels; p += kTilePanels) {
        with_count<kTilePanels>(lesser(kTilePanels, panels - p), [&](auto width) {
          constexpr int P = decltype(width)::value;
          if (unpacked)
            with_count<kTileRows>(tokens, [&](auto t) {
              multiply<decltype(t)::value, P, false>(token, panel + p, unpacked + p * unpacked_bytes, nullptr, sums, p * kPanel);
            });
          else
            with_count<kDirectTokens>(tokens, [&](auto t) {
              multiply<decltype(t)::value, P, true>(token, panel + p, nullptr, next + p * at.panel_bytes, sums, p * kPanel);
            });
        });
      }
      finish(call, at, sums, nullptr, token, tokens, panel, panels);
    }
  }

  void run(Pool& pool) {
    prepare(pool);
    const bool direct = call.x.rows <= kDirectTokens;
    const int width = direct ? kStripPanels : greater(2, kTilePanels);
    const size_t own_bytes = size_t(at.depth) * kPanel * width;
    char* scratch = direct ? nullptr : thread_scratch(pool, own_bytes);
    each_strip(pool, call, at, row_bytes, kTileRows, width, [&](int begin, int end, int panel, int panels, int thread, const char* next) {
      strip(begin, end, panel, panels, direct ? nullptr : scratch + thread * own_bytes, next);
    });
  }
};

}  // namespace
}  // namespace glisk
