// Paged attention, for decoders and towers: each query sees one interval of its sequence's keys.
//
// Keys come in tiles at absolute positions. A query and a tile give a partial result that depends
// on nothing else, and partial results merge in key order. So a long decode can give each tile its
// own task and still equal a prefill to the bit. A row is one query head of one token; rows that
// share a KV head go through the tile loop together, so each key is read once for its whole group.
#pragma once

#include "store.h"
#include "tile.h"

namespace glisk {
namespace {

constexpr int kItemRows = 96;  // Rows that use a key tile while it is in cache.

// Weights are scaled to this sum at most: (262000 + rounding) * kValueLimit fits an int32.
constexpr float kWeightSum = 262000;

// A softmax over some of a row's keys. Its values follow it in memory.
struct alignas(64) Partial {
  float max_score;  // The largest score. Scores are in bits: logits times log2(e).
  float total;      // The sum of 2^(score - max_score); 0 if the row sees none of the keys.
  float scale;      // Of the values.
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
  const int group;  // Query heads per KV head.
  const int width;  // The head size, padded.
  const size_t partial_bytes;

  explicit Attention(const AttendCall& c)
      : call(c),
        cache(c.cache),
        group(c.query_heads / cache.heads),
        width(round_up(cache.head_size, kPanel)),
        partial_bytes(sizeof(Partial) + kWordBytes * width) {}

  struct Row {
    float scale;  // From a dot product to a score in bits.
    float slope;  // In bits.
    int begin, end;
  };

  Partial& partial(char* base, size_t index) const {
    return *reinterpret_cast<Partial*>(base + index * partial_bytes);
  }

  // Copies an item's queries for one KV head as operands, and fills in their rows.
  void read_queries(const Item& item, int head, char* queries, Row* rows) const {
    for (int r = 0; r < item.tokens * group; r++) {
      char* operand = queries + r * kWordBytes * width;
      int token = item.token + r / group;
      const int query_head = head * group + r % group;
      const float* query = call.queries.row(token) + query_head * cache.head_size;
      float scale = 1;
      if constexpr (Exact) {
        copy_floats(operand, query, cache.head_size);
      } else {
        scale = quantise_head(query, cache.head_size, true, operand);
      }
      const float slope = call.slopes ? call.slopes[query_head] * kLog2E : 0;
      rows[r] = {scale * call.scale * kLog2E, slope, call.key_ranges[token].begin,
                 call.key_ranges[token].end};
    }
  }

  // Writes the dot products of R queries with the keys of P pages.
  template <int R, int P>
  GLISK_NOINLINE void matmul_qk(const char* queries, const char* const* pages, int page,
                                Scores& scores) const {
    const char* keys[P];
    for (int p = 0; p < P; p++) {
      keys[p] = pages[page + p];
    }
    Tile<R, P> tile{};
    tile.template add<Op>(queries, kWordBytes * width, keys, cache.key_steps());
    const int scales = cache.scales_offset();
    tile.each([&](vi sum, int r, int c) {
      vf value = Op::value(sum);
      if constexpr (!Exact) {
        value *= load(keys[c / kPanel] + scales + kWordBytes * (c % kPanel));
      }
      store(scores[r] + page * kPanel + c, value);
    });
  }

  // Turns a row's dot products with keys [begin, end) of a tile into scores in bits, with ALiBi.
  static void add_slope(float* scores, const Row& row, int origin, int begin, int end) {
    const int own = row.end - 1 - origin;
    for (int i = begin; i < end; i++) {
      scores[i] = scores[i] * row.scale + row.slope * float(i - own);
    }
  }

