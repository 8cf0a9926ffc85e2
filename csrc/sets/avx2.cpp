// x86 with AVX2 and FMA.
#include "x86_256.h"

namespace glisk {
namespace {

constexpr bool kShortSums = true;

// Assembly, because GCC reorders the intrinsics and then spills the twelve sums.
GLISK_INLINE vi dot16(vi sum, vi a, vi b) {
  vi products;
  __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=&x"(products) : "x"(a), "x"(b));
  return sum;
}

GLISK_INLINE vi dot8(vi sum, vi a, vi b) {
  vi products;
  __asm__("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
          : "+x"(sum), "=&x"(products)
          : "x"(a), "x"(b));
  return sum;
}

}  // namespace
}  // namespace glisk

#include "../drivers/drivers.h"

namespace glisk {
extern const KernelSet kAvx2 = kernel_set<TiledMultiplier<ShortSums>>("avx2");
}
