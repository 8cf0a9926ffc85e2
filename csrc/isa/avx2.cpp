// x86 with AVX2 and FMA.
#include "x86_256.h"
#include "x86_short_sums.h"
// The drivers come after the primitives.
#include "../ops/kernel_set.h"

namespace glisk {
extern const KernelSet kAvx2 = kernel_set<TiledMultiplier<ShortSums>>("avx2");
}