  // Turns the scores of keys [begin, end) into weights, in place, with zeros over the rest of
  // [first, last). Masked vectors add exactly 0, so other rows' keys do not affect this row.
  void softmax(float* scores, float query_scale, int begin, int end, int first, int last,
               const float* value_scales, Partial& out) const {
    constexpr int kBytes = Exact ? sizeof(float) : sizeof(int16_t);
    char* weights = reinterpret_cast<char*>(scores);
    auto zero_weights = [&](int start, int stop) {
      __builtin_memset(weights + kBytes * start, 0, kBytes * (stop - start));
    };
    if (begin >= end) {  // This row sees no key of the tile.
      out.total = 0;
      zero_weights(first, last);
      return;
    }
    const int from = begin / kLanes * kLanes;
    const int to = round_up(end, kLanes);
    for (int i = from; i < begin; i++) {
      scores[i] = -kInfinity;
    }
    for (int i = end; i < to; i++) {
      scores[i] = -kInfinity;
    }
    // Two maxima, so that neither waits for the other.
    vf max_even = load(scores + from);
    vf max_odd = load(scores + to - kLanes);
    for (int i = from + kLanes; i + kLanes < to; i += 2 * kLanes) {
      max_even = vmax(max_even, load(scores + i));
      max_odd = vmax(max_odd, load(scores + i + kLanes));
    }
    out.max_score = max_lanes(vmax(max_even, max_odd)) * query_scale;
    out.scale = 1;
    const vf scale = splat(query_scale);
    const vf shift = splat(-out.max_score);
    vf total{};
    vf sum{};  // This and `largest` are of the weights times their values' scales.
    vf largest = splat(kTiny);
    for (int i = from; i < to; i += kLanes) {
      vf weight = vexp2<Exact>(fmadd(load(scores + i), scale, shift));
      total += weight;
      if constexpr (!Exact) {
        weight *= load(value_scales + i);
        sum += weight;
        largest = vmax(largest, weight);
      }
      store(scores + i, weight);
    }
    out.total = sum_lanes(total);
    if constexpr (!Exact) {
      out.scale = max(max_lanes(largest) * (1 / 32760.f), sum_lanes(sum) * (1 / kWeightSum));
      vf inverse = splat(1 / out.scale);
      for (int i = from; i < to; i += kLanes) {
        store_shorts(weights + 2 * i, fmadd(load(scores + i), inverse, splat(kRounder)));
      }
    }
    if (from > first) {
      zero_weights(first, from);
    }
    if (last > to) {
      zero_weights(to, last);
    }
  }

  // Writes R rows' weighted sums of the values in pages [first, last), for P panels of channels.
  template <int R, int P>
  GLISK_NOINLINE void matmul_pv(const Scores& weights, const char* const* pages, int first,
                                int last, int panel, char* partials) const {
    constexpr int kSteps = Exact ? kPanel : kPanel / 2;
    const int offset = cache.values_offset() + panel * kStepBytes * kSteps;
    Tile<R, P> tile{};
    for (int page = first; page < last; page++) {
      const char* values[P];
      for (int p = 0; p < P; p++) {
        values[p] = pages[page] + offset + p * kStepBytes * kSteps;
      }
      tile.template add<Op>(reinterpret_cast<const char*>(weights) + kWordBytes * kSteps * page,
                            sizeof weights[0], values, kSteps);
    }
    const size_t stride = partial_bytes;
    char* to = partials + sizeof(Partial) + panel * kStepBytes;
    tile.each(
        [&](vi sum, int r, int c) { store(to + r * stride + kWordBytes * c, Op::value(sum)); });
  }

  // A key tile's pages, as far as an item sees them, and their value scales side by side.
  struct Keys {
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
  static PageRange seen_pages(const Row* rows, int count, int origin) {
    int begin = rows[0].begin;
    int end = rows[0].end;
    for (int r = 1; r < count; r++) {
      begin = min(begin, rows[r].begin);
      end = max(end, rows[r].end);
    }
    return {max(begin - origin, 0) / kPanel, ceil_div(max(min(end - origin, kKeyTile), 0), kPanel)};
  }

  void find_keys(const Item& item, const Row* rows, int head, int tile, Keys& keys) const {
    keys.origin = tile * kKeyTile;
    const PageRange seen = seen_pages(rows, item.tokens * group, keys.origin);
    const int32_t* table =
        call.table + call.key_ranges[item.token].table_offset + keys.origin / kPanel;
    vf zero_if_finite{};
    for (int page = seen.first; page < seen.last; page++) {
      keys.pages[page] = cache.page(head, table[page]);
      prefetch(keys.pages[page], cache.page_bytes());
    }
    for (int page = seen.first; page < seen.last; page++) {
      for (int i = 0; i < kPanel; i += kLanes) {
        vf scales = load(keys.pages[page] + cache.scales_offset() + kWordBytes * (kPanel + i));
        store(keys.value_scales + page * kPanel + i, scales);
        zero_if_finite += scales - scales;
      }
    }
    keys.any_invalid = sum_lanes(zero_if_finite) != 0;
    if (!keys.any_invalid) {
      return;
    }
    for (int i = seen.first * kPanel; i < seen.last * kPanel; i++) {
      keys.invalid[i] = !__builtin_isfinite(keys.value_scales[i]);
      if (keys.invalid[i]) {
        keys.value_scales[i] = 0;
      }
    }
  }

