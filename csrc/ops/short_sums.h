// Byte products on x86 without VNNI, where dot8 adds each pair of products to a 16-bit sum.
//
// A row is summed in groups of 32 or 64 inputs, and each half of a word sums half of a group. The
// L2 norms of the values that meet in one sum are bounded, so by Cauchy-Schwarz it fits 16 bits.
// The multiply that widens it also applies a whole number, which gives each half group of a token a
// scale of its own. With groups of 32 that is as accurate as an exact byte product.
//
// Weights are the unsigned operand, so that the compensation of each sum belongs to the token, and
// the weights take no more memory. Sums wrap around, and only their last value has to fit.
#pragma once

#include "microkernels.h"

namespace glisk {
namespace {

// Bounds on the norms of a half group, after rounding. The product of the two is below 2^15.
struct NormLimits {
  int group;
  float weights, activations;
};
constexpr NormLimits kShortLimits = {32, 204, 160};
constexpr NormLimits kLongLimits = {64, 252, 130};
constexpr NormLimits kNarrowLimits = {32, 309, 106};  // Weights of 5 or 6 bits fill more of a byte.

GLISK_INLINE NormLimits norm_limits(const LinearCall& call) {
  if (call.weights.recipe != Recipe::W8A8) {
    return kNarrowLimits;
  }
  return call.long_sums ? kLongLimits : kShortLimits;
}

// Returns the most that rounding to multiples of `step` can add to the norm of a half group.
GLISK_INLINE float rounding_margin(int group, int step = 1) {
  return 0.5f * step * __builtin_sqrtf(group / 2);
}

// Part of a token's operand. The chunks of kTileRows tokens are interleaved, so that a tile reaches
// all of them from one pointer.
struct Chunk {
  static constexpr int kInputs = 32;
  static constexpr int kSteps = kInputs / kWordBytes;

  char codes[kInputs];
  int32_t compensation, multipliers;  // Each is two int16, for the two halves of a word.
};

struct ShortSumOperands {
  // The words of kLanes steps are made from four vectors, lane by lane: two give their low halves,
  // and two their high halves. Both operands have that order.
  static constexpr int kQuad = kWordBytes * kLanes;
  static constexpr float kMinScale = 1e-18f;  // Smaller values could square to nothing.

  // Combines the lanes of each group: those of `low` into its even lanes, and `high` into the odd.
  template <class Combine>
  static GLISK_INLINE vf fold(vf low, vf high, int group, const Combine& combine) {
    const vi is_odd = (kLaneIndices & 1) != 0;
    vf x = combine(is_odd ? high : low, swap_lanes<1>(is_odd ? low : high));
    x = combine(x, swap_lanes<2>(x));
    x = combine(x, swap_lanes<4>(x));
    if (kLanes == 16 && group == 64) {
      x = combine(x, swap_lanes<8 % kLanes>(x));
    }
    return x;
  }

  static GLISK_INLINE vf fold_sums(vf low, vf high, int group) {
    return fold(low, high, group, [](vf a, vf b) { return a + b; });
  }

  // Returns the norms of the half groups in Span values, as `fold` orders them.
  template <int Span>
  static GLISK_INLINE vf half_norms(const float* x, int group) {
    vf squares[2] = {};
    GLISK_UNROLL
    for (int i = 0; i < Span / kLanes; i++) {
      const vf v = load(x + i * kLanes);
      squares[i / 2 % 2] = fmadd(v, v, squares[i / 2 % 2]);
    }
    return vsqrt(fold_sums(squares[0], squares[1], group));
  }

  // Returns for each half group the largest size of a value, or of a pair's sum. While that is at
  // most 127 before rounding, dot8 cannot saturate.
  template <int Span>
  static GLISK_INLINE vf half_peaks(const float* x, int group) {
    vf doubled[2] = {};
    GLISK_UNROLL
    for (int i = 0; i < Span / kLanes; i += 2) {
      const vf a = load(x + i * kLanes);
      const vf b = load(x + (i + 1) * kLanes);
      doubled[i / 2 % 2] = vmax(doubled[i / 2 % 2], vabs(a) + vabs(b) + vabs(a + b));
    }
    return 0.5f * fold(doubled[0], doubled[1], group, [](vf a, vf b) { return vmax(a, b); });
  }

