// The dot products of x86 sets without VNNI, at either width. Each is a multiply and an add.
#pragma once

namespace glisk {
namespace {

constexpr bool kShortSums = true;

// Assembly, because GCC reorders the intrinsics and then spills the sums.
GLISK_INLINE vi dot16(vi sum, vi a, vi b) {
  vi products;
  __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
  return sum;
}

GLISK_INLINE vi dot8(vi sum, vi a, vi b) {
  vi products;
  __asm__("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
          : "+v"(sum), "=&v"(products)
          : "v"(a), "v"(b));
  return sum;
}

}  // namespace
}  // namespace glisk
