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
  vi result, products;
  __asm__("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %4, %0"
          : "=v"(result), "=&v"(products)
          : "v"(a), "v"(b), "v"(sum));
  return result;
}

// Multiplies the halves of each word by those of `factors`, and adds the two products.
GLISK_INLINE vi add_halves(vi halves, vi factors) {
  vi sums;
  __asm__("vpmaddwd %2, %1, %0" : "=v"(sums) : "v"(halves), "v"(factors));
  return sums;
}

// Adds that to totals which stay in memory.
GLISK_INLINE void add_widened(vi& totals, vi halves, vi factors) {
  vi sums = add_halves(halves, factors);
  __asm__("vpaddd %1, %0, %0\n\tvmovups %0, %1" : "+v"(sums), "+m"(totals));
}

}  // namespace
}  // namespace glisk
