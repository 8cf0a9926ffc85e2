// A tower's attention in int8, which is twice as fast as in int16.
//
// In each tile of keys a query's weights are rounded to bytes. The result is divided by their sum
// before rounding, so that the many which round to zero still count, as the mean value. The power
// of two is exact only at whole exponents and linear between them, so it is a multiply-add and a
// conversion into a float's bits.
#pragma once

#include "quantise_kv.h"

namespace glisk {
namespace {

constexpr int kInt8ItemRows = 96;  // Rows that use a key tile while it is in cache.
constexpr float kMaxWeight = 254;
constexpr float kExponentUnit = 1 << 23;  // Adding this to a float's bits doubles it.

// The operands of one product of attention: some rows of bytes, and consecutive panels.
struct ByteProduct {
  const char* rows;
  size_t row_bytes;
  const char* panels;
  int steps;  // Rows are zeros from here to a multiple of kPanel steps.
  size_t panel_bytes;
  const char* compensation;
};

// Attention's products in a register tile. Each calls body(sum, row, column) for every vector of
// sums, row by row. A set with instructions for whole matrices brings its own.
struct TiledProducts {
  static constexpr int kRows = kTileRows;

  static void begin() {}  // Prepares the calling thread.

  template <int P, class Body>
  static GLISK_INLINE void scores(const ByteProduct& f, const Body& body) {
    const char* panels[P];
    for (int p = 0; p < P; p++) {
      panels[p] = f.panels + p * f.panel_bytes;
    }
    Tile<kRows, P> tile;
    tile.each([&](vi& sum, int, int c) { sum = load<vi>(f.compensation + kWordBytes * c); });
    tile.template add_steps<ByteOp<>>(f.rows, f.row_bytes, panels, f.steps);
    tile.each([&](vi sum, int r, int c) { body(whole_words(sum), r, c); });
  }

  template <int P, class Body>
  static GLISK_INLINE void weighted_sums(const ByteProduct& f, const Body& body) {
    if constexpr (!kShortSums) {
      scores<P>(f, body);
    } else {
      Tile<kRows, P> totals{};
      for (int step = 0; step < f.steps; step += kPanel) {
        const char* panels[P];
        for (int p = 0; p < P; p++) {
          panels[p] = f.panels + p * f.panel_bytes + step * kStepBytes;
        }
        Tile<kRows, P> tile{};
        tile.template add_unrolled<ByteOp<>, kPanel>(f.rows + kWordBytes * step, f.row_bytes,
                                                     panels);
        tile.each([&](auto sum, int r, int c) {
          add_widened(totals.sums[r][c / kLanes], sum, splat_word(kTwoOnes));
        });
      }
      totals.each(body);
    }
  }
};

template <class Products>
struct Int8Attention {
  static constexpr int kRows = Products::kRows;

  const Int8AttendCall& call;
  const Int8KvCache cache;
  const int head;

  // One query, and its softmax over the tiles so far.
  struct alignas(64) Row {
    char query[kMaxInt8Head];
    float values[kMaxInt8Head];
    float query_scale;
    float max_score;  // In bits.
    float total;
    float old_factor, new_factor;  // The factors of the earlier tiles' values, and of this tile's.
  };

  // The dot products and weights of kRows rows over one tile.
  struct alignas(64) Scores {
    float scores[kRows][kKeyTile];
    char weights[kRows][kKeyTile];
    vf maxima[kRows];
  };

  void read_query(int token, Row& row) const {
    const int size = cache.head_size;
    const int width = cache.width();
    float* query = row.values;
    zero_floats(query + width - kPanel, kPanel);
    copy_floats(query, call.queries.row(token) + head * size, size);
    vf largest = splat(kMinByteScale);
    vf squares{};
    for (int i = 0; i < width; i += kLanes) {
      const vf centred = load(query + i) - load(cache.mean_query(head) + i);
      store(query + i, centred);
      largest = vmax(largest, vabs(centred));
      squares = fmadd(centred, centred, squares);
    }
    row.query_scale = max_lanes(largest) / 127;
    if constexpr (kShortSums) {
      const vi is_high = (kLaneIndices & 2) != 0;
      const float low = sum_lanes(is_high ? vf{} : squares);
      const float high = sum_lanes(is_high ? squares : vf{});
      row.query_scale =
          max(row.query_scale, __builtin_sqrtf(max(low, high)) / query_key_norm(size));
    }
    const vf inverse = splat(1 / row.query_scale);
    for (int i = 0; i < width; i += kLanes) {
      store_bytes(row.query + i, fmadd(load(query + i), inverse, splat(kRounder + kZeroPoint)));
      store(row.values + i, vf{});
    }
    const int used = kWordBytes * cache.key_steps();
    __builtin_memset(row.query + used, 0, round_up(used, kStepBytes) - used);
    row.max_score = -kInfinity;
    row.total = 0;
  }

