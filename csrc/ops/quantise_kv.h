// Rounds a tower's keys and values from 16 bits to 8: see CoarseCache.
//
// Keys lose their mean, which the softmax ignores, and get a scale per token. Values lose the
// middle of their range, which attention adds back, and get a scale per channel.
#pragma once

#include "functions.h"

namespace glisk {
namespace {

// A word of attention's weights holds the keys at one place of four pages, so that making it takes
// no shuffle. A word of values holds the same four.
constexpr int kKeyGroup = 4 * kPanel;

// Weights are 0 to 255. Where dot8 is signed they are passed less this much.
constexpr int kWeightShift = 128 - kByteOffset;

GLISK_INLINE vi to_int(vf x) { return __builtin_convertvector(x, vi); }
GLISK_INLINE vi rounded_to_int(vf x) { return vi(x + kRounder) - vi(splat(kRounder)); }

// Returns the first or the second int16 of each word.
GLISK_INLINE vf half_of(vi words, int half) { return to_float(vi(vu(words) << 16 * !half) >> 16); }

// Returns words with the low byte of `x` at this place, and zeros elsewhere.
GLISK_INLINE vi in_byte(vi x, int place) { return vi((vu(x) & 255) << 8 * place); }

struct Coarsening {
  const KvCache& from;
  const CoarseCache& to;
  const int head;

  // Returns one channel of kLanes keys from `token` on.
  vf keys(int token, int channel) const {
    const char* page = from.page(head, token / kPanel) + 4 * (token % kPanel);
    return half_of(load<vi>(page + 64 * (channel / 2)), channel % 2) *
           load(page + from.scales_offset());
  }

  // Returns kLanes channels of one token's value.
  vf value(int token, int channel) const {
    const char* page = from.page(head, token / kPanel);
    const int place = token % kPanel;
    const int step = channel / kPanel * from.value_steps() + place / 2;
    const vi words = load<vi>(page + from.values_offset() + 64 * step + 4 * (channel % kPanel));
    return half_of(words, place % 2) *
           load<float>(page + from.scales_offset() + 4 * (kPanel + place));
  }

  // Returns which of kLanes tokens from `token` on are the sequence's.
  vi exists(int token) const {
#define GLISK_INDEX(lane) lane
    return vi{GLISK_EACH_LANE(GLISK_INDEX)} < to.tokens - token;
  }

  void find_key_means(float* means) const {
    vf sums[kMaxCoarseHead] = {};
    for (int token = 0; token < to.tokens; token += kLanes) {
      const vi real = exists(token);
      for (int channel = 0; channel < to.head_size; channel++) {
        sums[channel] += real ? keys(token, channel) : vf{};
      }
    }
    for (int channel = 0; channel < to.head_size; channel++) {
      means[channel] = sum_lanes(sums[channel]) / to.tokens;
    }
  }

  // Writes kLanes keys. Those that pad the last group are the mean, whose score is never above
  // every real key's.
  void write_keys(int token, const float* means) const {
    const vi real = exists(token);
    vf centred[kMaxCoarseHead];
    vf largest = splat(kTiny);
    for (int channel = 0; channel < 4 * to.key_steps(); channel++) {
      const bool is_stored = token < to.tokens && channel < to.head_size;
      centred[channel] = is_stored ? (real ? keys(token, channel) - means[channel] : vf{}) : vf{};
      largest = vmax(largest, magnitude(centred[channel]));
    }
    const vf inverse = 127.f / largest;
    char* tile = to.tile(head, token / kKeyTile);
    const int place = token % kKeyTile;
    char* steps = tile + place / kPanel * 64 * to.key_steps() + 4 * (place % kPanel);
    vi sum{};
    for (int step = 0; step < to.key_steps(); step++) {
      vi words{};
      for (int i = 0; i < 4; i++) {
        const vi code = rounded_to_int(centred[4 * step + i] * inverse);
        words |= in_byte(code, i);
        sum += code;
      }
      store(steps + 64 * step, words);
    }
    store(tile + to.key_starts_offset() + 4 * place, sum * -kByteOffset);
    store(tile + to.key_scales_offset() + 4 * place, largest * (1 / 127.f));
  }

  // Writes kLanes channels of every value.
  void write_values(int channel) const {
    const vi real = vi{GLISK_EACH_LANE(GLISK_INDEX)} < to.head_size - channel;
    auto read = [&](int token) { return real ? value(token, channel) : vf{}; };
    vf highest = splat(-kInfinity);
    vf negated_lowest = splat(-kInfinity);
    for (int token = 0; token < to.tokens; token++) {
      highest = vmax(highest, read(token));
      negated_lowest = vmax(negated_lowest, -read(token));
    }
    const vf centre = (highest - negated_lowest) * 0.5f;
    const vf scale = vmax(vmax(highest - centre, negated_lowest + centre), splat(kTiny)) / 127.f;
    const vf inverse = 1.f / scale;
    store(to.value_scales(head) + channel, scale);
    store(to.value_centres(head) + channel, centre);
    for (int index = 0; index < to.tiles(); index++) {
      char* tile = to.tile(head, index);
      char* steps =
          tile + to.values_offset() + channel / kPanel * kPanel * kKeyTile + 4 * (channel % kPanel);
      vi sum{};
      for (int step = 0; step < kKeyTile / 4; step++) {
        const int first = index * kKeyTile + step / kPanel * kKeyGroup + step % kPanel;
        vi words{};
        for (int i = 0; i < 4 && first + i * kPanel < to.tokens; i++) {
          const vi code = rounded_to_int((read(first + i * kPanel) - centre) * inverse);
          words |= in_byte(code, i);
          sum += code;
        }
        store(steps + 64 * step, words);
      }
      store(tile + to.value_starts_offset() + 4 * channel, sum * kWeightShift);
    }
  }
};

void coarsen(Pool& pool, const KvCache& from, const CoarseCache& to) {
  parallel(pool, to.heads, [&](int head, int) {
    const Coarsening coarsening{from, to, head};
    float means[kMaxCoarseHead];
    coarsening.find_key_means(means);
    for (int token = 0; token < round_up(to.tokens, kKeyGroup); token += kLanes) {
      coarsening.write_keys(token, means);
    }
    for (int channel = 0; channel < to.width(); channel += kLanes) {
      coarsening.write_values(channel);
    }
  });
}

}  // namespace
}  // namespace glisk
