// What the 512-bit x86 sets share.
#pragma once

#include <immintrin.h>

#define GLISK_LANES 16
#include "../drivers/vector.h"

namespace glisk {
namespace {

constexpr int kTilePanels = 4;
constexpr int kByteOffset = 128;
constexpr int kNarrowRun = 4;
constexpr bool kShortSums = false;

GLISK_INLINE vf fmadd(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
GLISK_INLINE vf vmax(vf a, vf b) { return _mm512_maskz_max_ps(0xffff, a, b); }

GLISK_INLINE Bytes low_bytes(vi x) { return Bytes(_mm512_maskz_cvtepi32_epi8(0xffff, __m512i(x))); }
GLISK_INLINE Shorts low_shorts(vi x) {
  return Shorts(_mm512_maskz_cvtepi32_epi16(0xffff, __m512i(x)));
}

template <class Narrow>
GLISK_INLINE vi widen_bytes(Narrow x) {
  return vi(_mm512_cvtepi8_epi16(__m256i(x)));
}

// Assembly, because GCC copies each sum to another register around the intrinsics.
GLISK_INLINE vi dot16(vi sum, vi a, vi b) {
  __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

GLISK_INLINE vi dot8(vi sum, vi a, vi b) {
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

}  // namespace
}  // namespace glisk
