// Paged attention, for decoders and towers: each query sees one interval of its sequence's keys.
//
// Keys come in tiles at absolute positions. A query and a tile give a partial result that depends
// on nothing else, and partial results merge in key order. So a long decode can give each tile its
// own task and still equal a prefill to the bit. A row is one query head of one token; rows that
// share a KV head go through the tile loop together, so each key is read once for its whole group.
#pragma once

#include "attention_tile.h"

namespace glisk {
namespace {

constexpr int kItemRows = 96;  // Rows that use a key tile while it is in cache.

// Consecutive tokens of one sequence, with the key tiles that any of them sees.
struct Item {
  int token, tokens, first_tile, end_tile;
  int first_part;  // The number of tiles in earlier items.
};

template <bool Exact>
struct Attention {
  using Row = AttentionRow;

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

  void find_keys(const Item& item, const Row* rows, int head, int tile, KeyTile& keys) const {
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

  // Adds the softmax over some later keys to a row's running one.
  void merge(Partial& into, Partial& part) const {
    const Partial::Factors factors = into.extend(part.max_score, part.total);
    for (int i = 0; i < width; i += kLanes) {
      store(into.values() + i, factors.apply(load(into.values() + i), load(part.values() + i)));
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
    char* sums;  // A running Partial for each row.
    Row* rows;
  };

  size_t workspace_bytes(size_t max_rows) const {
    static_assert(sizeof(Row) <= 16);
    return max_rows * (kWordBytes * width + partial_bytes + 16);
  }

  Workspace workspace(char* memory, size_t max_rows) const {
    char* sums = memory + max_rows * kWordBytes * width;
    return {memory, sums, reinterpret_cast<Row*>(sums + max_rows * partial_bytes)};
  }

  // Takes an item through key tiles [first, end), and leaves each row's Partial in `partials`.
  void attend_tiles(const Item& item, int head, int first, int end, const Workspace& own,
                    char* partials) const {
    const int height = item.tokens * group;
    const size_t query_bytes = kWordBytes * width;
    read_queries(item, head, own.queries, own.rows);
    for (int r = 0; r < height; r++) {
      partial(partials, r).clear(width);
    }
    KeyTile keys;
    const TileAttention<Exact> attention{cache, call.slopes != nullptr, query_bytes, partial_bytes,
                                         keys};
    for (int tile = first; tile < end; tile++) {
      find_keys(item, own.rows, head, tile, keys);
      for (int r = 0; r < height; r += kTileRows) {
        attention.attend(own.queries + r * query_bytes, own.rows + r, min(kTileRows, height - r),
                         partials + r * partial_bytes);
      }
    }
  }

  void attend_item(const Item& item, int head, const Workspace& own) const {
    attend_tiles(item, head, item.first_tile, item.end_tile, own, own.sums);
    for (int r = 0; r < item.tokens * group; r++) {
      write(item, head, r, partial(own.sums, r));
    }
  }

  void run(Pool& pool) const {
    const int tokens = call.queries.rows;
    const int heads = cache.heads;
    const int min_tasks = 4 * active_threads(pool);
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
      attend_tiles(*item, task / parts, tile, tile + 1, workspace_of(thread),
                   stored + task * part_bytes);
    });
    parallel_rows(pool, count * heads, parts / count * item_tokens * group * width / 2,
                  [&](int task, int thread) {
                    const int head = task / count;
                    const Item* item = items + task % count;
                    Partial& sum = partial(workspace_of(thread).sums, 0);
                    for (int r = 0; r < item->tokens * group; r++) {
                      sum.clear(width);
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
