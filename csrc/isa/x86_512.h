// What the 512-bit x86 sets share.
#pragma once

#include <immintrin.h>

#define GLISK_LANES 16
#include "../ops/vector.h"

namespace glisk {
namespace {

constexpr int kTilePanels = 4;
constexpr int kZeroPoint = 128;
constexpr int kInterleave = 4;

GLISK_INLINE vf fmadd(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
GLISK_INLINE vf vmin(vf a, vf b) { return _mm512_maskz_min_ps(0xffff, a, b); }
GLISK_INLINE vf vmax(vf a, vf b) { return _mm512_maskz_max_ps(0xffff, a, b); }

GLISK_INLINE Bytes low_bytes(vi x) { return Bytes(_mm512_maskz_cvtepi32_epi8(0xffff, __m512i(x))); }
GLISK_INLINE Shorts low_shorts(vi x) {
  return Shorts(_mm512_maskz_cvtepi32_epi16(0xffff, __m512i(x)));
}

template <class Int8s>
GLISK_INLINE vi widen_bytes(Int8s x) {
  return vi(_mm512_cvtepi8_epi16(__m256i(x)));
}

}  // namespace
}  // namespace glisk
