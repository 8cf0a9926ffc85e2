// x86 with AVX-512 VNNI: Cascade Lake, Ice Lake, Zen 4 and later.
#include "x86_512.h"
#include "x86_vnni.h"
// The kernels need the primitives above.
#include "../ops/kernel_set.h"

namespace glisk {
extern const KernelSet kAvx512Vnni = kernel_set("avx512vnni");
}
