// Quantises a tower's keys and values from int16 to int8: see Int8KvCache.
//
// As in SageAttention, keys have their mean subtracted, which the softmax ignores, and get a scale
// per token. Values are centred, which attention undoes, and get a scale per channel.
#pragma once

#include "functions.h"

namespace glisk {
namespace {

// A word of attention's weights holds the keys at one offset of four pages, so that making it takes
// no shuffle. A word of values holds the same four.
constexpr int kKeyGroup = kWordBytes * kPanel;

// Weights are 0 to 255. Where dot8 is signed this much is subtracted from them.
constexpr int kWeightShift = 128 - kZeroPoint;

GLISK_INLINE vi to_int(vf x) { return __builtin_convertvector(x, vi); }
GLISK_INLINE vi rounded_to_int(vf x) { return vi(x + kRounder) - vi(splat(kRounder)); }

// Returns the first or the second int16 of each word.
GLISK_INLINE vf half_of(vi words, int half) { return to_float(vi(vu(words) << 16 * !half) >> 16); }

// Returns words with the low byte of `x` as byte `index`, and zeros elsewhere.
GLISK_INLINE vi in_byte(vi x, int index) { return vi((vu(x) & 255) << 8 * index); }

struct KvQuantiser {
  const KvCache& from;
  const Int8KvCache& to;
  const int head;

  // Returns one channel of kLanes keys from `token` on.
  vf keys(int token, int channel) const {
    const char* page = from.page(head, token / kPanel) + kWordBytes * (token % kPanel);
    return half_of(load<vi>(page + kStepBytes * (channel / 2)), channel % 2) *
           load(page + from.scales_offset());
  }

  // Returns kLanes channels of one token's value.
  vf value(int token, int channel) const {
    const char* page = from.page(head, token / kPanel);
    const int offset = token % kPanel;
    const int step = channel / kPanel * from.value_steps() + offset / 2;
    const vi words =
        load<vi>(page + from.values_offset() + kStepBytes * step + kWordBytes * (channel % kPanel));
    return half_of(words, offset % 2) *
           load<float>(page + from.scales_offset() + kWordBytes * (kPanel + offset));
  }

  // Returns which of kLanes tokens from `token` on are the sequence's.
  vi exists(int token) const {
#define GLISK_INDEX(lane) lane
    return vi{GLISK_EACH_LANE(GLISK_INDEX)} < to.tokens - token;
  }

  void find_key_means(float* means) const {
    vf sums[kMaxInt8Head] = {};
    for (int token = 0; token < to.tokens; token += kLanes) {
      const vi valid = exists(token);
      for (int channel = 0; channel < to.head_size; channel++) {
        sums[channel] += valid ? keys(token, channel) : vf{};
      }
    }
    for (int channel = 0; channel < to.head_size; channel++) {
      means[channel] = sum_lanes(sums[channel]) / to.tokens;
    }
  }

  // Writes kLanes keys. Those that pad the last group are the mean, whose score is never above
  // every real key's.
  void write_keys(int token, const float* means) const {
    const vi valid = exists(token);
    vf centred[kMaxInt8Head];
    vf largest = splat(kTiny);
    for (int channel = 0; channel < kWordBytes * to.key_steps(); channel++) {
      const bool is_stored = token < to.tokens && channel < to.head_size;
      centred[channel] = is_stored ? (valid ? keys(token, channel) - means[channel] : vf{}) : vf{};
      largest = vmax(largest, vabs(centred[channel]));
    }
    const vf inverse = 127.f / largest;
    char* tile = to.tile(head, token / kKeyTile);
    const int offset = token % kKeyTile;
    char* steps =
        tile + offset / kPanel * kStepBytes * to.key_steps() + kWordBytes * (offset % kPanel);
    vi sum{};
    for (int step = 0; step < to.key_steps(); step++) {
      vi words{};
      for (int i = 0; i < kWordBytes; i++) {
        const vi code = rounded_to_int(centred[kWordBytes * step + i] * inverse);
        words |= in_byte(code, i);
        sum += code;
      }
      store(steps + kStepBytes * step, words);
    }
    store(tile + to.key_comp_offset() + kWordBytes * offset, sum * -kZeroPoint);
    store(tile + to.key_scales_offset() + kWordBytes * offset, largest * (1 / 127.f));
  }

  // Writes kLanes channels of every value.
  void write_values(int channel) const {
    const vi valid = vi{GLISK_EACH_LANE(GLISK_INDEX)} < to.head_size - channel;
    auto read = [&](int token) { return valid ? value(token, channel) : vf{}; };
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
      char* steps = tile + to.values_offset() + channel / kPanel * kPanel * kKeyTile +
                    kWordBytes * (channel % kPanel);
      vi sum{};
      for (int step = 0; step < kKeyTile / kWordBytes; step++) {
        const int first = index * kKeyTile + step / kPanel * kKeyGroup + step % kPanel;
        vi words{};
        for (int i = 0; i < kWordBytes && first + i * kPanel < to.tokens; i++) {
          const vi code = rounded_to_int((read(first + i * kPanel) - centre) * inverse);
          words |= in_byte(code, i);
          sum += code;
        }
        store(steps + kStepBytes * step, words);
      }
      store(tile + to.value_comp_offset() + kWordBytes * channel, sum * kWeightShift);
    }
  }
};

void quantise_kv(Pool& pool, const KvCache& from, const Int8KvCache& to) {
  parallel_for(pool, to.heads, [&](int head, int) {
    const KvQuantiser quantiser{from, to, head};
    float means[kMaxInt8Head];
    quantiser.find_key_means(means);
    for (int token = 0; token < round_up(to.tokens, kKeyGroup); token += kLanes) {
      quantiser.write_keys(token, means);
    }
    for (int channel = 0; channel < to.width(); channel += kLanes) {
      quantiser.write_values(channel);
    }
  });
}

}  // namespace
}  // namespace glisk