  // Writes the dot products of the rows with the tile's first `count` keys, and their largest.
  GLISK_NOINLINE void matmul_qk(const Row* rows, const char* tile, int count, Scores& out) const {
    const int steps = cache.key_steps();
    const char* compensation = tile + cache.key_comp_offset();
    const char* scales = tile + cache.key_scales_offset();
    const char* biases = tile + cache.key_biases_offset();
    for (int r = 0; r < kRows; r++) {
      out.maxima[r] = splat(-kInfinity);
    }
    for (int first = 0; first < count; first += kTilePanels * kPanel) {
      const ByteProduct product{rows->query,
                                sizeof(Row),
                                tile + first * kWordBytes * steps,
                                steps,
                                size_t(kStepBytes) * steps,
                                compensation + kWordBytes * first};
      vf largest;
      Products::template scores<kTilePanels>(product, [&](vi sum, int r, int c) {
        const int at = kWordBytes * (first + c);
        const vf score =
            fmadd(to_float(sum) * load(scales + at), splat(rows[r].query_scale), load(biases + at));
        store(out.scores[r] + first + c, score);
        largest = vmax(c == 0 ? out.maxima[r] : largest, score);
        if (c + kLanes == kTilePanels * kPanel) {
          out.maxima[r] = largest;
        }
      });
    }
  }

  // Writes the vectors weight(key) times `factor` as bytes. Returns their sum.
  template <class Weight>
  static GLISK_INLINE float round_weights(int count, const Weight& weight, float factor, char* to) {
    constexpr float kByteRounder = 1 << 23;  // Its bits below the top byte are all zero.
    vf sums[2] = {};
    for (int group = 0; group < count; group += kKeyGroup) {
      GLISK_UNROLL
      for (int offset = 0; offset < kPanel; offset += kLanes) {
        vu words = -vu(splat(kByteRounder));
        GLISK_UNROLL
        for (int i = 0; i < kWordBytes; i++) {
          const vf own = weight(group + i * kPanel + offset);
          sums[i % 2] += own;
          words += vu(fmadd(own, splat(factor), splat(kByteRounder))) << 8 * i;
        }
        words ^= kWeightShift * 0x01010101u;
        store(to + group + kWordBytes * offset, words);
      }
    }
    return sum_lanes(sums[0] + sums[1]) * factor;
  }

  // Returns a function that gives the weights of a row's scores. The largest is kMaxWeight.
  GLISK_INLINE auto exponential(const float* scores, float tile_max) const {
    constexpr float kFloor = 96 * kExponentUnit;  // Weights that are 2^-31 square to no subnormal.
    const vf gain = splat(call.scale * kLog2E * kExponentUnit);
    const vf bias = splat(load<int32_t>(&kMaxWeight) - tile_max * gain[0]);
    return
        [=](int i) { return vf(to_int(vmax(fmadd(load(scores + i), gain, bias), splat(kFloor)))); };
  }

  // Replaces scores by their weights, and returns the factor that brings those within kWeightNorm.
  GLISK_INLINE float weigh_for_short_sums(float* scores, int count, float tile_max) const {
    const auto weight = exponential(scores, tile_max);
    vf largest{};  // Its lanes add up to no less than any half group's squares do.
    for (int first = 0; first < count; first += kKeyGroup / 2) {
      vf squares{};
      GLISK_UNROLL
      for (int i = 0; i < kKeyGroup / 2; i += kLanes) {
        const vf own = weight(first + i);
        squares = fmadd(own, own, squares);
        store(scores + first + i, own);
      }
      largest = vmax(largest, squares);
    }
    return kWeightNorm / __builtin_sqrtf(sum_lanes(largest));
  }

