// 64-bit Arm with the dot product extension: Apple silicon, Graviton 2, Raspberry Pi 5 and later.
#include "arm.h"

namespace glisk {
namespace {
constexpr int kInterleave = 4;
}
}  // namespace glisk

#include "../ops/kernel_set.h"

namespace glisk {
extern const KernelSet kNeon = kernel_set("neon");
}
