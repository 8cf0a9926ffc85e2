// The matmul with a file's 4-bit codes. Activations are 8-bit, with a scale for each block of 32.
//
// A token or two multiply the codes as they come from memory. More tokens share one unpacking of
// each strip into bytes. The sums are the same either way, to the bit.
#pragma once

#include "strips.h"
#include "w4_packing.h"

namespace glisk {
namespace {

constexpr int kDirectTokens = 2;

GLISK_INLINE vi low_nibbles(vi x) { return x & 0x0f0f0f0f; }
GLISK_INLINE vi high_nibbles(vi x) { return vi(vu(x) >> 4) & 0x0f0f0f0f; }

struct W4Matmul {
  // The factors of one block of a token's bytes.
  struct Block {
    float scale;
    int32_t compensation;  // Cancels the codes' zero point of 8.
    float negative_sum;    // Multiplies the minimum.
  };

  const LinearCall& call;
  const Packing layout;
  const bool minimums;
  const size_t row_bytes;
  char* operands = nullptr;

  explicit W4Matmul(const LinearCall& c)
      : call(c),
        layout(c.weights),
        minimums(c.weights.recipe == Recipe::CodesWithMinimums),
        row_bytes(round_up(layout.depth + layout.depth / kBlock * sizeof(Block), 128) +
                  kCacheLine) {}

  // Rounds kBlock values to bytes.
  GLISK_INLINE Block quantise_block(const float* x, char* to) const {
    vf amax = splat(kTiny);
    for (int i = 0; i < kBlock; i += kLanes) {
      amax = vmax(amax, vabs(load(x + i)));
    }
    const float scale = max_lanes(amax) / 127;
    const vf inverse = splat(1 / scale);
    vf sums{};
    for (int i = 0; i < kBlock; i += kLanes) {
      vf rounded = fmadd(load(x + i), inverse, splat(kRounder));
      store_bytes(to + i, rounded);
      sums += rounded - kRounder;
    }
    const float sum = sum_lanes(sums);
    if (__builtin_isnan(sum)) {
      return {sum, 0, sum};  // Bytes cannot hold a NaN, so the scale does.
    }
    return {scale, minimums ? 0 : -8 * int32_t(sum), -scale * sum};
  }

  // Norms and rounds each token into `operands`: its bytes, and then its Blocks.
  void prepare(Pool& pool) {
    operands = shared_scratch(pool, call.x.rows * row_bytes);
    float* scratch = thread_floats(pool, layout.depth);
    parallel_rows(pool, call.x.rows, layout.depth, [&](int token, int thread) {
      float* own = scratch + size_t(thread) * layout.depth;
      const float* x = padded(call.x.row(token), call.x.columns, layout.depth, call.norm, own);
      char* to = operands + token * row_bytes;
      auto* blocks = reinterpret_cast<Block*>(to + layout.depth);
      for (int k = 0; k < layout.depth; k += kBlock) {
        blocks[k / kBlock] = quantise_block(x + k, to + k);
      }
    });
  }

  // Writes a panel's codes as bytes, in the layout of 8-bit weights.
  void unpack(int panel, char* to) const {
    const char* group = call.weights.data + panel * layout.panel_bytes;
    for (int block = 0; block < layout.depth / kBlock; block++, to += 2 * kBlockCodeBytes) {
      const char* codes = group + block / 2 * layout.group_bytes + block % 2 * kBlockCodeBytes;
      GLISK_UNROLL
      for (int i = 0; i < kBlockCodeBytes; i += sizeof(vi)) {
        vi both = load<vi>(codes + i);
        store(to + i, low_nibbles(both));
        store(to + kBlockCodeBytes + i, high_nibbles(both));
      }
    }
  }

