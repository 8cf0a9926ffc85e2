// Any processor: generic 128-bit vectors. The other sets check themselves against this one.
#define GLISK_LANES 4
#include "../ops/conversions.h"

namespace glisk {
namespace {

constexpr int kTilePanels = 1;
constexpr int kZeroPoint = 0;
constexpr int kInterleave = 4;
constexpr bool kShortSums = false;

typedef int16_t vs __attribute__((vector_size(16)));
typedef uint16_t vus __attribute__((vector_size(16)));

GLISK_INLINE vf fmadd(vf a, vf b, vf c) { return a * b + c; }
GLISK_INLINE vf vmin(vf a, vf b) { return a < b ? a : b; }
GLISK_INLINE vf vmax(vf a, vf b) { return a > b ? a : b; }
GLISK_INLINE vi low_half(vi x) { return vi(vu(x) << 16) >> 16; }
GLISK_INLINE vs low_half(vs x) { return vs(vus(x) << 8) >> 8; }
GLISK_INLINE vi dot16(vi sum, vi a, vi b) {
  return sum + low_half(a) * low_half(b) + (a >> 16) * (b >> 16);
}

GLISK_INLINE vi dot8(vi sum, vi a, vi b) {
  vi pairs =
      vi(low_half(vs(a)) * low_half(vs(b)) + (vs(a) >> 8) * (vs(b) >> 8));  // 2 * 127 * 127 fits.
  return sum + low_half(pairs) + (pairs >> 16);
}

}  // namespace
}  // namespace glisk

#include "../ops/kernel_set.h"

namespace glisk {
extern const KernelSet kPortable = kernel_set("portable");
}
