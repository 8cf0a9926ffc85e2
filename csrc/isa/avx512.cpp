// x86 with AVX-512 but no VNNI: Skylake Xeons.
#include "x86_512.h"
#include "x86_short_sums.h"
// The kernels need the primitives above.
#include "../ops/kernel_set.h"
#include "../ops/short_sums.h"

namespace glisk {
extern const KernelSet kAvx512 = kernel_set<ShortByteSums>("avx512");
}