  // Writes to `out` the products of T tokens and P panels. If Direct, `unpacked` is null, and as
  // many bytes as are read are prefetched, in order, from `ahead`.
  template <int T, int P, bool Direct>
  GLISK_NOINLINE void multiply(int token, int panel, const char* unpacked, const char* ahead,
                               StripRow* out, int column) const {
    // These are copies, which the compiler can keep in registers across stores.
    const size_t stride = row_bytes;
    const size_t panel_bytes = layout.panel_bytes;
    const size_t group_bytes = layout.group_bytes;
    const size_t depth = layout.depth;
    const char* rows = operands + token * stride;
    const char* group = call.weights.data + panel * panel_bytes;
    const bool with_minimums = minimums;
    Tile<T, P> totals{};  // Floats.
    // Prefetches a line for each panel. A group has eight of codes, and one for each factor.
    auto fetch = [&] {
      GLISK_UNROLL
      for (int p = 0; p < P; p++, ahead += kCacheLine) {
        __builtin_prefetch(ahead, 0, 2);
      }
    };
    for (size_t first = 0; first < depth; first += 2 * kBlock, group += group_bytes) {
      if (Direct) {
        fetch();
      }
      if (Direct && with_minimums) {
        fetch();
      }
      GLISK_UNROLL
      for (int half = 0; half < 2; half++) {
        const size_t k = first + half * kBlock;
        Tile<T, P> tile{};
        if constexpr (Direct) {
          GLISK_UNROLL
          for (int step = 0; step < 4; step++) {
            fetch();
            tile.each([&](vi& sum, int r, int c) {
              vi both = load<vi>(group + c / kPanel * panel_bytes + half * kBlockCodeBytes +
                                 kWordBytes * (step * kPanel + c % kPanel));
              const char* x = rows + r * stride + k + kWordBytes * step;
              sum = dot8(sum, low_nibbles(both), splat_word(load<int32_t>(x)));
              sum = dot8(sum, high_nibbles(both), splat_word(load<int32_t>(x + 16)));
            });
          }
        } else {
          const char* panels[P];
          for (int p = 0; p < P; p++) {
            panels[p] = unpacked + (p * depth + k) * kPanel;
          }
          tile.template add_unrolled<UnsignedPanelOp<>, kBlock / kWordBytes>(rows + k, stride,
                                                                             panels);
        }
        auto block = [&](int r) {
          return reinterpret_cast<const Block*>(rows + r * stride + depth) + k / kBlock;
        };
        // Returns the block's scales (kind 0) or minimums (kind 1), from column c on.
        auto factor = [&](int kind, int c) {
          vu word = load<vu>(group + c / kPanel * panel_bytes + 2 * kBlockCodeBytes +
                             kWordBytes * (kind * kPanel + c % kPanel));
          return to_float(vi(half ? word & 0xffff0000u : word << 16));
        };
        tile.each([&](vi sum, int r, int c) {
          vi compensation = splat_word(block(r)->compensation);
          vi whole =
              kShortSums ? dot16(compensation, sum, splat_word(kTwoOnes)) : compensation + sum;
          vi& total = totals.sums[r][c / kLanes];
          total = vi(fmadd(to_float(whole) * block(r)->scale, factor(0, c), vf(total)));
        });
        if (with_minimums) {
          totals.each([&](vi& total, int r, int c) {
            total = vi(fmadd(splat(block(r)->negative_sum), factor(1, c), vf(total)));
          });
        }
      }
    }
    totals.each([&](vi total, int r, int c) { store(out[r] + column + c, total); });
  }

  // Multiplies a strip, from the packed codes if `unpacked` is null.
  void multiply_strip(const Strip& strip, char* unpacked) const {
    const int panel = strip.panel;
    const int panels = strip.panels;
    const size_t unpacked_bytes = size_t(layout.depth) * kPanel;
    if (unpacked) {
      for (int p = 0; p < panels; p++) {
        unpack(panel + p, unpacked + p * unpacked_bytes);
      }
    }
    alignas(64) StripRow sums[kTileRows];
    for (int token = strip.begin; token < strip.end; token += kTileRows) {
      int tokens = min(kTileRows, strip.end - token);
      for (int p = 0; p < panels; p += kTilePanels) {
        with_count<kTilePanels>(min(kTilePanels, panels - p), [&](auto width) {
          constexpr int P = decltype(width)::value;
          if (unpacked) {
            with_count<kTileRows>(tokens, [&](auto t) {
              multiply<decltype(t)::value, P, false>(
                  token, panel + p, unpacked + p * unpacked_bytes, nullptr, sums, p * kPanel);
            });
          } else {
            with_count<kDirectTokens>(tokens, [&](auto t) {
              multiply<decltype(t)::value, P, true>(token, panel + p, nullptr,
                                                    strip.ahead + p * layout.panel_bytes, sums,
                                                    p * kPanel);
            });
          }
        });
      }
      epilogue(call, layout, sums, nullptr, token, tokens, panel, panels);
    }
  }

  void run(Pool& pool) {
    prepare(pool);
    const bool direct = call.x.rows <= kDirectTokens;
    const int width = direct ? kStripPanels : max(2, kTilePanels);
    const size_t own_bytes = size_t(layout.depth) * kPanel * width;
    char* scratch = direct ? nullptr : thread_scratch(pool, own_bytes);
    for_each_strip(pool, call, layout, row_bytes, kTileRows, width, [&](const Strip& strip) {
      multiply_strip(strip, direct ? nullptr : scratch + strip.thread * own_bytes);
    });
  }
};

}  // namespace
}  // namespace glisk
