// A tower's attention in 8 bits, at twice the rate of 16.
//
// In each tile of keys a query's weights are rounded to bytes, of which the largest is kTopWeight.
// The result is divided by the sum of the rounded weights. The power of two is exact only at whole
// exponents and linear between them, so it is a multiply-add and a conversion into a float's bits.
#pragma once

#include "quantise_kv.h"
#include "tile.h"

namespace glisk {
namespace {

constexpr int kCoarseRows = 96;  // Rows that use a key tile while it is in cache.
constexpr float kTopWeight = 254;
constexpr float kExponentUnit = 1 << 23;  // Adding this to a float's bits doubles it.

struct CoarseAttention {
  const CoarseAttendCall& call;
  const CoarseCache cache;
  const int head;

  // One query, and its softmax over the tiles so far.
  struct alignas(64) Row {
    char query[kMaxCoarseHead];
    float values[kMaxCoarseHead];
    float scale;  // From a dot product to a score in bits.
    float top;    // The largest score.
    float total;
    float keep, take;  // The factors of the earlier tiles' values, and of this tile's.
  };

  // What kTileRows rows make of one tile.
  struct alignas(64) Scores {
    float scores[kTileRows][kKeyTile];
    char weights[kTileRows][kKeyTile];
    vf tops[kTileRows];
  };

  void read_query(int token, Row& row) const {
    const int size = cache.head_size;
    float* padded = row.values;
    __builtin_memset(padded + cache.width() - kPanel, 0, 4 * kPanel);
    __builtin_memcpy(padded, call.queries.row(token) + head * size, 4 * size);
    vf largest = splat(kTiny);
    for (int i = 0; i < size; i += kLanes) {
      largest = vmax(largest, magnitude(load(padded + i)));
    }
    const float scale = max_lanes(largest) / 127;
    for (int i = 0; i < cache.width(); i += kLanes) {
      store_bytes(row.query + i,
                  fmadd(load(padded + i), splat(1 / scale), splat(kRounder + kByteOffset)));
      store(row.values + i, vf{});
    }
    row.scale = scale * call.scale * kLog2E;
    row.top = -kInfinity;
    row.total = 0;
  }

  // Writes the dot products of R queries with the tile's first `count` keys, and their largest.
  template <int R>
  GLISK_NOINLINE void score(const Row* rows, const char* keys, int count, Scores& out) const {
    const int steps = cache.key_steps();
    const char* starts = keys + cache.key_starts_offset();
    const char* scales = keys + cache.key_scales_offset();
    for (int r = 0; r < R; r++) {
      out.tops[r] = splat(-kInfinity);
    }
    for (int first = 0; first < count; first += kTilePanels * kPanel) {
      const char* panels[kTilePanels];
      for (int p = 0; p < kTilePanels; p++) {
        panels[p] = keys + (first / kPanel + p) * 64 * steps;
      }
      Tile<R, kTilePanels> tile;
      tile.each([&](vi& sum, int, int c) { sum = load<vi>(starts + 4 * (first + c)); });
      tile.template add<ByteOp>(rows->query, sizeof(Row), panels, steps);
      vf top;
      tile.each([&](vi sum, int r, int c) {
        const vf score = to_float(sum) * load(scales + 4 * (first + c));
        store(out.scores[r] + first + c, score);
        top = vmax(c == 0 ? out.tops[r] : top, score);
        if (c + kLanes == kTilePanels * kPanel) {
          out.tops[r] = top;
        }
      });
    }
  }

  // Rounds the weights of `count` scores, of which `top` is the largest. Returns their sum.
  static GLISK_INLINE float weigh(const float* scores, int count, float top, float scale,
                                  char* weights) {
    constexpr float kByteRounder = 1 << 23;  // Its bits below the top byte are all zero.
    const vf gain = splat(scale * kExponentUnit);
    const vf offset = splat(load<int32_t>(&kTopWeight) - top * gain[0]);
    const vu excess = vu(splat(kByteRounder));
    vi sum{};
    for (int group = 0; group < count; group += kKeyGroup) {
      GLISK_UNROLL
      for (int place = 0; place < kPanel; place += kLanes) {
        vu words = -excess;
        GLISK_UNROLL
        for (int i = 0; i < 4; i++) {
          const vf bits = fmadd(load(scores + group + i * kPanel + place), gain, offset);
          const vf weight = vf(to_int(vmax(bits, splat(kExponentUnit))));
          words += vu(weight + kByteRounder) << 8 * i;
        }
        words ^= kWeightShift * 0x01010101u;
        store(weights + group + 4 * place, words);
        sum = dot8(sum, vi(words), splat_word(0x01010101));
      }
    }
    return sum_lanes(to_float(sum)) + kWeightShift * count;
  }

