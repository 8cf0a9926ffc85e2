// A tower's attention in int8, which is twice as fast as in int16.
//
// In each tile of keys a query's weights are rounded to bytes, of which the largest is kMaxWeight.
// The result is divided by the sum of the rounded weights. The power of two is exact only at whole
// exponents and linear between them, so it is a multiply-add and a conversion into a float's bits.
#pragma once

#include "quantise_kv.h"
#include "tile.h"

namespace glisk {
namespace {

constexpr int kInt8ItemRows = 96;  // Rows that use a key tile while it is in cache.
constexpr float kMaxWeight = 254;
constexpr float kExponentUnit = 1 << 23;  // Adding this to a float's bits doubles it.

struct Int8Attention {
  const Int8AttendCall& call;
  const Int8KvCache cache;
  const int head;

  // One query, and its softmax over the tiles so far.
  struct alignas(64) Row {
    char query[kMaxInt8Head];
    float values[kMaxInt8Head];
    float scale;  // From a dot product to a score in bits.
    float max_score;
    float total;
    float old_factor, new_factor;  // The factors of the earlier tiles' values, and of this tile's.
  };

  // The scores and weights of kTileRows rows over one tile.
  struct alignas(64) Scores {
    float scores[kTileRows][kKeyTile];
    char weights[kTileRows][kKeyTile];
    vf maxima[kTileRows];
  };

  void read_query(int token, Row& row) const {
    const int size = cache.head_size;
    float* padded = row.values;
    zero_floats(padded + cache.width() - kPanel, kPanel);
    copy_floats(padded, call.queries.row(token) + head * size, size);
    vf largest = splat(kTiny);
    for (int i = 0; i < size; i += kLanes) {
      largest = vmax(largest, vabs(load(padded + i)));
    }
    const float scale = max_lanes(largest) / 127;
    for (int i = 0; i < cache.width(); i += kLanes) {
      store_bytes(row.query + i,
                  fmadd(load(padded + i), splat(1 / scale), splat(kRounder + kZeroPoint)));
      store(row.values + i, vf{});
    }
    row.scale = scale * call.scale * kLog2E;
    row.max_score = -kInfinity;
    row.total = 0;
  }

  // Writes the dot products of R queries with the tile's first `count` keys, and their largest.
  template <int R>
  GLISK_NOINLINE void matmul_qk(const Row* rows, const char* keys, int count, Scores& out) const {
    const int steps = cache.key_steps();
    const char* compensation = keys + cache.key_comp_offset();
    const char* scales = keys + cache.key_scales_offset();
    for (int r = 0; r < R; r++) {
      out.maxima[r] = splat(-kInfinity);
    }
    for (int first = 0; first < count; first += kTilePanels * kPanel) {
      const char* panels[kTilePanels];
      for (int p = 0; p < kTilePanels; p++) {
        panels[p] = keys + (first / kPanel + p) * kStepBytes * steps;
      }
      Tile<R, kTilePanels> tile;
      tile.each(
          [&](vi& sum, int, int c) { sum = load<vi>(compensation + kWordBytes * (first + c)); });
      tile.template add<ByteOp>(rows->query, sizeof(Row), panels, steps);
      vf tile_max;
      tile.each([&](vi sum, int r, int c) {
        const vf score = to_float(sum) * load(scales + kWordBytes * (first + c));
        store(out.scores[r] + first + c, score);
        tile_max = vmax(c == 0 ? out.maxima[r] : tile_max, score);
        if (c + kLanes == kTilePanels * kPanel) {
          out.maxima[r] = tile_max;
        }
      });
    }
  }

  // Rounds the weights of `count` scores, of which `tile_max` is the largest. Returns their sum.
  static GLISK_INLINE float softmax(const float* scores, int count, float tile_max, float scale,
                                    char* weights) {
    constexpr float kByteRounder = 1 << 23;  // Its bits below the top byte are all zero.
    const vf gain = splat(scale * kExponentUnit);
    const vf bias = splat(load<int32_t>(&kMaxWeight) - tile_max * gain[0]);
    const vu excess = vu(splat(kByteRounder));
    vi sum{};
    for (int group = 0; group < count; group += kKeyGroup) {
      GLISK_UNROLL
      for (int offset = 0; offset < kPanel; offset += kLanes) {
        vu words = -excess;
        GLISK_UNROLL
        for (int i = 0; i < kWordBytes; i++) {
          const vf bits = fmadd(load(scores + group + i * kPanel + offset), gain, bias);
          const vf weight = vf(to_int(vmax(bits, splat(kExponentUnit))));
          words += vu(weight + kByteRounder) << 8 * i;
        }
        words ^= kWeightShift * 0x01010101u;
        store(weights + group + kWordBytes * offset, words);
        sum = dot8(sum, vi(words), splat_word(0x01010101));
      }
    }
    return sum_lanes(to_float(sum)) + kWeightShift * count;
  }

