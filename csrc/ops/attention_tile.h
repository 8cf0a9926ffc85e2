// Takes a few queries through one tile of a paged cache, and adds it to their running softmax.
#pragma once

#include "store.h"
#include "tile.h"

namespace glisk {
namespace {

// Weights are scaled to this sum at most: (262000 + rounding) * kValueLimit fits an int32.
constexpr float kWeightSum = 262000;

// A softmax over some of a row's keys. Its weighted sum of values follows it in memory.
struct alignas(64) Partial {
  float max_score;  // The largest score. Scores are in bits: logits times log2(e).
  float total;      // The sum of 2^(score - max_score); 0 if the row sees none of the keys.

  // What the earlier values and some later ones are multiplied by, before they are added.
  struct Factors {
    float earlier, later;
    GLISK_INLINE vf apply(vf sum, vf values) const {
      return fmadd(values, splat(later), sum * earlier);
    }
  };

  GLISK_INLINE float* values() { return reinterpret_cast<float*>(this + 1); }

  GLISK_INLINE void clear(int width) {
    max_score = -kInfinity;
    total = 0;
    zero_floats(values(), width);
  }

  // Takes in the softmax of some later keys, but for its values.
  GLISK_INLINE Factors extend(float later_max, float later_total) {
    if (later_total == 0) {
      return {1, 0};
    }
    const float lower = vexp2(splat(-__builtin_fabsf(max_score - later_max)))[0];
    const float choices[] = {1, lower};  // A branch would often be mispredicted.
    const Factors factors{choices[later_max > max_score], choices[later_max <= max_score]};
    max_score = max(max_score, later_max);
    total = total * factors.earlier + later_total * factors.later;
    return factors;
  }
};

// One query head of one token.
struct AttentionRow {
  float scale;  // From a dot product to a score in bits.
  float slope;  // In bits.
  int begin, end;
};

// A key tile's pages, as far as an item sees them, and their value scales side by side.
struct KeyTile {
  int origin;
  const char* pages[kKeyTile / kPanel];
  alignas(64) float value_scales[kKeyTile];
  // A value that is not finite, even one left by another request, must reach only the rows that
  // see it. So its scale is zero here, and those rows are made NaN afterwards.
  bool any_invalid;
  bool invalid[kKeyTile];  // Filled in only if `any_invalid`.
};

struct PageRange {
  int first, last;
};

// Returns the pages [first, last) of the tile at `origin` with a key that any of these rows sees.
PageRange seen_pages(const AttentionRow* rows, int count, int origin) {
  int begin = rows[0].begin;
  int end = rows[0].end;
  for (int r = 1; r < count; r++) {
    begin = min(begin, rows[r].begin);
    end = max(end, rows[r].end);
  }
  return {max(begin - origin, 0) / kPanel, ceil_div(max(min(end - origin, kKeyTile), 0), kPanel)};
}

template <bool Exact>
struct AttentionOp : ShortOp {};
template <>
struct AttentionOp<true> : FloatOp {};

template <bool Exact>
struct TileAttention {
  using Op = AttentionOp<Exact>;
  using Scores = float[kTileRows][kKeyTile];
  static constexpr int kWeightBytes = Exact ? sizeof(float) : sizeof(int16_t);

  const KvCache cache;
  const bool has_slopes;
  const size_t query_bytes, partial_bytes;
  const KeyTile& keys;

  // One row's softmax over this tile.
  struct Weighing {
    int begin, end;  // The keys that it sees.
    int from, to;    // The same, widened to whole vectors. They are equal if it sees none.
    float scale;     // From what its row of Scores holds to bits.
    float max_score, total;
    float unit;  // Of its weights.
    Partial::Factors factors;
  };

  // Writes the dot products of R queries with the keys of P pages.
  template <int R, int P>
  GLISK_NOINLINE void matmul_qk(const char* queries, int page, Scores& scores) const {
    const char* pages[P];
    for (int p = 0; p < P; p++) {
      pages[p] = keys.pages[page + p];
    }
    Tile<R, P> tile{};
    tile.template add_steps<Op>(queries, query_bytes, pages, cache.key_steps());
    const int scales = cache.scales_offset();
    tile.each([&](vi sum, int r, int c) {
      vf value = Op::value(sum);
      if constexpr (!Exact) {
        value *= load(pages[c / kPanel] + scales + kWordBytes * (c % kPanel));
      }
      store(scores[r] + page * kPanel + c, value);
    });
  }

  // Adds any ALiBi to a row's dot products, hides those that it does not see, and finds the
  // largest.
  GLISK_INLINE Weighing mask(float* scores, const AttentionRow& row) const {
    Weighing w{.begin = max(row.begin - keys.origin, 0),
               .end = min(row.end - keys.origin, kKeyTile),
               .scale = has_slopes ? 1 : row.scale,
               .unit = 1};
    if (w.begin >= w.end) {
      return w;
    }
    w.from = w.begin / kLanes * kLanes;
    w.to = round_up(w.end, kLanes);
    for (int i = w.begin; has_slopes && i < w.end; i++) {
      scores[i] = scores[i] * row.scale + row.slope * float(i - (row.end - 1 - keys.origin));
    }
    // Masked keys add exactly 0, so other rows' keys do not affect this row.
    auto hide = [&](int at) {
      const vi index = kLaneIndices + at;
      store(scores + at,
            (index >= w.begin) & (index < w.end) ? load(scores + at) : splat(-kInfinity));
    };
    hide(w.from);
    hide(w.to - kLanes);
    // Two maxima, so that neither waits for the other.
    vf max_even = load(scores + w.from);
    vf max_odd = load(scores + w.to - kLanes);
    for (int i = w.from + kLanes; i + kLanes < w.to; i += 2 * kLanes) {
      max_even = vmax(max_even, load(scores + i));
      max_odd = vmax(max_odd, load(scores + i + kLanes));
    }
    w.max_score = max_lanes(vmax(max_even, max_odd)) * w.scale;
    return w;
  }

