// x86 with AVX2 and FMA.
#include "x86_256.h"
#include "x86_short_sums.h"
// The kernels need the primitives above.
#include "../ops/kernel_set.h"
#include "../ops/short_sums.h"

namespace glisk {
extern const KernelSet kAvx2 = kernel_set<ShortByteSums>("avx2");
}