  // Adds R rows' weighted sums of `count` values to theirs, for P panels of channels.
  template <int R, int P>
  GLISK_NOINLINE void matmul_pv(const Scores& scores, const char* keys, int count, int panel,
                                Row* rows) const {
    const char* panels[P];
    for (int p = 0; p < P; p++) {
      panels[p] = keys + cache.values_offset() + (panel + p) * kPanel * kKeyTile;
    }
    const char* compensation = keys + cache.value_comp_offset() + panel * kStepBytes;
    Tile<R, P> tile;
    tile.each([&](vi& sum, int, int c) {
      sum = kWeightShift ? load<vi>(compensation + kWordBytes * c) : vi{};
    });
    tile.template add<ByteOp>(scores.weights[0], kKeyTile, panels, count / kWordBytes);
    tile.each([&](vi sum, int r, int c) {
      float* to = rows[r].values + panel * kPanel + c;
      store(to, fmadd(to_float(sum), splat(rows[r].new_factor), load(to) * rows[r].old_factor));
    });
  }

  // Takes R rows through one tile.
  template <int R>
  void attend_tile(Row* rows, int index) const {
    const char* keys = cache.tile(head, index);
    const int valid = min(kKeyTile, cache.tokens - index * kKeyTile);
    const int count = round_up(valid, kKeyGroup);
    Scores scores;
    matmul_qk<R>(rows, keys, count, scores);
    float maxima[R];
    for (int r = 0; r < R; r++) {
      maxima[r] = max_lanes(scores.maxima[r]);
      for (int i = valid; i < count; i++) {
        scores.scores[r][i] = -kInfinity;
      }
    }
    for (int r = 0; r < R; r++) {
      Row& row = rows[r];
      const float total = softmax(scores.scores[r], count, maxima[r], row.scale, scores.weights[r]);
      const float tile_max = maxima[r] * row.scale;
      const float lower = vexp2<false>(splat(-__builtin_fabsf(tile_max - row.max_score)))[0];
      const float factors[] = {1, lower};  // A branch would often be mispredicted.
      row.old_factor = factors[tile_max > row.max_score];
      row.new_factor = factors[tile_max <= row.max_score];
      row.max_score = max(row.max_score, tile_max);
      row.total = row.total * row.old_factor + total * row.new_factor;
    }
    const int panels = cache.width() / kPanel;
    for (int panel = 0; panel < panels; panel += kTilePanels) {
      with_count<kTilePanels>(min(kTilePanels, panels - panel), [&](auto p) {
        matmul_pv<R, decltype(p)::value>(scores, keys, count, panel, rows);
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
      const int later = first + min(r + kTileRows, count - 1);
      prefetch(call.queries.row(later) + head * cache.head_size, kWordBytes * cache.head_size);
      prefetch(call.out.row(first + r) + head * cache.head_size, kWordBytes * cache.head_size);
      read_query(first + r, rows[r]);
    }
    for (int index = 0; index < cache.tiles(); index++) {
      for (int r = 0; r < count; r += kTileRows) {
        with_count<kTileRows>(min(kTileRows, count - r), [&](auto height) {
          attend_tile<decltype(height)::value>(rows + r, index);
        });
      }
    }
    for (int r = 0; r < count; r++) {
      write(first + r, rows[r]);
    }
  }
};

void attend_int8(Pool& pool, const Int8AttendCall& call) {
  using Row = Int8Attention::Row;
  const int tokens = call.queries.rows;
  const int items = ceil_div(tokens, kInt8ItemRows);
  auto* rows = reinterpret_cast<Row*>(thread_scratch(pool, kInt8ItemRows * sizeof(Row)));
  parallel_for(pool, items * call.cache.heads, [&](int task, int thread) {
    const int first = task % items * kInt8ItemRows;
    Int8Attention{call, call.cache, task / items}.run(first, min(kInt8ItemRows, tokens - first),
                                                      rows + thread * kInt8ItemRows);
  });
}

}  // namespace
}  // namespace glisk