  // Writes the partial results of up to kTileRows rows over one key tile.
  void attend_tile(const char* queries, const Row* rows, int count, const Keys& keys,
                   char* partials) const {
    const PageRange seen = seen_pages(rows, count, keys.origin);
    const int first = seen.first;
    const int last = seen.last;
    if (first >= last) {
      for (int r = 0; r < count; r++) {
        partial(partials, r).total = 0;
      }
      return;
    }
    alignas(64) Scores scores;
    with_count<kTileRows>(count, [&](auto height) {
      constexpr int R = decltype(height)::value;
      for (int page = first; page < last; page += kTilePanels) {
        with_count<kTilePanels>(min(kTilePanels, last - page), [&](auto p) {
          matmul_qk<R, decltype(p)::value>(queries, keys.pages, page, scores);
        });
      }
      for (int r = 0; r < R; r++) {
        const int begin = max(rows[r].begin - keys.origin, 0);
        const int end = min(rows[r].end - keys.origin, kKeyTile);
        Partial& out = partial(partials, r);
        if (call.slopes) {
          add_slope(scores[r], rows[r], keys.origin, begin, end);
        }
        softmax(scores[r], call.slopes ? 1 : rows[r].scale, begin, end, first * kPanel,
                last * kPanel, keys.value_scales, out);
        for (int i = begin; keys.any_invalid && i < end; i++) {
          if (keys.invalid[i]) {
            out.total = __builtin_nanf("");
          }
        }
      }
      for (int panel = 0; panel < cache.value_panels(); panel += kTilePanels) {
        with_count<kTilePanels>(min(kTilePanels, cache.value_panels() - panel), [&](auto p) {
          matmul_pv<R, decltype(p)::value>(scores, keys.pages, first, last, panel, partials);
        });
      }
    });
  }

  // Adds the softmax over some later keys to a row's running one.
  void merge(Partial& into, Partial& part) const {
    if (part.total == 0) {
      return;
    }
    float* sum = into.values();
    const float* values = part.values();
    if (into.total == 0) {
      into.max_score = part.max_score;
      into.total = part.total;
      for (int i = 0; i < width; i += kLanes) {
        store(sum + i, load(values + i) * part.scale);
      }
      return;
    }
    const float lower = vexp2(splat(-__builtin_fabsf(into.max_score - part.max_score)))[0];
    const float old_factor = part.max_score > into.max_score ? lower : 1;
    const float new_factor = part.max_score > into.max_score ? 1 : lower;
    into.max_score = max(into.max_score, part.max_score);
    into.total = into.total * old_factor + part.total * new_factor;
    const vf scale = splat(new_factor * part.scale);
    for (int i = 0; i < width; i += kLanes) {
      store(sum + i, fmadd(load(values + i), scale, load(sum + i) * old_factor));
    }
  }

  // Writes row r of an item to the output.
  void write(const Item& item, int head, int r, Partial& result) const {
    const int query_head = head * group + r % group;
    float* to = call.out.row(item.token + r / group) + query_head * cache.head_size;
    const float* values = result.values();
    float total = result.total;
    if (call.sinks) {
      total += vexp2(splat(min(call.sinks[query_head] * kLog2E - result.max_score, 100.f)))[0];
    }
    const float inverse = 1 / total;
    for (int i = 0, size = cache.head_size; i < size; i++) {
      to[i] = values[i] * inverse;
    }
  }

  // Splits the tokens into items of at most `max_tokens`, and returns how many there are. One more
  // item gets only its `first_part`.
  int split_items(int max_tokens, Item* items) const {
    const KeyRange* ranges = call.key_ranges;
    int count = 0;
    int parts = 0;
    for (int token = 0; token < call.queries.rows; count++) {
      const int first = token;
      const int limit = min(call.queries.rows, first + max_tokens);
      int begin = ranges[first].begin;
      int end = 0;
      for (; token < limit && ranges[token].table_offset == ranges[first].table_offset; token++) {
        begin = min(begin, ranges[token].begin);
        end = max(end, ranges[token].end);
      }
      items[count] = {first, token - first, begin / kKeyTile, ceil_div(end, kKeyTile), parts};
      parts += items[count].end_tile - items[count].first_tile;
    }
    items[count].first_part = parts;
    return count;
  }

  // One thread's memory, for an item of up to `max_rows` rows.
  struct Workspace {
    char* queries;
    char* sums;      // A running Partial for each row.
    char* partials;  // Of kTileRows rows over one key tile.
    Row* rows;
  };

