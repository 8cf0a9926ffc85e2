// Per-head norms, the rotary embedding, and the write into the paged cache.
//
// The 16-bit cache holds int16 with a scale per token and head. That has more precision than
// float16, cannot overflow, and multiplies at twice the rate of float32.
#pragma once

#include "norm.h"

namespace glisk {
namespace {

// Queries and keys are scaled to this L2 norm, so that their dot product fits an int32.
constexpr float kHeadNorm = 32700;
constexpr float kValueLimit = 8191;

// Quantises a head to int16, padded to whole vectors, by its L2 norm or by its largest magnitude.
// Returns the scale.
GLISK_INLINE float quantise_head(const float* x, int size, bool by_norm, void* to) {
  int whole = size / kLanes * kLanes;
  float tail[kLanes] = {};
  for (int i = whole; i < size; i++) {
    tail[i - whole] = x[i];
  }
  vf rest = load(tail);
  vf measure = by_norm ? rest * rest : vabs(rest);
  for (int i = 0; i < whole; i += kLanes) {
    vf v = load(x + i);
    measure = by_norm ? fmadd(v, v, measure) : vmax(measure, vabs(v));
  }
  float scale =
      by_norm ? __builtin_sqrtf(sum_lanes(measure)) / kHeadNorm : max_lanes(measure) / kValueLimit;
  scale = max(scale, 1e-18f);
  vf inverse = splat(1 / scale);
  for (int i = 0; i < size; i += kLanes) {
    store_shorts(static_cast<char*>(to) + 2 * i,
                 fmadd(i < whole ? load(x + i) : rest, inverse, splat(kRounder)));
  }
  return scale;
}

// Applies the rotary embedding. The sines follow the cosines.
GLISK_INLINE void apply_rope(float* __restrict head, const float* __restrict cos, int bands,
                             bool adjacent) {
  const float* sin = cos + bands;
  auto pair = [&](int band, int i, int j) {
    float a = head[i], b = head[j];
    head[i] = a * cos[band] - b * sin[band];
    head[j] = b * cos[band] + a * sin[band];
  };
  if (adjacent) {
    for (int band = 0; band < bands; band++) {
      pair(band, 2 * band, 2 * band + 1);
    }
  } else {
    for (int band = 0; band < bands; band++) {
      pair(band, band, band + bands);
    }
  }
}

// Norms and rotates one head of a row, for a StoreCall or a HeadsCall.
template <class Call>
GLISK_INLINE void prepare_head(const Call& call, int row, float* x, int size, const Norm& norm) {
  if (norm.weight && !call.norm_last) {
    normalise(x, size, norm, x);
  }
  if (call.rotation.columns) {
    apply_rope(x, call.rotation.row(row), call.rotation.columns / 2, call.adjacent);
  }
  if (norm.weight && call.norm_last) {
    normalise(x, size, norm, x);
  }
}

void norm_heads(Pool& pool, const HeadsCall& call) {
  parallel_rows(pool, call.x.rows, call.x.columns, [&](int row, int) {
    for (int at = 0; at < call.x.columns; at += call.head_size) {
      prepare_head(call, row, call.x.row(row) + at, call.head_size, call.norm);
    }
  });
}

// Writes floats. A value that is not finite is flagged by its scale and stored as zeros, because
// attention multiplies the values that a query does not see by a weight of zero.
void write_float32(const KvCache& cache, char* page, int offset, const float* key,
                   const float* value) {
  const int size = cache.head_size;
  const float flag = sum_over(value, size, [](auto v) { return v - v; });
  char* values = page + cache.values_offset();
  for (int i = 0; i < size; i++) {
    store(page + kWordBytes * (i * kPanel + offset), key[i]);
    store(values + kWordBytes * ((i / kPanel * kPanel + offset) * kPanel + i % kPanel),
          flag == 0 ? value[i] : 0.f);
  }
  store(page + cache.scales_offset() + kWordBytes * (kPanel + offset), flag);
}

// Writes int16 and their scales. The cache is a copy, so that stores cannot alias its fields.
void write_int16(const KvCache cache, char* page, int offset, const float* key,
                 const float* value) {
  const int size = cache.head_size;
  auto* scales = reinterpret_cast<float*>(page + cache.scales_offset());
  alignas(64) int16_t shorts[kMaxHead];
  scales[offset] = quantise_head(key, size, true, shorts);
  for (int step = 0; step < cache.key_steps(); step++) {
    store(page + kWordBytes * (step * kPanel + offset), load<int32_t>(shorts + 2 * step));
  }
  scales[kPanel + offset] = quantise_head(value, size, false, shorts);
  // Two tokens share each word and may belong to different tasks, so these are 16-bit writes.
  constexpr int kValuePanelBytes = kStepBytes * kPanel / 2;
  char* own = page + cache.values_offset() + kStepBytes * (offset / 2) + 2 * (offset % 2);
  for (int i = 0; i < size; i++) {
    store(own + kValuePanelBytes * (unsigned(i) / kPanel) + kWordBytes * (unsigned(i) % kPanel),
          shorts[i]);
  }
}

// Fetches the next head's key and value of a row, and the row's share of that head's page.
GLISK_INLINE void prefetch_ahead(const StoreCall& call, int head, int row) {
  const KvCache& cache = call.cache;
  head++;
  if (head == cache.heads) {
    head = 0;
    row = min(row + kPanel, call.qkv.rows - 1);
  }
  const float* key = call.qkv.row(row) + (call.query_heads + head) * cache.head_size;
  for (int i = 0; i < cache.head_size; i += kPanel) {
    __builtin_prefetch(key + i);
    __builtin_prefetch(key + cache.heads * cache.head_size + i);
  }
  const char* page = cache.page(head, call.slots[row] / kPanel);
  for (int at = kCacheLine * (row % kPanel); at < cache.page_bytes(); at += kCacheLine * kPanel) {
    __builtin_prefetch(page + at, 1);
  }
}

void store_kv(Pool& pool, const StoreCall& call) {
  const int heads = call.cache.heads;
  const int size = call.cache.head_size;
  const int group = call.query_heads / heads;
  const int rows = call.qkv.rows;
  // A page's worth of rows goes through every head in turn, so both sides stay in cache.
  parallel_rows(pool, heads * rows, 2 * (group + 2) * size, [&](int index, int) {
    const int first = index / (heads * kPanel) * kPanel;
    const int count = min(kPanel, rows - first);
    const int head = (index - first * heads) / count;
    const int row = first + (index - first * heads) % count;
    prefetch_ahead(call, head, row);
    float* qkv = call.qkv.row(row);
    float* key = qkv + (call.query_heads + head) * size;
    for (int g = 0; g < group; g++) {
      prepare_head(call, row, qkv + (head * group + g) * size, size, call.query_norm);
    }
    prepare_head(call, row, key, size, call.key_norm);
    const float* value = key + heads * size;
    char* page = call.cache.page(head, call.slots[row] / kPanel);
    const int offset = call.slots[row] % kPanel;
    if (call.cache.exact) {
      write_float32(call.cache, page, offset, key, value);
    } else {
      write_int16(call.cache, page, offset, key, value);
    }
  });
}

}  // namespace
}  // namespace glisk