  // Turns a row's scores into weights, which in an int16 cache include their values' scales.
  GLISK_INLINE void exponentiate(float* scores, Weighing& w) const {
    const vf scale = splat(w.scale);
    const vf shift = splat(-w.max_score);
    vf total{};
    vf sum{};
    vf largest = splat(kTiny);
    for (int i = w.from, to = w.to; i < to; i += kLanes) {
      vf weight = vexp2<Exact>(fmadd(load(scores + i), scale, shift));
      total += weight;
      if constexpr (!Exact) {
        weight *= load(keys.value_scales + i);
        sum += weight;
        largest = vmax(largest, weight);
      }
      store(scores + i, weight);
    }
    w.total = sum_lanes(total);
    if constexpr (!Exact) {
      w.unit = max(max_lanes(largest) * (1 / 32760.f), sum_lanes(sum) * (1 / kWeightSum));
    }
    for (int i = w.begin; keys.any_invalid && i < w.end; i++) {
      w.total = keys.invalid[i] ? __builtin_nanf("") : w.total;
    }
  }

  // Makes a row's weights operands, in place, with zeros over the rest of the `seen` pages.
  static GLISK_INLINE void round_weights(float* scores, const Weighing& w, PageRange seen) {
    char* weights = reinterpret_cast<char*>(scores);
    const vf inverse = splat(1 / w.unit);
    for (int i = w.from, to = w.to; !Exact && i < to; i += kLanes) {
      store_shorts(weights + 2 * i, fmadd(load(scores + i), inverse, splat(kRounder)));
    }
    auto zero = [&](int start, int stop) {
      if (start < stop) {
        __builtin_memset(weights + kWeightBytes * start, 0, kWeightBytes * (stop - start));
      }
    };
    zero(seen.first * kPanel, w.from);
    zero(w.to, seen.last * kPanel);
  }

  // Adds R rows' weighted sums of the `seen` values to their partials, for P panels of channels.
  template <int R, int P>
  GLISK_NOINLINE void matmul_pv(const Scores& weights, const Weighing* rows, PageRange seen,
                                int panel, char* partials) const {
    constexpr int kSteps = Exact ? kPanel : kPanel / 2;
    const int offset = cache.values_offset() + panel * kStepBytes * kSteps;
    Tile<R, P> tile{};
    for (int page = seen.first; page < seen.last; page++) {
      const char* values[P];
      for (int p = 0; p < P; p++) {
        values[p] = keys.pages[page] + offset + p * kStepBytes * kSteps;
      }
      tile.template add_steps<Op>(
          reinterpret_cast<const char*>(weights) + kWordBytes * kSteps * page, sizeof weights[0],
          values, kSteps);
    }
    const size_t stride = partial_bytes;
    char* first = partials + sizeof(Partial) + panel * kStepBytes;
    tile.each([&](vi sum, int r, int c) {
      char* to = first + r * stride + kWordBytes * c;
      store(to, rows[r].factors.apply(load(to), Op::value(sum) * rows[r].unit));
    });
  }

  // Each pass goes over all rows before the next begins, so that their reductions overlap.
  GLISK_NOINLINE void softmax(Scores& scores, const AttentionRow* rows, int count, PageRange seen,
                              Weighing* weighings, char* partials) const {
    for (int r = 0; r < count; r++) {
      weighings[r] = mask(scores[r], rows[r]);
    }
    for (int r = 0; r < count; r++) {
      exponentiate(scores[r], weighings[r]);
    }
    for (int r = 0; r < count; r++) {
      Weighing& w = weighings[r];
      round_weights(scores[r], w, seen);
      w.factors =
          reinterpret_cast<Partial*>(partials + r * partial_bytes)->extend(w.max_score, w.total);
    }
  }

  // Adds the tile to the partials of up to kTileRows rows.
  void attend(const char* queries, const AttentionRow* rows, int count, char* partials) const {
    const PageRange seen = seen_pages(rows, count, keys.origin);
    if (seen.first >= seen.last) {
      return;
    }
    alignas(64) Scores scores;
    Weighing weighings[kTileRows];
    with_count<kTileRows>(count, [&](auto height) {
      constexpr int R = decltype(height)::value;
      for (int page = seen.first; page < seen.last; page += kTilePanels) {
        with_count<kTilePanels>(min(kTilePanels, seen.last - page), [&](auto p) {
          matmul_qk<R, decltype(p)::value>(queries, page, scores);
        });
      }
      softmax(scores, rows, R, seen, weighings, partials);
      for (int panel = 0; panel < cache.value_panels(); panel += kTilePanels) {
        with_count<kTilePanels>(min(kTilePanels, cache.value_panels() - panel), [&](auto p) {
          matmul_pv<R, decltype(p)::value>(scores, weighings, seen, panel, partials);
        });
      }
    });
  }
};

}  // namespace
}  // namespace glisk
