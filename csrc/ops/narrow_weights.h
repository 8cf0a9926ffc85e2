// Weights of 5 or 6 bits, which are the high bits of W8A8's bytes and are widened back to those.
//
// Eight runs of bytes are stored as Bits runs. The first Bits runs keep their high bits in place.
// The other runs' bits are laid end to end in the low bits that this leaves free.
#pragma once

#include "packing.h"

namespace glisk {
namespace {

constexpr int kRunBytes = kPanel * kInterleave;

// Calls body(run, host, shift, mask) for each field of bits that lies in another run than its own.
// Shifted left by `shift` and masked, the bytes of `host` give that field of `run`.
template <int Bits, class Body>
GLISK_INLINE void each_moved_field(const Body& body) {
  constexpr int kFree = 8 - Bits;
  GLISK_UNROLL
  for (int run = Bits; run < 8; run++) {
    GLISK_UNROLL
    for (int host = 0; host < Bits; host++) {
      const int own_first = (run - Bits) * Bits;
      const int first = max(own_first, host * kFree);
      const int end = min(own_first + Bits, (host + 1) * kFree);
      if (first < end) {
        const int place = kFree + first - own_first;
        body(run, host, place - (first - host * kFree), ((1 << (end - first)) - 1) << place);
      }
    }
  }
}

// Narrows one column's bytes in place.
template <int Bits>
void narrow_column(char* bytes, int depth) {
  char* to = bytes;
  for (int at = 0; at < depth; at += 8 * kInterleave, to += Bits * kInterleave) {
    uint64_t runs[8] = {};
    for (int run = 0; run < 8; run++) {
      __builtin_memcpy(runs + run, bytes + at + run * kInterleave, kInterleave);
    }
    each_moved_field<Bits>([&](int run, int host, int shift, int mask) {
      runs[host] |= (runs[run] & mask * 0x0101010101010101ull) >> shift;
    });
    for (int run = 0; run < Bits; run++) {
      __builtin_memcpy(to + run * kInterleave, runs + run, kInterleave);
    }
  }
}

// Widens one panel into `to`, and prefetches as many bytes as it reads from `ahead`.
template <int Bits>
void widen_panel(const char* from, int depth, char* to, const char* ahead) {
  constexpr uint32_t kHighBits = (256 - (256 >> Bits)) * 0x01010101u;
  for (const char* end = to + size_t(depth) * kPanel; to < end; to += 8 * kRunBytes) {
    prefetch(ahead, Bits * kRunBytes);
    GLISK_UNROLL
    for (int at = 0; at < kRunBytes; at += sizeof(vu)) {
      vu hosts[Bits];
      vu runs[8] = {};
      GLISK_UNROLL
      for (int run = 0; run < Bits; run++) {
        hosts[run] = load<vu>(from + run * kRunBytes + at);
        runs[run] = hosts[run] & kHighBits;
      }
      each_moved_field<Bits>([&](int run, int host, int shift, int mask) {
        runs[run] |= hosts[host] << shift & mask * 0x01010101u;
      });
      GLISK_UNROLL
      for (int run = 0; run < 8; run++) {
        store(to + run * kRunBytes + at, runs[run]);
      }
    }
    from += Bits * kRunBytes;
    ahead += Bits * kRunBytes;
  }
}

}  // namespace
}  // namespace glisk
