// Rounds a tower's keys and values to bytes: see Int8KvCache.
//
// As in SageAttention2, queries, keys and values have their means subtracted. The softmax ignores
// the keys' mean, the queries' becomes a bias for each key, and attention adds the values' back.
#pragma once

#include "functions.h"
#include "tile.h"

namespace glisk {
namespace {

// A word of attention's weights holds the keys at one offset of four pages, so that making it takes
// no shuffle. A word of values holds the same four.
constexpr int kKeyGroup = kWordBytes * kPanel;

// Weights are 0 to 255. Where dot8 is signed this much is subtracted from them.
constexpr int kWeightShift = 128 - kZeroPoint;

// With short sums, these bound the L2 norm of the values that meet in one sum, before rounding.
// That is half of a head, or half of a group of keys. See short_sums.h.
constexpr float kQueryKeyNorm = 181;  // Less what rounding can add, which depends on the head.
constexpr float kWeightNorm = 230;
constexpr float kValueNorm = 137;
constexpr float kMinByteScale = 1e-18f;  // Smaller values could square to nothing.

GLISK_INLINE float query_key_norm(int head_size) {
  return kQueryKeyNorm - 0.5f * __builtin_sqrtf(2 * ceil_div(head_size, kWordBytes));
}

// kLanes columns of a panel, as floats. Each step has a vector for each byte of its words.
struct Columns {
  static_assert(kMaxInt8Head <= kKeyTile);
  vf values[kKeyTile / kWordBytes][kWordBytes];
  int steps;

  // Returns each column's scale. Short sums are `group` steps long, and must keep within `norm`.
  vf scales(int group, float norm) const {
    vf peak = splat(kMinByteScale);
    vf largest_squares{};
    for (int first = 0; first < steps; first += group) {
      vf squares[2] = {};
      for (int step = first; step < first + group; step++) {
        GLISK_UNROLL
        for (int half = 0; half < 2; half++) {
          const vf a = values[step][2 * half];
          const vf b = values[step][2 * half + 1];
          peak = vmax(peak, vmax(vabs(a), vabs(b)));
          if constexpr (kShortSums) {
            peak = vmax(peak, vabs(a + b));  // So that dot8 cannot saturate.
            squares[half] = fmadd(a, a, fmadd(b, b, squares[half]));
          }
        }
      }
      largest_squares = vmax(largest_squares, vmax(squares[0], squares[1]));
    }
    return vmax(vsqrt(largest_squares) / norm, peak * (1 / 127.f));
  }

  // Writes the columns as bytes, and returns their products with a row that is `byte` throughout.
  vi write(vf scales, int byte, char* to) const {
    const vf inverse = 1.f / scales;
    vi sums{};
    for (int step = 0; step < steps; step++) {
      vf rounded[kWordBytes];
      GLISK_UNROLL
      for (int i = 0; i < kWordBytes; i++) {
        rounded[i] = fmadd(values[step][i], inverse, splat(kRounder));
      }
      const vi words = interleave_bytes(rounded);
      store(to + kStepBytes * step, words);
      sums = dot8(sums, splat_word(0x01010101), words);
    }
    typedef uint16_t Halves __attribute__((vector_size(sizeof(vi))));
    return kShortSums ? vi(Halves(sums) * uint16_t(byte)) : sums * byte;
  }
};

struct KvQuantiser {
  const float* const* rows;
  const Int8KvCache cache;
  const int head;

  // Returns a token's query (part 0), key (1) or value (2).
  const float* row(int token, int part) const {
    return rows[token] + (part * cache.heads + head) * cache.head_size;
  }

  // Any vectors near the means will do, so a long sequence gives only some of its tokens.
  void write_means() const {
    const int stride = cache.tokens > kKeyTile ? 7 : 1;  // Few pictures are 7 patches wide.
    const int size = cache.head_size;
    const int width = cache.width();
    float* means = cache.mean_query(head);
    zero_floats(means, 3 * width);
    for (int token = 0; token < cache.tokens; token += stride) {
      for (int part = 0; part < 3; part++) {
        prefetch(row(min(token + 8 * stride, cache.tokens - 1), part), kWordBytes * size);
        const float* __restrict from = row(token, part);
        float* __restrict sums = means + part * width;
        for (int i = 0; i < size; i++) {
          sums[i] += from[i];
        }
      }
    }
    for (int i = 0; i < 3 * width; i++) {
      means[i] /= ceil_div(cache.tokens, stride);
    }
  }

