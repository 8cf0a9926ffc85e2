// Paged attention, for decoders and towers: each query sees one interval of its sequence's keys.
//
// Keys come in tiles at absolute positions. A query and a tile give a partial result that depends on
// nothing else, and partial results merge in key order. So a long decode can give each tile its own
// task and still equal a prefill to the bit. A row is one query head of one token; rows that share
// a KV head go through the tile loop together, so each key is read once for its whole group.
#pragma once

#include "store.h"
#include "tile.h"

namespace glisk {
namespace {

constexpr int kKeyTile = 256;
constexpr int kItemRows = 96;  // Rows that use a key tile while it is in cache.

// Weights are scaled to this sum at most: (262000 + rounding) * kValueLimit fits an int32.
constexpr float kWeightSum = 262000;

// A softmax over some of a row's keys. Its values follow it in memory.
struct alignas(64) Partial {
  float top;    // The largest score, in bits.
  float total;  // The sum of 2^(score - top); 0 if the row sees none of the keys.
  float scale;  // Of the values.
  GLISK_INLINE float* values() { return reinterpret_cast<float*>(this + 1); }
};

// Consecutive tokens of one sequence, with the key tiles that any of them sees.
struct Item {
  int token, tokens, first_tile, end_tile;
  int first_part;  // The number of tiles in earlier items.
};

template <bool Exact>
struct AttentionOp : ShortOp {};
template <>
struct AttentionOp<true> : FloatOp {};

template <bool Exact>
struct Attention {
  using Op = AttentionOp<Exact>;
  using Scores = float[kTileRows][kKeyTile];

  const AttendCall& call;
  const KvCache cache;
  const int group, width;  // Query heads per KV head; the head size, padded.
  const size_t partial_bytes;

  explicit Attention(const AttendCall& c)
      : call(c), cache(c.cache), group(c.query_heads / cache.heads), width(round_up(cache.head_size, kPanel)),
        partial_bytes(sizeof(Partial) + 4 * width) {}

  struct Row {
    float scale;  // From a dot product to a score in bits.
    int begin, end;
  };

  Partial& partial(char* base, size_t index) const { return *reinterpret_cast<Partial*>(base + index * partial_bytes); }

  void read_queries(const Item& item, int head, char* queries, Row* rows) const {
    for (int r = 0; r < item.tokens * group; r++, queries += 4 * width) {
      int token = item.token + r / group;
      const float* query = call.queries.row(token) + (head * group + r % group) * cache.head_size;
      float scale = 1;
      if constexpr (Exact) __builtin_memcpy(queries, query, 4 * cache.head_size);
      else scale = quantise_head(query, cache.head_size, true, queries);
      rows[r] = {scale * call.scale * kLog2E, call.key_ranges[token].begin, call.key_ranges[token].end};
    }
  }

  template <int R, int P>
  __attribute__((noinline)) void score(const char* queries, const char* const* pages, int page, Scores& scores) const {
    const char* keys[P];
    for (int p = 0; p < P; p++) keys[p] = pages[page + p];
    Tile<R, P> tile{};
    tile.template add<Op>(queries, 4 * width, keys, cache.key_steps());
    const int scales = cache.scales_offset();
    tile.each([&](vi sum, int r, int c) {
      vf value = Op::value(sum);
      if constexpr (!Exact) value *= load(keys[c / kPanel] + scales + 4 * (c % kPanel));
      store(scores[r] + page * kPanel + c, value);
    });
  }

  // Turns the scores of keys [begin, end) into weights, in place, with zeros over the rest of
  // [first, last). Whole masked vectors add nothing, so other rows' keys leave no trace.
  void weigh(float* scores, float query_scale, int begin, int end, int first, int last, const float* value_scales,
             Partial& out) const {
    constexpr int kBytes = Exact ? 4 : 2;
    char* weights = reinterpret_cast<char*>(scores);
    if (begin >= end) return out.total = 0, void(__builtin_memset(weights + kBytes * first, 0, kBytes * (last - first)));
    int from = begin / kLanes * kLanes, to = round_up(end, kLanes);
    for (int i = from; i < begin; i++) scores[i] = -kInfinity;
    for (int i = end; i < to; i++) scores[i] = -kInfinity;
    vf top = load(scores + from), other = load(scores + to - kLanes), total{}, sum{}, largest = splat(kTiny);
    for (int i = from + kLanes; i + kLanes < to; i += 2 * kLanes)
      top = vmax(top, load(scores + i)), other = vmax(other, load(scores + i + kLanes));
    out.top = max_lanes(vmax(top, other)) * query_scale;
    out.scale = 1;
    vf scale = splat(query_scale), shift = splat(-out.top);
    for (int i = from; i < to; i += kLanes) {
      vf weight = power_of_two<Exact>(fmadd(load(scores + i), scale, shift));
      total += weight;
      if constexpr (!Exact) {
        weight *= load(value_scales + i);
        sum += weight, largest = vmax(largest, weight);
      }
      store(scores + i, weight);
    }
    out.total = sum_lanes(total);
    if constexpr (!Exact) {
      out.scale = greater(max_lanes(largest) * (1 / 32760.f), sum_lanes(sum) * (1 / kWeightSum));
      vf inverse = splat(1 / out.scale);
      for (int i = from; i < to; i += kLanes) store_shorts(weights + 2 * i, fmadd(load(scores + i), inverse, splat(kRounder)));
    }
    if (from > first) __builtin_memset(weights + kBytes * first, 0, kBytes * (from - first));
    if (last > to) __builtin_memset(weights + kBytes * to, 0, kBytes * (last - to));
  }

