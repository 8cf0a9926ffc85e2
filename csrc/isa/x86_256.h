// What the 256-bit x86 sets share.
#pragma once

#include <immintrin.h>

#define GLISK_LANES 8
#include "../ops/vector.h"

namespace glisk {
namespace {

constexpr int kTilePanels = 1;
constexpr int kZeroPoint = 128;
constexpr int kInterleave = 4;

GLISK_INLINE vf fmadd(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
GLISK_INLINE vf vmin(vf a, vf b) { return _mm256_min_ps(a, b); }
GLISK_INLINE vf vmax(vf a, vf b) { return _mm256_max_ps(a, b); }

GLISK_INLINE Shorts low_shorts(vi x) {
  __m256i halves = _mm256_shuffle_epi8(__m256i(x), _mm256_set1_epi64x(0x0d0c090805040100));
  return Shorts(_mm256_castsi256_si128(_mm256_permute4x64_epi64(halves, 0b1000)));
}

GLISK_INLINE Bytes low_bytes(vi x) {
  __m256i halves = _mm256_shuffle_epi8(__m256i(x), _mm256_set1_epi32(0x0c080400));
  __m128i both =
      _mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
  return load<Bytes>(&both);
}

template <class Int8s>
GLISK_INLINE vi widen_bytes(Int8s x) {
  return vi(_mm256_cvtepi8_epi16(__m128i(x)));
}

}  // namespace
}  // namespace glisk