  // Rounds the rows' weights, and brings their running softmax up to date but for its values.
  GLISK_NOINLINE void softmax(Scores& tile, int count, Row* rows) const {
    float maxima[kRows];
    float factors[kRows];
    for (int r = 0; r < kRows; r++) {
      maxima[r] = max_lanes(tile.maxima[r]);
    }
    for (int r = 0; r < kRows; r++) {
      factors[r] = kShortSums ? weigh_for_short_sums(tile.scores[r], count, maxima[r]) : 1;
    }
    for (int r = 0; r < kRows; r++) {
      Row& row = rows[r];
      const float* scores = tile.scores[r];
      const auto stored = [scores](int i) { return load(scores + i); };
      const float total =
          kShortSums ? round_weights(count, stored, factors[r], tile.weights[r])
                     : round_weights(count, exponential(scores, maxima[r]), 1, tile.weights[r]);
      const float tile_max = maxima[r] * call.scale * kLog2E;
      const float lower = vexp2<false>(splat(-__builtin_fabsf(tile_max - row.max_score)))[0];
      const float choices[] = {1, lower};  // A branch would often be mispredicted.
      row.old_factor = choices[tile_max > row.max_score];
      row.new_factor = choices[tile_max <= row.max_score] / factors[r];
      row.max_score = max(row.max_score, tile_max);
      row.total = row.total * row.old_factor + total * row.new_factor;
    }
  }

  // Adds the rows' weighted sums of `count` values to theirs, for P panels of channels.
  template <int P>
  GLISK_NOINLINE void matmul_pv(const Scores& scores, const char* tile, int count, int panel,
                                Row* rows) const {
    constexpr size_t kPanelBytes = kPanel * kKeyTile;
    const char* scales = tile + cache.value_scales_offset() + panel * kStepBytes;
    const ByteProduct product{
        scores.weights[0],  kKeyTile,    tile + cache.values_offset() + panel * kPanelBytes,
        count / kWordBytes, kPanelBytes, tile + cache.value_comp_offset() + panel * kStepBytes};
    Products::template weighted_sums<P>(product, [&](vi sum, int r, int c) {
      float* to = rows[r].values + panel * kPanel + c;
      const vf own = to_float(sum) * load(scales + kWordBytes * c);
      store(to, fmadd(own, splat(rows[r].new_factor), load(to) * rows[r].old_factor));
    });
  }

  // Takes kRows rows through one tile.
  void attend_tile(Row* rows, int index) const {
    const char* tile = cache.tile(head, index);
    const int count = round_up(min(kKeyTile, cache.tokens - index * kKeyTile), kKeyGroup);
    Scores scores;
    matmul_qk(rows, tile, count, scores);
    softmax(scores, count, rows);
    const int panels = cache.width() / kPanel;
    for (int panel = 0; panel < panels; panel += kTilePanels) {
      with_count<kTilePanels>(min(kTilePanels, panels - panel), [&](auto p) {
        matmul_pv<decltype(p)::value>(scores, tile, count, panel, rows);
      });
    }
  }

  void write(int token, const Row& row) const {
    float* __restrict to = call.out.row(token) + head * cache.head_size;
    const float* mean = cache.mean_value(head);
    const float inverse = 1 / row.total;
    for (int i = 0, size = cache.head_size; i < size; i++) {
      to[i] = row.values[i] * inverse + mean[i];
    }
  }

  // Attends from `count` tokens. The last is repeated, to make a multiple of kRows.
  void run(int first, int count, Row* rows) const {
    const int last = first + count - 1;
    const int columns = head * cache.head_size;
    for (int r = 0; r < round_up(count, kRows); r++) {
      const int token = min(first + r, last);
      prefetch(call.queries.row(min(token + kTileRows, last)) + columns,
               kWordBytes * cache.head_size);
      prefetch(call.out.row(token) + columns, kWordBytes * cache.head_size);
      read_query(token, rows[r]);
    }
    Products::begin();
    for (int index = 0; index < cache.tiles(); index++) {
      for (int r = 0; r < count; r += kRows) {
        attend_tile(rows + r, index);
      }
    }
    for (int r = 0; r < count; r++) {
      write(first + r, rows[r]);
    }
  }
};

template <class Products>
void attend_int8(Pool& pool, const Int8AttendCall* calls, int count) {
  using Attention = Int8Attention<Products>;
  using Row = typename Attention::Row;
  static_assert(kInt8ItemRows % Products::kRows == 0);
  auto* rows = reinterpret_cast<Row*>(thread_scratch(pool, kInt8ItemRows * sizeof(Row)));
  for_each_head(
      pool, calls, count,
      [](const Int8AttendCall& call) { return ceil_div(call.queries.rows, kInt8ItemRows); },
      [&](const Int8AttendCall& call, int head, int item, int thread) {
        const int first = item * kInt8ItemRows;
        const int tokens = min(kInt8ItemRows, call.queries.rows - first);
        Attention{call, call.cache, head}.run(first, tokens, rows + thread * kInt8ItemRows);
      });
}

}  // namespace
}  // namespace glisk
