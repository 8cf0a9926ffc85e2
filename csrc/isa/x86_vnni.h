// The dot products of x86 sets with AVX-512 VNNI.
#pragma once

namespace glisk {
namespace {

constexpr bool kShortSums = false;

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