  template <int R, int P>
  __attribute__((noinline)) void mix(const Scores& weights, const char* const* pages, int first, int last, int panel,
                                     char* partials) const {
    constexpr int kSteps = Exact ? kPanel : kPanel / 2;
    const int offset = cache.values_offset() + panel * 64 * kSteps;
    Tile<R, P> tile{};
    for (int page = first; page < last; page++) {
      const char* values[P];
      for (int p = 0; p < P; p++) values[p] = pages[page] + offset + p * 64 * kSteps;
      tile.template add<Op>(reinterpret_cast<const char*>(weights) + 4 * kSteps * page, sizeof weights[0], values, kSteps);
    }
    const size_t stride = partial_bytes;
    char* to = partials + sizeof(Partial) + 4 * panel * kPanel;
    tile.each([&](vi sum, int r, int c) { store(to + r * stride + 4 * c, Op::value(sum)); });
  }

  // A key tile's pages, as far as an item sees them, and their value scales side by side.
  struct Keys {
    int origin;
    const char* pages[kKeyTile / kPanel];
    alignas(64) float value_scales[kKeyTile];
  };

  // The pages [first, last) of the tile at `origin` that hold a key seen by any of these rows.
  static void seen_pages(const Row* rows, int count, int origin, int& first, int& last) {
    int begin = rows[0].begin, end = rows[0].end;
    for (int r = 1; r < count; r++) begin = lesser(begin, rows[r].begin), end = greater(end, rows[r].end);
    first = greater(begin - origin, 0) / kPanel;
    last = ceil_div(greater(lesser(end - origin, kKeyTile), 0), kPanel);
  }

  void find_keys(const Item& item, const Row* rows, int head, int tile, Keys& keys) const {
    int first, last;
    seen_pages(rows, item.tokens * group, keys.origin = tile * kKeyTile, first, last);
    const int32_t* table = call.table + call.key_ranges[item.token].sequence + keys.origin / kPanel;
    for (int page = first; page < last; page++) {
      keys.pages[page] = cache.page(head, table[page]);
      __builtin_memcpy(keys.value_scales + page * kPanel, keys.pages[page] + cache.scales_offset() + 64, 64);
    }
  }

  // The partial results of up to kTileRows rows over one key tile.
  void attend_tile(const char* queries, const Row* rows, int count, const Keys& keys, char* partials) const {
    int first, last;
    seen_pages(rows, count, keys.origin, first, last);
    if (first >= last) {
      for (int r = 0; r < count; r++) partial(partials, r).total = 0;
      return;
    }
    alignas(64) Scores scores;
    with_count<kTileRows>(count, [&](auto height) {
      constexpr int R = decltype(height)::value;
      for (int page = first; page < last; page += kTilePanels)
        with_count<kTilePanels>(lesser(kTilePanels, last - page),
                                [&](auto p) { score<R, decltype(p)::value>(queries, keys.pages, page, scores); });
      for (int r = 0; r < R; r++)
        weigh(scores[r], rows[r].scale, greater(rows[r].begin - keys.origin, 0), lesser(rows[r].end - keys.origin, kKeyTile),
              first * kPanel, last * kPanel, keys.value_scales, partial(partials, r));
      for (int panel = 0; panel < cache.value_panels(); panel += kTilePanels)
        with_count<kTilePanels>(lesser(kTilePanels, cache.value_panels() - panel),
                                [&](auto p) { mix<R, decltype(p)::value>(scores, keys.pages, first, last, panel, partials); });
    });
  }

