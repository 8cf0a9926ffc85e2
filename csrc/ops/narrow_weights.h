// Weights of 5 or 6 bits, which are the high bits of W8A8's bytes and are widened back to those.
//
// Each eight steps are stored in the room of Bits steps. The first Bits keep their high bits in
// place. The other steps' bits are laid end to end in the low bits that this leaves free.
#pragma once

#include "tile.h"

namespace glisk {
namespace {

constexpr int kNarrowSteps = 8;

// Calls body(host, shift, mask) for each field of a step's bits that lies in an earlier step.
// Shifted left by `shift` and masked, the bytes of step `host` give that field.
template <int Bits, class Body>
GLISK_INLINE void each_moved_field(int step, const Body& body) {
  constexpr int kFree = 8 - Bits;
  const int own_first = (step - Bits) * Bits;
  GLISK_UNROLL
  for (int host = 0; host < Bits; host++) {
    const int first = max(own_first, host * kFree);
    const int end = min(own_first + Bits, (host + 1) * kFree);
    if (first < end) {
      const int place = kFree + first - own_first;
      body(host, place - (first - host * kFree),
           (((1u << (end - first)) - 1) << place) * 0x01010101u);
    }
  }
}

// Narrows one column's bytes in place.
template <int Bits>
void narrow_column(char* bytes, int depth) {
  char* to = bytes;
  for (int at = 0; at < depth; at += kNarrowSteps * kWordBytes, to += Bits * kWordBytes) {
    uint32_t words[kNarrowSteps];
    __builtin_memcpy(words, bytes + at, sizeof words);
    for (int step = Bits; step < kNarrowSteps; step++) {
      each_moved_field<Bits>(step, [&](int host, int shift, uint32_t mask) {
        words[host] |= (words[step] & mask) >> shift;
      });
    }
    __builtin_memcpy(to, words, Bits * kWordBytes);
  }
}

// Reads kNarrowSteps steps of weights with Bits bits. With 8 it is a WordPanel.
template <int Bits>
struct NarrowPanel {
  static constexpr int kBytesPerStep = kStepBytes * Bits / 8;

  static GLISK_INLINE vi read(const char* steps, size_t step, int vector) {
    auto stored = [&](size_t index) { return vu(WordPanel::read(steps, index, vector)); };
    if (Bits == 8 || step < Bits) {
      return vi(stored(step) & (256 - (256 >> Bits)) * 0x01010101u);
    }
    vu bytes{};
    each_moved_field<Bits>(
        step, [&](int host, int shift, uint32_t mask) { bytes |= stored(host) << shift & mask; });
    return vi(bytes);
  }
};

template <int Bits>
void widen_panel(const char* __restrict from, int depth, char* __restrict to) {
  for (const char* end = to + size_t(depth) * kPanel; to < end; to += kNarrowSteps * kStepBytes) {
    GLISK_UNROLL
    for (int step = 0; step < kNarrowSteps; step++) {
      GLISK_UNROLL
      for (int v = 0; v < kPanelVectors; v++) {
        store(to + step * kStepBytes + v * sizeof(vi), NarrowPanel<Bits>::read(from, step, v));
      }
    }
    from += Bits * kStepBytes;
  }
}

}  // namespace
}  // namespace glisk