  // Writes the chunks of Span values, whose half groups have the scales `multipliers * unit`.
  template <int Span>
  static GLISK_INLINE void write_chunks(const float* x, int group, vf multipliers, float unit,
                                        Chunk* chunks) {
    const vi is_odd = (kLaneIndices & 1) != 0;
    const vf inverse = 1.f / (multipliers * unit);
    const vf other = swap_lanes<1>(inverse);
    const vf inverses[] = {is_odd ? other : inverse, is_odd ? inverse : other};
    vi words[Span / kQuad];
    vi sums{};
    GLISK_UNROLL
    for (int quad = 0; quad < Span / kQuad; quad++) {
      vf rounded[kWordBytes];
      GLISK_UNROLL
      for (int i = 0; i < kWordBytes; i++) {
        rounded[i] = fmadd(load(x + quad * kQuad + i * kLanes), inverses[i / 2], splat(kRounder));
      }
      words[quad] = interleave_bytes(rounded);
      sums = dot8(sums, splat_word(0x80808080), words[quad]);
    }
    const vi compensation = negated_group_sums(sums, group);
    const Shorts factors = low_shorts(to_int(multipliers));
    GLISK_UNROLL
    for (int i = 0; i < Span / Chunk::kInputs; i++) {
      const int lane = i * Chunk::kSteps % kLanes;
      Chunk& chunk = chunks[i * kTileRows];
      __builtin_memcpy(chunk.codes, reinterpret_cast<char*>(words) + i * Chunk::kInputs,
                       Chunk::kInputs);
      chunk.compensation = compensation[lane];
      chunk.multipliers = load<int32_t>(reinterpret_cast<const int16_t*>(&factors) + lane);
    }
  }

  // Adds up the words of each group as pairs of int16, which wrap around, and negates them.
  static GLISK_INLINE vi negated_group_sums(vi words, int group) {
    typedef uint16_t Halves __attribute__((vector_size(sizeof(vi))));
    Halves x = Halves(words);
    x += Halves(swap_lanes<1>(vf(x)));
    x += Halves(swap_lanes<2>(vf(x)));
    x += Halves(swap_lanes<4>(vf(x)));
    if (kLanes == 16 && group == 64) {
      x += Halves(swap_lanes<8 % kLanes>(vf(x)));
    }
    return vi(-x);
  }

  template <int Group>
  static float write_groups(const float* x, int depth, float norm_limit, float* scales, char* to) {
    constexpr int kSpan = Group > kQuad ? Group : kQuad;
    const float per_norm = 1 / (norm_limit - rounding_margin(Group));
    vf largest = splat(kMinScale);
    for (int at = 0; at < depth; at += kSpan) {
      const vf by_peak = half_peaks<kSpan>(x + at, Group) * (1 / 127.f);
      const vf scale = vmax(by_peak, half_norms<kSpan>(x + at, Group) * per_norm);
      store(scales + at, scale);
      largest = vmax(largest, scale);
    }
    // Each group adds less than 2^16 times its multiplier to an int32.
    const int max_multiplier = min(255, (1 << 15) / (depth / Group));
    const float unit = max_lanes(largest) / (max_multiplier - 0.5f);
    for (int at = 0; at < depth; at += kSpan) {
      const vf multipliers = to_float(to_int(load(scales + at) * (1 / unit)) + 1);
      write_chunks<kSpan>(x + at, Group, multipliers, unit,
                          reinterpret_cast<Chunk*>(to) + at / Chunk::kInputs * kTileRows);
    }
    return unit;
  }

  static size_t offset(int token, int depth) {
    const size_t tile_chunks = depth / Chunk::kInputs * kTileRows;
    return sizeof(Chunk) * (token / kTileRows * tile_chunks + token % kTileRows);
  }

  static float write_token(const LinearCall& call, const float* x, int depth, float* scratch,
                           char* to) {
    const NormLimits limits = norm_limits(call);
    const auto write = limits.group == 32 ? write_groups<32> : write_groups<64>;
    return write(x, depth, limits.activations, scratch, to);
  }

