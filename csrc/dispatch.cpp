#include "dispatch.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace glisk {

extern const KernelSet kPortable, kAvx2, kAvxVnni, kAvx512, kAvx512Vnni, kAmx, kNeon, kI8mm;

namespace {

#if defined(__x86_64__)

struct ExtendedFeatures {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  explicit ExtendedFeatures(unsigned subleaf) {
    __get_cpuid_count(7, subleaf, &eax, &ebx, &ecx, &edx);
  }
};

[[maybe_unused]] bool has_avx2() {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

[[maybe_unused]] bool has_avx_vnni() {
  constexpr unsigned kAvxVnniBit = 1 << 4;
  return has_avx2() && (ExtendedFeatures(1).eax & kAvxVnniBit);
}

[[maybe_unused]] bool has_avx512() {
  return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
         __builtin_cpu_supports("avx512dq");
}

[[maybe_unused]] bool has_avx512_vnni() {
  return has_avx512() && __builtin_cpu_supports("avx512vnni");
}

// Asks Linux for the use of AMX's registers, which it grants to the whole process.
[[maybe_unused]] bool request_amx() {
#if defined(__linux__)
  constexpr unsigned kTileAndInt8Bits = 3 << 24;
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  constexpr int kTileData = 18;               // XFEATURE_XTILEDATA
  return (ExtendedFeatures(0).edx & kTileAndInt8Bits) == kTileAndInt8Bits &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

#elif defined(__aarch64__) && defined(__APPLE__)

[[maybe_unused]] bool has_dot_product() { return true; }

[[maybe_unused]] bool has_i8mm() {
  int value = 0;
  size_t size = sizeof value;
  return sysctlbyname("hw.optional.arm.FEAT_I8MM", &value, &size, nullptr, 0) == 0 && value;
}

#elif defined(__aarch64__) && defined(__linux__)

[[maybe_unused]] bool has_dot_product() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }

[[maybe_unused]] bool has_i8mm() {
  constexpr unsigned long kI8mmBit = 1 << 13;  // HWCAP2_I8MM, which older headers lack.
  return has_dot_product() && (getauxval(AT_HWCAP2) & kI8mmBit);
}

#else

[[maybe_unused]] bool has_dot_product() { return false; }
[[maybe_unused]] bool has_i8mm() { return false; }

#endif

}  // namespace

std::vector<const KernelSet*> runnable_sets() {
  std::vector<const KernelSet*> sets;
  auto add_if = [&](bool runs, const KernelSet& set) {
    if (runs) {
      sets.push_back(&set);
    }
  };
#ifdef GLISK_HAS_AMX
  add_if(has_avx512_vnni() && request_amx(), kAmx);
#endif
#ifdef GLISK_HAS_AVX512VNNI
  add_if(has_avx512_vnni(), kAvx512Vnni);
#endif
#ifdef GLISK_HAS_AVXVNNI
  add_if(has_avx_vnni(), kAvxVnni);
#endif
#ifdef GLISK_HAS_AVX512
  add_if(has_avx512(), kAvx512);
#endif
#ifdef GLISK_HAS_AVX2
  add_if(has_avx2(), kAvx2);
#endif
#ifdef GLISK_HAS_I8MM
  add_if(has_i8mm(), kI8mm);
#endif
#ifdef GLISK_HAS_NEON
  add_if(has_dot_product(), kNeon);
#endif
  add_if(true, kPortable);
  return sets;
}

}  // namespace glisk