  // Writes kLanes keys. Those that pad the last group get a bias that hides them.
  void write_keys(int token) const {
    const int size = cache.head_size;
    Columns keys;
    keys.steps = cache.key_steps();
    vf* channels = keys.values[0];
    const float* mean = cache.mean_key(head);
    const float* own[kLanes];
    for (int lane = 0; lane < kLanes; lane++) {
      own[lane] = token + lane < cache.tokens ? row(token + lane, 1) : mean;
    }
    vf biases{};
    for (int i = 0; i < size; i++) {
#define GLISK_CHANNEL(lane) own[lane][i]
      channels[i] = vf{GLISK_EACH_LANE(GLISK_CHANNEL)} - mean[i];
      biases = fmadd(channels[i], splat(cache.mean_query(head)[i]), biases);
    }
    for (int i = size; i < kWordBytes * keys.steps; i++) {
      channels[i] = vf{};
    }
    char* tile = cache.tile(head, token / kKeyTile);
    const int offset = token % kKeyTile;
    char* page = tile + offset / kPanel * kStepBytes * keys.steps;
    const vf scales = keys.scales(keys.steps, query_key_norm(size));
    const vi compensation = keys.write(scales, -kZeroPoint, page + kWordBytes * (offset % kPanel));
    store(tile + cache.key_comp_offset() + kWordBytes * offset, compensation);
    store(tile + cache.key_scales_offset() + kWordBytes * offset, scales);
    store(tile + cache.key_biases_offset() + kWordBytes * offset,
          kLaneIndices < cache.tokens - token ? biases : splat(-kInfinity));
  }

  // Writes kLanes channels of a tile's values.
  void write_values(int index, int channel) const {
    const int count = min(kLanes, cache.head_size - channel);
    const vf mean = load(cache.mean_value(head) + channel);
    Columns values;
    values.steps = kKeyTile / kWordBytes;
    for (int offset = 0; offset < kKeyTile; offset++) {
      const int token = index * kKeyTile + offset;
      vf value = mean;
      if (token < cache.tokens && count == kLanes) {
        value = load(row(token, 2) + channel);
      } else if (token < cache.tokens && count > 0) {
        copy_floats(&value, row(token, 2) + channel, count);
      }
      const int step = offset / kKeyGroup * kPanel + offset % kPanel;
      values.values[step][offset / kPanel % kWordBytes] = value - mean;
    }
    char* tile = cache.tile(head, index);
    char* panel = tile + cache.values_offset() + channel / kPanel * kPanel * kKeyTile;
    const vf scales = values.scales(kKeyGroup / kWordBytes, kValueNorm);
    const vi compensation =
        values.write(scales, kWeightShift, panel + kWordBytes * (channel % kPanel));
    store(tile + cache.value_comp_offset() + kWordBytes * channel, compensation);
    store(tile + cache.value_scales_offset() + kWordBytes * channel, scales);
  }

  void write_tile(int index) const {
    const int end = min((index + 1) * kKeyTile, round_up(cache.tokens, kKeyGroup));
    for (int token = index * kKeyTile; token < end; token += kLanes) {
      for (int lane = 0; lane < kLanes && token + lane < cache.tokens; lane++) {
        prefetch(row(min(token + lane + kLanes, cache.tokens - 1), 1), kWordBytes * cache.width());
        prefetch(row(token + lane, 2), kWordBytes * cache.width());
      }
      write_keys(token);
    }
    for (int channel = 0; channel < cache.width(); channel += kLanes) {
      write_values(index, channel);
    }
  }
};

// Calls body(call, head, part, thread) for each head of each call, in `parts(call)` parts.
template <class Call, class Parts, class Body>
void for_each_head(Pool& pool, const Call* calls, int count, const Parts& parts, const Body& body) {
  const int heads = calls->cache.heads;
  int tasks = 0;
  for (int i = 0; i < count; i++) {
    tasks += heads * parts(calls[i]);
  }
  parallel_for(pool, tasks, [&](int task, int thread) {
    const Call* call = calls;
    for (; task >= heads * parts(*call); call++) {
      task -= heads * parts(*call);
    }
    body(*call, task / parts(*call), task % parts(*call), thread);
  });
}

void quantise_kv(Pool& pool, const QuantiseKvCall* calls, int count) {
  for_each_head(
      pool, calls, count, [](const QuantiseKvCall&) { return 1; },
      [](const QuantiseKvCall& call, int head, int, int) {
        KvQuantiser{call.rows, call.cache, head}.write_means();
      });
  for_each_head(
      pool, calls, count, [](const QuantiseKvCall& call) { return call.cache.tiles(); },
      [](const QuantiseKvCall& call, int head, int tile, int) {
        KvQuantiser{call.rows, call.cache, head}.write_tile(tile);
      });
}

}  // namespace
}  // namespace glisk