  // Returns the scale at which the weights keep within these limits, once they are rounded.
  template <int Group>
  static float limiting_scale(const float* x, int depth, const NormLimits& limits, int step) {
    constexpr int kSpan = Group > kQuad ? Group : kQuad;
    vf largest{};
    for (int at = 0; at < depth; at += kSpan) {
      largest = vmax(largest, half_norms<kSpan>(x + at, Group));
    }
    return max(max_lanes(largest) / (limits.weights - rounding_margin(Group, step)), kMinScale);
  }

  static float min_weight_scale(const float* x, int depth, int bits) {
    if (bits < 8) {
      return limiting_scale<32>(x, depth, kNarrowLimits, 256 >> bits);
    }
    return max(limiting_scale<32>(x, depth, kShortLimits, 1),
               limiting_scale<64>(x, depth, kLongLimits, 1));
  }

  static int32_t write_weights(const float* values, int depth, char* to) {
    for (int at = 0; at < depth; at += kQuad) {
      vf rounded[kWordBytes];
      for (int i = 0; i < kWordBytes; i++) {
        rounded[i] = load(values + at + i * kLanes) + (kRounder + 128);
      }
      store(to + at, interleave_bytes(rounded));
    }
    return 0;
  }
};

// Bytes by weights of Bits bits. The 32-bit totals are kept in memory, as the registers are full.
template <int Bits>
struct ShortByteSums {
  using Operands = ShortSumOperands;
  using Op = UnsignedPanelOp<NarrowPanel<Bits>>;
  static_assert(Chunk::kSteps == kNarrowSteps);

  // A few tokens read several panels side by side, and leave prefetching to the processor. On Zen 3
  // that reads memory a fifth faster than one panel with prefetch instructions does.
  static constexpr int panels_for(int tokens) {
    return max(kTilePanels, tokens == 1 ? 4 : tokens <= 3 ? 2 : 1);
  }

  template <int T, int P, bool Dense>
  static GLISK_INLINE void add(const TileArgs<P>& f, StripRow* out, int column) {
    if constexpr (Bits == 8) {
      if (norm_limits(f.call).group == kLongLimits.group) {
        return add_groups<T, P, Dense, kLongLimits.group>(f, out, column);
      }
    }
    add_groups<T, P, Dense, kShortLimits.group>(f, out, column);
  }

  template <int T, int P, bool Dense, int Group>
  static GLISK_NOINLINE void add_groups(const TileArgs<P>& f, StripRow* out, int column) {
    constexpr int kPrefetches = P * Bits / (Dense ? 2 : kDensePasses);
    Prefetcher ahead = f.prefetcher(Bits * kStepBytes, kPrefetches);
    const char* panels[P];
    __builtin_memcpy(panels, f.panels, sizeof panels);
    const Chunk* chunks = reinterpret_cast<const Chunk*>(f.rows);
    Tile<T, P> totals{};
    for (int groups = f.depth / Group; groups > 0; groups--) {
      Tile<T, P> tile;
      tile.each([&](vi& sum, int r, int) { sum = splat_word(chunks[r].compensation); });
      GLISK_UNROLL
      for (int i = 0; i < Group / Chunk::kInputs; i++, chunks += kTileRows) {
        ahead.advance<P <= kTilePanels ? kPrefetches : 0>();
        tile.template add_unrolled<Op, Chunk::kSteps>(reinterpret_cast<const char*>(chunks),
                                                      sizeof(Chunk), panels);
        for (const char*& panel : panels) {
          panel += Bits * kStepBytes;
        }
      }
      vi multipliers;
      tile.each([&](vi sum, int r, int c) {
        multipliers = c == 0 ? splat_word(chunks[r - kTileRows].multipliers) : multipliers;
        add_widened(totals.sums[r][c / kLanes], sum, multipliers);
      });
    }
    totals.each([&](vi total, int r, int c) { store(out[r] + column + c, to_float(total)); });
  }
};

}  // namespace
}  // namespace glisk
