// The two AVX-VNNI instructions in scalar code, for processors that have only AVX2.
#include <immintrin.h>

#include <cstdint>

template <class A, class B>
__attribute__((noinline)) static __m256i dot_model(__m256i sum, __m256i a, __m256i b) {
  constexpr int kEach = 4 / sizeof(A);
  for (int i = 0; i < 8 * kEach; i++) {
    reinterpret_cast<uint32_t*>(&sum)[i / kEach] +=
        reinterpret_cast<A*>(&a)[i] * reinterpret_cast<B*>(&b)[i];
  }
  return sum;
}

#undef _mm256_dpbusd_avx_epi32
#undef _mm256_dpwssd_avx_epi32
#define _mm256_dpbusd_avx_epi32 dot_model<uint8_t, int8_t>
#define _mm256_dpwssd_avx_epi32 dot_model<int16_t, int16_t>