  size_t workspace_bytes(size_t max_rows) const {
    static_assert(sizeof(Row) <= 16);
    return max_rows * (kWordBytes * width + partial_bytes + 16) + kTileRows * partial_bytes;
  }

  Workspace workspace(char* memory, size_t max_rows) const {
    char* sums = memory + max_rows * kWordBytes * width;
    char* partials = sums + max_rows * partial_bytes;
    return {memory, sums, partials, reinterpret_cast<Row*>(partials + kTileRows * partial_bytes)};
  }

  // Takes an item through all of its key tiles, and writes its output.
  void attend_item(const Item& item, int head, const Workspace& own) const {
    const int height = item.tokens * group;
    read_queries(item, head, own.queries, own.rows);
    for (int r = 0; r < height; r++) {
      partial(own.sums, r).total = 0;
    }
    for (int tile = item.first_tile; tile < item.end_tile; tile++) {
      Keys keys;
      find_keys(item, own.rows, head, tile, keys);
      for (int r = 0; r < height; r += kTileRows) {
        const int count = min(kTileRows, height - r);
        attend_tile(own.queries + r * kWordBytes * width, own.rows + r, count, keys, own.partials);
        for (int i = 0; i < count; i++) {
          merge(partial(own.sums, r + i), partial(own.partials, i));
        }
      }
    }
    for (int r = 0; r < height; r++) {
      write(item, head, r, partial(own.sums, r));
    }
  }

  // Takes an item through one key tile, and leaves each row's Partial in `partials`.
  void attend_part(const Item& item, int head, int tile, const Workspace& own,
                   char* partials) const {
    const int height = item.tokens * group;
    read_queries(item, head, own.queries, own.rows);
    Keys keys;
    find_keys(item, own.rows, head, tile, keys);
    for (int r = 0; r < height; r += kTileRows) {
      attend_tile(own.queries + r * kWordBytes * width, own.rows + r, min(kTileRows, height - r),
                  keys, partials + r * partial_bytes);
    }
  }

  void run(Pool& pool) const {
    const int tokens = call.queries.rows;
    const int heads = cache.heads;
    const int min_tasks = 4 * thread_count(pool);
    const int even_share = round_up(ceil_div(tokens * heads, min_tasks), kTileRows);
    const int item_tokens = min(tokens, max(1, min(kItemRows / group, even_share)));
    const size_t max_rows = round_up(item_tokens * group, 16);
    const size_t own_bytes = workspace_bytes(max_rows);
    char* scratch = thread_scratch(pool, own_bytes + (tokens + 1) * sizeof(Item));
    auto* items = reinterpret_cast<Item*>(scratch + own_bytes * thread_count(pool));
    auto workspace_of = [&](int thread) {
      return workspace(scratch + thread * own_bytes, max_rows);
    };
    const int count = split_items(item_tokens, items);
    const int parts = items[count].first_part;

    if (count * heads >= min_tasks || parts == count) {
      parallel_for(pool, count * heads, [&](int task, int thread) {
        attend_item(items[task % count], task / count, workspace_of(thread));
      });
      return;
    }

    // With too few items for the threads, every tile is a task, and a second pass merges.
    const size_t part_bytes = item_tokens * group * partial_bytes;
    char* stored = shared_scratch(pool, size_t(parts) * heads * part_bytes);
    parallel_for(pool, parts * heads, [&](int task, int thread) {
      const int part = task % parts;
      const Item* item = items;
      while (item[1].first_part <= part) {
        item++;
      }
      const int tile = item->first_tile + part - item->first_part;
      attend_part(*item, task / parts, tile, workspace_of(thread), stored + task * part_bytes);
    });
    parallel_rows(pool, count * heads, parts / count * item_tokens * group * width / 2,
                  [&](int task, int thread) {
                    const int head = task / count;
                    const Item* item = items + task % count;
                    Partial& sum = partial(workspace_of(thread).sums, 0);
                    for (int r = 0; r < item->tokens * group; r++) {
                      sum.total = 0;
                      for (int part = item->first_part; part < item[1].first_part; part++) {
                        merge(sum, partial(stored + (size_t(head) * parts + part) * part_bytes, r));
                      }
                      write(*item, head, r, sum);
                    }
                  });
  }
};

void attend(Pool& pool, const AttendCall& call) {
  if (call.queries.rows == 0) {
    return;
  }
  if (call.cache.exact) {
    Attention<true>(call).run(pool);
  } else {
    Attention<false>(call).run(pool);
  }
}

}  // namespace
}  // namespace glisk