  void merge(Partial& into, Partial& part) const {
    if (part.total == 0) return;
    float *sum = into.values(), *values = part.values();
    if (into.total == 0) {
      into.top = part.top, into.total = part.total;
      for (int i = 0; i < width; i += kLanes) store(sum + i, load(values + i) * part.scale);
      return;
    }
    float lower = power_of_two(splat(-__builtin_fabsf(into.top - part.top)))[0];
    float keep = part.top > into.top ? lower : 1, take = part.top > into.top ? 1 : lower;
    into.top = greater(into.top, part.top);
    into.total = into.total * keep + part.total * take;
    vf scale = splat(take * part.scale);
    for (int i = 0; i < width; i += kLanes) store(sum + i, fmadd(load(values + i), scale, load(sum + i) * keep));
  }

  void write(const Item& item, int head, int r, Partial& result) const {
    float* to = call.out.row(item.token + r / group) + (head * group + r % group) * cache.head_size;
    const float *values = result.values(), inverse = 1 / result.total;
    for (int i = 0, size = cache.head_size; i < size; i++) to[i] = values[i] * inverse;
  }

  // Cuts the tokens into items of at most `each`, and returns how many there are.
  int cut(int each, Item* items) const {
    int count = 0, parts = 0;
    for (int token = 0; token < call.queries.rows; count++) {
      int first = token, begin = call.key_ranges[first].begin, end = 0;
      for (; token < lesser(call.queries.rows, first + each) && call.key_ranges[token].sequence == call.key_ranges[first].sequence; token++)
        begin = lesser(begin, call.key_ranges[token].begin), end = greater(end, call.key_ranges[token].end);
      items[count] = {first, token - first, begin / kKeyTile, ceil_div(end, kKeyTile), parts};
      parts += items[count].end_tile - items[count].first_tile;
    }
    items[count].first_part = parts;
    return count;
  }

  void run(Pool& pool) const {
    const int tokens = call.queries.rows, heads = cache.heads, wanted = 4 * thread_count(pool);
    const int each = lesser(tokens, greater(1, lesser(kItemRows / group, round_up(ceil_div(tokens * heads, wanted), kTileRows))));
    const size_t most_rows = round_up(each * group, 16), query_bytes = 4 * width;
    const size_t own_bytes = most_rows * (query_bytes + partial_bytes + 16) + kTileRows * partial_bytes;
    const size_t item_bytes = (tokens + 1) * sizeof(Item);
    char* scratch = thread_scratch(pool, own_bytes + item_bytes);
    auto* items = reinterpret_cast<Item*>(scratch + own_bytes * thread_count(pool));
    const int count = cut(each, items), parts = items[count].first_part;
    // With too few items for the threads, every tile is a task, and a second pass merges.
    const bool split = count * heads < wanted && parts > count;
    const size_t part_bytes = each * group * partial_bytes;
    char* stored = split ? shared_scratch(pool, size_t(parts) * heads * part_bytes) : nullptr;

    parallel(pool, (split ? parts : count) * heads, [&](int task, int thread) {
      int head = task / (split ? parts : count), index = task % (split ? parts : count), found = split ? 0 : index;
      while (split && items[found + 1].first_part <= index) found++;
      const Item& item = items[found];
      char *queries = scratch + thread * own_bytes, *sums = queries + most_rows * query_bytes;
      char* fresh = sums + most_rows * partial_bytes;
      auto* rows = reinterpret_cast<Row*>(fresh + kTileRows * partial_bytes);
      const int height = item.tokens * group, first = item.first_tile + (split ? index - item.first_part : 0);
      read_queries(item, head, queries, rows);
      for (int r = 0; r < height; r++) partial(sums, r).total = 0;
      for (int tile = first; tile < (split ? first + 1 : item.end_tile); tile++) {
        Keys keys;
        find_keys(item, rows, head, tile, keys);
        for (int r = 0; r < height; r += kTileRows) {
          int n = lesser(kTileRows, height - r);
          attend_tile(queries + r * query_bytes, rows + r, n, keys, split ? stored + task * part_bytes + r * partial_bytes : fresh);
          for (int i = 0; i < n && !split; i++) merge(partial(sums, r + i), partial(fresh, i));
        }
      }
      for (int r = 0; r < height && !split; r++) write(item, head, r, partial(sums, r));
    });
    if (!split) return;
    parallel_rows(pool, count * heads, parts / count * each * group * width / 2, [&](int task, int thread) {
      int head = task / count;
      const Item& item = items[task % count];
      Partial& sum = partial(scratch + thread * own_bytes, 0);
      for (int r = 0; r < item.tokens * group; r++) {
        sum.total = 0;
        for (int part = item.first_part; part < (&item)[1].first_part; part++)
          merge(sum, partial(stored + (size_t(head) * parts + part) * part_bytes, r));
        write(item, head, r, sum);
      }
    });
  }
};

void attend(Pool& pool, const AttendCall& call) {
  if (call.queries.rows == 0) return;
  call.cache.exact ? Attention<true>(call).run(pool) : Attention<false>(call).run(pool);
}

}  // namespace
}  // namespace glisk
