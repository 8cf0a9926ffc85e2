#include "dispatch.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace glisk {

extern const KernelSet kPortable, kAvx2, kAvxVnni, kAvx512Vnni, kNeon;

std::vector<const KernelSet*> runnable_sets() {
  std::vector<const KernelSet*> sets;
#ifdef GLISK_HAS_AVX512VNNI
  if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq")) {
    sets.push_back(&kAvx512Vnni);
  }
#endif
#ifdef GLISK_HAS_AVX2
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
#ifdef GLISK_HAS_AVXVNNI
    constexpr unsigned kAvxVnniBit = 1 << 4;
    unsigned eax, ebx, ecx, edx;
    if (__get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & kAvxVnniBit)) {
      sets.push_back(&kAvxVnni);
    }
#endif
    sets.push_back(&kAvx2);
  }
#endif
#if defined(GLISK_HAS_NEON) && defined(__APPLE__)
  sets.push_back(&kNeon);
#elif defined(GLISK_HAS_NEON) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) {
    sets.push_back(&kNeon);
  }
#endif
  sets.push_back(&kPortable);
  return sets;
}

}  // namespace glisk