  // Adds R rows' weighted sums of `count` values to theirs, for P panels of channels.
  template <int R, int P>
  GLISK_NOINLINE void mix(const Scores& scores, const char* keys, int count, int panel,
                          Row* rows) const {
    const char* panels[P];
    for (int p = 0; p < P; p++) {
      panels[p] = keys + cache.values_offset() + (panel + p) * kPanel * kKeyTile;
    }
    const char* starts = keys + cache.value_starts_offset() + 4 * panel * kPanel;
    Tile<R, P> tile;
    tile.each([&](vi& sum, int, int c) { sum = kWeightShift ? load<vi>(starts + 4 * c) : vi{}; });
    tile.template add<ByteOp>(scores.weights[0], kKeyTile, panels, count / 4);
    tile.each([&](vi sum, int r, int c) {
      float* to = rows[r].values + panel * kPanel + c;
      store(to, fmadd(to_float(sum), splat(rows[r].take), load(to) * rows[r].keep));
    });
  }

  // Takes R rows through one tile.
  template <int R>
  void attend_tile(Row* rows, int index) const {
    const char* keys = cache.tile(head, index);
    const int real = lesser(kKeyTile, cache.tokens - index * kKeyTile);
    const int count = round_up(real, kKeyGroup);
    Scores scores;
    score<R>(rows, keys, count, scores);
    float tops[R];
    for (int r = 0; r < R; r++) {
      tops[r] = max_lanes(scores.tops[r]);
      for (int i = real; i < count; i++) {
        scores.scores[r][i] = -kInfinity;
      }
    }
    for (int r = 0; r < R; r++) {
      Row& row = rows[r];
      const float total = weigh(scores.scores[r], count, tops[r], row.scale, scores.weights[r]);
      const float top = tops[r] * row.scale;
      const float lower = power_of_two<false>(splat(-__builtin_fabsf(top - row.top)))[0];
      const float factors[] = {1, lower};  // A branch would often be mispredicted.
      row.keep = factors[top > row.top];
      row.take = factors[top <= row.top];
      row.top = greater(row.top, top);
      row.total = row.total * row.keep + total * row.take;
    }
    const int panels = cache.width() / kPanel;
    for (int panel = 0; panel < panels; panel += kTilePanels) {
      with_count<kTilePanels>(lesser(kTilePanels, panels - panel), [&](auto p) {
        mix<R, decltype(p)::value>(scores, keys, count, panel, rows);
      });
    }
  }

  void write(int token, const Row& row) const {
    float* __restrict to = call.out.row(token) + head * cache.head_size;
    const float* scales = cache.value_scales(head);
    const float* centres = cache.value_centres(head);
    const float inverse = 1 / row.total;
    for (int i = 0, size = cache.head_size; i < size; i++) {
      to[i] = row.values[i] * inverse * scales[i] + centres[i];
    }
  }

  // Attends from `count` tokens, with a Row of memory for each.
  void run(int first, int count, Row* rows) const {
    for (int r = 0; r < count; r++) {
      const int later = first + lesser(r + kTileRows, count - 1);
      prefetch(call.queries.row(later) + head * cache.head_size, 4 * cache.head_size);
      prefetch(call.out.row(first + r) + head * cache.head_size, 4 * cache.head_size);
      read_query(first + r, rows[r]);
    }
    for (int index = 0; index < cache.tiles(); index++) {
      for (int r = 0; r < count; r += kTileRows) {
        with_count<kTileRows>(lesser(kTileRows, count - r), [&](auto height) {
          attend_tile<decltype(height)::value>(rows + r, index);
        });
      }
    }
    for (int r = 0; r < count; r++) {
      write(first + r, rows[r]);
    }
  }
};

void attend_coarse(Pool& pool, const CoarseAttendCall& call) {
  using Row = CoarseAttention::Row;
  const int tokens = call.queries.rows;
  const int items = ceil_div(tokens, kCoarseRows);
  auto* rows = reinterpret_cast<Row*>(thread_scratch(pool, kCoarseRows * sizeof(Row)));
  parallel(pool, items * call.cache.heads, [&](int task, int thread) {
    const int first = task % items * kCoarseRows;
    CoarseAttention{call, call.cache, task / items}.run(first, lesser(kCoarseRows, tokens - first),
                                                        rows + thread * kCoarseRows);
  });
}

}  // namespace
}  // namespace glisk
