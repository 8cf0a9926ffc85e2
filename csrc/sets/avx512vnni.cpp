// x86 with AVX-512 VNNI: Cascade Lake, Ice Lake, Zen 4 and later.
#include <immintrin.h>

#define GLISK_LANES 16
#include "../drivers/conversions.h"

namespace glisk {
namespace {

constexpr int kTilePanels = 4;
constexpr int kByteOffset = 128;
constexpr bool kShortSums = false;

GLISK_INLINE vf fmadd(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
GLISK_INLINE vf vmax(vf a, vf b) { return _mm512_maskz_max_ps(0xffff, a, b); }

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

#include "../drivers/drivers.h"

namespace glisk {
extern const KernelSet kAvx512Vnni = kernel_set("avx512vnni");
}
