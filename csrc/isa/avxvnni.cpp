// x86 with AVX-VNNI but no AVX-512: Intel Core since the 12th generation.
#include "x86_256.h"

namespace glisk {
namespace {

constexpr bool kShortSums = false;

GLISK_INLINE vi dot16(vi sum, vi a, vi b) {
  return vi(_mm256_dpwssd_avx_epi32(__m256i(sum), __m256i(a), __m256i(b)));
}
GLISK_INLINE vi dot8(vi sum, vi a, vi b) {
  return vi(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(a), __m256i(b)));
}

}  // namespace
}  // namespace glisk

#include "../ops/kernel_set.h"

namespace glisk {
extern const KernelSet kAvxVnni = kernel_set("avxvnni");
}
